"""One interpreter in a sandbox, from outside. Whatever it sends may be forged, so it sends only text and raw pixels."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile

import msgspec
import psutil
from PIL import Image

from smart_solver.chat.tool import bubblewrap
from smart_solver.chat.tool.settings import MOST_FILES, PythonSettings
from smart_solver.errors import InputError

TICK_SECONDS, START_SECONDS = 0.05, 120
APPARMOR_SWITCH = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
FROM_CONDA = "  conda install -c conda-forge bubblewrap    # needs no root"
APPARMOR_PROFILE = """\
AppArmor forbids user namespaces here, as on Ubuntu 24.04. An administrator can allow them for bubblewrap:
  echo 'abi <abi/4.0>, profile bwrap {program} flags=(unconfined) {{ userns, }}' | sudo tee /etc/apparmor.d/bwrap
  sudo apparmor_parser -r /etc/apparmor.d/bwrap"""


class SandboxError(Exception):
    """The sandbox did not start, which is no fault of the code."""


@dataclass(frozen=True)
class Outcome:
    """`text` is what the call printed, and its error. `was_stopped` says that the interpreter has ended."""

    text: str
    pictures: tuple[Image.Image, ...] = ()
    has_failed: bool = False
    was_stopped: bool = False


class _Header(msgspec.Struct):
    error: str
    sizes: list[tuple[int, int]]


class Sandbox:
    """Call `start`, then `run`, and always `close`. It dies with the thread that started it, even after `kill -9`.

    The pictures that it shows are shrunk to `side` pixels.
    """

    def __init__(self, limits: PythonSettings, side: int) -> None:
        self._limits = limits
        self._side = side
        self._resources = ExitStack()
        self._bubblewrap: subprocess.Popen[bytes] | None = None
        self._worker: psutil.Process | None = None

    async def start(self, picture: Image.Image | None, seed: int = 0) -> None:
        """`picture` is in RGB. Only its pixels go in, with no file name or metadata."""
        orders = asdict(self._limits) | {"side": self._side, "seed": seed, "size": picture and picture.size}
        try:
            channel, info = self._spawn()
            # A character takes up to 12 bytes of JSON, and an error twice the limit of characters.
            longest = 2**16 + 24 * self._limits.characters
            self._incoming, self._outgoing = await asyncio.open_connection(sock=channel, limit=longest)
            self._resources.callback(self._outgoing.transport.abort)
            self._outgoing.write(f"{json.dumps(orders)}\n".encode())
            if picture:
                self._outgoing.write(await asyncio.to_thread(picture.tobytes))
            await asyncio.wait_for(self._receive(), START_SECONDS)
            self._worker = psutil.Process(json.loads(os.pread(info, 2**12, 0))["child-pid"])
            Path(f"/proc/{self._worker.pid}/oom_score_adj").write_text("1000")  # Short of memory, spare the job.
        except (InputError, OSError, ValueError, psutil.Error) as error:
            said = self._printed().strip()[-500:] if self._bubblewrap else ""
            raise SandboxError(said or str(error) or f"it took over {START_SECONDS} seconds") from error

    async def run(self, code: str, number: int = 1) -> Outcome:
        """Between calls the interpreter is suspended, so that no code runs off the clock."""
        assert self._worker
        os.ftruncate(self._output, 0)
        os.lseek(self._output, 0, os.SEEK_SET)
        self._outgoing.write(f"{json.dumps([number, code])}\n".encode())
        answer = asyncio.create_task(self._receive())
        try:
            self._worker.resume()
            cause = await self._passed_limit(self._worker, answer)
            if not cause:
                error, pictures = await answer
                self._worker.suspend()
                return Outcome(self._printed_with(error), pictures, has_failed=bool(error))
        except (OSError, ValueError, psutil.Error):
            cause = "Python crashed or was ended"
        finally:
            answer.cancel()
            await asyncio.gather(answer, return_exceptions=True)
        error = f"Error: {cause}. The call was stopped, and variables and files are as they were before it."
        return Outcome(self._printed_with(error), has_failed=True, was_stopped=True)

    async def close(self) -> None:
        """Returns when its processes are gone."""
        process = self._bubblewrap
        self._bubblewrap = None
        with self._resources, suppress(psutil.NoSuchProcess, ProcessLookupError):
            if process and self._worker:
                self._worker.kill()  # bubblewrap then collects it and ends, so no zombie is left.
            elif process:
                os.killpg(process.pid, signal.SIGKILL)
        if process:
            await asyncio.to_thread(process.wait)

    def _spawn(self) -> tuple[socket.socket, int]:
        """The channel to the worker, and the file that bubblewrap writes its process id to."""
        if sys.platform != "linux":
            raise InputError("this system is not Linux")
        from smart_solver.chat.tool.syscalls import write_filter

        ours, theirs = socket.socketpair()
        self._resources.enter_context(ours)
        with theirs, TemporaryFile() as seccomp:
            self._output = self._nameless_file()
            info = self._nameless_file()
            write_filter(seccomp.fileno())
            os.lseek(seccomp.fileno(), 0, os.SEEK_SET)
            self._bubblewrap = subprocess.Popen(
                [*bubblewrap.command(self._limits.disk_mb * 2**20, seccomp.fileno(), info), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=(theirs.fileno(), seccomp.fileno(), info),
                env={},
                start_new_session=True,  # So it has no terminal, and Ctrl-C is the job's alone to handle.
            )
        return ours, info

    def _nameless_file(self) -> int:
        return self._resources.enter_context(TemporaryFile(buffering=0)).fileno()

    async def _receive(self) -> tuple[str, tuple[Image.Image, ...]]:
        """Raises ValueError for what the worker would not send, or if it has ended."""
        try:
            header = msgspec.convert(json.loads(await self._incoming.readline()), _Header)
            sides = [side for size in header.sizes for side in size]
            if len(header.sizes) > self._limits.pictures or not all(0 < side <= self._side for side in sides):
                raise ValueError("too many pictures, or too large a one")
            pixels = [await self._incoming.readexactly(3 * width * height) for width, height in header.sizes]
        except (EOFError, RecursionError, msgspec.ValidationError) as error:
            raise ValueError("the interpreter's answer is broken") from error
        return header.error, tuple(Image.frombytes("RGB", *each) for each in zip(header.sizes, pixels, strict=True))

    async def _passed_limit(self, worker: psutil.Process, answer: asyncio.Task[object]) -> str | None:
        """Waits for the answer. Time spent waiting for a core or a disk is not counted, so load changes no result."""
        before = sum(worker.cpu_times()[:2])
        asleep = 0.0
        while True:
            since = time.monotonic()
            await asyncio.wait([answer], timeout=TICK_SECONDS)
            disk = os.statvfs(f"/proc/{worker.pid}/root{bubblewrap.HOME}")
            if disk.f_files - disk.f_ffree > MOST_FILES:  # Empty files take memory, and no room on the disk.
                return f"the limit of {MOST_FILES} files was passed"
            if answer.done():
                return None
            if worker.status() not in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
                asleep += min(time.monotonic() - since, 4 * TICK_SECONDS)
            if sum(worker.cpu_times()[:2]) - before + asleep > self._limits.seconds:
                return f"the limit of {self._limits.seconds:g} seconds was passed"

    def _printed(self) -> str:
        """Of a long output, only more than enough of each end."""
        enough = 4 * self._limits.characters
        rest = max(enough, os.fstat(self._output).st_size - enough)
        return (os.pread(self._output, enough, 0) + os.pread(self._output, enough, rest)).decode(errors="replace")

    def _printed_with(self, error: str) -> str:
        """The output and then the error, within the limit of characters."""
        most = self._limits.characters
        text = "\n".join(filter(None, [self._printed().rstrip(), error.rstrip()])).encode(errors="replace").decode()
        if len(text) <= most:
            return text
        note = f"[The limit of {most} characters was passed, so the middle is left out.]"
        return f"{text[: most // 2]}\n{note}\n{text[-(most // 2) :]}"


@cache
def require_sandbox() -> None:
    """Raises InputError unless a sandbox starts here, with its libraries."""

    async def problem() -> str | None:
        sandbox = Sandbox(PythonSettings(), side=1)
        try:
            await sandbox.start(None)
            outcome = await sandbox.run("import numpy, scipy")
            return outcome.text if outcome.has_failed else None
        except SandboxError as error:
            return str(error)
        finally:
            await sandbox.close()

    with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already runs an event loop.
        if cause := thread.submit(asyncio.run, problem()).result():
            without = "Code is never run outside a sandbox. To go without the tool, set solver.tools=[]."
            raise InputError(f"solver.tools=[python] has no sandbox: {cause}\n{_remedy(cause)}\n{without}")


def _remedy(cause: str) -> str:
    program = shutil.which("bwrap")
    if not program:
        apt = "  sudo apt install bubblewrap    # on Ubuntu 24.04 or Debian 12; that of Ubuntu 22.04 is too old"
        return (
            f"It needs Linux, libseccomp and bubblewrap 0.7 or later. Either of these gives that:\n{apt}\n{FROM_CONDA}"
        )
    if "Unknown option" in cause:
        return f"This bubblewrap is older than 0.7, as Ubuntu 22.04's is. Put a newer one on the PATH:\n{FROM_CONDA}"
    if APPARMOR_SWITCH.exists() and APPARMOR_SWITCH.read_text().strip() == "1":
        return APPARMOR_PROFILE.format(program=Path(program).resolve())
    return "It needs libseccomp, and user namespaces, which Docker's default profile and some clusters forbid."
