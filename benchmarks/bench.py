"""What every benchmark works with."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks.timing import matmul_rate
from smart_solver.config import Settings
from smart_solver.features.store import FeatureStore
from smart_solver.features.vit import VitTokens
from smart_solver.puzzle import Puzzle
from smart_solver.runs import Run
from smart_solver.runtime.files import user_path
from smart_solver.runtime.machine import Machine, choose_machine
from smart_solver.runtime.picture_index import PictureKeys, index_pictures
from smart_solver.solvers.routed.solver import RoutedSolver


@dataclass(frozen=True)
class Sizes:
    """How many items each timing takes."""

    alone: int
    plain_batch: int
    captions: int
    sam: int
    answers: int
    training: int
    validation: int
    repeats: int = 3


@dataclass
class Bench:
    """`settings.cache.dir` keeps the captions and SAM tokens that the later stages read; `scratch` is thrown away."""

    settings: Settings
    sizes: Sizes
    puzzles: Sequence[Puzzle]
    scratch: Path
    trained: Run | None = None
    """Weights to answer with. An untrained value model rambles on to its token limit."""
    peers: Sequence[str] = ()
    """The addresses of servers to caption beside."""
    compiles: bool = False
    """Whether to time compiled SAM too, which long jobs take."""

    @cached_property
    def machine(self) -> Machine:
        return choose_machine(self.settings)

    @cached_property
    def peak_rate(self) -> float:
        return matmul_rate(self.machine)

    @cached_property
    def keys(self) -> PictureKeys:
        return index_pictures(self.puzzles, self.settings.cache.dir)

    def pictures(self, count: int) -> list[Path]:
        return list(islice(cycle(self.keys), count))

    def solver(self, puzzles: Sequence[Puzzle], **config: Any) -> RoutedSolver:
        """With its features computed, untrained models loaded, and `config` in place of its own settings."""
        settings = replace(self.settings, solver=replace(self.settings.solver, **config))
        solver = RoutedSolver(Run(self.scratch / "run"), settings, self.machine, FeatureStore(settings, self.machine))
        solver.features.use(self.keys, puzzles)
        solver.features.fill()
        solver.use(solver.build())
        return solver

    def forget_vit_tokens(self, solver: RoutedSolver) -> None:
        assert solver.vit
        for folder in user_path(self.settings.cache.dir).glob("v*/vit-*"):
            shutil.rmtree(folder)
        source = solver.config.instructblip or solver.config.parts.vit
        size = solver.vit.picture_size
        solver.vit = VitTokens(
            solver.vit.encoder, source, size, solver.config.batch_size, solver.settings, self.machine
        )
        for expert in solver.experts.values():
            expert.vit = solver.vit

    def share(self, flops_each: float, rate: float) -> str:
        return (
            f"{flops_each / 1e9:,.0f} GFLOP each, which is {flops_each * rate / self.peak_rate:.0%} of the matrix rate."
        )
