"""What every solver offers."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from smart_solver.puzzle import Detail, Prediction, Puzzle


class Solver(Protocol):
    def stream(self, puzzles: Sequence[Puzzle], detail: Detail = Detail.CAPTION) -> Iterator[tuple[int, Prediction]]:
        """Each puzzle's position with its prediction, as soon as that is known."""

    def solve(self, puzzles: Sequence[Puzzle], detail: Detail = Detail.CAPTION) -> list[Prediction]:
        """One prediction for each puzzle, in order."""
        found = dict(self.stream(puzzles, detail))
        return [found[position] for position in range(len(puzzles))]
