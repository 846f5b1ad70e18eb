"""Answering that is shared between ranks, and that a killed job need not repeat."""

import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from smart_solver.cache import Store, digest
from smart_solver.evaluation.answers import from_line, to_line, write_predictions
from smart_solver.perception.percepts import Percepts
from smart_solver.puzzle import Prediction, Puzzle
from smart_solver.runs import Run, facts_of
from smart_solver.solvers.solver import Solver


def answer_into(
    out: Path, run: Run, percepts: Percepts, solver: Callable[[], Solver], puzzles: Sequence[Puzzle]
) -> list[Prediction]:
    """Writes the predictions to `out`. Until all are known, they are kept in a hidden folder beside it."""
    ranks, folder = percepts.machine.ranks, out.with_name(f".{out.name}.partial")
    journal = Store(folder, "answers", run.identity(percepts.settings) | {"precision": percepts.machine.precision})
    own = ranks.share(puzzles)
    keys = [digest(json.dumps(facts_of(puzzle, percepts.keys)).encode()) for puzzle in own]
    if missing := [position for position, key in enumerate(keys) if key not in journal]:
        with journal.writer() as add:
            for position, prediction in solver().stream([own[position] for position in missing]):
                add({keys[missing[position]]: to_line(prediction).encode()})
    shares = ranks.gather(journal.read(keys))
    predictions = [from_line(shares[at % ranks.size][at // ranks.size].decode()) for at in range(len(puzzles))]
    run.flag_trained_on(predictions, puzzles, percepts.keys)
    if ranks.is_lead:
        write_predictions(out, predictions)
        shutil.rmtree(folder, ignore_errors=True)
    ranks.wait()
    return predictions
