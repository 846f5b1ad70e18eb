"""Two sets of answers to the same puzzles, puzzle by puzzle."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from smart_solver.evaluation.intervals import Estimate, difference, share
from smart_solver.evaluation.scores import is_right, is_unanswered, pair
from smart_solver.puzzle import Prediction, Puzzle


@dataclass(frozen=True)
class Standing:
    """One contender. Its gains are over the first, and None for the first itself."""

    name: str
    accuracy: Estimate | None
    wosa: Estimate | None
    text_wosa: Estimate | None
    vl_wosa: Estimate | None
    router_accuracy: Estimate | None
    accuracy_gain: Estimate | None
    wosa_gain: Estimate | None
    verdict: str
    trained_on: int
    unanswered: int


def compare(puzzles: Sequence[Puzzle], contenders: dict[str, list[Sequence[Prediction]]]) -> list[Standing]:
    """A contender has one set of predictions for each seed, and a puzzle counts by its mean over them."""
    standings: list[Standing] = []
    first: list[float] = []
    for name, seeds in contenders.items():
        answers = list(zip(*([answer for _, answer in pair(puzzles, each)] for each in seeds), strict=True))
        rows = [(p, fmean(is_right(p, a) for a in own), own) for p, own in zip(puzzles, answers, strict=True)]
        gains = [(p, mark - base) for (p, mark, _), base in zip(rows, first, strict=False)]
        first = first or [mark for _, mark, _ in rows]
        routes = [
            (p.group, 1, a.trace["route"] == p.skill.expert)
            for p, _, own in rows
            for a in own
            if p.skill and a and "routed_skill" in a.trace
        ]
        wosa_gain = difference((p.group, p.weight, gain) for p, gain in gains)
        standings.append(
            Standing(
                name,
                accuracy=share((p.group, 1, mark) for p, mark, _ in rows),
                wosa=share((p.group, p.weight, mark) for p, mark, _ in rows),
                text_wosa=share((p.group, p.weight, mark) for p, mark, _ in rows if p.text_only),
                vl_wosa=share((p.group, p.weight, mark) for p, mark, _ in rows if not p.text_only),
                router_accuracy=share(routes),
                accuracy_gain=difference((p.group, 1, gain) for p, gain in gains),
                wosa_gain=wosa_gain,
                verdict=verdict(wosa_gain),
                unanswered=sum(any(is_unanswered(p, a) for a in own) for p, _, own in rows),
                trained_on=sum(any(a and a.trace.get("trained_on") for a in own) for own in answers),
            )
        )
    return standings


def verdict(gain: Estimate | None) -> str:
    if gain is None:
        return ""
    if gain.interval is None:
        return "too few roots to tell"
    return "better" if gain.interval[0] > 0 else "worse" if gain.interval[1] < 0 else "noise"
