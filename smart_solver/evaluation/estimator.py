"""Means and paired gains over one set of puzzles, in all or by group; and what answering blindly would score there."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from smart_solver.evaluation.intervals import Design, Estimate, Floats, Resampled
from smart_solver.evaluation.metrics import GROUPS_OF, Breakdown, ItemScores
from smart_solver.puzzle import LETTERS, Puzzle

Estimates = dict[str, Estimate | None]
"""By the group's name. None where no puzzle counts."""
Baselines = dict[str, dict[str, Any]]
"""By baseline: its `accuracy` and `wosa`; its accuracy `by_skill`, `by_tag` and `by_root`; and the paired `gain` in
accuracy of the answers being scored."""
ALL = ""
"""The name of the group, where there is only one."""
CHANCE = "Chance"


class Grouping:
    """Groups of puzzles, each named in `members` with its puzzles' positions.

    A group that has a single root is estimated by the design `of_one_root`, and any other by `design`.
    """

    def __init__(
        self, puzzles: Sequence[Puzzle], members: Mapping[str, list[int]], design: Design, of_one_root: Design
    ) -> None:
        self.members = members
        self.sizes = {name: (len(own), len({puzzles[at].root for at in own} - {None})) for name, own in members.items()}
        """The numbers of puzzles and of roots."""
        self._single_roots = {name for name, (_, roots) in self.sizes.items() if roots == 1}
        self._items = np.fromiter(chain(*members.values()), np.intp)
        groups = np.repeat(np.arange(len(members)), [len(own) for own in members.values()])
        self._design = design.grouped(self._items, groups)
        self._of_one_root = of_one_root.grouped(self._items, groups)

    def means(self, scores: ItemScores) -> Estimates:
        """Weighted means, from 0 to 100."""
        return self._estimates(Design.means, *scores)

    def gains(self, scores: ItemScores, over: Floats) -> Estimates:
        """By how much the `scores` are above those others, paired by puzzle."""
        return self._estimates(Design.gains, scores.values, over, scores.weights)

    def _estimates(self, method: Callable[..., list[Estimate | None]], *by_puzzle: Floats) -> Estimates:
        arrays = [array[self._items] for array in by_puzzle]
        found = dict(zip(self.members, method(self._design, *arrays), strict=False))
        if self._single_roots:
            alone = zip(self.members, method(self._of_one_root, *arrays), strict=True)
            found |= {name: each for name, each in alone if name in self._single_roots}
        return found


class Estimator:
    """The puzzles as a `whole`, and `by` each breakdown.

    A skill or tag that has one root can speak only of that root, so its instances are resampled.
    """

    def __init__(self, puzzles: Sequence[Puzzle], fixed_roots: bool) -> None:
        self.puzzles = puzzles
        self.resampled: Resampled = "puzzles"
        if any(puzzle.root for puzzle in puzzles):
            self.resampled = "instances" if fixed_roots else "roots"
        self._design = Design.of(puzzles, fixed_roots)
        self.whole = self.among(list(range(len(puzzles))))
        within_roots = Design.of(puzzles, fixed_roots=True)
        self.by = {by: Grouping(puzzles, self._members(by), self._design, within_roots) for by in GROUPS_OF}

    def among(self, positions: list[int]) -> Grouping:
        """One group, of the puzzles at these positions. On a single root it has no interval."""
        return Grouping(self.puzzles, {ALL: positions}, self._design, self._design)

    def _members(self, by: Breakdown) -> dict[str, list[int]]:
        """Roots keep the data's order; skills and tags are sorted."""
        members = defaultdict(list)
        for position, puzzle in enumerate(self.puzzles):
            for name in GROUPS_OF[by](puzzle):
                members[name].append(position)
        return members if by == "root" else dict(sorted(members.items()))


def baselines(estimator: Estimator, guesses: Sequence[int | None] = (), right: ItemScores | None = None) -> Baselines:
    """The best letter is picked with hindsight, and the `guesses` are not. No baseline gets an open question right.

    With the accuracy of some answers, `right`, each baseline has their gain on it.
    """
    puzzles = estimator.puzzles
    letters = Counter(puzzle.answer for puzzle in puzzles if puzzle.answer is not None)
    if not letters:
        return {}
    [(letter, _)] = letters.most_common(1)
    answers = np.array([puzzle.answer for puzzle in puzzles], float)  # None becomes NaN, which equals nothing.
    values_of = {
        CHANCE: np.array([1 / len(puzzle.options) if puzzle.options else 0 for puzzle in puzzles], float),
        f"Best single letter ({LETTERS[letter]})": (answers == letter).astype(float),
    }
    if guesses:
        values_of["Guess from the options"] = (answers == np.array(guesses, float)).astype(float)
    weights = np.array([puzzle.weight for puzzle in puzzles], float)
    whole = estimator.whole
    found: Baselines = {}
    for name, values in values_of.items():
        as_shown = _without_intervals if name == CHANCE else dict  # Chance is computed, not sampled.
        plain = ItemScores(values, np.ones_like(values))
        own: dict[str, Any] = as_shown(
            {"accuracy": whole.means(plain)[ALL], "wosa": whole.means(ItemScores(values, weights))[ALL]}
        )
        own |= {f"by_{by}": as_shown(groups.means(plain)) for by, groups in estimator.by.items()}
        if right and name == CHANCE:
            own["gain"] = _less(whole.means(right)[ALL], own["accuracy"].value)
        elif right:
            own["gain"] = whole.gains(right, values)[ALL]
        found[name] = own
    return found


def _without_intervals(estimates: Estimates) -> Estimates:
    return {name: each and Estimate(each.value, None) for name, each in estimates.items()}


def _less(score: Estimate | None, constant: float) -> Estimate | None:
    ends = score and score.interval
    return score and Estimate(score.value - constant, ends and (ends[0] - constant, ends[1] - constant))
