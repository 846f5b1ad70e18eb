"""What every solver offers."""

from collections.abc import Sequence
from typing import Protocol

from smart_solver.puzzle import Prediction, Puzzle


class Solver(Protocol):
    def solve(self, puzzles: Sequence[Puzzle]) -> list[Prediction]:
        """One prediction for each puzzle, in order."""
