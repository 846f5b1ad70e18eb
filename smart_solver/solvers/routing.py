"""Which model learns from, and answers, which puzzles. It needs no torch, so a bad plan is refused at once."""

from collections.abc import Iterable, Sequence

from smart_solver.config import Routing, Settings
from smart_solver.data.splits import Splits
from smart_solver.errors import InputError
from smart_solver.evaluation.values import number_in
from smart_solver.puzzle import Expert, Puzzle


def experts_for(routing: Routing) -> list[Expert]:
    return [routing] if routing in ("key", "value") else ["key", "value"]


def share_of(expert: Expert, puzzles: Iterable[Puzzle], routing: Routing) -> list[Puzzle]:
    """The puzzles that the model learns from. A model that works alone takes them all."""
    return [puzzle for puzzle in puzzles if routing == expert or _suits(expert, puzzle)]


def _suits(expert: Expert, puzzle: Puzzle) -> bool:
    if puzzle.skill:
        return puzzle.skill.expert == expert
    # Any choice has a letter. Of the other sets' answers, only numbers are like those of the value model's skills.
    return expert == "key" or not puzzle.split or number_in(puzzle.answer_text or "") is not None


def check_trainable(splits: Splits, settings: Settings) -> None:
    puzzles, place, routing = splits.train, settings.data.path, settings.solver.routing
    if not puzzles:
        raise InputError(
            f"{place}: the {settings.data.scheme} scheme leaves no puzzles to train on; "
            "for puzzles of your own, set data.scheme=instance or data.scheme=all"
        )
    check_routable(puzzles + splits.val, "key")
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


def check_routable(puzzles: Sequence[Puzzle], routing: Routing) -> None:
    if open_ended := next((puzzle for puzzle in puzzles if not puzzle.options), None):
        raise InputError(f"puzzle {open_ended.id} of {open_ended.source} has no options, which this solver needs")
    if routing == "true-skill" and (unknown := next((puzzle for puzzle in puzzles if not puzzle.skill), None)):
        raise InputError(f"solver.routing=true-skill needs every puzzle's skill, and puzzle {unknown.id} has none")
