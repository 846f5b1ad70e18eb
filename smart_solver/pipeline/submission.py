"""A submission within a time budget. This process loads no torch: it writes guesses, then takes a worker's answers."""

import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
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
POLL_SECONDS = 0.1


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

    def take(self, report: dict[str, Any]) -> None:
        """Adds one of the worker's reports."""
        if "prediction" in report:
            self.predictions[report["position"]] = from_line(report["prediction"])
            self.passes[report["position"]] = report["detail"].lower()
        elif "declined" in report:
            self.declined.add(report["declined"])
        elif "fault" not in report:
            vars(self).update(report)
        elif report["fault"] not in self.faults:
            self.faults.append(report["fault"])

    def save(self, out: Path) -> None:
        """Earlier answers in `out` stay until no guess is left that a model will replace."""
        guesses = {position for position, name in enumerate(self.passes) if name == "guess"}
        if self.is_written or (len(guesses) < len(self.passes) and guesses <= self.declined):
            write_submission(out, self.predictions)
            self.is_written = True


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
    result.is_written = [(each.id, each.choice) for each in earlier] == [(each.id, each.choice) for each in guesses]
    result.save(out)
    if time.time() < deadline:
        _improve(result, out, [SOLVERS, str(run), str(data), list(overrides), deadline], deadline)
    return result


def _improve(result: Submission, out: Path, orders: list[Any], deadline: float) -> None:
    """Starts the worker, and saves its answers as they come, until it ends or the deadline does."""
    environment = os.environ | {LEADER_VARIABLE: str(os.getpid()), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", "smart_solver.pipeline.passes", json.dumps(orders)]
    worker = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
    inbox: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()

    def listen() -> None:
        assert worker.stdout
        with suppress(ValueError), worker.stdout:  # It may be killed in the middle of a line.
            for line in worker.stdout:
                inbox.put(json.loads(line))
        inbox.put({"failure": f"the process that runs the models ended with status {worker.wait()}"})

    threading.Thread(target=listen, daemon=True).start()
    try:
        while time.time() < deadline and not (result.finished or result.failure):
            with suppress(queue.Empty):
                result.take(inbox.get(timeout=POLL_SECONDS))
                if inbox.empty():
                    result.save(out)
    finally:
        worker.kill()
        result.save(out)
        with suppress(subprocess.TimeoutExpired):
            worker.wait(RESERVE_SECONDS / 3)
