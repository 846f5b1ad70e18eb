"""Where a job's time and memory go, stage by stage. Nothing is kept unless `recording` asks for it."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

LOADING = "Loading models"


@dataclass
class Timing:
    """One stage on one rank. `seconds` leaves out the stages that ran inside it."""

    seconds: float = 0
    items: int = 0
    batches: list[tuple[int, float]] = field(default_factory=list)
    """The items and seconds of each, where the stage works in like batches."""
    peak_bytes: int = 0
    cached_bytes: int = 0
    usage: Counter[str] = field(default_factory=Counter)
    """The `requests` that servers answered, with their `prompt_tokens` and `completion_tokens`."""
    projected: float = 0
    """The items that those of a sample stand for."""


class Recorder:
    """Charges every moment to the innermost stage that is open. An item that is done stands for `scale` items."""

    def __init__(self, memory: Callable[[], int]) -> None:
        self.memory = memory
        self.timings: dict[str, Timing] = defaultdict(Timing)
        self.open: list[str] = []  # The innermost comes first.
        self.since = time.perf_counter()
        self.scale = 0.0

    def charge(self) -> None:
        now = time.perf_counter()
        if self.open:
            self.timings[self.open[0]].seconds += now - self.since
        self.since = now
        self.sample_memory()

    def sample_memory(self) -> None:
        used = self.memory()
        for title in list(self.open):
            self.timings[title].peak_bytes = max(self.timings[title].peak_bytes, used)


_recorder: Recorder | None = None


@contextmanager
def recording(memory: Callable[[], int]) -> Iterator[Recorder]:
    """The recorder's timings fill as the stages run. `memory` reads the bytes in use."""
    global _recorder
    _recorder = recorder = Recorder(memory)

    def watch() -> None:
        while _recorder is recorder:
            recorder.sample_memory()
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield recorder
    finally:
        _recorder = None


def count_request(prompt_tokens: int, completion_tokens: int) -> None:
    """Charges a server's reply to the innermost stage."""
    if _recorder and _recorder.open:
        usage = _recorder.timings[_recorder.open[0]].usage
        usage.update(requests=1, prompt_tokens=prompt_tokens, completion_tokens=completion_tokens)


@contextmanager
def timed(title: str, in_batches: bool = False) -> Iterator[Callable[..., None]]:
    """Marks a stage, and yields a function that counts its finished items, and the bytes that they add to the cache.

    If it works `in_batches`, each call is one batch.
    """
    recorder = _recorder or Recorder(lambda: 0)  # Outside `recording`, the timing is thrown away.
    timing = recorder.timings[title]
    recorder.charge()
    recorder.open.insert(0, title)
    last = timing.seconds

    def count(items: int, cached_bytes: int = 0) -> None:
        nonlocal last
        timing.items += items
        timing.projected += items * recorder.scale
        timing.cached_bytes += cached_bytes
        if in_batches and items:
            recorder.charge()
            timing.batches.append((items, timing.seconds - last))
            last = timing.seconds

    try:
        yield count
    finally:
        recorder.charge()
        recorder.open.remove(title)
