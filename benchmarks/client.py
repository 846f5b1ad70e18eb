"""The requests a second that the client sends, with real pictures, to a loopback server that answers at once.

python -m benchmarks.client DATA [COMMIT ...] times this checkout, and those commits beside it.
"""

import argparse
import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from aiohttp import web

ROOT = Path(__file__).parents[1]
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
"""It uses only what every commit has. The votes agree, so five take three requests."""
SETTINGS = ("solver.picture_size=896", "solver.temperature=1", "solver.rotate=false", "device=cpu")


async def measure(code: Path, data: Path, count: int, votes: int, cache: Path) -> str:
    """A table's cell. The time runs from the first request to the last, so it leaves out imports and checks."""
    times, sizes = [], []

    async def answer(request: web.Request) -> web.Response:
        sizes.append(len(await request.read()))
        times.append(time.perf_counter())
        return web.json_response(REPLY)

    app = web.Application(client_max_size=2**26)
    app.router.add_post("/v1/chat/completions", answer)
    await (server := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()
    own = f"solver.server.url=http://127.0.0.1:{server.addresses[0][1]}/v1", f"solver.samples={votes}"
    command = [sys.executable, "-P", "-c", JOB, str(data), str(count), *SETTINGS, *own, f"cache.dir={cache}"]
    environment = os.environ | {"PYTHONPATH": str(code)}
    job = await asyncio.to_thread(subprocess.run, command, env=environment, capture_output=True, text=True)
    await server.cleanup()
    if job.returncode:
        sys.exit(job.stderr)
    rate = (len(times) - 1) / (times[-1] - times[0])
    return f"{rate:.1f} ({len(times)} requests of {sum(sizes) / len(sizes) / 1000:.0f} kB)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of puzzles, such as SMART-101's release")
    parser.add_argument("commits", nargs="*")
    parser.add_argument("--puzzles", type=int, default=200, help="how many, spread evenly over the data")
    given = parser.parse_args()
    print("| Requests a second |", *(f"samples={votes} |" for votes in VOTES), "\n| --- | --- | --- |")
    for commit in (*given.commits, None):
        with tempfile.TemporaryDirectory() as folder:
            code = Path(folder, "code") if commit else ROOT
            if commit:
                subprocess.run(["git", "archive", "-o", f"{code}.tar", commit], cwd=ROOT, check=True)
                shutil.unpack_archive(f"{code}.tar", code)
            jobs = (measure(code, given.data, given.puzzles, votes, Path(folder, str(votes))) for votes in VOTES)
            print(f"| {commit or 'This checkout'} |", *(f"{asyncio.run(job)} |" for job in jobs), flush=True)


if __name__ == "__main__":
    main()
