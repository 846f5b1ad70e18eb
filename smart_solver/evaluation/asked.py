"""The record by which predictions know their puzzles: a fingerprint of each, and how they were chosen."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from smart_solver.config import DataSettings, Scheme
from smart_solver.data.sources import select_split
from smart_solver.errors import InputError
from smart_solver.evaluation.changed import is_blind
from smart_solver.evaluation.pairing import name_of, some
from smart_solver.puzzle import Prediction, Puzzle
from smart_solver.runtime.fingerprints import picture_hashes, text_hash
from smart_solver.runtime.picture_index import PictureKeys, indexed_keys

log = logging.getLogger(__name__)

Count = Annotated[int, msgspec.Meta(ge=1)]
DIGITS = 16
"""Of each hash, in hexadecimal."""


class Selection(msgspec.Struct, frozen=True, kw_only=True):
    """How puzzles are chosen from the data: a split's name, and the settings that make the splits."""

    split: str | None = None
    scheme: Scheme = "puzzle"
    group_duplicates: bool = True
    shots: Count = 100
    seed: int = 0
    roots: list[Any] | None = None
    per_root: Count | None = None
    folds: Count | None = None
    fold: Annotated[int, msgspec.Meta(ge=0)] = 0

    @classmethod
    def of(cls, data: DataSettings, seed: int, split: str | None = "test") -> "Selection":
        """The selection that a run's settings make."""
        return cls(split=split, seed=seed, **{name: getattr(data, name) for name in _DATA_FIELDS})

    @property
    def data(self) -> DataSettings:
        """The settings that `splits.split` takes."""
        return DataSettings(**{name: getattr(self, name) for name in _DATA_FIELDS})

    def but(self, **changes: Any) -> "Selection":
        """A copy with these fields changed."""
        return msgspec.structs.replace(self, **changes)

    def choose(self, puzzles: list[Puzzle], path: str | Path) -> list[Puzzle]:
        """The chosen ones of the `puzzles`, which were read from `path`."""
        return select_split(puzzles, path, self.split, self.data, self.seed)

    def named(self, chosen: Sequence[Puzzle], puzzles: Sequence[Puzzle]) -> "Selection":
        """With the name of the split that was taken by default."""
        return self.but(split=(self.split or ("all" if len(chosen) == len(puzzles) else "test")).lower())

    def describe(self) -> str:
        """In words, such as `test, by the instance scheme`."""
        fold = f", fold {self.fold + 1} of {self.folds}" if self.folds else ""
        return "all" if self.split == "all" else f"{self.split or 'test'}, by the {self.scheme} scheme{fold}"


_DATA_FIELDS = [name for name in Selection.__struct_fields__ if name not in ("split", "seed")]


def with_record(
    predictions: Sequence[Prediction], puzzles: Sequence[Puzzle], selection: Selection | None, keys: PictureKeys
) -> list[Prediction]:
    """The predictions, each with the fingerprint of its puzzle as the data has it, and the record of all of them."""
    puzzles = [puzzle.as_given for puzzle in puzzles]
    seen = (puzzle for puzzle, prediction in zip(puzzles, predictions, strict=True) if not is_blind(prediction))
    pictures = picture_hashes(seen, keys)
    asked = None
    if selection:
        chosen_by = {name: value for name, value in msgspec.structs.asdict(selection).items() if value is not None}
        asked = {"puzzles": len(puzzles), "digest": _digest(puzzles), **chosen_by}
    return [
        replace(prediction, fingerprint=_fingerprint(puzzle, pictures), asked=asked)
        for prediction, puzzle in zip(predictions, puzzles, strict=True)
    ]


def selection_of(predictions: Iterable[Prediction]) -> Selection | None:
    """How the puzzles were chosen, if the predictions say."""
    return next((_selection(prediction.asked) for prediction in predictions if prediction.asked), None)


def require_unchanged(
    found: Sequence[tuple[Puzzle | None, Prediction]], path: str | Path, cache_dir: str | Path
) -> None:
    """Refuses predictions whose fingerprints are not those of the puzzles that their ids name in `path`."""
    recorded = [(puzzle, prediction) for puzzle, prediction in found if prediction.fingerprint]
    seen = [puzzle for puzzle, each in recorded if puzzle and not is_blind(each)]
    pictures = picture_hashes(seen, indexed_keys(seen, cache_dir))
    faults = defaultdict(list)
    unchecked = 0
    for puzzle, prediction in recorded:
        text, _, picture = prediction.fingerprint.partition("-")
        if not puzzle:
            faults["are not in it"].append(name_of(prediction))
        elif text != text_hash(puzzle)[:DIGITS]:
            faults["have another question or other options"].append(name_of(prediction))
        elif is_blind(prediction) or (puzzle.text_only and not (picture and puzzle.picture in pictures)):
            continue  # A picture that tells the solver nothing need not be there, then or now.
        elif picture and puzzle.picture not in pictures:
            unchecked += 1
        elif picture != pictures.get(puzzle.picture, "")[:DIGITS]:
            faults["have another picture"].append(name_of(prediction))
    if faults:
        problems = [f"{len(names):,} of {len(recorded):,} {fault}: {some(names)}" for fault, names in faults.items()]
        raise InputError(f"these answers are to other puzzles than those in {path or 'the data'}", *problems)
    if unchecked and path:
        warn_of_absent_pictures(unchecked, path)


def warn_of_absent_pictures(count: int, path: str | Path) -> None:
    """Scores need no pictures, so a copy of the data without them will do."""
    log.warning("%s lacks the pictures of %d puzzles, so only their text was checked.", path, count)


def asked_puzzles(
    found: Sequence[tuple[Puzzle | None, Prediction]], puzzles: list[Puzzle], path: str | Path
) -> list[Puzzle]:
    """All that were asked, with those whose lines are gone: dropping wrong answers must not raise a score."""
    asked = {puzzle.id: puzzle for puzzle, _ in found if puzzle}
    records = {}
    lines = defaultdict(set)
    for _, prediction in found:
        if prediction.asked:
            digest = str(prediction.asked.get("digest"))
            records[digest] = prediction.asked
            lines[digest].add(prediction.id)
    for digest, record in records.items():
        if len(lines[digest]) == record.get("puzzles"):
            continue
        whole = _selection(record).choose(puzzles, path)
        if _digest(whole) != digest:  # A solver that needs options is asked only the puzzles that have some.
            whole = [puzzle for puzzle in whole if puzzle.options]
        if _digest(whole) != digest:
            raise InputError(
                f"some of the answers' lines are gone, and {path} does not give the puzzles that were asked"
            )
        asked |= {puzzle.id: puzzle for puzzle in whole}
    return list(asked.values())


def _selection(record: Mapping[str, Any]) -> Selection:
    try:
        return msgspec.convert(record, Selection)
    except msgspec.ValidationError as error:
        raise InputError(f'the answers\' "asked" record is damaged: {error}') from error


def _fingerprint(puzzle: Puzzle, pictures: Mapping[Path | None, str]) -> str:
    text = text_hash(puzzle)[:DIGITS]
    picture = pictures.get(puzzle.picture)
    return f"{text}-{picture[:DIGITS]}" if picture else text


def _digest(puzzles: Iterable[Puzzle]) -> str:
    names = sorted(f"{puzzle.id!a} {text_hash(puzzle)}" for puzzle in puzzles)
    return hashlib.sha256("\n".join(names).encode()).hexdigest()[:DIGITS]
