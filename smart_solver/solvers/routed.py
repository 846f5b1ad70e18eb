"""The paper's solver: the key model names the puzzle's skill, and that skill's model answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from smart_solver.config import Routing
from smart_solver.errors import StageError
from smart_solver.evaluation.values import nearest_option
from smart_solver.models.ranking import Encoded, is_greedy, log_likelihoods
from smart_solver.perception.captions import Caption
from smart_solver.prefetch import ahead, chunks
from smart_solver.progress import progress_bar
from smart_solver.prompts import ROUTER_SKILLS, Example, Ids
from smart_solver.puzzle import Expert, Prediction, Puzzle
from smart_solver.solvers.experts import NO_SAM, Experts, by_length

WINDOW_BATCHES = 16
"""Puzzles are sorted by length within this many batches, whose ViT tokens are in memory together."""

Trace = dict[str, Any]
NO_PUZZLE = Puzzle(source="", id="", group="", question="", options=())


@dataclass
class RoutedSolver:
    experts: Experts
    routing: Routing
    title: str = "Answering"

    @torch.no_grad()
    def solve(self, puzzles: Sequence[Puzzle]) -> list[Prediction]:
        vit = self.experts.vit_tokens
        self.experts.prompter.check(puzzles)
        self.experts.model.eval()
        vit.keep(puzzles)
        size = WINDOW_BATCHES * self.experts.settings.solver.batch_size
        loaded = ahead(vit.load, puzzles, depth=size)
        predictions: list[Prediction] = []
        with self.experts.percepts.machine.reusing_memory(), progress_bar(self.title, len(puzzles), "puzzles") as bar:
            for window in chunks(puzzles, size):
                found = {}
                for position, prediction in self._solve_window(window, vit.finish(list(islice(loaded, len(window))))):
                    found[position] = prediction
                    bar.update()
                predictions += [found[position] for position in range(len(window))]
        return predictions

    def _solve_window(self, puzzles: Sequence[Puzzle], vit_tokens: Tensor) -> Iterator[tuple[int, Prediction]]:
        routes = self._route(puzzles, vit_tokens)
        for name in sorted({route["route"] for route in routes}):
            own = [position for position, route in enumerate(routes) if route["route"] == name]
            examples = self.experts.examples([puzzles[position] for position in own], name)
            for batch in by_length(examples, self.experts.settings.solver.batch_size):
                positions = [own[index] for index in batch]
                chosen, traces = [examples[index] for index in batch], [routes[position] for position in positions]
                yield from zip(positions, self._answer(name, chosen, vit_tokens[positions], traces), strict=True)

    def _route(self, puzzles: Sequence[Puzzle], vit_tokens: Tensor) -> list[Trace]:
        if self.routing == "true-skill":
            return [{"route": puzzle.skill and puzzle.skill.expert} for puzzle in puzzles]
        if self.routing != "zero-shot":
            return [{"route": self.routing} for _ in puzzles]
        scores = self._skill_scores(puzzles, vit_tokens)
        if self.experts.settings.solver.calibrate_router:
            scores -= self._letter_bias
        skills = [list(ROUTER_SKILLS)[index] for index in scores.argmax(1).tolist()]
        return [{"route": skill.expert, "routed_skill": skill.value} for skill in skills]

    @cached_property
    def _letter_bias(self) -> Tensor:
        """[1, skills]: what the router says of an empty puzzle. A model trained on A to E seldom says F, G or H."""
        vit = self.experts.vit_tokens
        return self._skill_scores([NO_PUZZLE], vit.finish([vit.load(NO_PUZZLE)]))

    def _skill_scores(self, puzzles: Sequence[Puzzle], vit_tokens: Tensor) -> Tensor:
        """[puzzles, skills]: log-likelihoods."""
        experts, model = self.experts, self.experts.model
        model.use("key")
        examples = experts.prompter.routing(puzzles)
        scores = torch.empty(len(puzzles), len(ROUTER_SKILLS), device=experts.device)
        for batch in map(list, by_length(examples, experts.settings.solver.batch_size)):
            chosen = [examples[index] for index in batch]
            encoded = model.encode(experts.inputs(chosen, vit_tokens[batch], NO_SAM))
            scores[batch] = model.rank_first_tokens(encoded, [answer[0] for answer in chosen[0].answers])
        return scores

    def _answer(
        self, name: Expert, examples: Sequence[Example], vit_tokens: Tensor, routes: Sequence[Trace]
    ) -> Iterator[Prediction]:
        experts, model, solver = self.experts, self.experts.model, self.experts.settings.solver
        puzzles = [example.puzzle for example in examples]
        model.use(name)
        encoded = model.encode(experts.inputs(examples, vit_tokens, experts.percepts.read_sam(puzzles)))
        answers = experts.pack([example.answers for example in examples])
        logits = model.logits(encoded, answers)
        scores = log_likelihoods(logits, answers).cpu()
        if scores.isnan().any():
            raise StageError(f"the {name} model's scores are not numbers; its weights are damaged")
        generates = name == "value" and solver.generate_values
        values = self._values(examples, encoded, is_greedy(logits, answers)) if generates else {}
        captions = experts.percepts.read_captions(puzzles)
        for row, (example, caption, route) in enumerate(zip(examples, captions, routes, strict=True)):
            yield self._predict(example, scores[row], values.get(row), route | _caption_trace(caption, example))

    def _values(self, examples: Sequence[Example], encoded: Encoded, greedy: Tensor) -> dict[int, Ids]:
        """What the model writes, by row. Where ranking showed that to be an option, it need not be generated."""
        limit = self.experts.settings.solver.value_tokens
        values = {row: examples[row].answers[option][:limit] for row, option in greedy.nonzero().tolist()}
        if rest := [row for row in range(len(examples)) if row not in values]:
            written = self.experts.model.generate(Encoded(encoded.states[rest], encoded.mask[rest]), limit)
            values.update(zip(rest, written.tolist(), strict=True))
        return values

    def _predict(self, example: Example, scores: Tensor, tokens: Ids | None, trace: Trace) -> Prediction:
        puzzle, probabilities = example.puzzle, _probabilities(example, scores)
        choice, value, trace["rule"] = probabilities.index(max(probabilities)), None, "rank"
        if tokens is not None:
            value, trace["value_cut"] = self.experts.prompter.read_value(example, tokens)
            by_value = self.experts.settings.solver.value_rule == "nearest" and not trace["value_cut"]
            if by_value and (nearest := nearest_option(value, puzzle.options)) is not None:
                choice, trace["rule"] = nearest, "nearest"
        return Prediction(
            source=puzzle.source, id=puzzle.id, choice=choice, probabilities=probabilities, generated=value, trace=trace
        )


def _probabilities(example: Example, scores: Tensor) -> tuple[float, ...]:
    """An option that repeats an earlier one gives its share to that one, as SMART-101's answer key does."""
    options = example.puzzle.options
    repeats = torch.tensor([answer in example.answers[:index] for index, answer in enumerate(example.answers)])
    shares = scores[: len(options)].double().masked_fill(repeats, -torch.inf).softmax(0)
    firsts = torch.tensor([options.index(option) if option else index for index, option in enumerate(options)])
    return tuple(torch.zeros_like(shares).index_add(0, firsts, shares).tolist())


def _caption_trace(caption: Caption | None, example: Example) -> Trace:
    if caption is None:
        return {}
    return {"caption": caption.text, "caption_cut": caption.cut, "caption_tokens_dropped": example.caption_tokens_cut}
