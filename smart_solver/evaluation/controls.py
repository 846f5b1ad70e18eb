"""What a control does to a solver's answers: whether it reads the picture, and whether it leans on the options."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from smart_solver.data.experiments import Change
from smart_solver.evaluation.metrics import answer_text, is_right
from smart_solver.evaluation.pairing import pair
from smart_solver.evaluation.scores import Control, Standing, compare
from smart_solver.puzzle import LETTERS, Prediction, Puzzle

TITLES: dict[Change, str] = {
    "shuffled": "Pictures shuffled",
    "rotated": "Options rotated",
    "redrawn": "Options redrawn",
}


@dataclass(frozen=True)
class Effect:
    """`same_answer` is the percentage of puzzles that got the same option's text; `letters` counts each as chosen.

    `by_route` has the accuracy on the puzzles that each model answered at first, under "" where there is one model.
    Puzzles for which a request `failed`, with the control or without, are left out.
    """

    puzzles: int
    before: Standing
    after: Standing
    same_answer: float
    letters: dict[str, int]
    by_route: dict[str, Control]
    failed: int


def effect(
    puzzles: Sequence[Puzzle], plain: Sequence[Prediction], changed: Sequence[Prediction], fixed_roots: bool = False
) -> Effect:
    """On those of the `puzzles` that the control's answers, `changed`, are to."""
    ids = {answer.id for answer in changed}
    failed = ids & {answer.id for answer in (*plain, *changed) if answer.has_failed}
    failed_routes = Counter(_route(answer) for answer in plain if answer.id in failed)
    ids = ids - failed or ids
    puzzles = [puzzle for puzzle in puzzles if puzzle.id in ids]
    plain = [answer for answer in plain if answer.id in ids]
    changed = [answer for answer in changed if answer.id in ids]
    same = 0
    outcomes = defaultdict(list)
    for before, after in zip(pair(puzzles, plain), pair(puzzles, changed), strict=True):
        if answer_text(*before) == answer_text(*after):
            same += 1
        outcomes[_route(before[1])].append((is_right(*before), is_right(*after)))
    by_route = {}
    for route, own in sorted(outcomes.items()):
        right_before, right_after = map(sum, zip(*own, strict=True))
        by_route[route] = Control(
            len(own), 100 * right_before / len(own), 100 * right_after / len(own), failed_routes[route]
        )
    letters = Counter(sorted(LETTERS[answer.choice] for answer in changed if answer.choice is not None))
    first, second = compare(puzzles, {"before": [plain], "after": [changed]}, fixed_roots)
    return Effect(len(puzzles), first, second, 100 * same / len(puzzles), letters, by_route, len(failed))


def _route(answer: Prediction) -> str:
    return str(answer.trace.get("route", ""))
