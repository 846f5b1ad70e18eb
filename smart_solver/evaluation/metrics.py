"""Each metric's per-item scores. Scores, comparisons and baselines are all weighted means of these."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import starmap
from typing import Literal, NamedTuple

import numpy as np

from smart_solver.evaluation.changed import trace_list
from smart_solver.evaluation.intervals import Floats
from smart_solver.evaluation.pairing import MISSING, Pair
from smart_solver.evaluation.values import matching_options, number_in, same_value
from smart_solver.puzzle import Prediction, Puzzle, Skill

REPLY_COUNTS = ("replies_cut", "replies_unread", "replies_failed")
PRECISION = re.compile(r"Round the answer to (\d{1,2}) decimal places?\.$")
"""Where the importer puts a MathVista record's `precision`."""

Breakdown = Literal["skill", "tag", "root"]
GROUPS_OF: dict[Breakdown, Callable[[Puzzle], Iterable[str]]] = {
    "skill": lambda puzzle: [puzzle.skill.value] if puzzle.skill else [],
    "tag": lambda puzzle: dict.fromkeys(puzzle.tags),
    "root": lambda puzzle: [puzzle.root] if puzzle.root else [],
}


class ItemScores(NamedTuple):
    """One metric's value from 0 to 1 for each puzzle, and its weight: 0 where the puzzle does not count."""

    values: Floats
    weights: Floats


def is_right(puzzle: Puzzle, answer: Prediction) -> bool:
    """Whether the right option was chosen, or an open answer equals the reference."""
    if puzzle.options:
        return answer.choice is not None and answer.choice == puzzle.answer
    given = answer.generated or ""
    if puzzle.source == "mathvista" and "float" in puzzle.tags:
        given = _rounded(given, puzzle)
    return bool(given) and same_value(given, puzzle.answer_text or "")


def is_unanswered(puzzle: Puzzle, answer: Prediction) -> bool:
    """Whether no option was chosen, or no open answer given."""
    return answer.choice is None if puzzle.options else not answer.generated


def answer_text(puzzle: Puzzle, answer: Prediction) -> str | None:
    """The chosen option's text, or the open answer."""
    if is_unanswered(puzzle, answer):
        return None
    return puzzle.options[answer.choice or 0] if puzzle.options else answer.generated


def chosen_probability(answer: Prediction) -> float | None:
    """None if the answer does not give it."""
    if answer.choice is None or answer.choice >= len(answer.probabilities):
        return None
    return answer.probabilities[answer.choice]


def route_of(puzzle: Puzzle, answer: Prediction) -> str:
    """Whether a router sent the puzzle to the `right` model or the `wrong` one. Empty without a router or a skill."""
    if not (puzzle.skill and "routed_skill" in answer.trace):
        return ""
    return "right" if answer.trace.get("route") == puzzle.skill.expert else "wrong"


def trace_count(answer: Prediction, key: str) -> int:
    """A trace may be anyone's, so what is no plausible count is 0."""
    value = answer.trace.get(key)
    if type(value) is int and 0 < value < 2**53:
        return value
    # Earlier reasoners noted only whether the reply that they showed was cut.
    return 1 if key == "replies_cut" and answer.trace.get("reasoning_cut") else 0


def item_scores(seeds: Sequence[Sequence[Pair]]) -> dict[str, ItemScores]:
    """By the metric's key in a score: each puzzle's mean over the seeds in which it counts."""

    def mean(values: Floats, weights: Floats) -> ItemScores:
        counted = weights > 0
        return ItemScores(values.sum(0, where=counted) / np.maximum(1, counted.sum(0)), weights.max(0))

    # Each is [seeds, puzzles].
    right = _measured(seeds, is_right)
    ones = np.ones_like(right)
    weights = _measured(seeds, lambda puzzle, _: puzzle.weight)
    text_only = _measured(seeds, lambda puzzle, _: puzzle.text_only)
    routed = _measured(seeds, lambda puzzle, answer: bool(route_of(puzzle, answer)))
    right_model = _measured(seeds, lambda puzzle, answer: route_of(puzzle, answer) == "right")
    nameable = _measured(seeds, lambda puzzle, _: puzzle.skill != Skill.ORDER)
    right_skill = _measured(seeds, lambda puzzle, answer: answer.trace.get("routed_skill") == puzzle.skill)
    return {
        "accuracy": mean(right, ones),
        "s_acc": mean(_measured(seeds, _value_is_right), ones),
        "wosa": mean(right, weights),
        "text_wosa": mean(right, weights * text_only),
        "vl_wosa": mean(right, weights * (1 - text_only)),
        "router_accuracy": mean(right_model, routed),
        "router_skill_accuracy": mean(right_skill, routed * nameable),
    }


def item_counts(seeds: Sequence[Sequence[Pair]]) -> dict[str, Floats]:
    """What each puzzle adds to the counts beside a score. Replies add up over the seeds, and a puzzle counts once."""
    return {
        "unanswered": _measured(seeds, is_unanswered).max(0),
        "trained_on": _measured(seeds, lambda _, answer: bool(answer.trace.get("trained_on"))).max(0),
    } | {
        key: np.sum([[trace_count(answer, key) for _, answer in pairs] for pairs in seeds], 0, float)
        for key in REPLY_COUNTS
    }


def why_unanswered(puzzle: Puzzle, answer: Prediction) -> list[str]:
    """`missing` if it has no line; else which of `cut`, `unread` and `failed` its replies were, or `blank`."""
    if answer is MISSING:
        return ["missing"]
    if not is_unanswered(puzzle, answer):
        return []
    return [key.removeprefix("replies_") for key in REPLY_COUNTS if trace_count(answer, key)] or ["blank"]


def why_unread(answer: Prediction) -> list[str]:
    """Each cause once."""
    return list(dict.fromkeys(trace_list(answer, "unread")))


def reading_rule(pairs: Sequence[Pair]) -> str | None:
    """The rule by which raw replies were read, if the answers were such."""
    return next((str(answer.trace["reading"]) for _, answer in pairs if "reading" in answer.trace), None)


def _measured(seeds: Sequence[Sequence[Pair]], measure: Callable[[Puzzle, Prediction], float]) -> Floats:
    """[seeds, puzzles]"""
    return np.array([list(starmap(measure, pairs)) for pairs in seeds], float)


def _value_is_right(puzzle: Puzzle, answer: Prediction) -> bool:
    """Where nothing was generated, as for the key model, the value is the chosen option's text."""
    if puzzle.answer_text is None or not puzzle.options:
        return is_right(puzzle, answer)
    if answer.generated is not None:
        return bool(matching_options(answer.generated, [puzzle.answer_text]))
    return answer.choice is not None and puzzle.options[answer.choice] == puzzle.answer_text


def _rounded(given: str, puzzle: Puzzle) -> str:
    """As MathVista's authors do: Python's `round`, to the record's precision. A folder without it goes by the key."""
    precision = PRECISION.search(puzzle.question)
    places = int(precision[1]) if precision else len((puzzle.answer_text or "").partition(".")[2])
    number = number_in(given)
    return given if number is None or abs(number) > 1e300 else str(round(float(number), places))
