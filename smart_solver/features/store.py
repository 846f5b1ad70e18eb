"""The captions and SAM tokens of a job's puzzles: computed once, then read from the cache."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path

from smart_solver.chat.conversation import LazyPicture, Message
from smart_solver.config import Settings
from smart_solver.data.splits import by_root
from smart_solver.errors import InputError
from smart_solver.features.captions import Caption, Captions
from smart_solver.features.filling import Feature, fill_together
from smart_solver.features.sam import Sam, SamTokens
from smart_solver.puzzle import Prediction, Puzzle
from smart_solver.runtime.machine import Machine
from smart_solver.runtime.picture_index import PictureKeys
from smart_solver.runtime.pictures import prepare_picture


class FeatureStore:
    """A blank picture has no key, and costs nothing. Each model is freed after its work, unless `keeps_models`."""

    def __init__(self, settings: Settings, machine: Machine, keeps_models: bool = False) -> None:
        self._settings, self.keeps_models = settings, keeps_models
        self.keys: PictureKeys = {}
        self.pictures: dict[bytes, Path] = {}
        self.training_size = 0
        """The puzzles that the whole job trains on, over all epochs, if that is more than the solver is given."""
        self.member_answers: dict[Puzzle, dict[int, Prediction]] = defaultdict(dict)
        """What each of the solver's `member_runs` says of a puzzle, by its number."""
        self.captions = Captions(settings, machine) if settings.captions.enabled else None
        self.sam = SamTokens(settings, machine) if settings.sam.enabled else None

    def __iter__(self) -> Iterator[Feature]:
        return (feature for feature in (self.captions, self.sam) if feature)

    def use(self, keys: PictureKeys, *splits: Sequence[Puzzle]) -> None:
        """Sets the puzzles to work on. `captions.limit` applies to each of `splits` by itself."""
        self.keys = keys
        self.pictures = self._to_describe(puzzle for split in splits for puzzle in split)
        for feature in self:
            feature.wanted = self.pictures
        if self.sam and "picture" not in self._settings.data.show:  # A trained model still needs SAM's width.
            self.sam.wanted = {}
        limit = self._settings.captions.limit
        if self.captions and limit:
            self.captions.wanted = self._to_describe(each for split in splits for each in self._spread(split, limit))

    def key(self, puzzle: Puzzle | None) -> bytes | None:
        """The hash of its picture's content."""
        return self.keys.get(puzzle.picture) if puzzle and puzzle.picture else None

    def picture(self, puzzle: Puzzle, size: int) -> LazyPicture:
        return partial(prepare_picture, puzzle.picture, size, self._settings.data.crop)

    def distinct(self, puzzles: Iterable[Puzzle], size: int) -> dict[bytes, LazyPicture]:
        """Each picture once, by its key."""
        return {key: self.picture(puzzle, size) for puzzle in puzzles if (key := self.key(puzzle))}

    def caption_key(self, puzzle: Puzzle | None) -> bytes | None:
        """The hash of the picture that its caption describes, which may itself be withheld."""
        return self.keys.get(puzzle.described) if puzzle and puzzle.described else self.key(puzzle)

    def shown(self, text: str, puzzle: Puzzle, size: int) -> Message:
        """For a chat model: the text with the puzzle's picture, unless that is blank or the puzzle is text-only."""
        key = self.key(puzzle)
        if puzzle.text_only or not key:
            return Message("user", text)
        return Message("user", text, self.picture(puzzle, size), key.hex())

    def fill(self) -> None:
        """Computes what the cache lacks, each rank its shard."""
        for feature in self:
            ranks = feature.ranks
            try:
                fill_together(ranks, feature.cache, feature.wanted, feature.title, feature.compute, feature.failure)
            finally:
                if not self.keeps_models:
                    feature.unload()
            ranks.barrier()  # An engine has left the GPUs before any rank loads the next model.

    def unload(self) -> None:
        """Frees the models that compute features."""
        for feature in self:
            feature.unload()

    def require_captions(self, command: str) -> None:
        """Raises InputError unless each picture has been tried. Those that failed are not asked for again."""
        if not self.captions:
            return
        self.captions.wanted = {
            key: path for key, path in self.captions.wanted.items() if not self.captions.failure(key)
        }
        if missing := self.captions.missing:
            raise InputError(
                f"{len(missing):,} of {len(self.captions.wanted):,} pictures have no caption yet. Run this first:\n"
                f"  {command}\nor set captions.enabled=false, or captions.limit=N. "
                f"{self.captions.precision_advice()}".strip()
            )

    def read_captions(self, puzzles: Sequence[Puzzle | None]) -> list[Caption | None]:
        """None where a puzzle has none, and for None."""
        return self.captions.read(list(map(self.caption_key, puzzles))) if self.captions else [None] * len(puzzles)

    def with_failures(self, prediction: Prediction, puzzle: Puzzle) -> Prediction:
        """The prediction, whose trace counts a caption that failed as a failed reply."""
        key = self.caption_key(puzzle)
        cause = self.captions.failure(key) if self.captions and key in self.captions.wanted else None
        if not cause:
            return prediction
        failures = [*prediction.trace.get("failures", ()), f"caption: {cause}"]
        return replace(prediction, trace={**prediction.trace, "replies_failed": len(failures), "failures": failures})

    def read_sam(self, puzzles: Sequence[Puzzle | None]) -> Sam | None:
        """The mask is 0 for a blank picture, and for None."""
        return self.sam.read(list(map(self.key, puzzles))) if self.sam else None

    def _to_describe(self, puzzles: Iterable[Puzzle]) -> dict[bytes, Path]:
        paths = (puzzle.picture or puzzle.described for puzzle in puzzles)
        return {self.keys[path]: path for path in paths if path in self.keys}

    def _spread(self, puzzles: Sequence[Puzzle], limit: int) -> Iterator[Puzzle]:
        """The first `limit` puzzles with a picture, taken from each root in turn."""
        rounds = zip_longest(*by_root(puzzle for puzzle in puzzles if self.caption_key(puzzle)).values())
        return islice((puzzle for each in rounds for puzzle in each if puzzle), limit)
