"""What a solver needs of its puzzles and its run. This loads no torch, so a bad plan is refused at once."""

from collections.abc import Sequence
from pathlib import Path

from smart_solver.config import Settings
from smart_solver.data.splits import Splits
from smart_solver.errors import InputError
from smart_solver.puzzle import Puzzle
from smart_solver.runs import Run
from smart_solver.solvers.routing import experts_for, share_of


def trained_models(settings: Settings) -> list[str]:
    return list(experts_for(settings.solver.routing))


def open_run(name: str | Path, overrides: Sequence[str]) -> tuple[Run, Settings]:
    run = Run(name)
    settings = run.settings(overrides)
    run.require_weights(trained_models(settings), best=settings.solver.checkpoint == "best")
    return run, settings


def check_trainable(splits: Splits, settings: Settings) -> None:
    place, solver = settings.data.path, settings.solver
    if not splits.train:
        raise InputError(
            f"{place}: the {settings.data.scheme} scheme leaves no puzzles to train on; "
            "for puzzles of your own, set data.scheme=instance or data.scheme=all"
        )
    if unanswered := next((puzzle for puzzle in splits.train + splits.val if puzzle.answer_text is None), None):
        raise InputError(f"{place}: training needs answers, and puzzle {unanswered.id} has none")
    _require_options(splits.train + splits.val)
    for expert in experts_for(solver.routing):
        if not share_of(expert, splits.train, solver):
            other = "key" if expert == "value" else "value"
            raise InputError(f"{place}: no training puzzle suits the {expert} model; set solver.routing={other}")
        if solver.checkpoint == "best" and not share_of(expert, splits.val, solver):
            raise InputError(f"solver.checkpoint=best: {place} has no validation puzzle for the {expert} model")


def check_answerable(puzzles: Sequence[Puzzle], settings: Settings) -> None:
    _require_options(puzzles)
    if settings.solver.routing == "true-skill" and (unknown := next((p for p in puzzles if not p.skill), None)):
        raise InputError(f"solver.routing=true-skill needs every puzzle's skill, and puzzle {unknown.id} has none")


def _require_options(puzzles: Sequence[Puzzle]) -> None:
    if open_ended := next((puzzle for puzzle in puzzles if not puzzle.options), None):
        raise InputError(f"puzzle {open_ended.id} of {open_ended.source} has no options, which this solver needs")
