"""What a call of the Python tool takes besides its code: python -m benchmarks.tool_calls DATA [PICTURES]."""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from smart_solver.chat.replies import ReplyCache
from smart_solver.chat.tool.session import Sandboxes, Session
from smart_solver.chat.tool.settings import PythonSettings
from smart_solver.config import CacheSettings, ChatSettings, Settings
from smart_solver.data.sources import read_puzzles
from smart_solver.runtime.cache import digest

CALLS = {
    "A sample's first call, which starts the sandbox and hands it the picture": "pass",
    "A later call": "pass",
    "A later call that shows the whole picture": "show(picture)",
}


async def timings(pictures: list[Path], cache: ReplyCache) -> list[list[float]]:
    """Seconds, by picture and then by call. Each includes writing its result to the cache."""
    sandboxes, found = Sandboxes(PythonSettings(), 896, cache, most=1), list[list[float]]()
    for picture in pictures:
        session, times = Session(sandboxes, picture, seed=0), [time.perf_counter()]
        for number, code in enumerate(CALLS.values()):
            result = await session.call(number, code, digest(f"{len(found)} {number}".encode()))
            times.append(time.perf_counter())
            if result.has_failed:
                sys.exit(result.output)
        await session.close()
        found.append(np.diff(times).tolist())
    return found


def main(data: str, count: str = "100") -> None:
    every = [puzzle.picture for puzzle in read_puzzles(data) if puzzle.picture]
    pictures = [every[at * len(every) // int(count)] for at in range(int(count))]
    with tempfile.TemporaryDirectory() as folder:
        cache = ReplyCache(ChatSettings(model=folder), Settings(cache=CacheSettings(folder)), "fp32")
        with cache.writing():
            seconds = np.array(asyncio.run(timings(pictures, cache)))
    print("| Seconds | Median | Mean | 95th percentile | Longest |\n| --- | --- | --- | --- | --- |")
    for name, own in zip(CALLS, seconds.T, strict=True):
        figures = np.median(own), own.mean(), np.percentile(own, 95), own.max()
        print(f"| {name} |", *(f"{figure:.3f} |" for figure in figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
