"""The paper's three models at full size with random weights, and the challenge run on them."""

import gc
import json
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.bench import Bench
from smart_solver.config import CacheSettings
from smart_solver.features.captions import Caption
from smart_solver.features.store import FeatureStore
from smart_solver.puzzle import LETTERS, Puzzle
from smart_solver.runs import Run
from tests import random_models
from tests.sizes import FULL

STAND_IN_WORDS = (100, 200)


def build(bench: Bench, stages: Collection[str]) -> None:
    """Saves, one at a time, the models that the stages need, and points the settings at them."""
    settings, folder, dtype = bench.settings, bench.scratch, torch.bfloat16
    texts = [" ".join((puzzle.question, *puzzle.options)) for puzzle in bench.puzzles]
    texts += [settings.captions.pairs_prompt, settings.captions.caption_prompt]
    settings.captions.model, settings.sam.model = str(folder / "qwen"), str(folder / "sam")
    settings.solver.models()["instructblip"].set(str(folder / "instructblip"))
    (folder / "qwen").mkdir()
    with bench.machine.device:
        if {"captions", "challenge"} & set(stages):
            random_models.save_qwen(folder / "qwen", texts, "Qwen2_5_VL", FULL.chat_vision, FULL.chat_text, dtype)
        gc.collect()
        random_models.save_sam(folder / "sam", FULL.sam, dtype)
        if set(stages) - {"captions", "sam"}:
            random_models.save_instructblip(
                folder / "instructblip", texts, FULL.vit, FULL.qformer, FULL.t5, FULL.queries, dtype
            )
    gc.collect()
    _store_stand_in_captions(bench, " ".join(texts).split())


def challenge(bench: Bench, count: int = 100) -> None:
    """`smart-solver submit` in a new process with an empty cache, so that it loads all three models."""
    folder, run, puzzles = bench.scratch / "challenge", Run(bench.scratch / "challenge-run"), bench.puzzles[:count]
    data = write_challenge(folder, puzzles)
    with run.training(replace(bench.settings, cache=CacheSettings(dir=str(folder / "cache"))), {}, {}):
        _save_untrained(bench, run)
    gc.collect()
    torch.cuda.empty_cache()

    start, out = time.perf_counter(), folder / "submission.json"
    command = ["-m", "smart_solver", "submit", run.folder, "--data", data, "--out", out]
    report = subprocess.run([sys.executable, *map(str, command)], check=True, stdout=subprocess.PIPE, text=True).stdout
    print(
        f"\n### Challenge\n\n```text\n{report}```\n\nIt took {time.perf_counter() - start:.0f} s (one run).", flush=True
    )


def write_challenge(folder: Path, puzzles: Sequence[Puzzle]) -> Path:
    """In the organisers' layout. Returns the JSON file."""
    (folder / "test-images").mkdir(parents=True)
    items = []
    for number, puzzle in enumerate(puzzles):
        shutil.copy(str(puzzle.picture), folder / "test-images" / f"{number}.png")
        options = dict(zip(LETTERS, puzzle.options, strict=False))
        items.append({"Id": str(number), "Question": puzzle.question, "Image": f"{number}.png"} | options)
    (folder / "VLAR-test.json").write_text(json.dumps({"VLAR": items}))
    return folder / "VLAR-test.json"


def _save_untrained(bench: Bench, run: Run) -> None:
    for name, expert in bench.solver([]).experts.items():
        run.save_weights(name, expert.trained)


def _store_stand_in_captions(bench: Bench, words: list[str]) -> None:
    """A random captioner never stops and writes no English, so training and answering read the puzzles' words."""
    captions, rng = FeatureStore(bench.settings, bench.machine).captions, random.Random(0)
    assert captions
    with captions.cache.writer() as add:
        for key in bench.keys.values():
            text = " ".join(rng.choices(words, k=rng.randint(*STAND_IN_WORDS)))
            add({key: Caption("", False, text, False).to_bytes()})
