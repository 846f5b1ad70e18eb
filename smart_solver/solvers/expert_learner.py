"""The key or the value model, as training sees it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from smart_solver.models.connector import Inputs
from smart_solver.models.recompute import recompute_activations
from smart_solver.prompts import Example
from smart_solver.puzzle import Detail, Expert, Puzzle
from smart_solver.solvers.experts import Experts
from smart_solver.solvers.learner import Batch


class ExpertLearner:
    def __init__(self, experts: Experts, name: Expert) -> None:
        self._experts, self._expert = experts, name
        self.name: str = name
        self.model: nn.Module = experts.model
        self.percepts, self.trained = experts.percepts, experts.model.trained(name)

    def prepare(self, puzzles: Sequence[Puzzle]) -> None:
        self._experts.vit_tokens.keep_together(puzzles)
        self._experts.model.use(self._expert)
        if self._experts.settings.train.gradient_checkpointing:
            recompute_activations(self._experts.model.t5.get_base_model())

    def examples(self, puzzles: Sequence[Puzzle], details: Sequence[Detail]) -> list[Example]:
        return self._experts.examples(puzzles, self._expert, details)

    def load(self, examples: Sequence[Example]) -> Batch:
        pictures = [self._experts.vit_tokens.load(example.puzzle) for example in examples]
        return Batch(examples, pictures, self._experts.sam(examples))

    def losses(self, batch: Batch) -> Tensor:
        if self._experts.classifies:
            return self.marks(batch)[0]
        targets = [[example.answers[example.puzzle.answer or 0]] for example in batch.examples]
        losses: Tensor = self.model(self._inputs(batch), self._experts.pack(targets))
        return losses

    def marks(self, batch: Batch) -> tuple[Tensor, Tensor]:
        experts, examples = self._experts, batch.examples
        scores = experts.rank(examples, experts.model.encode(self._inputs(batch)))
        right = torch.tensor([example.puzzle.answer for example in examples], device=scores.device)
        lengths = [1 if experts.classifies else len(e.answers[e.puzzle.answer or 0]) for e in examples]
        return -scores.gather(1, right[:, None])[:, 0] / right.new_tensor(lengths), scores.argmax(1) == right

    def _inputs(self, batch: Batch) -> Inputs:
        return self._experts.inputs(batch.examples, self._experts.vit_tokens.finish(batch.pictures), batch.sam)
