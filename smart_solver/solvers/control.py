"""Shows whether each model reads the picture: its accuracy beside its accuracy with the pictures shuffled."""

from collections.abc import Sequence

from smart_solver.evaluation.controls import changed
from smart_solver.evaluation.scores import Control, score
from smart_solver.puzzle import Puzzle
from smart_solver.solvers.experts import Experts
from smart_solver.solvers.routed import RoutedSolver
from smart_solver.solvers.routing import experts_for, share_of


def shuffle_control(experts: Experts, puzzles: Sequence[Puzzle]) -> dict[str, Control]:
    """Each model on its own skills. Captions and SAM tokens belong to the picture, so they move with it."""
    found = {}
    for name in experts_for(experts.settings.solver.routing):
        share = share_of(name, puzzles, experts.settings.solver)
        if swapped := changed(share, "shuffled", experts.settings.seed):
            ids = {puzzle.id for puzzle in swapped}
            share = [puzzle for puzzle in share if puzzle.id in ids]
            own = RoutedSolver(experts, name, f"The {name} model, own pictures").solve(share)
            shuffled = RoutedSolver(experts, name, f"The {name} model, shuffled pictures").solve(swapped)
            found[str(name)] = Control(len(share), score(share, own).accuracy, score(share, shuffled).accuracy)
    return found
