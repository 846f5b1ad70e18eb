"""95% intervals that resample root puzzles, since a root's instances stand or fall together."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000
CELLS_AT_ONCE = 4_000_000

Mark = tuple[Hashable, float, float]
"""A puzzle's root, its weight, and its value from 0 to 1, or from -1 to 1 for a difference."""


class Estimate(NamedTuple):
    """From 0 to 100. One root alone says nothing of other roots, so it gives no interval."""

    value: float
    interval: tuple[float, float] | None


def share(marks: Iterable[Mark]) -> Estimate | None:
    """Wilson's interval, for as many independent puzzles as would vary as much as the resampled roots do."""
    if not (found := _resample(list(marks))):
        return None
    if found.roots < 2:
        return Estimate(100 * found.mean, None)
    mean, spread = found.mean, found.mean * (1 - found.mean)
    worth = min(found.puzzles, spread / max(found.error**2, 1e-12)) if spread > 0 else found.roots
    pull = _quantile(found.roots) ** 2 / worth
    centre, reach = mean + pull / 2, math.sqrt(pull * max(spread, 0) + pull**2 / 4)
    low, high = ((centre + sign * reach) / (1 + pull) for sign in (-1, 1))
    return Estimate(100 * mean, (100 * max(0, min(low, mean)), 100 * min(1, max(high, mean))))


def difference(marks: Iterable[Mark]) -> Estimate | None:
    """Student's interval. It is never narrower than McNemar's, which takes the puzzles as independent."""
    if not (found := _resample(marks := list(marks))):
        return None
    if found.roots < 2:
        return Estimate(100 * found.mean, None)
    total = sum(weight for _, weight, _ in marks)
    apart = math.sqrt(sum((weight * value) ** 2 for _, weight, value in marks)) / total
    reach = _quantile(found.roots) * max(found.error, apart)
    return Estimate(100 * found.mean, (100 * max(-1, found.mean - reach), 100 * min(1, found.mean + reach)))


class _Resampled(NamedTuple):
    mean: float
    error: float
    roots: int
    puzzles: float
    """Fewer than their number, where weights differ."""


def _resample(marks: list[Mark]) -> _Resampled | None:
    sums: dict[Hashable, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for root, weight, value in marks:
        if weight:
            sums[root][0] += weight * value
            sums[root][1] += weight
    if not sums:
        return None
    # Roots with the same sums are interchangeable, and puzzles without a root come in very few kinds.
    kinds = Counter(map(tuple, sums.values()))
    table, counts, roots = np.array(sorted(kinds)), np.array([kinds[kind] for kind in sorted(kinds)]), len(sums)
    rng, rows = np.random.default_rng(0), max(1, min(RESAMPLES, CELLS_AT_ONCE // len(table)))
    drawn = np.concatenate([rng.multinomial(roots, counts / roots, rows) @ table for _ in range(RESAMPLES // rows)])
    error = float(np.std(drawn[:, 0] / drawn[:, 1])) * math.sqrt(roots / max(1, roots - 1))
    right, total = (counts @ table).tolist()
    return _Resampled(right / total, error, roots, total**2 / sum(weight**2 for _, weight, _ in marks))


def _quantile(roots: int) -> float:
    from scipy.special import stdtrit  # Here, so that a stage that scores nothing does not load it.

    return float(stdtrit(roots - 1, 0.975))
