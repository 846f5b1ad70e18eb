"""Whether a data set's options alone give its answers away, and in which roots."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from smart_solver.config import DataSettings
from smart_solver.data.splits import split
from smart_solver.evaluation.guess import cached_guesser, guess
from smart_solver.puzzle import Puzzle

MARGIN = 0.1
STANDARD_ERRORS = 3.5
"""A guess is well above chance if it passes both. The second keeps luck from naming one of a hundred fair roots."""


@dataclass(frozen=True)
class OptionLeak:
    """Percent right on held-out `puzzles`. `roots` has those where that is well above chance, the worst first."""

    puzzles: int
    accuracy: float
    chance: float
    roots: dict[str, float]


def find_option_leak(puzzles: Sequence[Puzzle], cache_dir: str | Path) -> OptionLeak | None:
    """Guesses the last fifth of each root from the rest. None unless that is well above chance, in all or in a root."""
    labelled = [puzzle for puzzle in puzzles if puzzle.answer is not None]
    train, val, test = split(labelled, DataSettings(scheme="instance"))
    held_out = val + test
    if not held_out:
        return None
    results = []
    of_root = defaultdict(list)
    for puzzle, guessed in zip(held_out, guess(cached_guesser(train, cache_dir), held_out), strict=True):
        results.append((guessed.choice == puzzle.answer, 1 / len(puzzle.options)))
        of_root[puzzle.root].append(results[-1])
    roots = {root: _accuracy(own) for root, own in of_root.items() if root and _is_well_above_chance(own)}
    if not (roots or _is_well_above_chance(results)):
        return None
    worst_first = dict(sorted(roots.items(), key=lambda each: -each[1]))
    return OptionLeak(len(results), _accuracy(results), 100 * fmean(chance for _, chance in results), worst_first)


def _accuracy(results: Sequence[tuple[bool, float]]) -> float:
    return 100 * fmean(is_right for is_right, _ in results)


def _is_well_above_chance(results: Sequence[tuple[bool, float]]) -> bool:
    """`results` holds whether each guess was right, with its chance. A few lucky guesses prove nothing."""
    excess = sum(is_right - chance for is_right, chance in results)
    deviation = sum(chance * (1 - chance) for _, chance in results) ** 0.5
    return bool(excess - 1 > STANDARD_ERRORS * deviation and excess > MARGIN * len(results))
