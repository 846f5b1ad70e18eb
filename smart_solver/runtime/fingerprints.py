"""Hashes by which runs and predictions know their puzzles again."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from smart_solver.puzzle import Puzzle
from smart_solver.runtime.cache import digest
from smart_solver.runtime.picture_index import PictureKeys, file_digest, file_stamp


def facts_of(puzzle: Puzzle, keys: PictureKeys) -> list[Any]:
    """All that a model learns from or reads. It stays the same when the data moves."""
    path = puzzle.picture or puzzle.described
    picture = keys.get(path, b"").hex() if path else ""
    text = [puzzle.context, puzzle.question, puzzle.options, puzzle.answer, puzzle.answer_text, puzzle.rationale]
    return [puzzle.source, puzzle.id, puzzle.skill, *text, picture]


def text_hash(puzzle: Puzzle) -> str:
    """Of the text that a solver is shown. The answer is left out, so that a key can be added or corrected later."""
    return digest(json.dumps([puzzle.context, puzzle.question, *puzzle.options]).encode()).hex()


def picture_hashes(puzzles: Iterable[Puzzle], keys: PictureKeys) -> dict[Path | None, str]:
    """The hash of each picture that is there, blank ones too. One that is among the `keys` is not read."""
    paths = {puzzle.picture for puzzle in puzzles if puzzle.picture}
    return {path: (keys.get(path) or file_digest(path)).hex() for path in paths if path in keys or file_stamp(path)}


def content_hashes(puzzle: Puzzle, keys: PictureKeys) -> list[int]:
    """One for its content, and for an imported puzzle one for its problem, in any version."""
    puzzle = puzzle.as_given
    picture = keys.get(puzzle.picture, b"").hex() if puzzle.picture else ""
    if not keys and puzzle.picture and not puzzle.text_only:  # The job opens no picture, so its place must do.
        picture = str(puzzle.picture)
    # Where a picture was left out, the text alone does not tell one puzzle from another.
    is_whole = bool(puzzle.picture) or puzzle.text_only or not puzzle.split
    facts: list[list[Any]] = [[puzzle.context, puzzle.question, puzzle.options, picture]] if is_whole else []
    if puzzle.split and not puzzle.root and puzzle.source != "table":  # Tables from anywhere share that source.
        facts.append([puzzle.source, puzzle.group, puzzle.question if puzzle.group == puzzle.id else ""])
    return [int.from_bytes(digest(json.dumps(each).encode())[:8]) for each in facts]


def split_hashes(name: str, puzzles: Iterable[Puzzle], keys: PictureKeys) -> dict[str, str]:
    """A hash of a split's puzzles and one of its pictures, so that a message can name which changed."""
    texts = hashlib.sha256()
    pictures = hashlib.sha256()
    for puzzle in puzzles:
        *text, picture = facts_of(puzzle.as_given, keys)
        texts.update(json.dumps(text).encode())
        pictures.update(f"{picture},".encode())
    return {f"{name} puzzles": texts.hexdigest(), f"{name} pictures": pictures.hexdigest()}
