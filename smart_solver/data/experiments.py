"""Experiments: functions from puzzles to changed puzzles, which any solver can be asked.

A changed puzzle names its `changes` and keeps its `original`, so that its answer pairs with the plain one.
"""

import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from smart_solver.config import PARTS, DataSettings
from smart_solver.data.splits import SMART_ROOTS, by_root, split
from smart_solver.puzzle import Puzzle

Change = Literal["shuffled", "rotated", "redrawn"]
"""The controls. Withholding a part of a puzzle is a change too, named as in `no picture`."""
Pools = Mapping[tuple[str, str], tuple[str, ...]]
"""The answers that wrong options are drawn from, with their repeats, by source and root."""

AUTOMATIC = {"auto": ("train", "val"), "auto-val": ("val",)}
"""The splits of SMART-101 that these values of `data.redraw` stand for."""
DRAWS_AN_OPTION = 8


def withheld(puzzles: Iterable[Puzzle], show: Collection[str]) -> list[Puzzle]:
    """With only the parts that `show` names. One that loses its options becomes an open question."""
    hidden = [part for part in PARTS if part not in show]
    if not hidden:
        return list(puzzles)
    found = []
    for puzzle in puzzles:
        fields: dict[str, Any] = {"described": (puzzle.picture or puzzle.described) if "caption" in show else None}
        if "picture" in hidden:
            fields["picture"] = None
        if "question" in hidden:
            fields |= {"context": "", "question": ""}
        if "options" in hidden:
            fields |= {"options": (), "answer": None, "answer_pool": ()}
        found.append(puzzle.changed(*(f"no {part}" for part in hidden), **fields))
    return found


def shuffled(puzzles: Iterable[Puzzle], seed: int) -> list[Puzzle]:
    """Those that have a picture, each with another's. Captions and SAM tokens move with the picture."""
    rng = random.Random(seed)
    # Within a root, so that a picture is of the right kind and only its answer is another. Lone instances are pooled.
    groups = list(by_root(puzzle for puzzle in puzzles if puzzle.picture and not puzzle.text_only).values())
    groups = [group for group in groups if len(group) > 1] + [[group[0] for group in groups if len(group) == 1]]
    orders = [rng.sample(group, len(group)) for group in groups if len(group) > 1]
    return [p.changed("shuffled", picture=order[at - 1].picture) for order in orders for at, p in enumerate(order)]


def rotated(puzzles: Iterable[Puzzle], seed: int) -> list[Puzzle]:
    """Those whose options can take another order, in one."""
    rng = random.Random(seed)
    found = []
    for puzzle in puzzles:
        if puzzle.can_rotate:
            turned = puzzle.rotated(rng.randrange(1, len(puzzle.options)))
            found.append(puzzle.changed("rotated", options=turned.options, answer=turned.answer))
    return found


def redrawn(puzzles: Iterable[Puzzle], pools: Pools, seed: int) -> list[Puzzle]:
    """Every puzzle, with new wrong options if it allows that and its root has enough different answers."""
    distinct = {root: len(set(pool)) for root, pool in pools.items()}
    found = []
    for puzzle in puzzles:
        root = (puzzle.source, puzzle.root or "")
        if _can_redraw(puzzle) and distinct.get(root, 0) >= len(puzzle.options):
            puzzle = draw_options(puzzle, pools[root], seed)
        found.append(puzzle)
    return found


def draw_options(puzzle: Puzzle, pool: tuple[str, ...], seed: float) -> Puzzle:
    """Wrong options come as often as they are right elsewhere, so no option is likelier than another by itself."""
    assert puzzle.answer is not None
    rng = random.Random(f"{seed}/{puzzle.id!a}")  # So that it does not depend on which other puzzles are asked.
    right = puzzle.options[puzzle.answer]
    count = len(puzzle.options)
    options = list(dict.fromkeys([right, *rng.choices(pool, k=DRAWS_AN_OPTION * count)]))[:count]
    if len(options) < count:  # A few answers fill nearly all of the pool.
        options += rng.sample(sorted(set(pool) - set(options)), count - len(options))
    rng.shuffle(options)
    return puzzle.changed("redrawn", options=tuple(options), answer=options.index(right), answer_pool=pool)


def answer_pools(*sources: Iterable[Puzzle]) -> Pools:
    """Each root's answers, from the first of the `sources` that has some."""
    pools: dict[tuple[str, str], tuple[str, ...]] = {}
    for puzzles in sources:
        answers = defaultdict(list)
        for puzzle in puzzles:
            root = (puzzle.source, puzzle.root or "")
            if puzzle.root and root not in pools and _can_redraw(puzzle):
                answers[root].append(puzzle.options[puzzle.answer or 0])
        pools |= {root: tuple(own) for root, own in answers.items()}
    return pools


def training_pools(puzzles: Sequence[Puzzle], data: DataSettings, seed: int) -> Pools:
    """Of all the data's `puzzles`. A root that is not trained on gives its unused rows, or else its held-out ones."""
    train, val, test = split(puzzles, replace(data, per_root=None), seed)
    roots = {puzzle.root for puzzle in train + val + test}
    held_out = {puzzle.id for puzzle in val + test}
    return answer_pools(train, (p for p in puzzles if p.root in roots and p.id not in held_out), val + test)


def wants_redraw(puzzle: Puzzle, split_name: str, data: DataSettings) -> bool:
    """Whether `data.redraw` names this puzzle's split. A held-out fold is for choosing settings, as validation is."""
    names = ("val", "test") if split_name == "test" and data.folds else (split_name,)
    if isinstance(data.redraw, list):
        return any(name in data.redraw for name in names)
    is_smart = puzzle.source == "smart101" and puzzle.root in SMART_ROOTS
    return is_smart and names[0] in AUTOMATIC[data.redraw]


def _can_redraw(puzzle: Puzzle) -> bool:
    return puzzle.answer is not None and puzzle.has_free_options and not puzzle.has_label_options
