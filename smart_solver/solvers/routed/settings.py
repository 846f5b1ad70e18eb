"""The routed solver's settings, and which puzzles belong to which of its two models."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Literal

from safetensors import SafetensorError, safe_open

from smart_solver.config import ModelSetting, Quantize, Settings, Unused, bounded
from smart_solver.errors import InputError
from smart_solver.puzzle import Puzzle
from smart_solver.solvers.t5.settings import T5Settings

Routing = Literal["learned", "zero-shot", "soft", "key", "value", "true-skill"]

ROUTER = "router.safetensors"
"""The learned router. It has no tensors if there were no skills to learn from. Its metadata has its validation."""
T5_LAYERS = ("q", "k", "v", "o", "wi", "wi_0", "wi_1", "wo")
HEAD_OPTIONS = 9
"""The outputs of the MLP head. Stored weights have this many."""
PLAIN_NUMBER = re.compile(r"\s*-?\d+(?:\.\d+)?\s*[A-Za-z]*\s*")
"""It decides what a begun run trains on, so it must not change."""
ALONE = ("solver.routing=key", "captions.enabled=false", "sam.enabled=false", "data.extra=[]")
EXTRA_ROW = "IB + extra data"
PAPER_ROWS = {
    "IB + MLP classifier": (*ALONE, "solver.head=mlp"),
    EXTRA_ROW: ALONE[:3],
    "IB + SAM": (*ALONE, "sam.enabled=true"),
    "IB + all": ("captions.enabled=true", "sam.enabled=true"),
    "IB alone (ours)": ALONE,
    "IB + captions (ours)": (*ALONE, "captions.enabled=true"),
    "IB + routing (ours)": ALONE[1:],
}


@dataclass
class PartsSettings:
    """The pretrained parts, and the fresh Q-Former's size, for a model that is assembled rather than loaded."""

    vit: str = "facebook/dinov2-small"
    picture_size: int = bounded(224, 14, 1024)
    t5: str = "google/flan-t5-small"
    queries: int = bounded(8, 1)
    qformer_layers: int = bounded(2, 1)
    qformer_heads: int = bounded(4, 1)
    qformer_width: int = bounded(256, 1)


@dataclass
class LoraSettings:
    rank: int = bounded(16, 1)
    alpha: int = bounded(32, 1)
    dropout: float = bounded(0.05, 0, 0.99)
    targets: list[str] = field(default_factory=lambda: ["q", "v"])


@dataclass
class RoutedSettings(T5Settings):
    implementation: ClassVar[str] = "smart_solver.solvers.routed.solver:RoutedSolver"

    kind: str = "routed"
    instructblip: str | None = None
    parts: PartsSettings = field(default_factory=PartsSettings)
    pictures: bool = True
    tune: Literal["lora", "blocks"] = "lora"
    lora: LoraSettings = field(default_factory=LoraSettings)
    quantize: Quantize = "none"
    routing: Routing = "learned"
    train_on: Literal["own", "all"] = "own"
    head: Literal["text", "mlp", "number"] = "text"
    largest_number: int = bounded(127, 1, 10_000)
    calibrate_router: bool = True
    value_rule: Literal["rank", "nearest"] = "rank"
    generate_values: bool = True
    value_tokens: int = bounded(24, 1, 1024)

    @property
    def writes_answers(self) -> bool:
        return "value" in self.weights()

    def train_only_on(self, show: Collection[str]) -> None:
        self.pictures &= "picture" in show
        if "options" not in show and self.routing != "key":  # The key model has no letter to write.
            self.routing = "value"

    def features(self) -> tuple[str, ...]:
        return ("captions", "sam") if self.pictures else ("captions",)

    def models(self) -> dict[str, ModelSetting]:
        is_frozen = self.tune == "lora"
        if self.instructblip:
            return {"instructblip": ModelSetting(self, "instructblip", is_cast=is_frozen)}
        vit = {"vit": ModelSetting(self.parts, "vit", is_cast=True)} if self.pictures else {}
        return vit | {"t5": ModelSetting(self.parts, "t5", is_cast=is_frozen)}

    def weights(self) -> list[str]:
        return [self.routing] if self.routing in ("key", "value") else ["key", "value"]

    def files(self) -> list[str]:
        return [ROUTER] if self.routing == "learned" else []

    def inference_overrides(self) -> tuple[str, ...]:
        own = ("quantize", "routing", "calibrate_router", "value_", "generate_values")
        return (*super().inference_overrides(), *(f"solver.{name}" for name in own))

    def problems(self) -> Iterator[str]:
        if self.head == "mlp" and self.routing != "key":
            yield "solver.head=mlp needs solver.routing=key"
        if self.head == "number" and self.routing != "value":
            yield "solver.head=number needs solver.routing=value"
        if self.tune == "blocks" and (len(self.weights()) > 1 or self.quantize != "none"):
            yield "solver.tune=blocks trains T5 itself, so it needs solver.routing=key or value, and no solver.quantize"
        if self.value_rule == "nearest" and not self.generate_values:
            yield "solver.value_rule=nearest needs solver.generate_values=true"
        if self.parts.qformer_width % self.parts.qformer_heads:
            yield "solver.parts.qformer_width must be a multiple of solver.parts.qformer_heads"
        if not self.lora.targets or any(str(name).rpartition(".")[2] not in T5_LAYERS for name in self.lora.targets):
            yield f"solver.lora.targets={self.lora.targets}: name one or more of T5's layers {', '.join(T5_LAYERS)}"

    def unused(self, settings: Settings) -> Unused:
        found = {}
        if self.instructblip:
            found["solver.parts."] = "solver.instructblip names the whole model"
        elif not self.pictures:
            found |= {"solver.parts.": "it needs solver.pictures=true", "solver.parts.t5": ""}
        if self.tune == "blocks":
            found |= dict.fromkeys(("solver.lora.", "train.lora_rate"), "solver.tune=blocks learns at train.rate")
        else:
            if not settings.train.dropout:
                found["solver.lora.dropout"] = "it needs train.dropout=true"
            if not self.pictures and self.head == "text":
                found["train.rate"] = "without pictures only LoRA learns, at train.lora_rate"
        if not self.pictures and not settings.captions.enabled:
            found["data.crop"] = "it needs solver.pictures=true"
        if self.routing in ("key", "value"):
            found["solver.train_on"] = f"under solver.routing={self.routing}, that model learns from every puzzle"
        if self.routing in ("key", "value", "true-skill"):
            found["solver.calibrate_router"] = "it needs solver.routing=zero-shot or soft"
        if self.head == "number":
            found["solver.value_tokens"] = "the limit of solver.head=number is solver.largest_number"
            found["solver.generate_values"] = "solver.head=number always gives its number"
        else:
            found["solver.largest_number"] = "it needs solver.head=number"
            if not self.generate_values and "options" in settings.data.show:
                found["solver.value_tokens"] = "it needs solver.generate_values=true"
        if self.routing == "key":
            of_values = ("solver.value_rule", "solver.value_tokens", "solver.generate_values")
            found |= dict.fromkeys(of_values, "solver.routing=key asks no value model")
        return found

    def puzzles_of(self, model: str, puzzles: Sequence[Puzzle]) -> list[Puzzle]:
        """Each model learns from its own skills. One that works alone takes them all."""
        takes_all = self.routing == model or self.train_on == "all"
        return [puzzle for puzzle in puzzles if takes_all or _suits(model, puzzle)]

    def whole_number(self, text: str) -> int | None:
        """The text's value, if `head=number` can write it."""
        is_whole = text.isascii() and text.isdecimal() and len(text) < 10
        return int(text) if is_whole and int(text) <= self.largest_number else None

    def check_training(self, train: Sequence[Puzzle], val: Sequence[Puzzle]) -> None:
        replace(self, routing="key").check_puzzles([*train, *val])  # Training needs no skills.
        for puzzle in (*train, *val):
            if self.head == "number" and self.whole_number(puzzle.answer_text or "") is None:
                raise InputError(
                    f"solver.head=number writes whole numbers from 0 to solver.largest_number={self.largest_number}, "
                    f"and the answer of puzzle {puzzle.id} is {puzzle.answer_text!r:.40}"
                )
        for model in self.weights():
            if not self.puzzles_of(model, train):
                other = "key" if model == "value" else "value"
                raise InputError(f"no training puzzle suits the {model} model; set solver.routing={other}")
            if self.uses_best_weights() and not self.puzzles_of(model, val):
                raise InputError(f"solver.checkpoint=best: there is no validation puzzle for the {model} model")

    def check_puzzles(self, puzzles: Sequence[Puzzle]) -> None:
        for puzzle in puzzles:
            if self.head == "mlp" and len(puzzle.options) > HEAD_OPTIONS:
                raise InputError(
                    f"solver.head=mlp takes at most {HEAD_OPTIONS} options, and puzzle {puzzle.id} has more"
                )
            if self.routing == "true-skill" and not puzzle.skill:
                raise InputError(
                    f"solver.routing=true-skill needs every puzzle's skill, and puzzle {puzzle.id} has none"
                )

    def ablation_rows(self, has_extra: bool) -> dict[str, tuple[str, ...]]:
        return {name: row for name, row in PAPER_ROWS.items() if has_extra or name != EXTRA_ROW}

    def keeps_weights(self, override: str) -> bool:
        name, _, value = override.partition("=")
        if name == "solver.routing":  # A model that works alone learns from other puzzles.
            return not {self.routing, value} & {"key", "value"}
        return name.startswith(("solver.calibrate_router", "solver.value_", "solver.checkpoint"))

    def notes(self, folder: Path) -> list[str]:
        notes = [f"It answers with {self.routing} routing."]
        with suppress(OSError, SafetensorError), safe_open(folder / ROUTER, "numpy") as router:
            if self.routing == "learned" and not router.keys():
                return ["It answers with zero-shot routing: a learned router needs training skills of both models."]
            if figures := router.metadata():
                notes.append(
                    f"Of {figures['puzzles']} validation puzzles, the learned router sends {figures['learned']} "
                    f"to the right model, and the paper's zero-shot router {figures['zero-shot']}."
                )
        return notes


def _suits(model: str, puzzle: Puzzle) -> bool:
    if puzzle.skill:
        return puzzle.skill.expert == model
    # Any choice has a letter. Of the other sets' answers, only numbers are like those of the value model's skills.
    return model == "key" or not puzzle.split or bool(PLAIN_NUMBER.fullmatch(puzzle.answer_text or ""))
