"""Accuracy and WOSA. Every figure runs from 0 to 100, and is None where no puzzle counts towards it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from smart_solver.errors import InputError
from smart_solver.evaluation.baselines import baselines
from smart_solver.evaluation.guess import Guesser, guess
from smart_solver.evaluation.intervals import Estimate, share
from smart_solver.evaluation.values import same_value
from smart_solver.puzzle import Prediction, Puzzle, Skill

CATEGORIES = ("NAT", "SOC", "LAN", "TXT", "IMG", "NO", "G1-6", "G7-12")

Pair = tuple[Puzzle, Prediction | None]


@dataclass(frozen=True)
class Figures:
    """`accuracy` is the paper's O_acc. `intervals` holds the 95% interval of each figure that has one."""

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
    intervals: dict[str, tuple[float, float]]


@dataclass(frozen=True)
class Score(Figures):
    by_skill: dict[str, Figures]
    by_root: dict[str, Figures]
    by_tag: dict[str, Figures]
    category_mean: float | None
    """Of ScienceQA's eight categories, if all are among the tags."""
    tokens: dict[str, int]
    """What a chat model read and wrote for these answers, cached replies included."""
    baselines: dict[str, dict[str, Estimate | None]]


@dataclass(frozen=True)
class Control:
    """One model on the puzzles of its own skills, with their own pictures and with each other's."""

    puzzles: int
    accuracy: float | None
    shuffled_accuracy: float | None


def score(puzzles: Sequence[Puzzle], predictions: Iterable[Prediction], guesser: Guesser | None = None) -> Score:
    pairs = pair(puzzles, predictions)
    skills = _grouped(pairs, lambda puzzle: puzzle.skill and puzzle.skill.value)
    tags = {
        tag: _figures([each for each in pairs if tag in each[0].tags])
        for tag in sorted({t for p in puzzles for t in p.tags})
    }
    categories = [tags[name].accuracy or 0 for name in CATEGORIES if name in tags]
    spent = {kind: [a.trace.get(f"{kind}_tokens") for _, a in pairs if a] for kind in ("prompt", "completion")}
    return Score(
        **vars(_figures(pairs)),
        by_skill={skill: _figures(skills[skill]) for skill in sorted(skills)},
        by_root={root: _figures(own, within_root=True) for root, own in _grouped(pairs, lambda p: p.root).items()},
        by_tag=tags,
        category_mean=fmean(categories) if len(categories) == len(CATEGORIES) else None,
        tokens={kind: sum(count for count in counts if type(count) is int) for kind, counts in spent.items()},
        baselines=baselines(puzzles, [guess(guesser, puzzle) for puzzle in puzzles] if guesser else []),
    )


def is_right(puzzle: Puzzle, answer: Prediction | None) -> bool:
    """An open-ended answer must be the same text, but for case and spacing."""
    if not puzzle.options:
        return _value_is_right(puzzle, answer)
    return answer is not None and answer.choice == puzzle.answer


def is_unanswered(puzzle: Puzzle, answer: Prediction | None) -> bool:
    return answer is None or (answer.choice is None if puzzle.options else not answer.generated)


def pair(puzzles: Sequence[Puzzle], predictions: Iterable[Prediction]) -> list[Pair]:
    """A puzzle with no prediction counts as wrong; a prediction with no puzzle is an error."""
    if unlabelled := [puzzle.id for puzzle in puzzles if puzzle.answer is None and puzzle.answer_text is None]:
        raise InputError(f"{len(unlabelled)} puzzles have no answer to score against, such as {unlabelled[0]}")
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


def _grouped(pairs: Sequence[Pair], name_of: Callable[[Puzzle], str | None]) -> dict[str, list[Pair]]:
    groups = defaultdict(list)
    for each in pairs:
        if name := name_of(each[0]):
            groups[name].append(each)
    return groups


def _figures(pairs: Sequence[Pair], within_root: bool = False) -> Figures:
    """One root's figures speak only of that root, so their intervals resample its instances."""
    rows = [(p.id if within_root else p.group, p, a, is_right(p, a)) for p, a in pairs]
    routed = [(unit, p.skill, a.trace) for unit, p, a, _ in rows if p.skill and a and "routed_skill" in a.trace]
    found = {
        "accuracy": share((unit, 1, right) for unit, _, _, right in rows),
        "s_acc": share((unit, 1, _value_is_right(p, a)) for unit, p, a, _ in rows),
        "wosa": share((unit, p.weight, right) for unit, p, _, right in rows),
        "text_wosa": share((unit, p.weight, right) for unit, p, _, right in rows if p.text_only),
        "vl_wosa": share((unit, p.weight, right) for unit, p, _, right in rows if not p.text_only),
        "router_accuracy": share((unit, 1, trace.get("route") == skill.expert) for unit, skill, trace in routed),
        "router_skill_accuracy": share(
            (unit, 1, trace["routed_skill"] == skill) for unit, skill, trace in routed if skill != Skill.ORDER
        ),
    }
    return Figures(
        puzzles=len(pairs),
        unanswered=sum(is_unanswered(*each) for each in pairs),
        trained_on=sum(bool(answer and answer.trace.get("trained_on")) for _, answer in pairs),
        intervals={name: each.interval for name, each in found.items() if each and each.interval},
        **{name: each.value if each else None for name, each in found.items()},
    )


def _value_is_right(puzzle: Puzzle, answer: Prediction | None) -> bool:
    """Where nothing was generated, as for the key model, the value is the chosen option's text."""
    if answer is None or puzzle.answer_text is None:
        return False
    if answer.generated is not None:
        return same_value(answer.generated, puzzle.answer_text)
    return answer.choice is not None and same_value(puzzle.options[answer.choice], puzzle.answer_text)
