"""Scores and comparisons: every metric from 0 to 100 with its interval. None where no puzzle counts."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, cast

import numpy as np

from smart_solver.evaluation import metrics
from smart_solver.evaluation.changed import changes_of, is_blind, trace_list
from smart_solver.evaluation.estimator import ALL, Baselines, Estimates, Estimator, Grouping, baselines
from smart_solver.evaluation.intervals import Estimate, Resampled, Widened, verdict
from smart_solver.evaluation.pairing import pair, require_keys
from smart_solver.puzzle import Prediction, Puzzle

CATEGORIES = ("NAT", "SOC", "LAN", "TXT", "IMG", "NO", "G1-6", "G7-12")


@dataclass(frozen=True)
class Figures:
    """`accuracy` is the paper's O_acc. `intervals` holds the 95% interval of each figure that has one."""

    puzzles: int
    roots: int
    unanswered: int
    trained_on: int
    replies_cut: int
    replies_unread: int
    replies_failed: int
    accuracy: float | None
    s_acc: float | None
    wosa: float | None
    text_wosa: float | None
    vl_wosa: float | None
    router_accuracy: float | None
    router_skill_accuracy: float | None
    intervals: dict[str, tuple[float, float]]
    widened: list[str]
    """The metrics whose interval has an end that only the number of roots sets."""

    def estimate(self, metric: str) -> Estimate | None:
        """The metric of this name, with its interval."""
        value = getattr(self, metric)
        kind = Widened if metric in self.widened else Estimate
        return None if value is None else kind(value, self.intervals.get(metric))


@dataclass(frozen=True)
class Score(Figures):
    """The figures of all the puzzles and of each group, with what is needed to read them rightly."""

    by_skill: dict[str, Figures]
    by_root: dict[str, Figures]
    by_tag: dict[str, Figures]
    category_mean: float | None
    """Of ScienceQA's eight categories, if all are among the tags."""
    tokens: dict[str, int]
    """What a chat model read and wrote for these answers, cached replies included."""
    requests: int
    baselines: Baselines
    unread: dict[str, int]
    """How many replies were unread, by cause."""
    failures: dict[str, int]
    """The causes of failed replies, with their counts."""
    resampled: Resampled
    weighted: bool
    subset: str | None
    """Such as "24 of the test split's 126 puzzles", if they are not all of it."""
    reading: str | None
    """The rule by which raw replies were read."""
    changes: dict[str, int]
    """How many of the puzzles had each change, such as `redrawn` or `no picture`."""
    new_questions: Figures | None
    """Without the puzzles that were answered from their text, which is also a training puzzle's. None if none was."""


@dataclass(frozen=True)
class Standing:
    """One contender. Its gains are over the first, and None for the first itself. The rest is as in a Score."""

    name: str
    accuracy: Estimate | None
    s_acc: Estimate | None
    wosa: Estimate | None
    text_wosa: Estimate | None
    vl_wosa: Estimate | None
    router_accuracy: Estimate | None
    router_skill_accuracy: Estimate | None
    accuracy_gain: Estimate | None
    wosa_gain: Estimate | None
    verdict: str
    puzzles: int
    roots: int
    trained_on: int
    unanswered: int
    replies_cut: int
    replies_unread: int
    replies_failed: int
    tokens: dict[str, int]
    requests: int
    by_skill: Estimates
    """Accuracy, as in `by_tag` and `by_root`."""
    by_tag: Estimates
    by_root: Estimates
    gains: dict[str, Estimates]
    """In accuracy, by `skill`, `tag` and `root`. Empty for the first."""
    sizes: dict[str, dict[str, tuple[int, int]]]
    """The puzzles and the roots of each of those groups."""
    resampled: Resampled
    weighted: bool
    subset: str | None
    reading: str | None
    changes: dict[str, int]

    def estimate(self, metric: str) -> Estimate | None:
        """The metric of this name, with its interval."""
        return cast(Estimate | None, getattr(self, metric))


@dataclass(frozen=True)
class Control:
    """The puzzles that one model answered, with their own pictures and with each other's. The `failed` are left out."""

    puzzles: int
    accuracy: float | None
    shuffled_accuracy: float | None
    failed: int = 0


class Tally:
    """What each puzzle adds to each metric and count. It counts by its mean over the `seeds`, each a set of answers.

    With `fixed_roots`, intervals resample instances within each root.
    """

    def __init__(
        self, puzzles: Sequence[Puzzle], seeds: Iterable[Iterable[Prediction]], fixed_roots: bool, subset: str | None
    ) -> None:
        require_keys(puzzles)
        self._fixed_roots = fixed_roots
        self._subset = subset
        self._seeds = [pair(puzzles, predictions) for predictions in seeds]
        self.pairs = self._seeds[0]
        self.answers = [answer for pairs in self._seeds for _, answer in pairs]
        self.scores = metrics.item_scores(self._seeds)
        self._counts = metrics.item_counts(self._seeds)

    @cached_property
    def estimator(self) -> Estimator:
        """Of the puzzles, with the options that they were asked with."""
        return Estimator([puzzle for puzzle, _ in self.pairs], self._fixed_roots)

    def figures(self, groups: Grouping) -> dict[str, Figures]:
        """By the group's name."""
        estimates = {metric: groups.means(scores) for metric, scores in self.scores.items()}
        found = {}
        for name in groups.members:
            own = {metric: each[name] for metric, each in estimates.items()}
            values: dict[str, Any] = {metric: each and each.value for metric, each in own.items()}
            found[name] = Figures(
                **self.counts(groups, name),
                **values,
                intervals={metric: each.interval for metric, each in own.items() if each and each.interval},
                widened=[metric for metric, each in own.items() if isinstance(each, Widened)],
            )
        return found

    def counts(self, groups: Grouping, name: str) -> dict[str, Any]:
        """The counts that stand beside the scores of one group."""
        puzzles, roots = groups.sizes[name]
        members = np.array(groups.members[name])
        return {"puzzles": puzzles, "roots": roots} | {
            key: int(each[members].sum()) for key, each in self._counts.items()
        }

    def circumstances(self, estimator: Estimator) -> dict[str, Any]:
        """The fields that say how to read a Score or a Standing. Tokens and requests are one seed's, on average."""

        def mean(key: str) -> int:
            return round(sum(metrics.trace_count(answer, key) for answer in self.answers) / len(self._seeds))

        return {
            "tokens": {"prompt": mean("prompt_tokens"), "completion": mean("completion_tokens")},
            "requests": mean("requests"),
            "resampled": estimator.resampled,
            "weighted": len({puzzle.weight for puzzle in estimator.puzzles}) > 1,
            "subset": self._subset,
            "reading": metrics.reading_rule(self.pairs),
            "changes": dict(Counter(change for _, answer in self.pairs for change in changes_of(answer))),
        }


def score(
    puzzles: Sequence[Puzzle],
    predictions: Iterable[Prediction],
    guesses: Callable[[Sequence[Puzzle]], Sequence[int | None]] | None = None,
    fixed_roots: bool = False,
    subset: str | None = None,
    known_questions: Collection[tuple[str, str]] = (),
) -> Score:
    """A puzzle with no prediction is wrong. `known_questions` are training's contexts and questions.

    `guesses` takes the puzzles as they were asked, and gives the choices of a guess from their options, if it has any.
    """

    def causes(key: str) -> dict[str, int]:
        return dict(Counter(cause for answer in tally.answers for cause in trace_list(answer, key)).most_common())

    tally = Tally(puzzles, [predictions], fixed_roots, subset)
    estimator = tally.estimator
    new = [
        position
        for position, (puzzle, answer) in enumerate(tally.pairs)
        if not (puzzle.text_only or is_blind(answer)) or (puzzle.context, puzzle.question) not in known_questions
    ]
    by = {by: tally.figures(groups) for by, groups in estimator.by.items()}
    categories = [by["tag"][name].accuracy or 0 for name in CATEGORIES if name in by["tag"]]
    return Score(
        **vars(tally.figures(estimator.whole)[ALL]),
        **tally.circumstances(estimator),
        by_skill=by["skill"],
        by_root=by["root"],
        by_tag=by["tag"],
        category_mean=fmean(categories) if len(categories) == len(CATEGORIES) else None,
        baselines=baselines(estimator, guesses(estimator.puzzles) if guesses else (), tally.scores["accuracy"]),
        unread=causes("unread"),
        failures=causes("failures"),
        new_questions=tally.figures(estimator.among(new))[ALL] if 0 < len(new) < len(puzzles) else None,
    )


def compare(
    puzzles: Sequence[Puzzle],
    contenders: Mapping[str, Sequence[Sequence[Prediction]]],
    fixed_roots: bool = False,
    subset: str | None = None,
) -> list[Standing]:
    """A contender has one set of predictions for each seed."""
    return standings({name: Tally(puzzles, seeds, fixed_roots, subset) for name, seeds in contenders.items()})


def standings(tallies: Mapping[str, Tally]) -> list[Standing]:
    """Each against the first, paired puzzle by puzzle."""
    first = next(iter(tallies.values()))
    estimator = first.estimator
    to_beat = first.scores["accuracy"].values
    found = []
    for name, tally in tallies.items():
        right = tally.scores["accuracy"]
        own = tally.counts(estimator.whole, ALL) | tally.circumstances(estimator)
        own |= {metric: estimator.whole.means(scores)[ALL] for metric, scores in tally.scores.items()}
        own |= {f"by_{by}": groups.means(right) for by, groups in estimator.by.items()}
        own["sizes"] = {by: groups.sizes for by, groups in estimator.by.items()}
        if tally is first:
            own |= {"gains": {}, "accuracy_gain": None, "wosa_gain": None}
        else:
            own["gains"] = {by: groups.gains(right, to_beat) for by, groups in estimator.by.items()}
            own["accuracy_gain"] = estimator.whole.gains(right, to_beat)[ALL]
            own["wosa_gain"] = estimator.whole.gains(tally.scores["wosa"], to_beat)[ALL]
        found.append(Standing(name, **own, verdict=verdict(own["wosa_gain"])))
    return found
