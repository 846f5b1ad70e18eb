"""Practice puzzles, written in the release's layout."""

import csv
import json
import random
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from smart_solver.data.practice.families import FAMILIES, SIZE, Drawn
from smart_solver.data.smart101 import DATA_FOLDER, HEADER, SKILLS_FILE
from smart_solver.errors import InputError
from smart_solver.puzzle import LETTERS
from smart_solver.runtime.files import atomic_folder

VERSION = 1
"""Part of the folder's name: raise it when the puzzles change."""
COLUMNS = [*HEADER, "Rationale", "Description", "Scene"]


def practice_folder(cache_dir: Path, instances: int, seed: int, wanted: Sequence[int | str] | None = None) -> Path:
    """The cache's folder of these puzzles, drawn now if it is not there."""
    names = set(map(str, wanted or FAMILIES))
    if unknown := names - set(map(str, FAMILIES)):
        raise InputError(f"data.roots: the practice roots are {min(FAMILIES)} to {max(FAMILIES)}, not {min(unknown)}")
    roots = sorted(map(int, names))
    folder = cache_dir / "practice" / f"v{VERSION}-{'-'.join(map(str, roots))}-x{instances}-seed-{seed}"
    if not folder.exists():
        try:
            write_practice(folder, instances, seed, roots)
        except OSError:
            if not folder.exists():  # Or else another job has just drawn the same.
                raise
    return folder


def draw_puzzle(root: int, number: int, seed: int) -> tuple[Drawn, Image.Image]:
    """The same three numbers always give the same puzzle."""
    picture = Image.new("RGB", (SIZE, SIZE), "white")
    return FAMILIES[root][1](ImageDraw.Draw(picture), random.Random(f"{seed}/{root}/{number}")), picture


def write_practice(folder: Path, instances: int, seed: int, roots: Sequence[int] = tuple(FAMILIES)) -> None:
    """Draws `instances` puzzles of each root into a new folder."""
    with atomic_folder(folder) as temporary:
        for root in roots:
            pictures = temporary / DATA_FOLDER / str(root) / "img"
            pictures.mkdir(parents=True)
            rows = [COLUMNS]
            for number in range(1, instances + 1):
                drawn, picture = draw_puzzle(root, number, seed)
                name = f"puzzle_{root}_{number}.png"
                picture.save(pictures / name)
                worked = [drawn.solution, drawn.description, json.dumps(drawn.scene)]
                rows.append([str(number), drawn.question, name, *drawn.options, LETTERS[drawn.answer], *worked])
            _write_csv(pictures.parent / f"puzzle_{root}.csv", rows)
        _write_csv(
            temporary / SKILLS_FILE, [["puzzle_id", "type"], *([str(root), FAMILIES[root][0]] for root in roots)]
        )


def _write_csv(path: Path, rows: list[list[str]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
