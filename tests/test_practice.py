"""Each practice puzzle is solved again from its scene, by other means than those that made its key."""

import json
from collections import Counter

import numpy as np
import pytest
from scipy import ndimage

from smart_solver.data.practice.families import FAMILIES
from smart_solver.data.practice.folder import draw_puzzle
from smart_solver.data.sources import read_puzzles
from smart_solver.puzzle import Skill


def side_of(scene):
    (left, top, right, bottom), (x, y) = scene["box"], scene["ball"]
    return next(
        (
            name
            for name, holds in {"left": x < left, "right": x > right, "above": y < top, "below": y > bottom}.items()
            if holds
        ),
        "inside",
    )


def end_of_string(scene):
    [end] = [bottom for top, _, bottom in scene["strings"] if top == scene["star"]]
    return next(letter for letter, x in scene["letters"].items() if x == end)


SOLVERS = {
    201: lambda scene: "ABCDE"[scene["small"].index(scene["large"])],
    202: lambda scene: (scene["ribbon"][2] - scene["ribbon"][0]) // scene["unit"],
    203: lambda scene: len({tuple(centre) for centre in scene["centres"]}),
    204: side_of,
    205: lambda scene: sum(map(len, scene["pips"])),
    206: lambda scene: next(each for each in range(99) if each * scene["boxes"] == scene["weight"]),
    207: lambda scene: "".join(set("ABCDE") - {shorter for _, shorter in scene["arrows"]}),
    208: end_of_string,
}


@pytest.mark.parametrize("root", FAMILIES)
def test_the_key_follows_from_the_scene_and_from_no_position(root):
    puzzles = [draw_puzzle(root, number, seed=1)[0] for number in range(200)]
    for drawn in puzzles:
        right = str(SOLVERS[root](json.loads(json.dumps(drawn.scene))))
        assert [option == right for option in drawn.options] == [index == drawn.answer for index in range(5)]
        assert right in drawn.solution and drawn.description
    assert max(Counter(drawn.answer for drawn in puzzles).values()) < 60
    assert max(Counter(drawn.options[drawn.answer] for drawn in puzzles).values()) < 60


@pytest.mark.parametrize(("root", "outlines"), [(203, 0), (205, 2)])
def test_what_is_counted_is_what_was_drawn(root, outlines):
    for number in range(40):
        drawn, picture = draw_puzzle(root, number, seed=1)
        _, blots = ndimage.label((np.array(picture) < 255).any(-1), np.ones((3, 3)))
        assert blots - outlines == int(drawn.options[drawn.answer])


def test_the_command_writes_eight_skills_and_a_seed_gives_other_puzzles(cli, tmp_path):
    for seed in (0, 1):
        cli("practice", "--out", tmp_path / str(seed), "--instances=3", f"--seed={seed}")
    first, second = (read_puzzles(tmp_path / seed) for seed in "01")
    assert {puzzle.skill for puzzle in first} == set(Skill) - {Skill.ORDER}
    assert all(puzzle.rationale for puzzle in first)
    assert sum(a.picture.read_bytes() != b.picture.read_bytes() for a, b in zip(first, second, strict=True)) > 20
