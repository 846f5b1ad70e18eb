"""The captions and SAM tokens of a job's puzzles: computed once, then read from the cache."""

import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice, zip_longest
from pathlib import Path

import torch
from torch import Tensor

from smart_solver.cache import Store
from smart_solver.config import Settings
from smart_solver.data.splits import by_root
from smart_solver.errors import InputError
from smart_solver.machine import Machine
from smart_solver.perception.captions import Caption, caption_recipe, open_chat, write_captions
from smart_solver.perception.pixels import from_bytes, to_bytes
from smart_solver.perception.sam import SamEncoder, sam_recipe, sam_width
from smart_solver.picture_index import PictureKeys
from smart_solver.progress import progress_bar
from smart_solver.puzzle import Puzzle

log = logging.getLogger(__name__)


class Percepts:
    """`captions.limit` applies to each of `splits` by itself. A blank picture has no key, and costs nothing."""

    def __init__(self, settings: Settings, machine: Machine, keys: PictureKeys, *splits: Sequence[Puzzle]) -> None:
        self.settings, self.machine, self.keys = settings, machine, keys
        self.captions: Store | None = None
        self.sam: Store | None = None
        self._pictures = self.distinct(puzzle for split in splits for puzzle in split)
        self._captioned: dict[bytes, Path] = {}
        if settings.captions.enabled:
            self.captions = Store(settings.cache.dir, "captions", caption_recipe(settings, machine))
            limit = settings.captions.limit
            chosen = (puzzle for split in splits for puzzle in self._spread(split, limit))
            self._captioned = self.distinct(chosen) if limit else self._pictures
        if settings.sam.enabled:
            self.sam = Store(settings.cache.dir, "sam", sam_recipe(settings, machine))

    @cached_property
    def sam_width(self) -> int | None:
        return sam_width(self.settings.sam.model) if self.sam else None

    def key(self, puzzle: Puzzle) -> bytes | None:
        return self.keys.get(puzzle.picture) if puzzle.picture else None

    def distinct(self, puzzles: Iterable[Puzzle]) -> dict[bytes, Path]:
        """One path for each picture's content."""
        return {key: puzzle.picture for puzzle in puzzles if puzzle.picture and (key := self.key(puzzle))}

    def fill_captions(self) -> None:
        if self.captions is None:
            return
        if len(self._captioned) < len(self._pictures):
            counts = (len(self._captioned), len(self._pictures))
            log.info("Only %d of the %d pictures get a caption (captions.limit).", *counts)
        batch_size = 1 if self.settings.captions.server.url else self.settings.captions.batch_size
        fill(self.captions, self._captioned, "Captions", self._write_captions, batch_size)

    def fill_sam(self) -> None:
        if self.sam is not None:
            fill(self.sam, self._pictures, "SAM tokens", self._encode_sam, self.settings.sam.batch_size)

    def require_captions(self, command: str) -> None:
        if self.captions is not None and (missing := sum(key not in self.captions for key in self._captioned)):
            raise InputError(
                f"{missing:,} of {len(self._captioned):,} pictures have no caption yet. Run this first:\n  {command}\n"
                "or set captions.enabled=false, or captions.limit=N."
            )

    def read_captions(self, puzzles: Sequence[Puzzle]) -> list[Caption | None]:
        keys = [key if key in self._captioned else None for key in map(self.key, puzzles)]
        stored = iter(self.captions.read([key for key in keys if key]) if self.captions else ())
        return [Caption.from_bytes(next(stored)) if key else None for key in keys]

    def read_sam(self, puzzles: Sequence[Puzzle]) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """fp16 tokens [batch, tokens, width], and their mask [batch, tokens], which is 0 for a blank picture."""
        keys = [self.key(puzzle) for puzzle in puzzles]
        if self.sam is None or self.sam_width is None:
            return None, None
        tokens = torch.zeros(len(keys), self.settings.sam.grid**2, self.sam_width, dtype=torch.float16)
        mask = torch.zeros(tokens.shape[:2], dtype=torch.long)
        rows = [row for row, key in enumerate(keys) if key]
        for row, stored in zip(rows, self.sam.read([key for key in keys if key]), strict=True):
            tokens[row], mask[row] = from_bytes(stored, torch.float16, self.sam_width), 1
        return tokens, mask

    def _spread(self, puzzles: Sequence[Puzzle], limit: int | None) -> Iterator[Puzzle]:
        """The first `limit` puzzles with a picture, taken from each root in turn."""
        rounds = zip_longest(*by_root(puzzle for puzzle in puzzles if self.key(puzzle)).values())
        return islice((puzzle for each in rounds for puzzle in each if puzzle), limit)

    def _write_captions(self, pictures: Sequence[Path]) -> Iterator[bytes]:
        return _counted(write_captions(pictures, self.settings, open_chat(self.settings.captions, self.machine)))

    def _encode_sam(self, pictures: Sequence[Path]) -> Iterator[bytes]:
        return map(to_bytes, SamEncoder(self.settings, self.machine).encode(pictures))


def _counted(captions: Iterable[Caption]) -> Iterator[bytes]:
    total = cut = empty = 0
    for caption in captions:
        total, cut, empty = total + 1, cut + caption.cut, empty + (not caption.text)
        yield caption.to_bytes()
    log.info("Of %d new captions, %d stop at the token limit and %d are empty.", total, cut, empty)


def fill(
    store: Store,
    pictures: dict[bytes, Path],
    title: str,
    compute: Callable[[Sequence[Path]], Iterable[bytes]],
    batch_size: int,
) -> None:
    """Computes the values that `store` lacks. With none lacking, `compute` is not called and loads no model."""
    missing = {key: path for key, path in pictures.items() if key not in store}
    if not missing:
        return
    values = compute(list(missing.values()))  # Loads the model, which the bar's time left should not count.
    with store.writer() as add, progress_bar(title, len(missing), "pictures") as bar:
        # A batch's values arrive at once. Taken singly, the first would be timed, and saved, without the others.
        entries = zip(missing, values, strict=True)
        while batch := dict(islice(entries, batch_size)):
            add(batch)
            bar.update(len(batch))
    del values, entries  # The next stage's model needs the room.
    gc.collect()
    torch.cuda.empty_cache()
