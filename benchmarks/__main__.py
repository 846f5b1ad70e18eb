"""Prints each benchmark as a Markdown table. Run it on a quiet Linux machine."""

import gc
import random
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import transformers
import typer
from typer import Argument, Option

from benchmarks import answering, features, paper_size, precision, routing, training
from benchmarks.bench import Bench, Sizes
from benchmarks.commands import CASES, commands
from benchmarks.scale import scale
from benchmarks.timing import matmul_rate
from smart_solver import pipeline
from smart_solver.config import DataSettings, Settings
from smart_solver.data.sources import read_puzzles
from smart_solver.data.splits import split
from smart_solver.presets import load_settings
from smart_solver.puzzle import Puzzle
from smart_solver.runs import Run
from smart_solver.runtime.machine import choose_machine
from smart_solver.runtime.prefetch import CORES

STAGES: dict[str, Callable[[Bench], None]] = {
    "captions": features.captions,
    "sam": features.sam,
    "answering": answering.answering,
    "ranking": answering.ranking,
    "training": training.training,
    "sorting": training.sorting,
    "precision": precision.precision,
    "routing": routing.routing,
    "challenge": paper_size.challenge,
}
USUAL = ["captions", "sam", "answering", "ranking", "training"]
SMALL = Sizes(alone=2, plain_batch=32, captions=64, sam=1, answers=154, training=128, validation=26)
PAPER_ON_A_GPU = Sizes(alone=1, plain_batch=128, captions=256, sam=128, answers=256, training=512, validation=32)
PAPER_ON_A_CPU = Sizes(alone=1, plain_batch=2, captions=2, sam=1, answers=2, training=1, validation=1, repeats=1)

app = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)
Data = Annotated[Path, Option(envvar="SMART_SOLVER_TEST_DATA", help="Holds smart101-sample and smart101-rows.tar.xz.")]
Stages = Annotated[list[str] | None, Argument(help=f"Any of {', '.join(STAGES)}.")]
Repeats = Annotated[int | None, Option(min=1, help="Timings of each rival.", show_default="3")]


@app.command()
def small(
    data: Data,
    stages: Stages = None,
    repeats: Repeats = None,
    cache: Path = Path("build/cache"),
    peer: Annotated[
        list[str] | None, Option(help="A running server with the captioner, as http://HOST:PORT/v1.")
    ] = None,
    captions: Annotated[int, Option(min=1, help="The pictures to caption.")] = SMALL.captions,
    overrides: Annotated[list[str] | None, Option("--set", help="A setting, as key=value.")] = None,
) -> None:
    """The small preset's pretrained models. The cache keeps captions, SAM tokens and a run to answer with."""
    own = [f"cache.dir={cache}", f"data.path={data}/smart101-sample", "data.per_root=2"]
    settings, stages = load_settings("small", [*own, *(overrides or ())]), stages or USUAL
    trained = pipeline.run(settings, cache / "run").run if "answering" in stages else None
    sizes = replace(SMALL, captions=captions)
    _run(settings, sizes, _puzzles(data, settings.data.per_root), stages, repeats, trained, peer or [])


@app.command()
def paper(data: Data, stages: Stages = None, repeats: Repeats = None) -> None:
    """The paper's sizes with random weights, in 30 GB of temporary files. A CPU takes one step and one prediction."""
    settings = load_settings("paper", ["device=auto", "solver.value_tokens=4"])  # A random model never ends its value.
    if choose_machine(settings).is_gpu:
        _run(settings, PAPER_ON_A_GPU, _puzzles(data), stages or [*USUAL, "challenge"], repeats)
    else:
        settings.precision = "fp32"  # Many CPUs only emulate bf16, and far more slowly.
        settings.train = replace(settings.train, epochs=1, batch_size=1, global_batch_size=1, warmup=0)
        _run(settings, PAPER_ON_A_CPU, _puzzles(data, per_root=1), stages or ["answering", "training"], repeats)


@app.command("scale")
def scale_command(data: Data, times: int = 1, repeats: int = 3) -> None:
    """Leaks, reading the release, and starting on a full cache, at TIMES the paper's size."""
    with tempfile.TemporaryDirectory() as scratch:
        scale(data, Path(scratch), times, repeats)


@app.command("commands")
def commands_command(
    data: Data,
    names: Annotated[list[str] | None, Argument(help=f"Any of {', '.join(case.name for case in CASES)}.")] = None,
    size: Annotated[list[str] | None, Option(help="small or large.", show_default="both")] = None,
) -> None:
    """Every command, beside the time that its reading or its arithmetic alone would take."""
    rate = matmul_rate(machine := choose_machine(Settings()))
    print(f"{CORES} cores. Matrix rate in {machine.precision}: {rate / 1e9:,.0f} GFLOP/s.")
    with tempfile.TemporaryDirectory() as scratch:
        commands(data, Path(scratch), rate, names or (), size or ("small", "large"))


def _puzzles(data: Path, per_root: int | None = None) -> list[Puzzle]:
    """Of the training roots, shuffled, so that any few of them are a fair draw."""
    puzzles = split(read_puzzles(data / "smart101-sample"), DataSettings(per_root=per_root)).train
    return random.Random(0).sample(puzzles, len(puzzles))


def _run(
    settings: Settings,
    sizes: Sizes,
    puzzles: list[Puzzle],
    stages: list[str],
    repeats: int | None,
    trained: Run | None = None,
    peers: Sequence[str] = (),
) -> None:
    if unknown := set(stages) - set(STAGES):
        raise typer.BadParameter(f"no stage is called {unknown.pop()}")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(
            settings, replace(sizes, repeats=repeats or sizes.repeats), puzzles, Path(scratch), trained, peers
        )
        bench.compiles = bench.machine.can_compile
        card = f"{torch.cuda.get_device_name()}, " if bench.machine.is_gpu else ""
        print(
            f"{card}{CORES} cores, torch {torch.__version__}, transformers {transformers.__version__}. "
            f"Matrix rate in {bench.machine.precision}: {bench.peak_rate / 1e9:,.0f} GFLOP/s."
        )
        if "instructblip" in settings.solver.models():
            settings.cache.dir = f"{scratch}/cache"
            paper_size.build(bench, stages)
        for stage in stages:
            STAGES[stage](bench)
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    app()
