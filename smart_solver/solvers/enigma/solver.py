"""Enigma-COT's two stages in order, in training and in answering."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoTokenizer

from smart_solver.errors import InputError
from smart_solver.features.vit import VisionEncoder, VitTokens
from smart_solver.puzzle import Detail, Puzzle
from smart_solver.runtime import hub
from smart_solver.runtime.memory import free_memory
from smart_solver.runtime.prefetch import chunks
from smart_solver.runtime.progress import progress_bar
from smart_solver.solvers.base import Answers
from smart_solver.solvers.enigma.learners import Answerer, Explainer
from smart_solver.solvers.enigma.rationales import with_rationales
from smart_solver.solvers.enigma.settings import EnigmaSettings
from smart_solver.solvers.t5.network import t5_config
from smart_solver.solvers.t5.prompts import Prompter
from smart_solver.solvers.t5.solver import T5Solver

MOST_HELD = 300


class EnigmaSolver(T5Solver[EnigmaSettings]):
    explainer: Explainer | None = None
    answerer: Answerer

    def train(self, train: Sequence[Puzzle], val: Sequence[Puzzle]) -> None:
        """The answer model learns from the given rationales, but is validated on the first stage's."""
        config = self.config
        untrained = self.run.untrained(config)
        if config.rationales and config.write_rationales:
            train = with_rationales(train, self)
        held = self._with_targets(val)
        if self.settings.train.patience and not held:  # Early stopping needs something to watch.
            train = random.Random(self.settings.seed).sample(list(train), len(train))
            count = min(MOST_HELD, len(train) // 20)
            held = self._with_targets(train[:count])
            train = train[count:]
        val = val or held
        vit = self.load_vit()
        if config.rationales:
            explainer = Explainer(self, vit)
            if "rationale" in untrained:
                explainer.fit(self._with_targets(train), held, self.run)
            explainer.restore_from(self.run)
            val = self._explained(explainer, val)
            del explainer
            free_memory()
        if "answer" in untrained:
            Answerer(self, vit).fit(train, val, self.run)

    def load(self) -> None:
        self.vit = self.load_vit()
        if self.config.rationales:
            self.explainer = Explainer(self, self.vit)
            self.explainer.restore_from(self.run)
        self.answerer = Answerer(self, self.vit)
        self.answerer.restore_from(self.run)

    def predict_window(self, puzzles: Sequence[Puzzle], pictures: Sequence[Tensor], detail: Detail) -> Answers:
        size = 4 * self.config.batch_size  # Writing rationales is slow, and a killed job loses those under way.
        for start in range(0, len(puzzles), size):
            # Neither model is handed the true rationale or answer.
            asked = [replace(p, rationale="", answer=None, answer_text=None) for p in puzzles[start : start + size]]
            own = pictures[start : start + size]
            traces: dict[int, dict[str, Any]] = {}
            if self.explainer:
                asked, traces = self._explain(self.explainer, asked, own, detail)
            examples = self.answerer.examples(asked, [detail] * len(asked))
            for at, found in self.answerer.by_length(self.answerer.answer, examples, own, self.batches):
                yield start + at, replace(found, trace={**found.trace, **traces.get(at, {})})

    def load_vit(self) -> VitTokens | None:
        name = self.config.vision
        if not (name and self.config.looks):
            return None
        is_vit = _vision_config(name).model_type == "vit"
        loading = {"add_pooling_layer": False} if is_vit else {}
        any_size = {"interpolate_pos_encoding": True} if is_vit else {}
        network = hub.load_weights(AutoModel, name, dtype=self.machine.dtype, **loading).to(self.machine.device)
        encoder = VisionEncoder(network, hub.load(AutoImageProcessor, name), **any_size)
        return VitTokens(encoder, name, self.config.picture_size, self.config.batch_size, self.settings, self.machine)

    @cached_property
    def prompter(self) -> Prompter:
        t5_config(self.config.t5)  # A model of the wrong kind is named there.
        tokenizer = hub.load(AutoTokenizer, self.config.t5)
        return Prompter(tokenizer, tokenizer, self.config.prompt_tokens)

    def _with_targets(self, puzzles: Sequence[Puzzle]) -> list[Puzzle]:
        """Those that the first model has something to learn from."""
        return [puzzle for puzzle in puzzles if puzzle.rationale or not self.config.rationales]

    def _explain(
        self, explainer: Explainer, puzzles: Sequence[Puzzle], pictures: Sequence[Tensor], detail: Detail
    ) -> tuple[list[Puzzle], dict[int, dict[str, Any]]]:
        """The puzzles with the first model's rationales in place of their own, and its trace for each position."""
        examples = explainer.examples([replace(puzzle, rationale="") for puzzle in puzzles], [detail] * len(puzzles))
        traces = dict(explainer.by_length(explainer.explain, examples, pictures, self.batches))
        return [replace(puzzle, rationale=traces[at]["rationale"]) for at, puzzle in enumerate(puzzles)], traces

    @torch.no_grad()
    def _explained(self, explainer: Explainer, puzzles: Sequence[Puzzle]) -> list[Puzzle]:
        own = self.machine.ranks.shard(puzzles)
        found = []
        with progress_bar("Explaining validation puzzles", len(own), "puzzles") as bar:
            for window in chunks(own, 4 * self.config.batch_size):
                found += self._explain(explainer, window, explainer.load_pictures(window), Detail.CAPTION)[0]
                bar.update(len(window))
        return self.machine.ranks.all_gather_shards(found)


def _vision_config(name: str) -> Any:
    try:
        config = hub.load(AutoConfig, name)
    except ImportError as error:
        raise InputError(f"solver.vision={name} needs the package `timm`: pip install timm") from error
    if config.model_type != "detr" and not hasattr(config, "patch_size"):
        raise InputError(f"solver.vision={name}: expected DETR or a plain vision transformer")
    return config
