"""The paper's solver: each model trains on its own skills, and the router picks the one that answers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from smart_solver.features.vit import VitTokens
from smart_solver.puzzle import Detail, Prediction, Puzzle
from smart_solver.runtime.files import write_atomically
from smart_solver.runtime.memory import if_out_of_memory
from smart_solver.solvers.base import Answers
from smart_solver.solvers.routed import parts
from smart_solver.solvers.routed.experts import Classifier, Expert, NumberExpert
from smart_solver.solvers.routed.learned_router import LearnedRouter, question_states, training_sample
from smart_solver.solvers.routed.model import FusedInstructBlip
from smart_solver.solvers.routed.numbers import NumberPrompter
from smart_solver.solvers.routed.router import ZeroShotRouter
from smart_solver.solvers.routed.settings import ROUTER, RoutedSettings
from smart_solver.solvers.t5.prompts import Prompter
from smart_solver.solvers.t5.solver import T5Solver

ROUTERS_COMPARED_ON = 256
"""The most validation puzzles that both routers are tried on."""


class RoutedSolver(T5Solver[RoutedSettings]):
    experts: dict[str, Expert]

    def train(self, train: Sequence[Puzzle], val: Sequence[Puzzle]) -> None:
        experts = self.build()
        for name in self.run.untrained(self.config):
            experts[name].fit(self.config.puzzles_of(name, train), self.config.puzzles_of(name, val), self.run)
        if len(experts) == 2 and self.machine.ranks.is_lead:  # With any routing, so that `predict` can compare them.
            experts["key"].restore_from(self.run)
            self._fit_router(experts["key"], train, val)
        self.machine.ranks.barrier()

    def load(self) -> None:
        self.use(self.build())
        for expert in self.experts.values():
            expert.restore_from(self.run)

    def predict_window(self, puzzles: Sequence[Puzzle], pictures: Sequence[Tensor], detail: Detail) -> Answers:
        puzzles = [replace(puzzle, answer=None, answer_text=None) for puzzle in puzzles]
        routes = self._route(puzzles, pictures)

        def ask(name: str, positions: Sequence[int]) -> Answers:
            expert = self.experts[name]
            examples = expert.examples([puzzles[at] for at in positions], [detail] * len(positions))
            own = [pictures[at] for at in positions] if pictures else []
            for at, found in expert.by_length(expert.answer, examples, own, self.batches):
                yield positions[at], replace(found, trace={**routes[positions[at]], **found.trace})

        if self.config.routing == "soft" and puzzles[0].options:
            keys = dict(ask("key", range(len(puzzles))))
            yield from ((at, _blend(keys[at], value)) for at, value in ask("value", range(len(puzzles))))
        else:
            for name in sorted({route["route"] for route in routes}):
                yield from ask(name, [at for at, route in enumerate(routes) if route["route"] == name])

    def build(self) -> dict[str, Expert]:
        """The models, untrained, over one frozen ViT and one frozen T5."""
        torch.manual_seed(self.settings.seed)
        with if_out_of_memory("the frozen model does not fit; set solver.quantize=8bit or 4bit"):
            loaded = parts.load_parts(self.config, self.machine)
            sam_width = self.features.sam.width if self.features.sam else None
            model = FusedInstructBlip(loaded, self.config, sam_width).to(self.machine.device)
            vit = None
            if loaded.vision:
                source = self.config.instructblip or self.config.parts.vit
                size = loaded.vision.picture_size
                vit = VitTokens(loaded.vision.vit, source, size, self.config.batch_size, self.settings, self.machine)
        kind = {"text": Expert, "mlp": Classifier, "number": NumberExpert}[self.config.head]
        shared = (model, self.prompter, vit, self.settings, self.machine, self.features)
        return {name: kind(name, *shared) for name in self.config.weights()}

    def use(self, experts: dict[str, Expert]) -> None:
        """Answers with these from now on."""
        self.experts = experts
        self.vit = next(iter(experts.values())).vit

    @cached_property
    def prompter(self) -> Prompter:
        kind = NumberPrompter if self.config.head == "number" else Prompter
        return kind(*parts.tokenizers(self.config), self.config.prompt_tokens)

    @cached_property
    def zero_shot_router(self) -> ZeroShotRouter:
        return ZeroShotRouter(self.experts["key"], self.config.calibrate_router, self.batches)

    @cached_property
    def learned_router(self) -> LearnedRouter | None:
        """None if there were no skills to learn from."""
        weights = self.run.load_weights("router")
        return LearnedRouter(weights) if weights else None

    @torch.no_grad()
    def _fit_router(self, key: Expert, train: Sequence[Puzzle], val: Sequence[Puzzle]) -> None:
        """Saves the learned router, with how many validation puzzles it and the zero-shot one route rightly."""
        sample = training_sample(train, self.settings.seed)
        if not sample:
            write_atomically(self.run.folder / ROUTER, save({}))
            return
        router = LearnedRouter.fit(question_states(key, sample, self.batches), [p.skill for p in sample if p.skill])
        held_out = [puzzle for puzzle in val if puzzle.skill]
        held_out = held_out[:: 1 + len(held_out) // ROUTERS_COMPARED_ON]
        figures = None
        if held_out:
            zero_shot = ZeroShotRouter(key, self.config.calibrate_router, self.batches)
            figures = {
                "learned": _routed_right(held_out, router.route(question_states(key, held_out, self.batches))),
                "zero-shot": _routed_right(held_out, zero_shot.route(held_out, key.load_pictures(held_out))),
                "puzzles": str(len(held_out)),
            }
        write_atomically(self.run.folder / ROUTER, save(dict(router.weights), figures))

    def _route(self, puzzles: Sequence[Puzzle], pictures: Sequence[Tensor]) -> list[dict[str, Any]]:
        if not puzzles[0].options:  # They are withheld, and only the value model can do without.
            return [{"route": "value"}] * len(puzzles)
        if self.config.routing == "true-skill":
            return [{"route": puzzle.skill and puzzle.skill.expert} for puzzle in puzzles]
        if self.config.routing in ("key", "value"):
            return [{"route": self.config.routing}] * len(puzzles)
        if self.config.routing == "learned" and self.learned_router:
            return self.learned_router.route(question_states(self.experts["key"], puzzles, self.batches))
        return self.zero_shot_router.route(puzzles, pictures)


def _routed_right(puzzles: Sequence[Puzzle], routes: Sequence[dict[str, Any]]) -> str:
    """Their number, as text for the router's metadata."""
    right = [puzzle.skill and puzzle.skill.expert for puzzle in puzzles]
    return str(sum(route["route"] == expert for route, expert in zip(routes, right, strict=True)))


def _blend(key: Prediction, value: Prediction) -> Prediction:
    """Both models' probabilities, weighted by the router's."""
    weight = value.trace["value_share"]
    mixed = [(1 - weight) * k + weight * v for k, v in zip(key.probabilities, value.probabilities, strict=True)]
    trace = {**key.trace, "route": "value" if weight > 0.5 else "key", "rule": "soft"}
    return replace(key, choice=mixed.index(max(mixed)), probabilities=tuple(mixed), trace=trace)
