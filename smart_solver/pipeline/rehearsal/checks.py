"""What a rehearsal asks of the machine before it starts."""

import os
import socket
import time
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed

from smart_solver.config import Settings, model_settings
from smart_solver.errors import InputError, StageError
from smart_solver.pipeline.job import Job, check_engines
from smart_solver.pipeline.rehearsal.forecast import Check, Rehearsal
from smart_solver.runs import Run, settings_with_members
from smart_solver.runtime import hub
from smart_solver.runtime.disk import nearest_existing, require_room, size_text
from smart_solver.runtime.files import user_path
from smart_solver.runtime.machine import INSTALL, Machine, driver_version, has_bf16
from smart_solver.runtime.prefetch import CORES
from smart_solver.solvers.provenance import training_hashes

CORES_FOR_A_GPU = 4
"""With fewer, decoding pictures leaves the card waiting."""
REACH = timedelta(minutes=2)


def check_machine(job: Job, machine: Machine, folder: Path, unopened: int) -> list[Check]:
    """Every rank calls it. The lead has made `folder` beside the run's. What would stop the job raises an error."""
    checks = [*_cards(machine), _ranks(machine, folder), _cores(machine)]
    checks += [Check("Engine", line) for line in check_engines(job.settings)]

    # The models are downloaded and hashed here, so that no forecast counts that.
    models = {model.get() for own in settings_with_members(job.settings) for model in model_settings(own).values()}
    size = sum(path.stat().st_size for model in models for path in hub.model_files(model))
    hub.pin_models(job.settings)
    training_hashes(job.settings)
    machine.ranks.barrier()
    checks.append(Check("Models", f"{len(models)} on this machine, in {size_text(size)}" if models else "none to load"))

    data = "{:,} puzzles to train on, {:,} for validation and {:,} for the test".format(*map(len, job.splits))
    if unopened:
        data += f"; {unopened:,} pictures are there, but not opened yet"
    return [*checks, Check("Data", data)]


def check_disk(result: Rehearsal, in_run: int, settings: Settings, run: Run) -> Iterator[Check]:
    """One for each folder that grows. Raises InputError if one lacks the room."""
    cache = user_path(settings.cache.dir)
    total = sum(stage.disk_bytes for stage in result.stages)
    if total > in_run:
        yield Check("Disk", require_room("The cache", cache, total - in_run))
    if in_run:
        yield Check("Disk", require_room("The run", run.folder, in_run))
        if nearest_existing(cache).stat().st_dev == nearest_existing(run.folder).stat().st_dev:
            require_room("The job", run.folder, total)


def _cards(machine: Machine) -> Iterator[Check]:
    is_native = machine.precision == "fp32" or has_bf16(machine.is_gpu)
    if not machine.is_gpu:
        note = "" if is_native else "; it only emulates bf16, which is slower than precision=fp32"
        yield Check("Device", f"{machine}, with torch {torch.__version__}{note}", is_native)
        return
    driver = ".".join(map(str, driver_version() or "?"))
    found = f"runs up to CUDA {driver}, and torch {torch.__version__} was built for CUDA {torch.version.cuda}"
    try:
        torch.ones(8, 8, device=machine.device).matrix_power(2).sum().item()
    except RuntimeError as error:
        raise InputError(
            f"torch cannot compute on this card ({error}). The driver {found}. Try:\n  {INSTALL}"
        ) from error
    yield Check("Driver", found)
    own = (torch.cuda.get_device_name(), *torch.cuda.mem_get_info(), is_native)
    for rank, (name, free, total, native) in enumerate(machine.ranks.all_gather(own)):
        is_free = free > total - 2 * 2**30
        notes = "" if is_free else "; another process holds part of it"
        if not native:
            notes += "; it only emulates bf16"
        yield Check(f"Card {rank}", f"{name}, {size_text(free)} free of {size_text(total)}{notes}", is_free and native)


def _ranks(machine: Machine, folder: Path) -> Check:
    """By the backend that carries the gradients, which is NCCL on GPUs."""
    ranks = machine.ranks
    if ranks.size == 1:
        return Check("Ranks", "one")
    ones = torch.ones(2**22, device=machine.device)
    began = time.perf_counter()
    try:
        distributed.all_reduce(ones, async_op=True).wait(REACH)
    except RuntimeError as error:
        raise StageError(f"rank {ranks.rank} cannot reach the others ({error}); NCCL_DEBUG=INFO shows why") from error
    if not (ones == ranks.size).all():
        raise StageError("the ranks' sum of a tensor came out wrong; try NCCL_P2P_DISABLE=1")
    seconds = time.perf_counter() - began
    hosts = dict(ranks.all_gather((socket.gethostname(), folder.exists())))
    for host, sees_folder in hosts.items():
        if not sees_folder:
            raise InputError(f"{host} does not see {folder.parent}; all nodes must share the run's folder")
    return Check("Ranks", f"{ranks.size} on {len(hosts)} machine(s) summed {size_text(ones.nbytes)} in {seconds:.1f} s")


def _cores(machine: Machine) -> Check:
    own = frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(CORES))
    sharing = Counter(machine.ranks.all_gather((socket.gethostname(), own)))
    fewest = min(len(cores) / ranks for (_, cores), ranks in sharing.items())
    is_enough = fewest >= (CORES_FOR_A_GPU if machine.is_gpu else 1)
    advice = "" if is_enough else "; too few to decode pictures in time. Under SLURM, ask for --cpus-per-task=8"
    return Check("Cores", f"{fewest:g} for each rank{advice}", is_enough)
