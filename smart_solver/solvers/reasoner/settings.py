"""The reasoner's settings, and the solved puzzles that it is shown first."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from smart_solver.chat.prompts import PLACEHOLDERS, instruction_for, prompt_for
from smart_solver.chat.tool.settings import NAME, PythonSettings
from smart_solver.config import ChatSettings, ModelSetting, Settings, SolverSettings, Unused, bounded
from smart_solver.errors import InputError
from smart_solver.evaluation.choices import labels_of
from smart_solver.puzzle import Puzzle

EXAMPLES = "examples"
"""A puzzle folder inside the run's."""


def reply_with(rationale: str, answer: str) -> str:
    """A reply in the form that the prompt asks for."""
    return f"{rationale}\nAnswer: {answer}".strip()


def right_reply(puzzle: Puzzle) -> str:
    """The right option's label, or an open question's answer."""
    return (puzzle.answer_text or "") if puzzle.answer is None else labels_of(puzzle)[puzzle.answer]


@dataclass
class ReasonerSettings(ChatSettings, SolverSettings):
    implementation: ClassVar[str] = "smart_solver.solvers.reasoner.solver:Reasoner"
    answers_open: ClassVar[bool] = True

    kind: str = "reasoner"
    model: str = "HuggingFaceTB/SmolVLM-500M-Instruct"
    batch_size: int = bounded(16, 1)
    mode: Literal["reason", "direct"] = "reason"
    max_tokens: int = bounded(192, 1, 2**17)
    samples: int = bounded(1, 1, 1000)
    temperature: float | None = bounded(None, 0, 2)
    top_p: float | None = bounded(None, 0.01, 1)
    top_k: int | None = bounded(None, 0)
    thinking_budget: int | None = bounded(None, 1)
    logprobs: bool = True
    template: str | None = None
    answer_pattern: str | None = None
    rotate: bool = True
    examples: int = bounded(0, 0, 16)
    token_cap: int | None = bounded(None, 1)
    tools: list[str] = field(default_factory=list)
    python: PythonSettings = field(default_factory=PythonSettings)

    def features(self) -> tuple[str, ...]:
        return ("captions",)

    def models(self) -> dict[str, ModelSetting]:
        return self.chat_models("reasoner")

    def prompt(self, puzzle: Puzzle, caption: str, reasons: bool) -> str:
        """The text that puts the puzzle to the model, in answering and in fine-tuning."""
        return prompt_for(puzzle, labels_of(puzzle), instruction_for(puzzle, reasons), caption, self.template)

    def tokens_needed(self) -> int:
        needed = (1 + self.examples) * super().tokens_needed() + self.max_tokens
        if self.tools:
            shown = self.python.pictures * (self.picture_size // 28) ** 2
            needed += self.python.calls * (self.python.characters + shown)
        return needed

    def problems(self) -> Iterator[str]:
        if self.template is not None and "{question}" not in self.template:
            yield "solver.template needs {question}; it may also hold {options}, {context}, {caption} and {instruction}"
        if unknown := set(re.findall(r"(?<![\w}^_])\{([a-z_]{4,})\}", self.template or "")) - set(PLACEHOLDERS):
            yield f"solver.template: {{{min(unknown)}}} is none of {', '.join(PLACEHOLDERS)}"
        try:
            re.compile(self.answer_pattern or "")
        except (re.error, RecursionError, OverflowError) as error:
            yield f"solver.answer_pattern: not a regular expression ({error})"
        if self.thinking_budget and self.thinking_budget >= self.max_tokens:
            yield f"solver.thinking_budget must leave room for the answer within solver.max_tokens={self.max_tokens}"
        can_budget = self.server.engine == "vllm" and self.server.reasoning_parser
        if self.thinking_budget and self.starts_engine and not can_budget:
            yield "solver.thinking_budget needs a model in this process, or vllm with solver.server.reasoning_parser"
        if not self.tools:
            return
        if self.tools != [NAME]:
            yield f"solver.tools: the only tool is {NAME}, as in solver.tools=[{NAME}]"
        if not self.is_served:
            yield "solver.tools: a model in this process cannot call tools; set solver.server.engine or .url"
        if self.starts_engine and (self.server.engine == "transformers" or not self.server.tool_parser):
            yield "solver.tools needs vllm or sglang with solver.server.tool_parser, such as qwen3_coder"
        if self.mode == "direct":
            yield "solver.tools needs solver.mode=reason"
        if "tools" in self.extra:
            yield "solver.extra.tools would replace solver.tools"

    def unused(self, settings: Settings) -> Unused:
        found = self.unused_by_chat()
        if self.mode == "direct" or self.temperature == 0:
            found["solver.top_"] = "it needs solver.mode=reason and a solver.temperature above 0"
        if self.mode == "direct" and self.temperature != 0:
            found["solver.temperature"] = "solver.mode=direct is greedy; it needs solver.mode=reason"
        if self.starts_engine and self.max_tokens > (self.server.context or self.max_tokens):
            found["solver.max_tokens"] = f"solver.server.context={self.server.context} is less; raise it, or set null"
        if self.samples == 1:
            found["solver.rotate"] = "it needs solver.samples above 1; see also `report --rotate`"
        elif not self.rotate and (self.mode == "direct" or self.temperature == 0):
            found["solver.samples"] = "greedy samples are all alike; it needs solver.rotate or a solver.temperature"
        if not self.tools:
            found["solver.python."] = "it needs solver.tools=[python]"
        if not (self.is_served or self.logprobs):
            found["solver.logprobs"] = "it needs solver.server.url or solver.server.engine"
        if self.server.url and (settings.captions.server.url or not settings.captions.enabled):
            found["precision"] = "the server at solver.server.url has loaded its model already"
        return found

    def unused_on(self, settings: Settings, val: Sequence[Puzzle], test: Sequence[Puzzle]) -> Unused:
        found = super().unused_on(settings, val, test)
        only_chooses = test and "options" in settings.data.show and all(puzzle.options for puzzle in test)
        is_turned_off = settings.overridden & {"solver.mode", "solver.max_tokens"} == {"solver.mode"}
        if self.mode == "direct" and only_chooses and not (self.is_served or is_turned_off):
            found["solver.max_tokens"] = "in this process a direct choice needs no reply; it needs solver.mode=reason"
        return found

    def check_puzzles(self, puzzles: Sequence[Puzzle]) -> None:
        if self.tools and puzzles:
            from smart_solver.chat.tool.sandbox import require_sandbox

            require_sandbox()

    def files(self) -> list[str]:
        return [EXAMPLES] if self.examples else []

    def inference_overrides(self) -> tuple[str, ...]:
        """Nothing was trained; only its examples were chosen."""
        return ("data.crop", "seed", *(f"solver.{name}" for name in vars(self) if name not in ("kind", "examples")))

    def learns_from(self, train: list[Puzzle], val: list[Puzzle], seed: int) -> tuple[list[Puzzle], list[Puzzle]]:
        """Its examples: each of another root, and with a rationale if possible."""
        usable = [puzzle for puzzle in train if puzzle.answer is not None]
        of_each_root = {puzzle.group: puzzle for puzzle in random.Random(seed).sample(usable, len(usable))}.values()
        examples = sorted(of_each_root, key=lambda puzzle: not puzzle.rationale)[: self.examples]
        if len(examples) < self.examples:
            raise InputError(f"solver.examples={self.examples}: there are only {len(examples)} training roots")
        return examples, []
