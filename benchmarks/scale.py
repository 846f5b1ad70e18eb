"""The search for leaks, reading the release, and starting on a full cache. Each is timed in a new process."""

import csv
import random
import statistics
import tarfile
import tempfile
from pathlib import Path

from benchmarks.commands import time_command
from smart_solver.data.smart101 import find_roots
from smart_solver.data.sources import read_puzzles
from smart_solver.features.captions import Caption
from smart_solver.features.store import FeatureStore
from smart_solver.presets import load_settings
from smart_solver.runtime.cache import Store, digest
from smart_solver.runtime.machine import choose_machine
from smart_solver.runtime.picture_index import file_stamp
from smart_solver.runtime.prefetch import chunks
from tests.large_release import stretch

ENTRIES, RELEASE_ROWS, EXTRA_ITEMS = 250_000, 202_000, 120_000
SHARD_ENTRIES = 128
"""The fewest that a job with the paper's batch size writes at a time."""


def scale(data: Path, scratch: Path, times: int, repeats: int) -> None:
    with tarfile.open(data / "smart101-rows.tar.xz") as archive:
        archive.extractall(scratch, filter="data")
    rows = scratch / "smart101-rows"
    print(f"\n### Scale\n\n| | Seconds (median of {repeats}) | Peak GB |\n| --- | --- | --- |")
    _write_extras(rows, extras := scratch / "extras.csv", total := EXTRA_ITEMS * times)
    _time(f"`leaks` among {total:,} items", ["leaks", str(extras), "--against", str(rows), "--json"], repeats)
    total = stretch(rows, RELEASE_ROWS * times)
    _time(f"Reading and splitting {total:,} rows", ["check", str(rows), "--skip-pictures"], repeats)
    total = stretch(rows, ENTRIES * times)
    overrides = [f"data.path={rows}", "data.scheme=all", f"cache.dir={scratch}/cache", "sam.grid=1"]
    _fill_cache(rows, overrides)
    _time(f"`caption` on a full cache of {total:,} pictures", ["caption", "small", *overrides], repeats)


def _write_extras(release: Path, path: Path, total: int) -> None:
    """Forty of the release's words each, drawn at random, since questions that repeat are compared only once."""
    rng, words = random.Random(0), [word for puzzle in read_puzzles(release)[::10] for word in puzzle.question.split()]
    with path.open("w", newline="", encoding="utf-8") as file:
        items = ([number, " ".join(rng.choices(words, k=40)), "yes", "no"] for number in range(total))
        csv.writer(file).writerows([["id", "question", "A", "B"], *items])


def _fill_cache(release: Path, overrides: list[str]) -> None:
    """The pictures are empty files, so the timed command would fail if it opened one."""
    settings = load_settings("small", overrides)
    features, index = FeatureStore(settings, choose_machine(settings)), Store(settings.cache.dir, "pictures", {})
    assert features.captions and features.sam
    for root in find_roots(release):
        (root / "img").mkdir(exist_ok=True)
    paths = [puzzle.picture for puzzle in read_puzzles(release) if puzzle.picture]
    for path in paths:
        path.touch()
    keys = {stamp: digest(stamp) for stamp in map(file_stamp, paths)}
    with index.writer() as add:
        add(keys)
    caption = Caption("word " * 80, False, "word " * 80, False).to_bytes()
    for batch in chunks(list(keys.values()), SHARD_ENTRIES):
        for store, value in ((features.captions.cache, caption), (features.sam.cache, bytes(512))):
            with store.writer() as add:
                add(dict.fromkeys(batch, value))


def _time(title: str, arguments: list[str], repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        timings = [time_command(arguments, Path(folder)) for _ in range(repeats)]
    seconds, peak = statistics.median(seconds for seconds, _ in timings), timings[0][1]["peak"]
    print(f"| {title} | {seconds:.1f} | {peak / 1e9:.2f} |", flush=True)
