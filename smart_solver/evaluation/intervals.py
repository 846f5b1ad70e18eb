"""95% intervals of weighted means, for every group of puzzles at once.

Each uses the variance that resampling would give, in closed form: no seed, and one pass over the puzzles.
"""

from collections.abc import Hashable, Iterable, Sequence
from math import isnan
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smart_solver.puzzle import Puzzle

Floats = NDArray[np.float64]
Codes = NDArray[np.intp]
Resampled = Literal["roots", "instances", "puzzles"]
RESAMPLING: dict[Resampled, str] = {
    "roots": "Ranges are 95% intervals that resample roots, so they speak of other roots like these.",
    "instances": "Ranges are 95% intervals that resample instances within each root, so they speak of these roots.",
    "puzzles": "Ranges are 95% intervals that resample puzzles.",
}
NORMAL_QUANTILE = 1.959964


class Estimate(NamedTuple):
    """From 0 to 100. One root alone says nothing of other roots, so it gives no interval."""

    value: float
    interval: tuple[float, float] | None


class Widened(Estimate):
    """An estimate on so few roots that their number, and not its value, sets one end of its interval."""


class _Moments(NamedTuple):
    """One value for each group. `units` and `items` are effective numbers: fewer, where weights differ."""

    mean: Floats
    variance: Floats
    mcnemar_variance: Floats
    units: Floats
    items: Floats
    quantile: Floats


class Design:
    """How items were sampled: whole `units` are drawn, apart within each of the `strata`.

    Each array holds one code an item. Estimates are made for each of the `groups`, by default one of all the items.
    """

    def __init__(self, units: Codes, strata: Codes | None = None, groups: Codes | None = None) -> None:
        self._given_units = units
        self._given_strata = strata
        self._group = np.zeros_like(units) if groups is None else groups
        self._stratum, self._group_of_stratum = _nest(self._group, np.zeros_like(units) if strata is None else strata)
        self._unit, self._stratum_of_unit = _nest(self._stratum, units)
        self._group_of_unit = self._group_of_stratum[self._stratum_of_unit]

    @classmethod
    def of(cls, puzzles: Sequence[Puzzle], fixed_roots: bool) -> "Design":
        """Roots are the units, or else the strata. A puzzle with no root is drawn with its group."""
        if not fixed_roots:
            return cls(codes(puzzle.group for puzzle in puzzles))
        units = codes(position if puzzle.root else puzzle.group for position, puzzle in enumerate(puzzles))
        return cls(units, codes(puzzle.root for puzzle in puzzles))

    def grouped(self, items: Codes, groups: Codes) -> "Design":
        """The design of the items at these positions, each in its group. An item may be in several."""
        strata = None if self._given_strata is None else self._given_strata[items]
        return Design(self._given_units[items], strata, groups)

    @np.errstate(divide="ignore", invalid="ignore")
    def means(self, values: Floats, weights: Floats) -> list[Estimate | None]:
        """Of values from 0 to 1: Wilson's interval, for as many independent items as would vary this much."""
        found = self._moments(values, weights)
        mean = found.mean
        spread = np.maximum(0, mean * (1 - mean))
        if self._given_strata is None:  # Clusters never tell more than independent items would.
            variance = np.maximum(found.variance, spread / found.items)
        else:  # Strata that were all right or all wrong may still hide a rare exception.
            variance = found.variance + 4 * spread / found.items**2
        pull = found.quantile**2 * np.fmax(1 / found.items, np.where(spread > 0, variance / spread, 0))
        centre = mean + pull / 2
        reach = np.sqrt(found.quantile**2 * variance + pull**2 / 4)
        # Even if every unit were all wrong, this many of the unseen ones could be right. No better score rules it out.
        unseen = NORMAL_QUANTILE**2 / (found.units + NORMAL_QUANTILE**2)
        low = (centre - reach) / (1 + pull)
        high = (centre + reach) / (1 + pull)
        is_widened = ((high < unseen) | (low > 1 - unseen)) & (found.units < 0.99 * found.items)
        low = np.minimum(low, 1 - unseen).clip(0, mean)
        high = np.maximum(high, unseen).clip(mean, 1)
        estimates = _estimates(mean, low, high)
        return [Widened(*each) if each and wide else each for each, wide in zip(estimates, is_widened, strict=True)]

    @np.errstate(divide="ignore", invalid="ignore")
    def gains(self, values: Floats, others: Floats, weights: Floats) -> list[Estimate | None]:
        """Of values over others, both from 0 to 1: Student's paired interval, never narrower than McNemar's.

        It ends where the two means' own intervals leave no more room.
        """
        found = self._moments(values - others, weights)
        reach = found.quantile * np.sqrt(np.maximum(found.variance, found.mcnemar_variance))
        paired = _estimates(found.mean, found.mean - reach, found.mean + reach)
        return list(map(_within, paired, self.means(values, weights), self.means(others, weights)))

    def _moments(self, values: Floats, weights: Floats) -> _Moments:
        from scipy.special import stdtrit  # Here, so that a stage that scores nothing does not load it.

        weights = np.ldexp(weights, -np.frexp(weights.max(initial=0))[1])  # Exact, and squares cannot overflow.
        total = np.bincount(self._group, weights)
        mean = np.bincount(self._group, weights * values) / total
        unit_weights = np.bincount(self._unit, weights)
        residuals = np.bincount(self._unit, weights * (values - mean[self._group]))

        drawn = np.bincount(self._stratum_of_unit, unit_weights > 0)
        sums, squares = (np.bincount(self._stratum_of_unit, residuals**power) for power in (1, 2))
        # A stratum of one unit shows no spread of its own, so its distance from the mean stands in.
        spread = np.where(drawn > 1, np.maximum(0, drawn * squares - sums**2) / (drawn - 1), squares)
        count = np.bincount(self._group_of_stratum, drawn)
        freedom = np.minimum(count - 1, np.bincount(self._group_of_stratum, np.where(drawn > 1, drawn - 1, drawn)))
        units = total**2 / np.bincount(self._group_of_unit, unit_weights**2)
        return _Moments(
            mean=mean,
            variance=np.bincount(self._group_of_stratum, spread) / total**2,
            mcnemar_variance=np.bincount(self._group, (weights * values) ** 2) / total**2,
            units=units,
            items=total**2 / np.bincount(self._group, weights**2),
            quantile=np.where(freedom > 0, stdtrit(np.maximum(1, freedom * units / count), 0.975), np.nan),
        )


def verdict(gain: Estimate | None) -> str:
    """`better`, `worse`, or `noise` if the gain's interval holds zero."""
    if gain is None:
        return ""
    if gain.interval is None:
        return "too few roots to tell"
    low, high = gain.interval
    if low > 0:
        return "better"
    return "worse" if high < 0 else "noise"


def codes(names: Iterable[Hashable]) -> Codes:
    """Numbers the names from 0, in the order in which they first appear."""
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(name, len(seen)) for name in names], np.intp)


def _nest(outer: Codes, inner: Codes) -> tuple[Codes, Codes]:
    """A code for each item's pair of codes, and the outer code of each such pair."""
    width = int(inner.max(initial=0)) + 1
    pairs, nested = np.unique(outer * width + inner, return_inverse=True)
    return nested, pairs // width


def _within(gain: Estimate | None, own: Estimate | None, other: Estimate | None) -> Estimate | None:
    if not (gain and gain.interval and own and own.interval and other and other.interval):
        return gain
    low = max(gain.interval[0], own.interval[0] - other.interval[1])
    high = min(gain.interval[1], own.interval[1] - other.interval[0])
    return Estimate(gain.value, (low, high))


def _estimates(mean: Floats, low: Floats, high: Floats) -> list[Estimate | None]:
    """NaN marks a group in which nothing counts, or one that is too small for an interval."""
    found = []
    for value, start, end in (100 * np.stack([mean, low, high], axis=1)).tolist():
        interval = None if isnan(start) else (start, end)
        found.append(None if isnan(value) else Estimate(value, interval))
    return found
