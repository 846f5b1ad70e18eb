"""A T5 that reads a puzzle and its picture: the same examples, batches and ranking serve training and answering."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.models.t5.modeling_t5 import T5Block

from smart_solver.config import Settings
from smart_solver.errors import StageError
from smart_solver.features.sam import Sam
from smart_solver.features.store import FeatureStore
from smart_solver.features.vit import VitTokens
from smart_solver.puzzle import Detail, Puzzle
from smart_solver.runs import Run
from smart_solver.runtime.machine import Machine
from smart_solver.runtime.memory import AdaptiveBatchSize
from smart_solver.solvers.base import merge_repeats
from smart_solver.solvers.t5.network import compiled_blocks, recompute_activations
from smart_solver.solvers.t5.prompts import Example, Ids
from smart_solver.solvers.t5.ranking import (
    Encoded,
    Packed,
    is_greedy,
    log_likelihoods,
    pack,
    packed_logits,
    write_greedily,
)
from smart_solver.training.learner import Learner

log = logging.getLogger(__name__)


COMPILE_FROM = 20_000
"""Puzzles over all epochs: an estimate of where compiling starts to pay."""
LONG_PROMPT = 1536
"""A prompt of more tokens is answered alone: a batch padded to it would take many times the time and memory."""


@dataclass(frozen=True)
class Batch:
    """`pictures` holds what `VitTokens.load` gave for each example."""

    examples: Sequence[Example]
    pictures: Sequence[Tensor]
    sam: Sam | None


class T5Learner(Learner[Example, Batch]):
    """A subclass says what T5 is told, in `prompts`, and how the picture reaches it, in `encode`."""

    t5: Any

    def __init__(
        self, name: str, vit: VitTokens | None, settings: Settings, machine: Machine, features: FeatureStore
    ) -> None:
        self.name, self.vit, self.settings, self.machine, self.features = name, vit, settings, machine, features
        self._shortened: set[tuple[str, str]] = set()

    @abstractmethod
    def prompts(self, puzzles: Sequence[Puzzle], captions: Sequence[str]) -> list[Example]:
        """An empty caption is none."""

    @abstractmethod
    def encode(self, batch: Batch) -> Encoded:
        """T5's reading of the prompts and pictures."""

    def examples(self, puzzles: Sequence[Puzzle], details: Sequence[Detail]) -> list[Example]:
        shown = [puzzle if detail == Detail.CAPTION else None for puzzle, detail in zip(puzzles, details, strict=True)]
        captions = self.features.read_captions(shown)
        examples = self.prompts(puzzles, [caption.text if caption else "" for caption in captions])
        self._shortened.update((e.puzzle.source, e.puzzle.id) for e in examples if e.caption_tokens_cut)
        return [replace(e, detail=d, caption=c) for e, d, c in zip(examples, details, captions, strict=True)]

    def lengths(self, example: Example) -> tuple[int, ...]:
        return len(example.prompt), len(example.question), len(example.answers[example.target])

    def load(self, examples: Sequence[Example], pictures: Sequence[Tensor] | None = None) -> Batch:
        """`pictures` spares loading them again."""
        if pictures is None:
            pictures = self.load_pictures([example.puzzle for example in examples])
        sam = self.features.read_sam([e.puzzle if e.detail >= Detail.SAM else None for e in examples])
        return Batch(examples, pictures, sam)

    def load_pictures(self, puzzles: Sequence[Puzzle]) -> list[Tensor]:
        """Empty if there is no ViT."""
        if not self.vit:
            return []
        size = self.vit.picture_size
        return [self.vit.load(self.features.key(puzzle), self.features.picture(puzzle, size)) for puzzle in puzzles]

    def logits(self, encoded: Encoded, answers: Packed) -> Tensor:
        """[batch, answer tokens, vocabulary]"""
        with self.machine.autocast():
            return packed_logits(self.t5, encoded, answers)

    def rank(self, examples: Sequence[Example], encoded: Encoded) -> tuple[Tensor, Tensor]:
        """Both [batch, most answers]: each answer's log-likelihood, and whether greedy decoding would write it."""
        answers = pack([example.answers for example in examples], self.machine.device)
        logits = self.logits(encoded, answers)
        return log_likelihoods(logits, answers), is_greedy(logits, answers)

    def rank_and_write(self, batch: Batch, rows: Sequence[int], limit: int) -> tuple[Tensor, dict[int, Ids]]:
        """Every row's log-likelihoods [batch, most answers], and what the model writes for these `rows`.

        Where ranking shows that to be one of the answers, it need not be generated.
        """
        encoded = self.encode(batch)
        scores, greedy = self.rank(batch.examples, encoded)
        written = {row: batch.examples[row].answers[at][:limit] for row, at in greedy.nonzero().tolist() if row in rows}
        if rest := [row for row in rows if row not in written]:
            with self.machine.autocast():
                tokens = write_greedily(self.t5, Encoded(encoded.states[rest], encoded.mask[rest]), limit)
            written.update(zip(rest, tokens.tolist(), strict=True))
        return scores.cpu(), written

    def losses(self, batch: Batch) -> Tensor:
        """The mean over each target's tokens, so that every puzzle weighs the same."""
        targets = self.targets(batch)
        return -log_likelihoods(self.logits(self.encode(batch), targets), targets)[:, 0] / (targets.owners == 0).sum(1)

    def targets(self, batch: Batch) -> Packed:
        return pack([[example.answers[example.target]] for example in batch.examples], self.machine.device)

    def validation_step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """An option is right if it ranks first, and a lone text if it is what the model would write."""
        examples = batch.examples
        scores, greedy = (each.cpu() for each in self.rank(examples, self.encode(batch)))
        right = torch.tensor([example.target for example in examples])
        lengths = torch.tensor([len(example.answers[example.target]) for example in examples])
        is_text = torch.tensor([len(example.answers) == 1 for example in examples])
        losses = -scores.gather(1, right[:, None])[:, 0] / lengths
        return losses, torch.where(is_text, greedy[:, 0], scores.argmax(1) == right)

    def prepare(self, puzzles: Sequence[Puzzle]) -> None:
        if self.vit:
            self.vit.keep_together(self.features.distinct(puzzles, self.vit.picture_size))
        if self.settings.train.gradient_checkpointing:
            recompute_activations(self.t5)

    def set_training(self, dropout: bool) -> None:
        """Only a block in training mode is recomputed, so each is put in it, apart from the dropout layers inside."""
        super().set_training(dropout)
        for layer in self.t5.modules():
            if isinstance(layer, T5Block):
                layer.training = True

    def fit(self, train: Sequence[Puzzle], val: Sequence[Puzzle], run: Run) -> None:
        from smart_solver.training.fit import fit  # Lightning takes seconds to import, and answering does not need it.

        is_long = max(self.features.training_size, len(train) * self.settings.train.epochs) >= COMPILE_FROM
        compiles = is_long and self.machine.is_fast_gpu and self.machine.can_compile
        with compiled_blocks(self.t5) if compiles else nullcontext():
            fit(self, train, val, run, self.settings, self.machine)
        if self._shortened:
            log.info("%d captions were shortened to fit solver.prompt_tokens.", len(self._shortened))

    def restore_from(self, run: Run) -> None:
        self.restore(run.load_weights(self.name, self.settings.solver.uses_best_weights()))

    def by_length[Result](
        self,
        work: Callable[[Batch], Iterable[Result]],
        examples: Sequence[Example],
        pictures: Sequence[Tensor],
        batches: AdaptiveBatchSize,
    ) -> Iterator[tuple[int, Result]]:
        """Each example's position with its result. Prompts of like length share a batch, which saves padding."""

        def run(positions: Sequence[int]) -> Iterable[tuple[int, Result]]:
            batch = self.load([examples[at] for at in positions], [pictures[at] for at in positions if self.vit])
            return zip(positions, work(batch), strict=True)

        order = sorted(range(len(examples)), key=lambda at: len(examples[at].prompt))
        usual = [at for at in order if len(examples[at].prompt) <= LONG_PROMPT]
        yield from batches.map(run, usual)
        yield from AdaptiveBatchSize(1, "shorten the longest questions").map(run, order[len(usual) :])


def option_probabilities(example: Example, scores: Tensor) -> tuple[float, ...]:
    """From log-likelihoods. An option that repeats an earlier one passes its probability on to that one."""
    if scores.isnan().any():
        raise StageError("the model's scores are NaN; its weights are damaged")
    # A repeated text is one answer listed twice, and counts once. Two letters for it are two answers, which add up.
    repeats = torch.tensor([answer in example.answers[:index] for index, answer in enumerate(example.answers)])
    probabilities = scores[: len(repeats)].double().masked_fill(repeats, -torch.inf).softmax(0)
    return tuple(merge_repeats(probabilities.tolist(), example.puzzle.options))
