"""A few batches of every stage through the real code, to learn in minutes what a job of days will do."""

import math
import time
from pathlib import Path

from smart_solver.config import Devices, Settings, served_chats
from smart_solver.errors import InputError
from smart_solver.pipeline.job import check_job, read_job, require_device
from smart_solver.pipeline.rehearsal.forecast import Prices, Rehearsal
from smart_solver.runs import Run, open_run, settings_with_members
from smart_solver.runtime.picture_index import peek_index


def rehearse(
    settings: Settings,
    out: str | Path | None = None,
    devices: Devices = "configured",
    started: float | None = None,
    prices: Prices | None = None,
) -> Rehearsal:
    """Checks the machine, and forecasts `run(settings, out)`. It leaves no run; what it computes stays in the cache.

    `started`, by `time.time`, is when the command began, if that was before this call. `prices` are those of a
    million prompt tokens and a million completion tokens.
    """
    if prices and not (len(prices) == 2 and all(0 <= price < math.inf for price in prices)):
        raise InputError("--prices: expected two numbers from 0 up, for a million prompt and completion tokens")
    if prices and not _asks_a_server(settings):
        raise InputError("--prices would have no effect: this job asks no server")
    started = started or time.time()
    run = Run(out) if out else None
    job = read_job(settings, run)
    check_job(job, will_answer=True)
    known, unopened = peek_index(job.puzzles if job.settings.data.opens_pictures else [], job.settings.cache.dir)
    require_device(job.settings)

    from smart_solver.pipeline.rehearsal.trial import try_stages

    blank = {puzzle.picture for puzzle in job.puzzles if puzzle.text_only}
    job.keys = {path: key for path, key in unopened.items() if path not in blank} | known
    return try_stages(job, unopened, run, devices, started, prices)


def _asks_a_server(settings: Settings) -> bool:
    every = settings_with_members(settings)
    if teacher := settings.solver.teacher_run():
        every.append(open_run(teacher)[1])
    return any(map(served_chats, every))
