"""How each kind of solver is trained and opened. A new solver adds one entry to the table."""

from collections.abc import Callable
from dataclasses import dataclass

from smart_solver.config import Settings
from smart_solver.data.splits import Splits
from smart_solver.machine import if_out_of_memory
from smart_solver.models.sizes import Sizes, routed_sizes
from smart_solver.perception.percepts import Percepts
from smart_solver.runs import Run
from smart_solver.solvers.expert_learner import ExpertLearner
from smart_solver.solvers.experts import Experts
from smart_solver.solvers.routed import RoutedSolver
from smart_solver.solvers.routing import experts_for, share_of
from smart_solver.solvers.solver import Solver

TOO_LARGE = "the frozen model does not fit; set solver.quantize=8bit or 4bit"


@dataclass(frozen=True)
class Method:
    sizes: Callable[[Settings], Sizes]
    train: Callable[[Run, Percepts, Splits], None]
    """Trains the models that the run lacks."""
    open: Callable[[Run, Percepts], Solver]


def method_of(settings: Settings) -> Method:
    return METHODS[settings.solver.kind]


def _train_routed(run: Run, percepts: Percepts, splits: Splits) -> None:
    from smart_solver.training.fit import fit

    routing = percepts.settings.solver.routing
    with if_out_of_memory(TOO_LARGE):
        experts = Experts(percepts, experts_for(routing))
    experts.prompter.check(puzzle for puzzles in splits for puzzle in puzzles)
    for name in [name for name in experts_for(routing) if not run.weights(name).exists()]:
        train, val = (share_of(name, part, percepts.settings.solver) for part in (splits.train, splits.val))
        fit(ExpertLearner(experts, name), train, val, run)


def _open_routed(run: Run, percepts: Percepts) -> RoutedSolver:
    routing = percepts.settings.solver.routing
    with if_out_of_memory(TOO_LARGE):
        experts = Experts(percepts, experts_for(routing))
    for name in experts_for(routing):
        experts.load(run, name)
    return RoutedSolver(experts, routing)


METHODS = {"routed": Method(lambda settings: routed_sizes(settings.solver), _train_routed, _open_routed)}
