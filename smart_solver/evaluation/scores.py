"""Accuracy and WOSA. Every figure runs from 0 to 100, and is None where no puzzle counts towards it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from smart_solver.errors import InputError
from smart_solver.evaluation.values import same_value
from smart_solver.puzzle import Prediction, Puzzle, Skill

Pair = tuple[Puzzle, Prediction | None]


@dataclass(frozen=True)
class Figures:
    """`accuracy` is the paper's O_acc."""

    puzzles: int
    unanswered: int
    trained_on: int
    accuracy: float | None
    s_acc: float | None
    wosa: float | None
    text_wosa: float | None
    vl_wosa: float | None
    router_accuracy: float | None
    router_skill_accuracy: float | None


@dataclass(frozen=True)
class Score(Figures):
    by_skill: dict[str, Figures]
    by_root: dict[str, Figures]


@dataclass(frozen=True)
class Control:
    """One model on the puzzles of its own skills, with their own pictures and with each other's."""

    puzzles: int
    accuracy: float | None
    shuffled_accuracy: float | None


def score(puzzles: Sequence[Puzzle], predictions: Iterable[Prediction]) -> Score:
    """A puzzle with no prediction counts as wrong; a prediction with no puzzle is an error."""
    if unlabelled := [puzzle.id for puzzle in puzzles if puzzle.answer is None]:
        raise InputError(f"{len(unlabelled)} puzzles have no answer to score against, such as {unlabelled[0]}")
    pairs = _pair(puzzles, predictions)
    return Score(
        **vars(_figures(pairs)),
        by_skill=dict(sorted(_grouped(pairs, lambda puzzle: puzzle.skill and puzzle.skill.value).items())),
        by_root=_grouped(pairs, lambda puzzle: puzzle.root),
    )


def _pair(puzzles: Sequence[Puzzle], predictions: Iterable[Prediction]) -> list[Pair]:
    positions: dict[str, list[int]] = defaultdict(list)
    for position, puzzle in enumerate(puzzles):
        positions[puzzle.id].append(position)
    found: dict[int, Prediction] = {}
    problems = []
    for prediction in predictions:
        matches = [at for at in positions.get(prediction.id, ()) if prediction.source in (None, puzzles[at].source)]
        name = f"id {prediction.id!r}" + (f" of {prediction.source!r}" if prediction.source else "")
        if len(matches) != 1:
            problems.append(f"unknown {name}: not among the puzzles being scored; check --data, --split and --scheme")
        elif matches[0] in found:
            problems.append(f"repeated {name}: it is answered more than once")
        elif prediction.choice is not None and not 0 <= prediction.choice < len(puzzles[matches[0]].options):
            problems.append(f"{name}: the answer is not one of its {len(puzzles[matches[0]].options)} options")
        else:
            found[matches[0]] = prediction
    if problems:
        raise InputError(*problems)
    return [(puzzle, found.get(position)) for position, puzzle in enumerate(puzzles)]


def _grouped(pairs: Sequence[Pair], name_of: Callable[[Puzzle], str | None]) -> dict[str, Figures]:
    groups = defaultdict(list)
    for pair in pairs:
        if name := name_of(pair[0]):
            groups[name].append(pair)
    return {name: _figures(group) for name, group in groups.items()}


def _figures(pairs: Sequence[Pair]) -> Figures:
    marks = [(puzzle, answer is not None and answer.choice == puzzle.answer) for puzzle, answer in pairs]
    routed = [(p.skill, a.trace) for p, a in pairs if p.skill and a and "routed_skill" in a.trace]
    return Figures(
        puzzles=len(pairs),
        unanswered=sum(answer is None or answer.choice is None for _, answer in pairs),
        trained_on=sum(bool(answer and answer.trace.get("trained_on")) for _, answer in pairs),
        accuracy=_percent((1, right) for _, right in marks),
        s_acc=_percent((1, _value_is_right(*pair)) for pair in pairs),
        wosa=_percent((puzzle.weight, right) for puzzle, right in marks),
        text_wosa=_percent((puzzle.weight, right) for puzzle, right in marks if puzzle.text_only),
        vl_wosa=_percent((puzzle.weight, right) for puzzle, right in marks if not puzzle.text_only),
        router_accuracy=_percent((1, trace.get("route") == skill.expert) for skill, trace in routed),
        router_skill_accuracy=_percent(
            (1, trace["routed_skill"] == skill) for skill, trace in routed if skill != Skill.ORDER
        ),
    )


def _value_is_right(puzzle: Puzzle, answer: Prediction | None) -> bool:
    """Where nothing was generated, as for the key model, the value is the chosen option's text."""
    if answer is None or puzzle.answer_text is None:
        return False
    if answer.generated is not None:
        return same_value(answer.generated, puzzle.answer_text)
    return answer.choice is not None and same_value(puzzle.options[answer.choice], puzzle.answer_text)


def _percent(weighted: Iterable[tuple[float, bool]]) -> float | None:
    marks = list(weighted)
    total = sum(weight for weight, _ in marks)
    return 100 * sum(weight for weight, right in marks if right) / total if total else None
