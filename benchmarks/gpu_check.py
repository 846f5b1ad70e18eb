"""Takes full-size models with random weights through the commands, on a card that is capped at 40 GB.

It needs no network, data or weights. A part that fails does not stop the next, and the figures go to a JSON file.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer

from benchmarks.paper_size import write_challenge
from smart_solver.data.practice.folder import practice_folder
from smart_solver.data.sources import read_puzzles
from smart_solver.runtime.files import atomic_folder, write_atomically
from smart_solver.runtime.memory import free_memory
from tests import random_models
from tests.sizes import FULL, TINY, ModelSizes

Figures = dict[str, Any]

CAP_BYTES = int(39.4 * 2**30)
"""What an A100 of 40 GB offers."""
PART_SECONDS = 480
SHRINK = {
    "paper": "captions.picture_size=56 captions.pairs_tokens=4 captions.caption_tokens=6 sam.picture_size=128 "
    "sam.grid=2 train.batch_size=4 train.global_batch_size=8 train.epochs=1 precision=fp32",
    "enigma": "solver.picture_size=64 solver.rationale_tokens=6 train.batch_size=4 train.global_batch_size=8",
    "reasoner": "solver.picture_size=64 solver.max_tokens=6",
    "finetune": "solver.picture_size=64 train.batch_size=4 train.global_batch_size=8",
}
"""The overrides that fit each preset to the tiny models."""


@dataclass
class Check:
    """`work` keeps the models and the paper's run from one part to the next."""

    work: Path
    is_tiny: bool
    deadline: float = float("inf")

    @property
    def sizes(self) -> ModelSizes:
        return TINY if self.is_tiny else FULL

    @cached_property
    def data(self) -> Path:
        return practice_folder(self.work, 4 if self.is_tiny else 80, seed=0)

    @cached_property
    def texts(self) -> list[str]:
        return [" ".join((puzzle.question, puzzle.rationale, *puzzle.options)) for puzzle in read_puzzles(self.data)]

    def settings(self, preset: str, *overrides: str) -> list[str]:
        shared = [f"data.path={self.data}", "data.scheme=instance", f"cache.dir={self.work}/cache", "devices=1"]
        return [preset, *shared, *overrides, *(["device=cpu", *SHRINK[preset].split()] if self.is_tiny else [])]

    def model(self, name: str) -> Path:
        """Builds it on the card, unless an earlier part has."""
        if not (place := self.work / "models" / name).exists():
            with atomic_folder(place) as folder, torch.device("cpu" if self.is_tiny else "cuda"):
                torch.manual_seed(0)
                BUILDERS[name](folder, self.texts, self.sizes)
            free_memory()
        return place

    def call(self, figures: Figures, command: str, *arguments: object) -> str:
        """Runs `smart-solver COMMAND` in a process of its own, notes its time, and returns what it printed."""
        line, began = [sys.executable, "-m", "smart_solver", command, *map(str, arguments)], time.monotonic()
        print(f"\n$ smart-solver {' '.join(line[3:])}", flush=True)
        # Memory that this process holds is lost to the command and to any process that it starts.
        spare = 0 if self.is_tiny else torch.cuda.mem_get_info()[0] - CAP_BYTES
        ballast = torch.empty(spare, dtype=torch.uint8, device="cuda") if spare > 0 else None
        try:
            offline, left = os.environ | {"HF_HUB_OFFLINE": "1"}, min(PART_SECONDS, self.deadline - began)
            printed = subprocess.run(
                line, env=offline, stdout=subprocess.PIPE, text=True, check=True, timeout=left
            ).stdout
        finally:
            del ballast
            free_memory()
        figures[f"{command}_seconds"] = round(time.monotonic() - began, 1)
        print(printed if command != "rehearse" else "", flush=True)
        return printed

    def rehearse_and_run(self, figures: Figures, settings: list[str], name: str) -> None:
        shutil.rmtree(out := self.work / name, ignore_errors=True)
        shutil.rmtree(self.work / "cache", ignore_errors=True)
        figures["rehearsal"] = json.loads(self.call(figures, "rehearse", *settings, "--out", out, "--json"))
        self.call(figures, "run", *settings, "--out", out)
        score = json.loads((out / "score.json").read_text())
        if score["unanswered"]:
            raise RuntimeError(f"{score['unanswered']} of {score['puzzles']} test puzzles have no answer")


def paper(check: Check, figures: Figures) -> None:
    """A random captioner never stops, so every caption and prompt is as long as its limit allows."""
    models = {"captions.model": "chat", "sam.model": "sam", "solver.instructblip": "instructblip"}
    places = [f"{setting}={check.model(name)}" for setting, name in models.items()]
    check.rehearse_and_run(figures, check.settings("paper", *places, "solver.value_tokens=4"), "paper")


def challenge(check: Check, figures: Figures) -> None:
    """Exports the run of the part `paper`, and submits 100 puzzles with an empty cache."""
    folder, count = check.work / "challenge", 6 if check.is_tiny else 100
    shutil.rmtree(folder, ignore_errors=True)
    data = write_challenge(folder, read_puzzles(practice_folder(check.work, 13, seed=1))[:count])
    try:
        check.call(figures, "export", check.work / "paper", "--out", folder / "export")
        figures["export_bytes"] = sum(path.stat().st_size for path in (folder / "export").rglob("*"))
        places = ["--data", data, "--out", folder / "submission.json", f"cache.dir={folder}/cache"]
        printed = check.call(figures, "submit", folder / "export", *places)
    finally:
        shutil.rmtree(folder / "export", ignore_errors=True)
    figures["in_full"] = int(re.findall(r"The models in full\D*(\d+)", printed)[0])
    if figures["in_full"] < count:
        raise RuntimeError(f"only {figures['in_full']} of {count} puzzles were answered in full")


def enigma(check: Check, figures: Figures) -> None:
    """Few puzzles, since a random model writes every rationale to its limit."""
    models = [f"solver.t5={check.model('t5')}", f"solver.vision={check.model('detr')}"]
    settings = check.settings("enigma", *models, "train.epochs=1", "data.per_root=12", "solver.batch_size=96")
    try:
        check.rehearse_and_run(figures, [*settings, *["solver.rationale_tokens=128"] * (not check.is_tiny)], "enigma")
    finally:
        shutil.rmtree(check.work / "enigma", ignore_errors=True)


def reasoner(check: Check, figures: Figures) -> None:
    settings = check.settings(
        "reasoner", f"solver.model={check.model('reasoner')}", "solver.max_tokens=64", "data.per_root=3"
    )
    check.rehearse_and_run(figures, settings, "reasoner")


def finetune(check: Check, figures: Figures) -> None:
    settings = check.settings(
        "finetune", f"solver.model={check.model('reasoner')}", "train.epochs=1", "data.per_root=12"
    )
    check.rehearse_and_run(figures, settings, "finetune")


def _save_t5(folder: Path, texts: list[str], sizes: ModelSizes) -> None:
    (tokenizer := random_models.t5_tokenizer(texts)).save_pretrained(folder)
    config: Any = transformers.AutoConfig.for_model(**random_models.t5_config(len(tokenizer), sizes.enigma_t5))
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)


def _save_detr(folder: Path, _: list[str], sizes: ModelSizes) -> None:
    backbone = transformers.ResNetConfig(**sizes.resnet)
    model = transformers.DetrModel(transformers.DetrConfig(backbone_config=backbone, **sizes.detr))
    model.save_pretrained(folder)
    transformers.DetrImageProcessor().save_pretrained(folder)


BUILDERS: dict[str, Callable[[Path, list[str], ModelSizes], None]] = {
    "chat": lambda to, texts, s: random_models.save_qwen(to, texts, "Qwen2_5_VL", s.chat_vision, s.chat_text, s.dtype),
    "reasoner": lambda to, texts, s: random_models.save_qwen(
        to, texts, "Qwen3_5", s.reasoner_vision, s.reasoner_text, s.dtype
    ),
    "sam": lambda to, _, s: random_models.save_sam(to, s.sam, s.dtype),
    "instructblip": lambda to, texts, s: random_models.save_instructblip(
        to, texts, s.vit, s.qformer, s.t5, s.queries, s.dtype
    ),
    "t5": _save_t5,
    "detr": _save_detr,
}
PARTS = {part.__name__: part for part in (paper, challenge, enigma, reasoner, finetune)}


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(PARTS)}.")] = None,
    work: Annotated[Path, typer.Option(help="For the models and runs, which take up to 70 GB.")] = Path(
        "build/gpu-check"
    ),
    out: Annotated[Path, typer.Option(help="Figures of earlier parts are kept.")] = Path("build/gpu-check.json"),
    tiny: Annotated[bool, typer.Option("--tiny", help="Tiny models on the CPU.")] = False,
) -> None:
    if unknown := set(parts or ()) - set(PARTS):
        raise typer.BadParameter(f"no part is called {unknown.pop()}")
    if not (tiny or torch.cuda.is_available()):
        raise typer.BadParameter("torch sees no GPU; --tiny runs the same steps on the CPU")
    transformers.logging.disable_progress_bar()
    check, results = Check(work.absolute(), tiny), json.loads(out.read_text()) if out.exists() else {}
    machine = {"card": None if tiny else torch.cuda.get_device_name(), "torch": torch.__version__}
    for name in parts or PARTS:
        began, figures = time.monotonic(), machine | {"transformers": transformers.__version__, "passed": False}
        check.deadline = began + PART_SECONDS
        try:
            PARTS[name](check, figures)
            figures["passed"] = True
        except Exception as error:
            traceback.print_exc()
            figures["error"] = str(error)
        results[name] = figures | {"seconds": round(time.monotonic() - began, 1)}
        write_atomically(out, json.dumps(results, indent=2) + "\n")
    for name in parts or PARTS:
        print(f"{name}: {'passed' if results[name]['passed'] else 'FAILED'} in {results[name]['seconds']:.0f} s")
    print(f"The figures are in {out}.")
    raise typer.Exit(not all(results[name]["passed"] for name in parts or PARTS))


if __name__ == "__main__":
    typer.run(main)
