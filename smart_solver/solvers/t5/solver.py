"""What both T5 solvers do around their models: the limit on a puzzle's length, and the frozen ViT's tokens."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor

from smart_solver.features.vit import VitTokens
from smart_solver.puzzle import Detail, Puzzle
from smart_solver.runtime.memory import AdaptiveBatchSize
from smart_solver.runtime.prefetch import chunks, prefetch_map
from smart_solver.solvers.base import Answers, Solver
from smart_solver.solvers.t5.prompts import Prompter
from smart_solver.solvers.t5.settings import T5Settings

WINDOW_BATCHES = 16
"""Puzzles are sorted by length within this many batches, whose ViT tokens are in memory together."""


class T5Solver[Config: T5Settings](Solver[Config]):
    """`load` sets `vit`, if the solver has one."""

    vit: VitTokens | None = None

    @property
    @abstractmethod
    def prompter(self) -> Prompter:
        """It loads only tokenizers."""

    @abstractmethod
    def predict_window(self, puzzles: Sequence[Puzzle], pictures: Sequence[Tensor], detail: Detail) -> Answers:
        """`pictures` holds each puzzle's ViT tokens [tokens, width], or is empty if there is no ViT."""

    @cached_property
    def batches(self) -> AdaptiveBatchSize:
        return AdaptiveBatchSize(
            self.config.batch_size, "lower solver.prompt_tokens, or choose a smaller or quantised model"
        )

    def check(self, puzzles: Sequence[Puzzle]) -> None:
        self.prompter.check(puzzles)

    @torch.no_grad()
    def predict(self, puzzles: Sequence[Puzzle], detail: Detail) -> Answers:
        size = WINDOW_BATCHES * self.config.batch_size
        with self.machine.reusing_memory():
            for number, (window, pictures) in enumerate(self._windows(puzzles, size)):
                for position, prediction in self.predict_window(window, pictures, detail):
                    yield number * size + position, prediction

    def _windows(self, puzzles: Sequence[Puzzle], size: int) -> Iterator[tuple[Sequence[Puzzle], Sequence[Tensor]]]:
        vit, features = self.vit, self.features
        if not vit:
            yield from ((window, []) for window in chunks(puzzles, size))
            return
        vit.keep(features.distinct(puzzles, vit.picture_size))
        loaded = prefetch_map(
            lambda puzzle: vit.load(features.key(puzzle), features.picture(puzzle, vit.picture_size)),
            puzzles,
            depth=size,
        )
        for window in chunks(puzzles, size):
            yield window, vit.finish(list(islice(loaded, len(window))))
