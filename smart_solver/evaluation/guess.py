"""A guess from the options alone. It sees neither question nor picture."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from smart_solver.evaluation.values import number_in
from smart_solver.puzzle import Prediction, Puzzle

Guesser = Mapping[str, int]
"""How often an option in each place was right. An empty one picks the first option."""


def fit_guesser(puzzles: Iterable[Puzzle]) -> dict[str, int]:
    return dict(Counter(_places(puzzle.options)[puzzle.answer] for puzzle in puzzles if puzzle.answer is not None))


def guess(guesser: Guesser, puzzle: Puzzle) -> Prediction:
    counts = [1 + guesser.get(place, 0) for place in _places(puzzle.options)]
    return Prediction(
        source=puzzle.source,
        id=puzzle.id,
        choice=counts.index(max(counts)) if counts else None,
        probabilities=tuple(count / sum(counts) for count in counts),
        trace={"rule": "guess"},
    )


def _places(options: Sequence[str]) -> list[str]:
    """Each option's rank by size if all are numbers, and otherwise its position."""
    numbers = [number for number in map(number_in, options) if number is not None]
    if len(numbers) < len(options):
        return [f"position {index + 1} of {len(options)}" for index in range(len(options))]
    order = sorted(range(len(options)), key=numbers.__getitem__)
    return [f"rank {order.index(index) + 1} of {len(options)}" for index in range(len(options))]
