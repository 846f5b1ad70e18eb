"""A run's puzzles: its own splits, and what the extra folders add to the training one."""

import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from smart_solver.config import DataSettings, ExtraSettings
from smart_solver.data.duplicates import without_repeats
from smart_solver.data.experiments import redrawn, training_pools, wants_redraw
from smart_solver.data.sources import read_puzzles
from smart_solver.data.splits import TRAIN, Splits, source_side, split
from smart_solver.errors import InputError
from smart_solver.puzzle import Puzzle
from smart_solver.runtime.files import user_path

log = logging.getLogger(__name__)

NOT_REDRAWN = "{:,} of its {:,} puzzles keep theirs, as those are labels or their root has too few answers."


def mix(data: DataSettings, seed: int, open_ended: bool = True) -> tuple[Splits, list[Puzzle], list[dict[str, Any]]]:
    """The splits, the extra puzzles to train on, and those that were removed as near-duplicates of held-out ones.

    Each entry of `data.extra` is given its full path and the names of its splits, for the run to record.
    Without `open_ended`, extra puzzles that have no options are left out.
    """
    puzzles = read_puzzles(data.path or "")
    splits = split(puzzles, data, seed)
    whole = split(puzzles, replace(data, per_root=None), seed) if data.extra and data.per_root else splits
    held_out = whole.val + whole.test
    extra = []
    removed: list[dict[str, Any]] = []
    for entry in data.extra:
        rows = _labelled(entry, open_ended)
        leaks = {}
        if data.remove_leaks:
            from smart_solver.data.leaks import find_leaks

            leaks = {leak.id: asdict(leak) for leak in find_leaks(rows, held_out)}
            rows = [row for row in rows if row.id not in leaks]
            if data.group_duplicates:  # A question can be too short to be found by its words.
                rows = without_repeats(rows, held_out, "extra", any_question=False)
        if data.unseen_pictures:
            rows = without_repeats(rows, held_out, "extra", any_question=True)
        chosen = _draw(rows, entry, seed)
        log.info("Extra: %d puzzles from %s (splits: %s).", len(chosen), entry.path, ", ".join(entry.splits or ()))
        for leak in leaks.values():
            log.info("  Removed %(source)s %(id)s, a near-duplicate of %(twin)s (similarity %(similarity).2f).", leak)
        if not chosen:
            cause = "its weight is too small" if rows else "all are near-duplicates of held-out puzzles"
            raise InputError(f"data.extra: {entry.path} yields no puzzle: {cause}")
        extra += chosen
        removed += leaks.values()
    return Splits(**redraw_splits(splits._asdict(), puzzles, data, seed)), extra, removed


def redraw_splits(
    splits: Mapping[str, list[Puzzle]], puzzles: Sequence[Puzzle], data: DataSettings, seed: int
) -> dict[str, list[Puzzle]]:
    """Splits by name, which are from the data's `puzzles`, with the wrong options that `data.redraw` asks for."""
    found = dict(splits)
    wanted = [name for name, own in splits.items() if own and wants_redraw(own[0], name, data)]
    if "options" not in data.show:  # Only an answer is mapped to the options, and training gives none.
        wanted = [name for name in wanted if name != "train"]
    pools = training_pools(puzzles, data, seed) if wanted else {}
    for name in wanted:
        found[name] = redrawn(splits[name], pools, seed)
        if kept := sum(not puzzle.changes for puzzle in found[name]):
            log.info("Wrong options are redrawn in %s; %s", name, NOT_REDRAWN.format(kept, len(found[name])))
        else:
            log.info("Wrong options are redrawn in %s, for all its puzzles.", name)
    return found


def _labelled(entry: ExtraSettings, open_ended: bool) -> list[Puzzle]:
    rows = [puzzle for puzzle in _in_splits(entry) if puzzle.answer_text is not None]
    if not rows:
        raise InputError(f"data.extra: {entry.path} yields no puzzle: none in those splits has an answer")
    usable = [row for row in rows if open_ended or row.options]
    if not usable:
        raise InputError(f"data.extra: {entry.path} yields no puzzle: all are open questions, and this needs options")
    if count := len(rows) - len(usable):
        log.info("Extra: %d open questions of %s are left out, as this solver needs options.", count, entry.path)
    entry.path = str(user_path(entry.path).resolve())
    return usable


def _in_splits(entry: ExtraSettings) -> list[Puzzle]:
    """By default the training split, or everything where there is none."""
    puzzles = read_puzzles(entry.path)
    names = [puzzle.split.lower() for puzzle in puzzles]
    if not any(names):  # SMART-101 has splits too, though its puzzles do not name them.
        official = split(puzzles, DataSettings())
        if official.train and official.val + official.test:
            name_of = {row.id: name for name, rows in official._asdict().items() for row in rows}
            names = [name_of.get(puzzle.id, "") for puzzle in puzzles]
    known = list(filter(None, dict.fromkeys(names)))
    if entry.splits is None:
        entry.splits = [name for name in known if source_side(name) == TRAIN] or ["all"]
    wanted = {name.lower() for name in entry.splits}
    if unknown := wanted - {*names, "all"}:
        has = ", ".join(known) or "none"
        raise InputError(f"data.extra: {entry.path} has no split called {min(unknown)!r}; it has {has}")
    return [puzzle for puzzle, name in zip(puzzles, names, strict=True) if name in wanted or "all" in wanted]


def _draw(rows: Sequence[Puzzle], entry: ExtraSettings, seed: int) -> list[Puzzle]:
    """`cap` of the rows, each `weight` times on average."""
    shuffled = random.Random(f"{seed}/extra").sample(list(rows), len(rows))[: entry.cap]
    return [shuffled[number % len(shuffled)] for number in range(round(entry.weight * len(shuffled)))]
