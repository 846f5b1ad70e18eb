"""The worker behind `submit`: answers every puzzle cheaply, then again with SAM tokens, then with captions too.

Its one argument is JSON, and it reports on standard output. It may be killed at any moment.
"""

import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from smart_solver.config import SOLVERS
from smart_solver.data.sources import read_to_submit
from smart_solver.errors import InputError, StageError
from smart_solver.evaluation.answers import to_line
from smart_solver.pipeline.job import check_puzzles
from smart_solver.puzzle import Detail, Puzzle
from smart_solver.runs import open_run
from smart_solver.runtime import cache
from smart_solver.runtime.memory import free_memory
from smart_solver.runtime.picture_index import Faults, index_pictures
from smart_solver.runtime.processes import end_with_leader
from smart_solver.solvers.runner import Runner

Report = Callable[[dict[str, Any]], None]

MOST_FAILURES = 8
"""When this many puzzles with different pictures fail before any succeeds, the fault is not theirs."""


def improve(run: str, data: str, overrides: Sequence[str], deadline: float, report: Report) -> None:
    """`deadline` is by `time.time`."""
    source, settings = open_run(run, overrides)
    puzzles, _ = read_to_submit(data)
    faults: Faults = {}
    with cache.best_effort() as unwritten, closing(Runner(source, settings)) as runner:
        keys = index_pictures(puzzles if settings.data.opens_pictures else [], settings.cache.dir, faults)
        for fault in faults.values():
            report({"fault": f"{fault}. It is answered without its picture."})
        runner.features.use(keys, puzzles)
        trained_on = sum(map(runner.was_trained_on, puzzles))
        report({"pictureless": sum(puzzle.picture not in keys for puzzle in puzzles), "trained_on": trained_on})
        runner.load()
        usable = _usable(runner, puzzles, report)
        for detail in Detail:
            usable = _pass(runner, usable, detail, deadline, report)
            if unwritten:
                report({"fault": f"The cache was kept in memory: {unwritten[0]}"})


def _usable(runner: Runner, puzzles: Sequence[Puzzle], report: Report) -> dict[int, Puzzle]:
    """By position, those that the solver takes. The others keep their guess."""
    usable = {}
    problems = []
    for position, puzzle in enumerate(puzzles):
        try:
            for each in (runner, *runner.members):
                check_puzzles([puzzle], each.settings)
            runner.check([puzzle])
            usable[position] = puzzle
        except InputError as error:
            problems.append(str(error))
            report({"declined": position})
    if not usable:
        raise InputError(*problems[:1])
    for problem in problems:
        report({"fault": f"{problem}. Its answer is a guess."})
    return usable


def _pass(
    runner: Runner, puzzles: dict[int, Puzzle], detail: Detail, deadline: float, report: Report
) -> dict[int, Puzzle]:
    """Returns the puzzles that did not fail. After an error the rest are tried in halves, to find its cause."""
    waiting = [list(puzzles)]
    failures = {}
    answered = set()
    while waiting:
        positions = waiting.pop()
        try:
            for at, prediction in runner.improve([puzzles[position] for position in positions], detail, deadline):
                answered.add(positions[at])
                if prediction.choice is not None:  # Or else the answer before it stands.
                    report({"position": positions[at], "prediction": to_line(prediction), "detail": detail.name})
                elif not prediction.has_failed:
                    report({"declined": positions[at]})
        except Exception as error:  # Whatever one puzzle sets off in a library must cost only that puzzle.
            rest = [position for position in positions if position not in answered] or positions
            if len(rest) > 1:
                waiting += [rest[1::2], rest[::2]]  # Alternately, since neighbours tend to share a fault.
                continue
            failures[rest[0]] = error.with_traceback(None)  # Its frames hold tensors.
            report({"fault": f"puzzle {puzzles[rest[0]].id}: {error}. It keeps its earlier answer."})
            report({"declined": rest[0]})
            causes = {runner.features.key(puzzles[position]) or position for position in failures}
            if len(causes) == MOST_FAILURES and not answered:
                raise
        finally:
            free_memory()
    runner.features.unload()
    if len(failures) > 1 and not answered:
        raise failures.popitem()[1]
    return {position: puzzle for position, puzzle in puzzles.items() if position not in failures}


def _main() -> None:
    end_with_leader()
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever a library prints must not pass for a report.

    def report(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=channel)

    try:
        solvers, run, data, overrides, deadline = json.loads(sys.argv[1])
        SOLVERS.update(solvers)  # The program that called `submit` may have added its own.
        improve(run, data, overrides, deadline, report)
    except (InputError, StageError, OSError) as error:
        report({"failure": str(error), "refused": isinstance(error, InputError)})
    else:
        report({"finished": True})


if __name__ == "__main__":
    _main()
