"""The settings of fine-tuning: the reasoner's, with LoRA's and with where rationales come from."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import ClassVar, Literal

from smart_solver.config import Settings, Unused, bounded
from smart_solver.errors import InputError
from smart_solver.puzzle import Puzzle
from smart_solver.runs import open_run
from smart_solver.runtime.files import text_lines
from smart_solver.solvers.reasoner.settings import ReasonerSettings

WEIGHTS, ADAPTER, RATIONALES = "chat", "adapter", "rationales.jsonl"
"""In a run: the name of training's weights, PEFT's folder, and what each training puzzle was given."""
SAMPLING_SETTINGS = (
    *("max_tokens", "samples", "rotate", "temperature", "top_p", "top_k", "thinking_budget", "logprobs"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "answer_pattern"),
)


def read_rationales(path: Path) -> list[str]:
    """One for each training puzzle, in order. An empty one is none."""
    try:
        return [str(json.loads(line)["rationale"]) for line in text_lines(path) if line.strip()]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: damaged ({error}); delete it") from error


@dataclass
class FinetuneSettings(ReasonerSettings):
    implementation: ClassVar[str] = "smart_solver.solvers.reasoner.finetune.solver:Finetuned"

    kind: str = "finetune"
    mode: Literal["reason", "direct"] = "direct"
    thinking: bool | None = False
    temperature: float | None = bounded(0, 0, 2)
    lora_rank: int = bounded(16, 1, 1024)
    lora_alpha: int = bounded(32, 1)
    lora_layers: int | None = bounded(None, 1)
    checkpoint: Literal["last", "best"] = "last"
    rationales: Literal["data", "option", "teacher", "self"] = "data"
    teacher: str | None = None
    attempts: int = bounded(4, 1, 100)

    @property
    def samples_rationales(self) -> bool:
        return self.rationales in ("teacher", "self")

    def weights(self) -> list[str]:
        return [WEIGHTS]

    def files(self) -> list[str]:
        return [ADAPTER]

    def uses_best_weights(self) -> bool:
        return self.checkpoint == "best"

    def untrained(self) -> ReasonerSettings:
        """The reasoner that has the same model and prompt, and no adapter."""
        shared = {each.name: getattr(self, each.name) for each in fields(ReasonerSettings) if each.name != "kind"}
        return ReasonerSettings(**shared)

    def as_trained(self, folder: Path) -> ReasonerSettings:
        return replace(self.untrained(), adapter=str(folder.resolve() / ADAPTER))

    def inference_overrides(self) -> tuple[str, ...]:
        """How it samples and votes. The prompt stays the one that it was trained on."""
        return ("seed", *(f"solver.{name}" for name in (*SAMPLING_SETTINGS, "quantize")))

    def fixed_in_training(self) -> tuple[str, ...]:
        return ("captions.enabled",)

    def keeps_weights(self, override: str) -> bool:
        """Where it reasons, only the voting leaves its rationales and its validation as they are."""
        name = override.partition("=")[0].removeprefix("solver.")
        return name in (("samples", "rotate") if self.mode == "reason" else SAMPLING_SETTINGS)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.adapter:
            yield "solver.kind=finetune trains a new adapter; to answer with solver.adapter, use a `reasoner` preset"
        if self.examples:
            yield "solver.examples is for solver.kind=reasoner; a fine-tuned model is shown no examples"
        if self.server.url:
            yield "solver.server.url: a server lacks the run's adapter; set solver.server.engine to start one with it"
        if self.mode == "direct" and self.rationales != "data":
            yield f"solver.rationales={self.rationales} needs solver.mode=reason; in direct mode it learns the letter"
        if self.teacher and self.rationales != "teacher":
            yield "solver.teacher needs solver.rationales=teacher"
        if unused := self.extra.keys() - {"chat_template_kwargs"}:
            yield f"solver.extra.{min(unused)}: a model that is trained takes only chat_template_kwargs"

    def teacher_run(self) -> str | None:
        return self.teacher

    def unused(self, settings: Settings) -> Unused:
        found = super().unused(settings) | {"solver.batch_size": ""}  # Validation is in this process.
        found["train.rate"] = "fine-tuning trains only LoRA, at train.lora_rate"
        if not self.samples_rationales:
            found["solver.attempts"] = "it needs solver.rationales=teacher or self"
        if self.rationales == "self":  # Those are sampled at any temperature.
            found["solver.top_"] = ""
        return found

    def learns_from(self, train: list[Puzzle], val: list[Puzzle], seed: int) -> tuple[list[Puzzle], list[Puzzle]]:
        """Validation needs the options' probabilities, so it leaves open questions out."""
        return train, [puzzle for puzzle in val if puzzle.options]

    def check_training(self, train: Sequence[Puzzle], val: Sequence[Puzzle]) -> None:
        if self.uses_best_weights() and not val:
            raise InputError("solver.checkpoint=best needs validation puzzles, and these settings leave none")
        if self.mode == "reason" and self.rationales == "data" and not any(puzzle.rationale for puzzle in train):
            raise InputError(
                "solver.mode=reason needs rationales, and no training puzzle has one; "
                "set solver.rationales=teacher or self, or solver.mode=direct"
            )
        if self.rationales == "teacher":
            teacher = open_run(self.teacher)[1].solver if self.teacher else None
            if not (isinstance(teacher, ReasonerSettings) and teacher.mode == "reason"):
                raise InputError(
                    "solver.teacher must name the preset, YAML file or run of a reasoner with solver.mode=reason"
                )

    def notes(self, folder: Path) -> list[str]:
        if self.mode == "direct" or not (folder / RATIONALES).exists():
            return []
        return [self.describe_kept(read_rationales(folder / RATIONALES))]

    def describe_kept(self, rationales: Sequence[str]) -> str:
        """Says how many training puzzles have a rationale."""
        rest = "" if all(rationales) else "; the others teach the answer alone"
        kept = f"{len(rationales) - rationales.count(''):,} of {len(rationales):,}"
        return f"Rationales (solver.rationales={self.rationales}): kept for {kept} puzzles{rest}."
