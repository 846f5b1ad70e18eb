"""Enigma-COT's two models, of one shape: the first writes a rationale, and the second answers from it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import T5ForConditionalGeneration

from smart_solver.errors import InputError
from smart_solver.features.vit import VitTokens
from smart_solver.puzzle import Prediction, Puzzle
from smart_solver.runtime import hub
from smart_solver.runtime.memory import if_out_of_memory
from smart_solver.solvers.enigma.model import NO_PICTURE, Enigma, Visual, contrastive
from smart_solver.solvers.enigma.settings import EnigmaSettings
from smart_solver.solvers.t5.learner import Batch, T5Learner, option_probabilities
from smart_solver.solvers.t5.network import t5_config
from smart_solver.solvers.t5.prompts import Example
from smart_solver.solvers.t5.ranking import Encoded, pad
from smart_solver.solvers.t5.solver import T5Solver


class EnigmaLearner(T5Learner):
    """One of the two models, untrained. All of it learns."""

    model: Enigma

    def __init__(self, solver: T5Solver[EnigmaSettings], vit: VitTokens | None) -> None:
        super().__init__(self.name, vit, solver.settings, solver.machine, solver.features)
        self.prompter = solver.prompter
        self.config = solver.config
        torch.manual_seed(self.settings.seed)
        sizes = t5_config(self.config.t5)
        if sizes.d_model % self.config.heads:
            raise InputError(f"solver.heads={self.config.heads}: must divide T5's width of {sizes.d_model}")
        self.t5 = hub.load_weights(T5ForConditionalGeneration, self.config.t5, config=sizes, dtype=torch.float32)
        widths = [source.width for source in (vit, self.features.sam) if source]
        with if_out_of_memory("solver.t5 does not fit; choose a smaller one"):
            self.model = Enigma(self.t5, widths, self.config.hops, self.config.heads).to(self.machine.device)
        self.trained = dict(self.model.named_parameters())
        self.group_size = self.settings.train.batch_size if widths and self.config.contrastive else None

    def encode(self, batch: Batch) -> Encoded:
        inputs = self._inputs(batch)
        with self.machine.autocast():
            return self.model.encode(*inputs)

    def joint_losses(self, batches: Sequence[Batch]) -> Tensor:
        """Equation 5. A group in several batches holds one batch's activations at a time, and has the same loss."""
        if not self.group_size:
            return super().joint_losses(batches)
        if len(batches) == 1:
            outputs = [self._forward(batches[0])]
        else:
            outputs = [
                checkpoint(self._forward, batch, self.t5.shared.weight, use_reentrant=False) for batch in batches
            ]
        losses, pictures, texts, has_picture = map(torch.cat, zip(*outputs, strict=True))
        keys = [self.features.key(example.puzzle) for batch in batches for example in batch.examples]
        identities = torch.tensor(list(map(keys.index, keys)), device=losses.device)
        identities[~has_picture] = NO_PICTURE
        return losses + self.config.contrastive * contrastive(pictures, texts, identities, self.config.temperature)

    def _forward(self, batch: Batch, _on_device: Tensor | None = None) -> tuple[Tensor, ...]:
        """`checkpoint` restores dropout's RNG only for the devices of its tensor arguments."""
        ids, mask, visual = self._inputs(batch)
        assert visual
        with self.machine.autocast():
            return (*self.model(ids, mask, visual, self.targets(batch)), visual.mask.any(1))

    def _inputs(self, batch: Batch) -> tuple[Tensor, Tensor, Visual | None]:
        device = self.machine.device
        tokens, masks = [], []
        ids, mask = pad([example.prompt for example in batch.examples], device)
        if self.vit:
            tokens.append(self.vit.stack(batch.pictures))
            has_picture = torch.tensor([bool(self.features.key(e.puzzle)) for e in batch.examples], device=device)
            masks.append(has_picture[:, None].expand(tokens[0].shape[:2]))
        if batch.sam:
            tokens.append(batch.sam.tokens.to(device))
            masks.append(batch.sam.mask.to(device).bool())
        return ids, mask, Visual(tokens, torch.cat(masks, dim=1)) if tokens else None


class Explainer(EnigmaLearner):
    """It writes a puzzle's rationale."""

    name = "rationale"

    def prompts(self, puzzles: Sequence[Puzzle], captions: Sequence[str]) -> list[Example]:
        """Each example's one answer is the puzzle's rationale, up to `rationale_tokens`."""
        prompter = self.prompter
        asked = [f"{prompter.ask(puzzle, prompter.options(puzzle)[0])} Solution:" for puzzle in puzzles]
        targets = prompter.encode([prompter.spell(puzzle.rationale) for puzzle in puzzles])
        answers = [[(ids + prompter.end)[: self.config.rationale_tokens]] for ids in targets]
        examples = prompter.framed("", puzzles, captions, prompter.encode(asked), answers)
        return [replace(example, target=0) for example in examples]

    def explain(self, batch: Batch) -> Iterator[dict[str, Any]]:
        """Each rationale, as a trace holds it."""
        rows = range(len(batch.examples))
        _, written = self.rank_and_write(batch, rows, self.config.rationale_tokens)
        for row in rows:
            text, cut = self.prompter.read_text(written[row])
            yield {"rationale": text, "rationale_cut": cut}


class Answerer(EnigmaLearner):
    """It answers from a puzzle and its rationale."""

    name = "answer"

    def prompts(self, puzzles: Sequence[Puzzle], captions: Sequence[str]) -> list[Example]:
        """With no options, the one answer is the text."""
        prompter = self.prompter
        solution, answer = prompter.encode(["Solution:", "Answer:"])
        tails, answers = [], []
        for puzzle in puzzles:
            texts, values = prompter.options(puzzle)
            said = [prompter.ask(puzzle, texts), *map(prompter.spell, (puzzle.rationale, puzzle.answer_text or ""))]
            asked, rationale, text = prompter.encode(said)
            if self.config.rationales:
                asked += solution + rationale[: self.config.rationale_tokens]
            tails.append(asked + answer)
            answers.append(values or [(text + prompter.end)[: self.config.answer_tokens]])
        return prompter.framed("", puzzles, captions, tails, answers)

    def answer(self, batch: Batch) -> Iterator[Prediction]:
        """Options are ranked by the likelihood of their text, and open answers are generated."""
        open_ended = [row for row, example in enumerate(batch.examples) if not example.puzzle.options]
        scores, written = self.rank_and_write(batch, open_ended, self.config.answer_tokens)
        for row, example in enumerate(batch.examples):
            blank = Prediction(source=example.puzzle.source, id=example.puzzle.id, choice=None)
            if row in written:
                text, cut = self.prompter.read_text(written[row])
                yield replace(
                    blank, generated=text, trace={"rule": "generate", "value_cut": cut} | example.caption_trace
                )
            else:
                found = option_probabilities(example, scores[row])
                trace = {"rule": "rank"} | example.caption_trace
                yield replace(blank, choice=found.index(max(found)), probabilities=found, trace=trace)
