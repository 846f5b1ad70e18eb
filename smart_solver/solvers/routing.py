"""Which model learns from, and answers, which puzzles. It needs no torch, so a bad plan is refused at once."""

from collections.abc import Iterable

from smart_solver.config import Routing, Settings
from smart_solver.data.splits import Splits
from smart_solver.errors import InputError
from smart_solver.puzzle import Expert, Puzzle


def experts_for(routing: Routing) -> list[Expert]:
    return [routing] if routing in ("key", "value") else ["key", "value"]


def share_of(expert: Expert, puzzles: Iterable[Puzzle], routing: Routing) -> list[Puzzle]:
    """The puzzles of the model's own skills, and those with no skill. A model that works alone takes them all."""
    return [puzzle for puzzle in puzzles if routing == expert or not puzzle.skill or puzzle.skill.expert == expert]


def check_trainable(splits: Splits, settings: Settings) -> None:
    puzzles, place, routing = splits.train, settings.data.path, settings.solver.routing
    if not puzzles:
        raise InputError(
            f"{place}: the {settings.data.scheme} scheme leaves no puzzles to train on; "
            "for puzzles of your own, set data.scheme=instance or data.scheme=all"
        )
    if unanswered := next((puzzle for puzzle in puzzles if puzzle.answer is None), None):
        raise InputError(f"{place}: training needs answers, and puzzle {unanswered.id} has none")
    for expert in experts_for(routing):
        if not share_of(expert, puzzles, routing):
            other = "key" if expert == "value" else "value"
            raise InputError(
                f"{place}: no training puzzle has a skill of the {expert} model; set solver.routing={other}"
            )
        if settings.solver.checkpoint == "best" and not share_of(expert, splits.val, routing):
            raise InputError(f"solver.checkpoint=best: {place} has no validation puzzle for the {expert} model")


def check_routable(puzzles: Iterable[Puzzle], routing: Routing) -> None:
    if routing == "true-skill" and (unknown := next((puzzle for puzzle in puzzles if not puzzle.skill), None)):
        raise InputError(f"solver.routing=true-skill needs every puzzle's skill, and puzzle {unknown.id} has none")
