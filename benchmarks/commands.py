"""Times each command in a new process, on a small and a large input, beside the least that its work could take."""

import csv
import json
import lzma
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from smart_solver.data.smart101 import find_roots

PROBE = Path(__file__).with_name("probe.py")
FEW_ROOTS = (1, 2, 3, 5, 7, 61, 62)
"""Of both models, with a validation root and two test roots."""
REPLIES = "--data {rows} --field id=im --field reply=answer_llava"
BARE = "cache.dir=cache captions.enabled=false"


class Case(NamedTuple):
    """The floor is the time to read the files in `reads`, or with none, that of the models' linear layers."""

    name: str
    command: str
    reads: str = ""


CASES = [
    Case("import", "import {set} {data}/extra/{set} --out imported", "{data}/extra/{set}"),
    Case("practice", "practice --instances {practice} --out practice", "practice"),
    Case("check", "check {pictures}", "{pictures}"),
    Case("leaks", "leaks imported --against {rows}", "imported/puzzles.jsonl {rows}"),
    Case("captions", "caption small --only captions data.path=cut cache.dir=cache data.roots={captioned}"),
    Case("sam", "caption small --only sam data.path=cut cache.dir=cache"),
    Case("rehearse", f"rehearse small data.path=cut {BARE} --out rehearsed"),
    Case("train", f"train small data.path=cut {BARE} --out routed"),
    Case("predict", "predict routed --data cut --out routed.jsonl"),
    Case("solve", "solve routed {picture} --question 'How many?' --option 3 --option 4"),
    Case("export", "export routed --out export", "export"),
    Case("submit", "submit export --data {data}/challenge/VLAR-val.json --out submission.json cache.dir=cache"),
    Case("reasoner", "predict reasoner-small --data cut --out reasoner.jsonl cache.dir=cache"),
    Case("enigma", f"run enigma-small data.path=cut {BARE} solver.rationales=false --out enigma"),
    Case("rationales", f"train enigma-small data.path=cut {BARE} data.roots={{explained}} train.epochs=1 --out why"),
    Case("ensemble", "run ensemble data.path=cut cache.dir=cache solver.runs=[routed,enigma] --out ensemble"),
    Case("finetune", "train finetune-small data.path=cut cache.dir=cache data.roots={explained} --out tuned"),
    Case("messages", "export-messages finetune-small data.path=cut cache.dir=cache --out messages", "cut"),
    Case("ablate", f"ablate small data.path=cut {BARE} train.epochs=1 --seeds 1 --vary solver.routing=soft --out rows"),
    Case("score", "score {first} {scored}", "{first} {rows}"),
    Case("compare", "compare {first} {second} {scored}", "{first} {second} {rows}"),
    Case("figure", "compare {first} {second} {scored} --figure scores.pdf", "{first} {second} {rows}"),
    Case("report", "report {first} {scored} --out report.html", "{first} {rows}"),
]


def commands(data: Path, scratch: Path, rate: float, names: Sequence[str], sizes: Sequence[str]) -> None:
    """`rate` is the machine's FLOP/s. A case may need the files of earlier ones."""
    print("\n| Command | Input | Seconds | In its function | Floor | Peak GB |\n" + "| --- " * 6 + "|")
    for size in sizes:
        (folder := scratch / size).mkdir(parents=True)
        inputs = _inputs(data.resolve(), folder, is_large=size == "large")
        for case in (case for case in CASES if case.name in names or not names):
            seconds, found = time_command(shlex.split(case.command.format(**inputs)), folder, counts=not case.reads)
            read = [folder / name for name in case.reads.format(**inputs).split()]
            floor = _reading(read) if read else f"{found['flops'] / rate:.1f} ({found['flops'] / 1e9:,.0f} GFLOP)"
            figures = f"{seconds:.1f} | {found['function']:.1f} | {floor} | {found['peak'] / 1e9:.1f}"
            print(f"| {case.name} | {size} | {figures} |", flush=True)


def _inputs(data: Path, folder: Path, is_large: bool) -> dict[str, object]:
    """Fills `folder`. Its `cut` is SMART-101 with one instance of each root, or of a few."""
    for root in find_roots(data / "smart101-sample"):
        if is_large or int(root.name) in FEW_ROOTS:
            [table] = root.glob("puzzle_*.csv")
            header, row, *_ = csv.reader(table.read_text(encoding="utf-8").splitlines(keepends=True))
            (pictures := folder / "cut" / root.name / "img").mkdir(parents=True)
            picture = shutil.copy(root / "img" / row[header.index("image")], pictures)
            with (pictures.parent / table.name).open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([header, row])
    shared = {"data": data, "picture": shutil.copy(picture, folder)}
    if not is_large:
        answers = {"first": "routed.jsonl", "second": "reasoner.jsonl", "scored": ""}
        roots = {"captioned": "[1,2]", "explained": "[1,2]"}
        return shared | answers | roots | {"set": "scienceqa", "pictures": "cut", "rows": "cut", "practice": 2}
    with tarfile.open(data / "smart101-rows.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    answers = {"first": "smart101-bakllava.json", "second": "smart101-llava_dpt.json"}
    for name in answers.values():
        (folder / name).write_bytes(lzma.decompress((data / "replies" / f"{name}.xz").read_bytes()))
    roots = {name: str(list(range(1, 1 + n))).replace(" ", "") for name, n in (("captioned", 34), ("explained", 16))}
    whole = {"set": "puzzlevqa", "pictures": data / "smart101-sample", "rows": "smart101-rows", "practice": 500}
    return shared | answers | roots | whole | {"scored": REPLIES.format(**whole)}


def time_command(arguments: list[str], folder: Path, counts: bool = False) -> tuple[float, dict[str, Any]]:
    """Its seconds in a new process that works in `folder`, and the figures of probe.py."""
    command = [sys.executable, "-P", str(PROBE), str(found := folder / "probe.json"), str(int(counts)), *arguments]
    start, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(PROBE.parents[1])}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"smart-solver {shlex.join(arguments)} failed:\n{done.stderr[-2000:]}")
    return time.perf_counter() - start, json.loads(found.read_bytes())


def _reading(paths: Sequence[Path]) -> str:
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    start = time.perf_counter()
    size = sum(len(file.read_bytes()) for file in files)
    return f"{time.perf_counter() - start:.2f} ({size / 1e6:,.1f} MB)"
