"""A submission within a time budget. This process loads no torch: it writes guesses, then takes a worker's answers."""

import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from smart_solver import migrations
from smart_solver.config import SOLVERS
from smart_solver.data.sources import read_to_submit
from smart_solver.errors import InputError
from smart_solver.evaluation.answers import from_line, read_answers, require_replaceable, write_submission
from smart_solver.evaluation.guess import SHARED, guess
from smart_solver.puzzle import Prediction
from smart_solver.runs import open_run
from smart_solver.runtime.files import user_path
from smart_solver.runtime.processes import LEADER_VARIABLE
from smart_solver.unused import refuse_unused_on

RESERVE_SECONDS = 3.0
"""Kept back from the budget, to stop the worker and write the file a last time."""


@dataclass
class Submission:
    """`passes` names what each of the `predictions` came from: `guess`, `picture`, `sam` or `caption`."""

    predictions: list[Prediction]
    passes: list[str]
    faults: list[str] = field(default_factory=list)
    """Each record, picture or puzzle that could not be used as it was, with the cause."""
    pictureless: int = 0
    trained_on: int = 0
    declined: set[int] = field(default_factory=set)
    """The positions of the puzzles that the models were given, and had no answer to."""
    is_written: bool = False
    """False if the file was left as it was, since guesses would have replaced its answers."""
    failure: str | None = None
    refused: bool = False
    """Whether the failure was one of input, such as a missing GPU."""
    finished: bool = False

    @property
    def counts(self) -> Counter[str]:
        return Counter(self.passes)

    @property
    def is_answered(self) -> bool:
        """Whether no guess is left that a model will replace."""
        guesses = {position for position, name in enumerate(self.passes) if name == "guess"}
        return len(guesses) < len(self.passes) and guesses <= self.declined


def submit(
    run: str | Path,
    data: str | Path,
    out: str | Path,
    overrides: Sequence[str] = (),
    budget: float = 300,
    started: float | None = None,
) -> Submission:
    """Writes the challenge's answer file within `budget` seconds of `started`, by `time.time`, or else of now.

    A file that holds other answers than the guesses is replaced only when the models have answered.
    """
    if not budget > 0:
        raise InputError(f"--budget {budget}: must be a number of seconds above 0")
    deadline = (started or time.time()) + budget - RESERVE_SECONDS
    out = user_path(out)
    require_replaceable(out, "submission")
    source, settings = open_run(run, overrides)
    puzzles, faults = read_to_submit(data)
    if not any(puzzle.options for puzzle in puzzles):
        raise InputError(f"{data}: a submission holds letters, and these puzzles have no options; `run` answers them")
    refuse_unused_on(settings, puzzles)
    guesses = guess({SHARED: migrations.option_weights(source.record())}, puzzles)
    result = Submission(guesses, ["guess"] * len(puzzles), list(faults))
    earlier = read_answers(out) if out.exists() and out.stat().st_size else guesses
    if [(each.id, each.choice) for each in earlier] == [(each.id, each.choice) for each in guesses]:
        write_submission(out, guesses)
        result.is_written = True
    orders = {
        "run": str(run),
        "data": str(data),
        "overrides": list(overrides),
        "deadline": deadline,
        "solvers": SOLVERS,
    }
    with closing(_reports(orders, deadline)) as batches:
        for reports in batches:
            for report in reports:
                _take(report, result)
            if result.is_written or result.is_answered:
                write_submission(out, result.predictions)
                result.is_written = True
    return result


def _take(report: dict[str, Any], result: Submission) -> None:
    if "prediction" in report:
        result.predictions[report["position"]] = from_line(report["prediction"])
        result.passes[report["position"]] = report["detail"].lower()
    elif "declined" in report:
        result.declined.add(report["declined"])
    elif "fault" in report:
        if report["fault"] not in result.faults:
            result.faults.append(report["fault"])
    else:
        vars(result).update(report)


def _reports(orders: dict[str, Any], deadline: float) -> Generator[list[dict[str, Any]]]:
    """What the worker has reported since the last time, until it ends or the deadline comes."""
    if time.time() >= deadline:
        return
    environment = os.environ | {LEADER_VARIABLE: str(os.getpid()), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", "smart_solver.pipeline.passes"]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
    inbox: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(worker, orders, inbox), daemon=True).start()
    try:
        while (left := deadline - time.time()) > 0:
            with suppress(queue.Empty):
                reports = [inbox.get(timeout=min(left, 60)), *(inbox.get() for _ in range(inbox.qsize()))]
                yield reports
                if reports[-1].keys() & {"finished", "failure"}:
                    return
    finally:
        worker.kill()
        with suppress(subprocess.TimeoutExpired):
            worker.wait(RESERVE_SECONDS / 3)


def _listen(worker: subprocess.Popen[str], orders: dict[str, Any], inbox: queue.SimpleQueue[dict[str, Any]]) -> None:
    assert worker.stdin and worker.stdout
    with suppress(OSError, ValueError), worker.stdout:  # It may be killed in the middle of a line.
        with worker.stdin:
            json.dump(orders, worker.stdin)
        for line in worker.stdout:
            report = json.loads(line)
            inbox.put(report)
            if report.keys() & {"finished", "failure"}:
                return
    inbox.put({"failure": f"the process that runs the models ended with status {worker.wait()}"})
