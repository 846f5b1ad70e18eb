"""One sample's variables, which outlive the process that holds them.

Each call's result is cached, and a cached call is not run. Before the first new one, a fresh interpreter runs the
earlier calls again. That brings the variables back after a killed job, and after a call that had to be stopped.
"""

import asyncio
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import psutil
from PIL import Image, ImageOps

from smart_solver.chat.conversation import CallResult
from smart_solver.chat.layout import MOST_SEQUENCES
from smart_solver.chat.replies import ReplyCache
from smart_solver.chat.tool.sandbox import Outcome, Sandbox, SandboxError
from smart_solver.chat.tool.settings import PythonSettings
from smart_solver.errors import InputError
from smart_solver.runtime.pictures import DECODERS, open_picture, png_url, thumbnail_url

THUMBNAIL_BYTES = 8000
SHORTEST_SIDE, WIDEST_RATIO = 32, 50
"""Models' processors refuse a picture that is much smaller or thinner."""
ADDRESS = re.compile(r"\bat 0x[0-9a-fA-F]+")


class Sandboxes:
    """What all of a job's sessions share. It lets no more live at once than the free memory holds at their limits."""

    def __init__(self, limits: PythonSettings, side: int, cache: ReplyCache, most: int) -> None:
        self.limits = limits
        self.side = side
        self.cache = cache
        self.places = asyncio.Semaphore(most)
        self.starting = asyncio.Semaphore(DECODERS)
        self.used = Counter[str]()
        """The `samples` that have ended, and their `calls`."""


def most_sandboxes(limits: PythonSettings, concurrency: int | None, ranks: int) -> int:
    """For each of `ranks`. The output is a file of its own, as large as the disk at most."""
    each = (limits.memory_mb + 2 * limits.disk_mb) * 2**20
    return max(1, min(2 * (concurrency or MOST_SEQUENCES), psutil.virtual_memory().available // (ranks * each)))


class Session:
    """Its sandbox starts at the first call that the cache lacks, and stays until `close`."""

    _sandbox: Sandbox | None = None
    _has_place = False

    def __init__(self, sandboxes: Sandboxes, picture: Path | None, seed: int) -> None:
        self.sandboxes = sandboxes
        self._picture = picture
        self._seed = seed
        self._history: dict[int, tuple[str, CallResult]] = {}

    async def call(self, number: int, code: str, key: bytes) -> CallResult:
        """Raises SandboxError, and caches nothing, if no sandbox starts."""
        cache = self.sandboxes.cache
        result = cache.get_result(key)
        own = None
        if not result:
            warning = await self._restore()
            own = replace(await self._run(number, code), warning=warning)
            result = cache.get_result(key)  # An equal puzzle may have come first.
            if not result:
                cache.put_result(key, own)
                result = own
        if result != own:
            await self._stop()  # Its variables are not those that the model is told of.
        if not result.was_stopped:
            self._history[number] = code, result
        return result

    async def close(self) -> None:
        try:
            await self._stop()
        finally:
            if self._has_place:
                self.sandboxes.places.release()

    async def _restore(self) -> str:
        """Makes an interpreter ready. Returns a warning for the model, if earlier calls went another way this time."""
        changed = set()
        while not self._sandbox:
            await self._start()
            for number, (code, result) in self._history.items():
                again = await self._run(number, code)
                if _seen(again) != _seen(result):
                    changed.add(number)
                if again.was_stopped:
                    del self._history[number]
                    break
        if not changed:
            return ""
        return (
            f"Warning: Python was restarted, and your earlier calls were run again. Call "
            f"{' and '.join(map(str, sorted(changed)))} gave another result, so variables may differ from what you saw."
        )

    async def _start(self) -> None:
        shared = self.sandboxes
        if not self._has_place:
            self._has_place = await shared.places.acquire()
        async with shared.starting:
            try:
                picture = await asyncio.to_thread(open_picture, self._picture) if self._picture else None
            except InputError as error:
                raise SandboxError(str(error)) from error
            self._sandbox = Sandbox(shared.limits, shared.side)
            await self._sandbox.start(picture, self._seed)

    async def _run(self, number: int, code: str) -> CallResult:
        assert self._sandbox
        outcome = await self._sandbox.run(code, number)
        if outcome.was_stopped:
            await self._stop()
        return await asyncio.to_thread(_result, outcome)

    async def _stop(self) -> None:
        sandbox = self._sandbox
        self._sandbox = None
        if sandbox:
            await sandbox.close()


def _result(outcome: Outcome) -> CallResult:
    pictures = tuple(png_url(_padded(picture)) for picture in outcome.pictures)
    thumbnails = tuple(thumbnail_url(picture, THUMBNAIL_BYTES) for picture in outcome.pictures)
    return CallResult(outcome.text, pictures, thumbnails, outcome.has_failed, outcome.was_stopped)


def _padded(picture: Image.Image) -> Image.Image:
    least = max(SHORTEST_SIDE, max(picture.size) // WIDEST_RATIO)
    return ImageOps.expand(picture, (0, 0, max(0, least - picture.width), max(0, least - picture.height)), "white")


def _seen(result: CallResult) -> tuple[object, ...]:
    """Without objects' addresses, which differ in every process."""
    return ADDRESS.sub("", result.output), result.pictures
