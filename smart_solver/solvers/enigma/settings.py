"""Enigma-COT's settings."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import ClassVar

from smart_solver.config import ModelSetting, Settings, Unused, bounded
from smart_solver.errors import InputError
from smart_solver.puzzle import Puzzle
from smart_solver.runtime.files import read_text
from smart_solver.solvers.t5.settings import T5Settings

WRITTEN_RATIONALES = "model-written-rationales.jsonl"


@dataclass
class EnigmaSettings(T5Settings):
    implementation: ClassVar[str] = "smart_solver.solvers.enigma.solver:EnigmaSolver"
    answers_open: ClassVar[bool] = True

    kind: str = "enigma"
    t5: str = "google/flan-t5-small"
    vision: str | None = "facebook/dinov2-small"
    picture_size: int = bounded(224, 14, 1344)
    hops: int = bounded(2, 0, 16)
    heads: int = bounded(8, 1)
    contrastive: float = bounded(0.1, 0)
    temperature: float = bounded(0.1, 1e-3)
    rationales: bool = True
    write_rationales: bool = True
    entailment_model: str = "facebook/bart-large-mnli"
    rationale_tokens: int = bounded(64, 1, 2048)
    answer_tokens: int = bounded(32, 1, 1024)

    @property
    def looks(self) -> bool:
        """Whether anything reads the picture's tokens."""
        return bool(self.hops or self.contrastive)

    def train_only_on(self, show: Collection[str]) -> None:
        if "picture" not in show:
            self.vision = None

    def features(self) -> tuple[str, ...]:
        return ("captions", "sam") if self.looks else ("captions",)

    def models(self) -> dict[str, ModelSetting]:
        roles = ("t5", "vision") if self.vision and self.looks else ("t5",)
        return {role: ModelSetting(self, role) for role in roles}

    def weights(self) -> list[str]:
        return ["rationale", "answer"] if self.rationales else ["answer"]

    def fixed_in_training(self) -> tuple[str, ...]:
        """The other puzzles of a batch are the contrastive loss's negatives."""
        return ("train.batch_size",) if self.contrastive else ()

    def inference_overrides(self) -> tuple[str, ...]:
        return (*super().inference_overrides(), "solver.rationale_tokens", "solver.answer_tokens")

    def unused(self, settings: Settings) -> Unused:
        found = {"train.lora_rate": "Enigma-COT trains all of T5, at train.rate"}
        if not self.looks:
            found["solver.vision"] = "it needs solver.hops or solver.contrastive above 0"
        if not (self.vision and self.looks):
            found["solver.picture_size"] = "it needs solver.vision, with solver.hops or solver.contrastive above 0"
            if not (settings.sam.enabled or settings.captions.enabled or (self.rationales and self.write_rationales)):
                found["data.crop"] = "no model reads the picture; see solver.vision"
        if not self.hops:
            found["solver.heads"] = "it needs solver.hops above 0"
        if not self.contrastive:
            found["solver.temperature"] = "it needs solver.contrastive above 0"
        if not self.rationales:
            found |= dict.fromkeys(("solver.write_rationales", "solver.rationale_tokens"), "it needs solver.rationales")
        if self.rationales and self.write_rationales:
            found["captions."] = ""  # That model writes them.
        else:
            found["solver.entailment_model"] = "it needs solver.rationales and solver.write_rationales"
        return found

    def unused_on(self, settings: Settings, val: Sequence[Puzzle], test: Sequence[Puzzle]) -> Unused:
        """For `train.patience`, some training puzzles stand in for validation puzzles."""
        return {} if settings.train.patience else super().unused_on(settings, val, test)

    def puzzles_of(self, model: str, puzzles: Sequence[Puzzle]) -> list[Puzzle]:
        return [puzzle for puzzle in puzzles if model == "answer" or puzzle.rationale or self.write_rationales]

    def check_training(self, train: Sequence[Puzzle], val: Sequence[Puzzle]) -> None:
        if self.rationales and not self.puzzles_of("rationale", train):
            raise InputError("no puzzle has a rationale; set solver.write_rationales=true or solver.rationales=false")

    def notes(self, folder: Path) -> list[str]:
        written = folder / WRITTEN_RATIONALES
        if not written.exists():
            return []
        rate = 100 * fmean(json.loads(line)["supported"] for line in read_text(written).splitlines())
        return [f"It trained on model-written rationales, whose support rate is {rate:.1f}%."]
