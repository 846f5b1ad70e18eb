"""The split schemes: SMART-101's own, and those for any other puzzles. Cuts are by row position, never by id."""

import hashlib
import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from smart_solver import migrations
from smart_solver.config import DataSettings
from smart_solver.data.duplicates import duplicate_sets, without_repeats
from smart_solver.errors import InputError
from smart_solver.puzzle import Puzzle

SMART_ROOTS = frozenset(map(str, range(1, 102)))
TEST_ROOTS = frozenset(map(str, (61, 62, 65, 66, 67, *range(69, 78), *range(94, 100), 101)))
VAL_ROOTS = frozenset(map(str, (7, 43, 64)))
TRAIN_ROWS, VAL_ROWS, TEST_ROWS = 1600, 100, 300

TRAIN, VAL, TEST = range(3)
SOURCE_SPLITS = {"train": TRAIN, "training": TRAIN, "val": VAL, "valid": VAL, "validation": VAL}
"""Where an imported puzzle goes in `Splits`, by its source's split. Any other is a test split."""

Roots = dict[str | None, list[Puzzle]]


class Splits(NamedTuple):
    train: list[Puzzle]
    val: list[Puzzle]
    test: list[Puzzle]


def split(puzzles: Iterable[Puzzle], data: DataSettings, seed: int = 0) -> Splits:
    """The puzzles of each split under `data.scheme`. Only `few-shot` depends on the seed."""
    roots = _chosen_roots(list(puzzles), data)
    gather = data.group_duplicates and not _is_official(roots, data)
    parts = _split_roots(roots, data, seed, gather)
    if gather:
        parts = _without_leaks(parts, any_question=False)
    if data.unseen_pictures:
        parts = _without_leaks(parts, any_question=True)
    return Splits(*([row for part in parts for row in part[side][: data.per_root]] for side in (TRAIN, VAL, TEST)))


def by_root(puzzles: Iterable[Puzzle]) -> Roots:
    """The puzzles of each root, in order. Those that have no root come together under None."""
    roots = defaultdict(list)
    for puzzle in puzzles:
        roots[puzzle.root].append(puzzle)
    return roots


def source_side(name: str) -> int:
    """TRAIN, VAL or TEST, for a source's own name of a split."""
    return SOURCE_SPLITS.get(name.strip().lower(), TEST)


def _chosen_roots(puzzles: list[Puzzle], data: DataSettings) -> Roots:
    if not (data.group_duplicates or data.scheme == "group" or data.folds):
        puzzles = migrations.ungrouped(puzzles)
    roots = by_root(puzzles)
    if data.roots is None:
        return roots
    wanted = list(map(str, data.roots))
    if absent := [root for root in wanted if root not in roots]:
        raise InputError(f"data.roots: the puzzles have no root {absent[0]}")
    return {root: rows for root, rows in roots.items() if root in wanted}


def _is_official(roots: Roots, data: DataSettings) -> bool:
    """Whether this is one of SMART-101's published splits, which stay as they are."""
    is_smart = all(root in SMART_ROOTS and not rows[0].group_is_root for root, rows in roots.items())
    return is_smart and data.scheme != "group" and not data.folds


def _split_roots(roots: Roots, data: DataSettings, seed: int, gather: bool) -> list[Splits]:
    """Each root's part of the splits. `gather` keeps duplicates together."""
    if data.scheme == "all":
        return [Splits(rows, [], []) for rows in roots.values()]
    if data.scheme == "group":
        sides = _group_sides([row for rows in roots.values() for row in rows], data)
        return [_dealt(rows, [sides[row.group] for row in rows]) for rows in roots.values()]
    if data.scheme == "instance":
        sets = [duplicate_sets(rows) if gather else _versions(rows) for rows in _pooled(roots)]
        return _instance_folds(sets, data.folds, data.fold) if data.folds else [_cut(each, gather) for each in sets]
    if data.scheme == "answer":
        return [_hold_out_median_answer(rows) for rows in _pooled(roots)]
    if data.folds:
        return _root_folds(roots, data.folds, data.fold)
    return [_by_root_number(root, rows, data, seed) for root, rows in roots.items()]


def _without_leaks(parts: list[Splits], any_question: bool) -> list[Splits]:
    """Drops the training puzzles that repeat a held-out one, as across groups or across a source's own splits."""
    train = [row for part in parts for row in part.train]
    held_out = [row for part in parts for row in part.val + part.test]
    kept = {row.id for row in without_repeats(train, held_out, "training", any_question)}
    return [part._replace(train=[row for row in part.train if row.id in kept]) for part in parts]


def _dealt(rows: Sequence[Puzzle], sides: Sequence[int]) -> Splits:
    splits = Splits([], [], [])
    for row, side in zip(rows, sides, strict=True):
        splits[side].append(row)
    return splits


def _pooled(roots: Roots) -> list[list[Puzzle]]:
    """Each root's rows. A user's group of one cannot be cut, so those are cut together."""
    pools: Roots = defaultdict(list)
    for root, rows in roots.items():
        pools[None if len(rows) == 1 and rows[0].group_is_root else root] += rows
    return list(pools.values())


def _by_root_number(root: str | None, rows: list[Puzzle], data: DataSettings, seed: int) -> Splits:
    """The `puzzle` and `few-shot` schemes. Puzzles from outside SMART-101 keep their source's splits."""
    if root is None or rows[0].group_is_root:
        names = [row.split for row in rows] if data.group_duplicates or root else migrations.first_split_names(rows)
        return _dealt(rows, list(map(source_side, names)))
    if root in TEST_ROOTS:
        shots = _draw_shots(root, rows, data.shots, seed) if data.scheme == "few-shot" else []
        return Splits(shots, [], rows[-TEST_ROWS:])
    if root in VAL_ROOTS:
        return Splits([], rows[: TRAIN_ROWS + VAL_ROWS][-VAL_ROWS:], [])
    return Splits(rows[:TRAIN_ROWS], [], [])


def _draw_shots(root: str, rows: list[Puzzle], shots: int, seed: int) -> list[Puzzle]:
    pool = rows[:-TEST_ROWS][:TRAIN_ROWS]
    if len(pool) < shots:
        raise InputError(f"few-shot: root {root} has {len(pool)} rows before its test rows, and data.shots is {shots}")
    return random.Random(f"{seed}/{root}").sample(pool, shots)


def _root_folds(roots: Roots, folds: int, fold: int) -> list[Splits]:
    """The held-out fold stands in for the test split, whose own roots are not used at all."""
    usable = {
        root: rows for root, rows in roots.items() if root and root not in TEST_ROOTS and not rows[0].group_is_root
    }
    if len(usable) < folds:
        advice = "" if usable else "; for other data than SMART-101, set data.scheme=group or instance"
        raise InputError(
            f"data.folds={folds}: the puzzles have only {len(usable)} roots that are no test roots{advice}"
        )
    # Roots are dealt out skill by skill, so that every fold has some of each.
    held = sorted(usable, key=lambda root: (usable[root][0].skill or "", int(root)))[fold::folds]
    return [
        Splits([], [], rows[-TEST_ROWS:]) if root in held else Splits(rows[:TRAIN_ROWS], [], [])
        for root, rows in usable.items()
    ]


def _group_sides(rows: Sequence[Puzzle], data: DataSettings) -> dict[str, int]:
    """The side of each group. They are ordered by a hash of their names, which neither row order nor a seed moves."""
    groups = sorted({row.group for row in rows}, key=lambda name: hashlib.sha256(ascii(name).encode()).digest())
    if not any(row.root or row.group != row.id for row in rows):
        raise InputError("the `group` scheme needs groups: add a Group column, or import with --field group=COLUMN")
    needed = data.folds or 2
    if len(groups) < needed:
        raise InputError(f"the `group` scheme needs {needed} groups here, and the puzzles have {len(groups)}")
    if data.folds:
        return {group: TEST if place % data.folds == data.fold else TRAIN for place, group in enumerate(groups)}
    test = max(1, round(0.15 * len(groups)))
    val = max(1, round(0.05 * len(groups))) if len(groups) > 2 else 0
    return dict(zip(groups, [TEST] * test + [VAL] * val + [TRAIN] * len(groups), strict=False))


def _versions(rows: list[Puzzle]) -> list[list[Puzzle]]:
    """Each row by itself, but that neighbouring versions of one imported problem are together."""
    runs = groupby(rows, lambda row: row.group if row.split and not row.root else object())
    return [list(versions) for _, versions in runs]


def _cut(sets: list[list[Puzzle]], keep_a_test: bool) -> Splits:
    """80%, 5% and 15% of the rows, with each cut moved on to the end of its set."""
    rows = [row for each in sets for row in each]
    ends = [0, *accumulate(map(len, sets))]
    last = ends[-2] if keep_a_test and len(sets) > 1 else len(rows)
    train_end, val_end = (min(last, next(end for end in ends if end >= len(rows) * cut // 100)) for cut in (80, 85))
    return Splits(rows[:train_end], rows[train_end:val_end], rows[val_end:])


def _instance_folds(sets_by_root: list[list[list[Puzzle]]], folds: int, fold: int) -> list[Splits]:
    """Each set goes to the fold with the fewest rows of its root, and among those with the fewest in all."""
    count = sum(map(len, sets_by_root))
    if count < folds:
        raise InputError(f"data.folds={folds}: there are only {count} different puzzles")
    parts = []
    in_all = Counter[int]()
    for sets in sets_by_root:
        part = Splits([], [], [])
        in_root = Counter[int]()
        for rows in sets:
            _, _, chosen = min((in_root[each], in_all[each], each) for each in range(folds))
            in_root[chosen] += len(rows)
            in_all[chosen] += len(rows)
            part[TEST if chosen == fold else TRAIN].extend(rows)
        parts.append(part)
    return parts


def _hold_out_median_answer(rows: list[Puzzle]) -> Splits:
    texts = [row.answer_text for row in rows if row.answer_text is not None]
    if len(texts) < len(rows):
        raise InputError("the `answer` scheme needs every puzzle's answer")
    # Whole numbers sort by value; anything else sorts after them, as text.
    values = [(0, int(text), "") if text.isdecimal() and len(text) <= 4000 else (1, 0, text) for text in texts]
    median = statistics.median_low(values)
    rest, _, test = _dealt(rows, [TEST if value == median else TRAIN for value in values])
    train_end = len(rest) - len(rest) * 5 // 100
    return Splits(rest[:train_end], rest[train_end:], test)
