"""Puzzles that have the same picture and question, and so must not fall on both sides of a split."""

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from smart_solver.puzzle import Puzzle
from smart_solver.runtime.files import is_file
from smart_solver.runtime.picture_index import file_digest

log = logging.getLogger(__name__)


def duplicate_sets(puzzles: Sequence[Puzzle]) -> list[list[Puzzle]]:
    """Each puzzle with its duplicates and the other versions of its problem, in order of first appearance."""
    first = list(range(len(puzzles)))  # A union-find forest: a duplicate can join two problems.

    def find(index: int) -> int:
        while first[index] != index:
            first[index] = first[first[index]]
            index = first[index]
        return index

    seen: dict[Hashable, int] = {}
    for index, (puzzle, key) in enumerate(zip(puzzles, _content_keys(puzzles), strict=True)):
        for shared in [key, puzzle.group] if puzzle.split and not puzzle.root else [key]:
            earlier, later = sorted((find(seen.setdefault(shared, index)), find(index)))
            first[later] = earlier
    sets = defaultdict(list)
    for index, puzzle in enumerate(puzzles):
        sets[find(index)].append(puzzle)
    return list(sets.values())


def without_repeats(puzzles: list[Puzzle], held_out: list[Puzzle], name: str, any_question: bool) -> list[Puzzle]:
    """Those of `puzzles` that repeat no held-out one, or with `any_question`, not even its picture."""
    sides = (puzzles, held_out)
    if any_question:
        suspects, others = ([replace(p, context="", question="") for p in side if p.picture] for side in sides)
    else:
        shared = set(map(_question, puzzles)) & set(map(_question, held_out))
        suspects, others = ([p for p in side if _question(p) in shared] for side in sides)
    keys = _content_keys(suspects + others)
    held = set(keys[len(suspects) :])
    repeats = {puzzle.id for puzzle, key in zip(suspects, keys, strict=False) if key in held}
    if repeats:
        what = "picture" if any_question else "picture and question"
        log.info("%d %s puzzles have a held-out one's %s, and are left out.", len(repeats), name, what)
    return [puzzle for puzzle in puzzles if puzzle.id not in repeats]


def _content_keys(puzzles: Sequence[Puzzle]) -> list[Hashable]:
    """Equal for duplicates. A picture is read only if another file with the same question has the same size."""
    sizes = {picture: _size(picture) for picture in {puzzle.picture for puzzle in puzzles} if picture}
    asked = {(_question(puzzle), puzzle.picture) for puzzle in puzzles if puzzle.picture}
    files = Counter((question, sizes[picture]) for question, picture in asked)
    to_read = {picture for question, picture in asked if sizes[picture] and files[question, sizes[picture]] > 1}
    digests = {picture: file_digest(picture) for picture in to_read}

    def shown(puzzle: Puzzle) -> Hashable:
        if puzzle.picture:
            return digests.get(puzzle.picture, puzzle.picture)
        # With no picture the options make the puzzle. Where it was left out, the text cannot tell two apart.
        return frozenset(puzzle.options) if puzzle.text_only else (puzzle.source, puzzle.id)

    return [(_question(puzzle), shown(puzzle)) for puzzle in puzzles]


def _question(puzzle: Puzzle) -> str:
    return " ".join(f"{puzzle.context} {puzzle.question}".lower().split())


def _size(picture: Path) -> int:
    """0 for a missing picture, which whoever opens it will name."""
    return picture.stat().st_size if is_file(picture) else 0
