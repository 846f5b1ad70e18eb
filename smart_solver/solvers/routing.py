"""Which of the routed solver's models learns from, and answers, which puzzles."""

from collections.abc import Iterable

from smart_solver.config import RoutedSettings, Routing
from smart_solver.evaluation.values import number_in
from smart_solver.puzzle import Expert, Puzzle


def experts_for(routing: Routing) -> list[Expert]:
    return [routing] if routing in ("key", "value") else ["key", "value"]


def share_of(expert: Expert, puzzles: Iterable[Puzzle], solver: RoutedSettings) -> list[Puzzle]:
    """The puzzles that the model learns from. A model that works alone takes them all."""
    takes_all = solver.routing == expert or solver.train_on == "all"
    return [puzzle for puzzle in puzzles if takes_all or _suits(expert, puzzle)]


def _suits(expert: Expert, puzzle: Puzzle) -> bool:
    if puzzle.skill:
        return puzzle.skill.expert == expert
    # Any choice has a letter. Of the other sets' answers, only numbers are like those of the value model's skills.
    return expert == "key" or not puzzle.split or number_in(puzzle.answer_text or "") is not None
