"""Enigma-COT's two stages in order, in training and in answering."""

import json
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
from smart_solver.runtime.files import write_atomically
from smart_solver.runtime.memory import free_memory
from smart_solver.runtime.prefetch import chunks
from smart_solver.runtime.progress import progress_bar
from smart_solver.solvers.base import Answers
from smart_solver.solvers.enigma.rationales import with_rationales
from smart_solver.solvers.enigma.settings import WRITTEN_RATIONALES, EnigmaSettings
from smart_solver.solvers.enigma.stages import Answerer, Explainer, Stage
from smart_solver.solvers.t5.network import t5_config
from smart_solver.solvers.t5.prompts import Prompter
from smart_solver.solvers.t5.solver import T5Solver

MOST_HELD = 300
EXPLAINING = "Explaining validation puzzles"


class EnigmaSolver(T5Solver[EnigmaSettings]):
    explainer: Explainer | None = None
    answerer: Answerer

    def train(self, train: Sequence[Puzzle], val: Sequence[Puzzle]) -> None:
        """The answer model learns from the given rationales, but is validated on the first stage's."""
        config, untrained = self.config, self.run.untrained(self.config)
        if config.rationales and config.write_rationales:
            train, written = with_rationales(train, config, self.settings, self.machine, self.features)
            if written and self.machine.ranks.is_lead:
                write_atomically(self.run.folder / WRITTEN_RATIONALES, "".join(json.dumps(r) + "\n" for r in written))
        held = [puzzle for puzzle in val if puzzle.rationale or not config.rationales]
        if self.settings.train.patience and not held:  # Early stopping needs something to watch.
            train = random.Random(self.settings.seed).sample(list(train), len(train))
            count = min(MOST_HELD, len(train) // 20)
            held, train = (
                [puzzle for puzzle in train[:count] if puzzle.rationale or not config.rationales],
                train[count:],
            )
        vit, val = self.load_vit(), val or held
        if config.rationales:
            explainer = self.build(Explainer, "rationale", vit)
            if "rationale" in untrained:
                explainer.fit([puzzle for puzzle in train if puzzle.rationale], held, self.run)
            explainer.restore_from(self.run)
            val = self._explained(explainer, val)
            del explainer
            free_memory()
        if "answer" in untrained:
            self.build(Answerer, "answer", vit).fit(train, val, self.run)

    def load(self) -> None:
        self.vit = self.load_vit()
        self.explainer = self.build(Explainer, "rationale", self.vit) if self.config.rationales else None
        self.answerer = self.build(Answerer, "answer", self.vit)
        for stage in filter(None, (self.explainer, self.answerer)):
            stage.restore_from(self.run)

    def predict_window(self, puzzles: Sequence[Puzzle], pictures: Sequence[Tensor], detail: Detail) -> Answers:
        size = 4 * self.config.batch_size  # Writing rationales is slow, and a killed job loses those under way.
        for start in range(0, len(puzzles), size):
            # Neither stage is handed the true rationale or answer.
            blind = [replace(p, rationale="", answer=None, answer_text=None) for p in puzzles[start : start + size]]
            own, stage = pictures[start : start + size], self.answerer
            rationales = self._explain(self.explainer, blind, own, detail) if self.explainer else {}
            reasoned = [replace(p, rationale=rationales[at][0]) if rationales else p for at, p in enumerate(blind)]
            examples = stage.examples(reasoned, [detail] * len(reasoned))
            for at, found in stage.by_length(stage.answer, examples, own, self.batches):
                said = dict(zip(("rationale", "rationale_cut"), rationales.get(at, ()), strict=False))
                yield start + at, replace(found, trace={**found.trace, **said})

    def build[AnyStage: Stage](self, kind: type[AnyStage], name: str, vit: VitTokens | None) -> AnyStage:
        """One of the two models, untrained."""
        return kind(name, self.prompter, vit, self.settings, self.machine, self.features)

    def load_vit(self) -> VitTokens | None:
        if not (self.config.vision and self.config.looks):
            return None
        name, is_vit = self.config.vision, _vision_config(self.config.vision).model_type == "vit"
        loading, any_size = ({"add_pooling_layer": False}, {"interpolate_pos_encoding": True}) if is_vit else ({}, {})
        network = hub.load_weights(AutoModel, name, dtype=self.machine.dtype, **loading).to(self.machine.device)
        encoder = VisionEncoder(network, hub.load(AutoImageProcessor, name), **any_size)
        return VitTokens(encoder, name, self.config.picture_size, self.config.batch_size, self.settings, self.machine)

    @cached_property
    def prompter(self) -> Prompter:
        t5_config(self.config.t5)  # A model of the wrong kind is named there.
        tokenizer = hub.load(AutoTokenizer, self.config.t5)
        return Prompter(tokenizer, tokenizer, self.config.prompt_tokens)

    def _explain(
        self, explainer: Explainer, puzzles: Sequence[Puzzle], pictures: Sequence[Tensor], detail: Detail
    ) -> dict[int, tuple[str, bool]]:
        examples = explainer.examples([replace(puzzle, rationale="") for puzzle in puzzles], [detail] * len(puzzles))
        return dict(explainer.by_length(explainer.explain, examples, pictures, self.batches))

    @torch.no_grad()
    def _explained(self, explainer: Explainer, puzzles: Sequence[Puzzle]) -> list[Puzzle]:
        """With the first stage's rationales in place of their own."""
        own, found = self.machine.ranks.shard(puzzles), list[Puzzle]()
        with progress_bar(EXPLAINING, len(own), "puzzles") as bar:
            for window in chunks(own, 4 * self.config.batch_size):
                pictures = explainer.load_pictures(window)
                written = self._explain(explainer, window, pictures, Detail.CAPTION)
                found += [replace(puzzle, rationale=written[at][0]) for at, puzzle in enumerate(window)]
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
