"""SMART-101's split schemes. Cuts are by row position, never by id."""

import random
import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from smart_solver.config import DataSettings
from smart_solver.errors import InputError
from smart_solver.puzzle import Puzzle

TEST_ROOTS = frozenset(map(str, (61, 62, 65, 66, 67, *range(69, 78), *range(94, 100), 101)))
VAL_ROOTS = frozenset(map(str, (7, 43, 64)))
TRAIN_ROWS, VAL_ROWS, TEST_ROWS = 1600, 100, 300

SOURCE_SPLITS = {"train": 0, "val": 1, "valid": 1, "validation": 1}
"""Where an imported puzzle goes in `Splits`, by its source's split. Any other is a test split."""


class Splits(NamedTuple):
    train: list[Puzzle]
    val: list[Puzzle]
    test: list[Puzzle]


def split(puzzles: Iterable[Puzzle], data: DataSettings, seed: int = 0) -> Splits:
    roots, splits = by_root(puzzles), Splits([], [], [])
    if data.roots is not None:
        if absent := [root for root in data.roots if str(root) not in roots]:
            raise InputError(f"data.roots: the puzzles have no root {absent[0]}")
        roots = {root: rows for root, rows in roots.items() if root and int(root) in data.roots}
    held = _held_out_fold(roots, data.folds, data.fold) if data.folds else None
    for root, rows in roots.items():
        parts = _split_root(root, rows, data, seed) if held is None else _fold_root(root, rows, held)
        for whole, part in zip(splits, parts, strict=True):
            whole += part[: data.per_root]
    return splits


def by_root(puzzles: Iterable[Puzzle]) -> dict[str | None, list[Puzzle]]:
    """The puzzles of each root, in order. Those that have no root come together under None."""
    roots = defaultdict(list)
    for puzzle in puzzles:
        roots[puzzle.root].append(puzzle)
    return roots


def _split_root(root: str | None, rows: list[Puzzle], data: DataSettings, seed: int) -> Splits:
    if data.scheme == "all":
        return Splits(rows, [], [])
    if data.scheme == "instance":
        train_end, val_end = _cut(rows, 80), _cut(rows, 85)
        return Splits(rows[:train_end], rows[train_end:val_end], rows[val_end:])
    if data.scheme == "answer":
        return _hold_out_median_answer(rows)
    if root is None:  # Puzzles from outside SMART-101 keep their source's splits, or else are all unseen.
        return Splits(*([row for row in rows if SOURCE_SPLITS.get(row.split, 2) == part] for part in range(3)))
    if root in TEST_ROOTS:
        shots = _draw_shots(root, rows, data.shots, seed) if data.scheme == "few-shot" else []
        return Splits(shots, [], rows[-TEST_ROWS:])
    if root in VAL_ROOTS:
        return Splits([], rows[: TRAIN_ROWS + VAL_ROWS][-VAL_ROWS:], [])
    return Splits(rows[:TRAIN_ROWS], [], [])


def _held_out_fold(roots: dict[str | None, list[Puzzle]], folds: int, fold: int) -> set[str]:
    """Roots are dealt out skill by skill, so that every fold has some of each."""
    open_roots = [root for root in roots if root and root not in TEST_ROOTS]
    if len(open_roots) < folds:
        raise InputError(f"data.folds={folds}: the puzzles have only {len(open_roots)} roots that are no test roots")
    return set(sorted(open_roots, key=lambda root: (roots[root][0].skill or "", int(root)))[fold::folds])


def _fold_root(root: str | None, rows: list[Puzzle], held: set[str]) -> Splits:
    """The held-out fold stands in for the test split, whose own roots are not used at all."""
    if root is None or root in TEST_ROOTS:
        return Splits([], [], [])
    return Splits([], [], rows[-TEST_ROWS:]) if root in held else Splits(rows[:TRAIN_ROWS], [], [])


def _cut(rows: list[Puzzle], percent: int) -> int:
    """Never between two versions of one imported problem."""
    cut = len(rows) * percent // 100
    while 0 < cut < len(rows) and rows[cut].split and rows[cut].group == rows[cut - 1].group:
        cut += 1
    return cut


def _draw_shots(root: str, rows: list[Puzzle], shots: int, seed: int) -> list[Puzzle]:
    pool = rows[:-TEST_ROWS][:TRAIN_ROWS]
    if len(pool) < shots:
        raise InputError(f"few-shot: root {root} has {len(pool)} rows before its test rows, and data.shots is {shots}")
    return random.Random(f"{seed}/{root}").sample(pool, shots)


def _hold_out_median_answer(rows: list[Puzzle]) -> Splits:
    texts = [row.answer_text for row in rows if row.answer_text is not None]
    if len(texts) < len(rows):
        raise InputError("the `answer` scheme needs every puzzle's answer")
    # Whole numbers sort by value; anything else sorts after them, as text.
    values = [(0, int(text), "") if text.isdecimal() else (1, 0, text) for text in texts]
    median = statistics.median_low(values)
    rest = [row for row, value in zip(rows, values, strict=True) if value != median]
    train_end = len(rest) - len(rest) * 5 // 100
    test = [row for row, value in zip(rows, values, strict=True) if value == median]
    return Splits(rest[:train_end], rest[train_end:], test)
