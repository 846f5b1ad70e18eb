"""What a process can tell of its place in a job before torch loads, and how it ends with the others."""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

LEADER_VARIABLE = "SMART_SOLVER_LEADER"
"""The id of the process that started this one, where smart-solver started it."""
RANK_VARIABLES = re.compile(r"(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")
"""A process's place among its ranks, as launchers tell it."""
SPECIAL_STEPS = 0xFFFFFFF0
"""From here up, SLURM's step ids stand for a batch script or salloc's shell, and not for an srun."""

_alarm: Callable[[], None] | None = None
_clean_ups: list[Callable[[], None]] = []


def is_lead() -> bool:
    """Whether this process is rank 0, which speaks for the job. A variable counts only if its launcher is at work."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return os.environ.get("RANK", "0") == "0"
    if slurm_tasks() > 1:
        return os.environ.get("SLURM_PROCID", "0") == "0"
    return os.environ.get(LEADER_VARIABLE, str(os.getpid())) == str(os.getpid())


def is_launched() -> bool:
    """Whether a launcher has started every rank of the job."""
    return "TORCHELASTIC_RUN_ID" in os.environ or slurm_tasks() > 1


def slurm_tasks() -> int:
    """How many copies of this command srun has started.

    A batch script, or a shell from `salloc` or `srun --pty`, is one process however many tasks its job asked for.
    The job's name cannot tell these apart: an srun inside salloc has the shell's.
    """
    env = os.environ
    if step := env.get("SLURM_STEP_ID"):
        is_task = 0 <= int(step) < SPECIAL_STEPS and not _is_typed_at_a_task()
    else:
        is_shell = env.get("ENVIRONMENT") == "BATCH" or env.get("SLURM_JOB_NAME") in ("bash", "interactive")
        is_task = "SLURM_PROCID" in env and not is_shell
    return int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS") or 1) if is_task else 1


def _is_typed_at_a_task() -> bool:
    """Whether the task that srun started is another process, which holds a terminal."""
    task = int(os.environ.get("SLURM_TASK_PID", os.getpid()))
    with suppress(psutil.Error):
        return task != os.getpid() and bool(psutil.Process(task).terminal())
    return False


def end_with_leader() -> None:
    """After `kill -9` of the command, its other processes would go on holding their GPUs."""
    leader = int(os.environ.get(LEADER_VARIABLE, os.getpid()))

    def watch() -> None:
        while os.getppid() == leader:
            time.sleep(0.2)
        os._exit(1)

    if leader != os.getpid():
        threading.Thread(target=watch, daemon=True).start()


def become_rank(alarm: Callable[[], None]) -> None:
    """From now on this process is one rank of several. `alarm` tells the others that it has failed."""
    global _alarm
    _alarm = alarm
    print_traceback = sys.excepthook

    def fail(*error: object) -> None:
        print_traceback(*error)  # type: ignore[arg-type]
        leave_peers(1)

    sys.excepthook = fail


@contextmanager
def on_failure(clean_up: Callable[[], None]) -> Iterator[None]:
    """Calls `clean_up` if the block raises, and also if another rank's failure ends this process inside it."""
    _clean_ups.append(clean_up)
    try:
        yield
    except Exception:
        clean_up()
        raise
    finally:
        _clean_ups.remove(clean_up)


def clean_up_now() -> None:
    """For a process that is about to end without unwinding."""
    for clean_up in reversed(_clean_ups):
        with suppress(OSError):
            clean_up()


def leave_peers(status: int) -> None:
    """Ends every rank, if there are several. An orderly exit would wait on NCCL for peers that are waiting for it."""
    if _alarm:
        sys.stdout.flush()
        sys.stderr.flush()
        with suppress(RuntimeError):  # The others may be gone already.
            _alarm()
        os._exit(status)
