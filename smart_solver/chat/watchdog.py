"""Runs a command, and ends it with all its processes when standard input closes.

The job holds the other end of that pipe, so an engine frees its GPUs even after `kill -9` of the job.
"""

import os
import select
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

GRACE_SECONDS, LOOK_SECONDS = 1.5, 5
SHARED_MEMORY = Path("/dev/shm")


def shared_files(pid: int) -> set[int]:
    """The inodes of the shared memory that a process and its descendants have mapped."""
    found = set()
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with suppress(OSError):
                lines = Path(f"/proc/{process.pid}/maps").read_text(errors="replace").splitlines()
                found |= {int(line.split()[4]) for line in lines if f" {SHARED_MEMORY}/" in line}
    return found


def main(command: list[str]) -> int:
    """The command's exit status."""
    others = set(SHARED_MEMORY.glob("*"))
    mapped = set[int]()
    engine = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)

    def send(number: signal.Signals) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(engine.pid, number)

    def end_with_the_job() -> None:
        while not select.select([0], [], [], LOOK_SECONDS)[0]:
            mapped.update(shared_files(engine.pid))
        mapped.update(shared_files(engine.pid))
        send(signal.SIGTERM)
        threading.Event().wait(GRACE_SECONDS)
        send(signal.SIGKILL)

    signal.signal(signal.SIGTERM, lambda *_: send(signal.SIGKILL))
    threading.Thread(target=end_with_the_job, daemon=True).start()
    status = engine.wait()
    send(signal.SIGKILL)  # Its workers may outlive it.
    for path in set(SHARED_MEMORY.glob("*")) - others:  # A killed process leaves its own behind.
        with suppress(OSError):
            if path.stat().st_ino in mapped:
                path.unlink()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
