"""The stream of batches that one model trains on."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from smart_solver.prefetch import ahead, chunks
from smart_solver.prompts import Example
from smart_solver.puzzle import Expert, Puzzle
from smart_solver.solvers.experts import Experts, Sam, by_length

WINDOW_BATCHES = 16
"""Sorting by length within this many shuffled batches saves padding. A full sort would fill a batch with one root."""


@dataclass(frozen=True)
class Batch:
    """`pictures` holds what `VitTokens.load` gave for each example."""

    examples: list[Example]
    pictures: list[Tensor]
    sam: Sam


class Batches:
    """All the epochs as one stream, whose order depends on the seed alone."""

    def __init__(self, experts: Experts, name: Expert, puzzles: Sequence[Puzzle], epochs: int = 1) -> None:
        self._experts, self._name, self._puzzles, self._epochs = experts, name, puzzles, epochs
        self._size = experts.settings.train.batch_size
        self.per_epoch = math.ceil(len(puzzles) / self._size)

    def __len__(self) -> int:
        return self._epochs * self.per_epoch

    def __iter__(self) -> Iterator[Batch]:
        return ahead(self._load, self.grouped())

    def grouped(self) -> Iterator[list[Example]]:
        for epoch in range(self._epochs):
            order, rng = list(self._puzzles), random.Random(f"{self._experts.settings.seed}/{self._name}/{epoch}")
            rng.shuffle(order)
            windows = chunks(order, WINDOW_BATCHES * self._size)
            for examples in ahead(partial(self._experts.examples, name=self._name), windows, threads=1):
                batches = by_length(examples, self._size)
                rng.shuffle(batches)
                yield from ([examples[position] for position in batch] for batch in batches)

    def _load(self, examples: list[Example]) -> Batch:
        puzzles = [example.puzzle for example in examples]
        pictures = [self._experts.vit_tokens.load(puzzle) for puzzle in puzzles]
        return Batch(examples, pictures, self._experts.percepts.read_sam(puzzles))
