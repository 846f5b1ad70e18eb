"""The stream of steps that one model trains on.

What a step holds depends on the seed and the global batch alone, not on the ranks, the batch size or a restart.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from smart_solver.config import Settings
from smart_solver.data.experiments import draw_options
from smart_solver.puzzle import Detail, Puzzle
from smart_solver.runtime.memory import AdaptiveBatchSize
from smart_solver.runtime.prefetch import chunks, prefetch_map
from smart_solver.runtime.ranks import Ranks
from smart_solver.training.learner import Learner

WINDOW_STEPS = 16
"""Sorting by length within this many shuffled steps saves padding. A full sort would fill a step with one root."""


@dataclass(frozen=True)
class Step:
    """This rank's `examples` of a step's `puzzles`, loaded in batches of `batch_size`.

    Each of `groups` is one backward pass. A rank has none if the step is too small to reach it.
    """

    puzzles: int
    examples: Sequence[Any]
    batch_size: int
    groups: list[list[Any]]


class Steps:
    """All the epochs as one stream, from step `start`. For validation: one epoch, with every caption."""

    def __init__(
        self,
        learner: Learner[Any, Any],
        puzzles: Sequence[Puzzle],
        settings: Settings,
        ranks: Ranks,
        batches: AdaptiveBatchSize,
        validates: bool = False,
    ) -> None:
        self._learner, self._puzzles, self._seed, self._ranks = learner, puzzles, settings.seed, ranks
        self._epochs = 1 if validates else settings.train.epochs
        self._drop_rate = 0.0 if validates else settings.train.drop_rate
        self.batches = batches
        self.size = global_batch_size(settings, ranks)
        self.per_epoch = math.ceil(len(puzzles) / self.size)
        self.start, self._validates = 0, validates

    def __len__(self) -> int:
        return self._epochs * self.per_epoch

    def __iter__(self) -> Iterator[Step]:
        return prefetch_map(self._load_shard, self.grouped())

    def puzzles_before(self, step: int) -> int:
        """How many the steps before this one hold."""
        epochs, within = divmod(step, self.per_epoch)
        return epochs * len(self._puzzles) + within * self.size

    def grouped(self) -> Iterator[Sequence[Any]]:
        """Each step's examples, over all ranks."""
        first_epoch, within = divmod(self.start, self.per_epoch)
        first_window, done = divmod(within, WINDOW_STEPS)
        windows = (window for epoch in range(first_epoch, self._epochs) for window in self._windows(epoch))
        grouped = prefetch_map(self._group, islice(windows, first_window, None), threads=1)
        return islice((step for steps in grouped for step in steps), done, None)

    def load(self, examples: Sequence[Any], batch_size: int) -> list[list[Any]]:
        """The groups of these examples, each as loaded batches."""
        groups = chunks(examples, self._learner.group_size or batch_size)
        return [[self._learner.load(batch) for batch in chunks(group, batch_size)] for group in groups]

    def groups_of(self, step: Step, batch_size: int) -> list[list[Any]]:
        """The step's groups, loaded again if the batch size has fallen since."""
        is_current = min(step.batch_size, len(step.examples)) <= batch_size
        return step.groups if is_current else self.load(step.examples, batch_size)

    def _windows(self, epoch: int) -> list[tuple[Sequence[Puzzle], float]]:
        """Each with a seed of its own, so that a resumed run need not work through the earlier ones."""
        order = list(self._puzzles)
        rng = random.Random(f"{self._seed}/{self._learner.name}/{epoch}")
        rng.shuffle(order)
        return [(window, rng.random()) for window in chunks(order, WINDOW_STEPS * self.size)]

    def _group(self, window: tuple[Sequence[Puzzle], float]) -> list[Sequence[Any]]:
        puzzles, seed = window
        rng = random.Random(seed)
        if not self._validates:  # Redrawn options are new in each epoch, unless a rationale may speak of them.
            puzzles = [
                draw_options(p, p.answer_pool, seed) if p.answer_pool and not p.rationale_cites_options else p
                for p in puzzles
            ]
        probabilities = (self._drop_rate / 2, self._drop_rate / 2, 1 - self._drop_rate)
        examples = self._learner.examples(puzzles, rng.choices(list(Detail), probabilities, k=len(puzzles)))
        steps = chunks(sorted(examples, key=lambda example: self._learner.lengths(example)[0]), self.size)
        rng.shuffle(steps)
        return steps

    def _load_shard(self, examples: Sequence[Any]) -> Step:
        """Groups are dealt out whole, so that what a puzzle is compared with does not depend on the ranks."""
        groups = self._ranks.shard(chunks(examples, self._learner.group_size or 1))
        size = self.batches.size
        own = [example for group in groups for example in group]
        return Step(len(examples), own, size, self.load(own, size))


def global_batch_size(settings: Settings, ranks: Ranks) -> int:
    """The puzzles of one step."""
    return settings.train.global_batch_size or settings.train.batch_size * ranks.size
