"""Training and answering, on all of a job's ranks."""

import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, cast

from smart_solver.data.splits import Splits
from smart_solver.evaluation.guess import fit_guesser
from smart_solver.files import write_whole
from smart_solver.machine import free_memory
from smart_solver.perception.percepts import Percepts
from smart_solver.puzzle import Prediction, Puzzle
from smart_solver.runs import Run, data_fingerprint
from smart_solver.solvers.control import shuffle_control
from smart_solver.solvers.journal import answer_into
from smart_solver.solvers.routed import RoutedSolver
from smart_solver.stages.methods import method_of


def train(run: Run, percepts: Percepts, splits: Splits, leaks: Sequence[Mapping[str, Any]]) -> None:
    settings, is_lead = percepts.settings, percepts.machine.ranks.is_lead
    facts = {"guesser": fit_guesser(splits.train), "leaks": leaks}
    with run.training(settings, data_fingerprint(splits, percepts.keys), facts) if is_lead else nullcontext():
        if is_lead:
            run.note_trained_on(splits.train, percepts.keys)
        method_of(settings).train(run, percepts, splits)
    free_memory()


def answer(run: Run, percepts: Percepts, puzzles: Sequence[Puzzle], out: Path | None) -> list[Prediction]:
    solver = partial(method_of(percepts.settings).open, run, percepts)
    if out:
        return answer_into(out, run, percepts, solver, puzzles)
    predictions = solver().solve(puzzles)
    run.flag_trained_on(predictions, puzzles, percepts.keys)
    return predictions


def control(run: Run, percepts: Percepts, puzzles: Sequence[Puzzle]) -> None:
    if percepts.machine.ranks.is_lead:
        experts = cast(RoutedSolver, method_of(percepts.settings).open(run, percepts)).experts
        figures = {name: asdict(control) for name, control in shuffle_control(experts, puzzles).items()}
        write_whole(run.control, json.dumps(figures, indent=2) + "\n")
    percepts.machine.ranks.wait()
