"""The requests a second that the client sends, with real pictures, to a loopback server that answers at once."""

import argparse
import asyncio
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from aiohttp import web

VOTES = (1, 5)
REPLY = {"choices": [{"index": 0, "message": {"role": "assistant", "content": "Answer: B"}, "finish_reason": "stop"}]}
JOB = """
import sys
from smart_solver import pipeline
from smart_solver.data.sources import read_puzzles

data, count, *overrides = sys.argv[1:]
puzzles = read_puzzles(data)
puzzles = [puzzles[at * len(puzzles) // int(count)] for at in range(int(count))]
pipeline.answer("reasoner-small", puzzles, overrides)
"""
"""The votes agree, so five take three requests."""
SETTINGS = ("solver.picture_size=896", "solver.temperature=1", "solver.rotate=false", "device=cpu")


async def measure(data: Path, count: int, votes: int, cache: Path) -> str:
    """A table's cell. The time runs from the first request to the last, so it leaves out imports and checks."""
    times, sizes = [], []

    async def answer(request: web.Request) -> web.Response:
        sizes.append(len(await request.read()))
        times.append(time.perf_counter())
        return web.json_response(REPLY)

    app = web.Application(client_max_size=2**26)
    app.router.add_post("/v1/chat/completions", answer)
    server = web.AppRunner(app, access_log=None)
    await server.setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()
    own = f"solver.server.url=http://127.0.0.1:{server.addresses[0][1]}/v1", f"solver.samples={votes}"
    command = [sys.executable, "-c", JOB, str(data), str(count), *SETTINGS, *own, f"cache.dir={cache}"]
    job = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    await server.cleanup()
    if job.returncode:
        sys.exit(job.stderr)
    rate = (len(times) - 1) / (times[-1] - times[0])
    return f"{rate:.1f} ({len(times)} requests of {sum(sizes) / len(sizes) / 1000:.0f} kB)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of puzzles, such as SMART-101's release")
    parser.add_argument("--puzzles", type=int, default=200, help="how many, spread evenly over the data")
    given = parser.parse_args()
    print("| Votes | Requests a second |\n| --- | --- |")
    for votes in VOTES:
        with tempfile.TemporaryDirectory() as cache:
            print(f"| {votes} | {asyncio.run(measure(given.data, given.puzzles, votes, Path(cache)))} |", flush=True)


if __name__ == "__main__":
    main()
