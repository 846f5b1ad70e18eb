"""What every solver offers. A new one implements `predict`, and `train` and `load` if it learns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import cast

from smart_solver.chat.conversation import Message
from smart_solver.config import Settings, SolverSettings
from smart_solver.errors import InputError
from smart_solver.features.store import FeatureStore
from smart_solver.puzzle import Detail, Prediction, Puzzle
from smart_solver.runs import Run
from smart_solver.runtime.machine import Machine

Answers = Iterator[tuple[int, Prediction]]
"""Each puzzle's position with its prediction, as soon as that is known."""


class Solver[Config: SolverSettings](ABC):
    """Making one is cheap: models load in `train` and `load`. `config` is `settings.solver`, with its own type."""

    is_deeper_in_full = False
    """Whether full detail does more than add SAM tokens and captions."""
    until = math.inf
    """`predict` may leave out the puzzles that it still waits for at this `time.time`."""

    def __init__(self, run: Run, settings: Settings, machine: Machine, features: FeatureStore) -> None:
        self.run = run
        self.settings = settings
        self.machine = machine
        self.features = features
        self.config = cast(Config, settings.solver)

    def train(self, train: Sequence[Puzzle], val: Sequence[Puzzle]) -> None:
        """Saves in the run what that lacks. Every rank calls it."""

    def load(self) -> None:
        """Loads what `predict` needs. It is called once, before the first prediction."""

    @abstractmethod
    def predict(self, puzzles: Sequence[Puzzle], detail: Detail) -> Answers:
        """Answers on this rank, with no more of the pictures' features than `detail` allows."""

    def close(self) -> None:
        """Stops whatever it has started outside this process."""

    def check(self, puzzles: Sequence[Puzzle]) -> None:
        """Raises InputError for a puzzle that its models cannot read. It loads no weights."""

    def conversations(self, puzzles: Sequence[Puzzle], is_training: bool) -> list[list[Message]]:
        """Each puzzle as the messages that it learns from, the reply last. Every rank calls it."""
        raise InputError(f"solver.kind={self.config.kind} learns no conversations; use a `finetune` preset")


def merge_repeats(probabilities: Sequence[float], options: Sequence[str]) -> list[float]:
    """An option that repeats an earlier one gives that one its probability, as SMART-101's key does."""
    merged = [0.0] * len(options)
    for option, probability in zip(options, probabilities, strict=True):
        merged[options.index(option)] += probability
    return merged
