"""The key model learns to write the right option's letter, and the value model its text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from smart_solver.config import Settings
from smart_solver.errors import StageError
from smart_solver.evaluation.values import nearest_option, same_value
from smart_solver.features.sam import Sam
from smart_solver.features.store import FeatureStore
from smart_solver.features.vit import VitTokens
from smart_solver.puzzle import Prediction, Puzzle
from smart_solver.runtime.machine import Machine
from smart_solver.solvers.routed.model import FusedInstructBlip, Inputs
from smart_solver.solvers.routed.settings import RoutedSettings
from smart_solver.solvers.t5.learner import Batch, T5Learner, option_probabilities
from smart_solver.solvers.t5.prompts import Example, Prompter
from smart_solver.solvers.t5.ranking import Encoded, pad

INSTRUCTIONS = {
    "key": "Solve the picture puzzle. Answer with the letter of the right option.",
    "value": "Solve the picture puzzle. Answer with the text of the right option.",
}
UNWRITABLE = -1e9


class Expert(T5Learner):
    """The `key` or the `value` model of a FusedInstructBlip."""

    model: FusedInstructBlip

    def __init__(
        self,
        name: str,
        model: FusedInstructBlip,
        prompter: Prompter,
        vit: VitTokens | None,
        settings: Settings,
        machine: Machine,
        features: FeatureStore,
    ) -> None:
        super().__init__(name, vit, settings, machine, features)
        self.model = model
        self.t5 = model.plain_t5
        self.trained = model.trained(name)
        self.prompter = prompter
        self._config = cast(RoutedSettings, settings.solver)

    def prompts(self, puzzles: Sequence[Puzzle], captions: Sequence[str]) -> list[Example]:
        return expert_prompts(self.prompter, self.name, puzzles, captions)

    def prepare(self, puzzles: Sequence[Puzzle]) -> None:
        self.model.use(self.name)
        super().prepare(puzzles)

    def encode(self, batch: Batch) -> Encoded:
        self.model.use(self.name)
        inputs = self.inputs(batch)
        with self.machine.autocast():
            encoded: Encoded = self.model(inputs)
        return encoded

    def inputs(self, batch: Batch) -> Inputs:
        device = self.machine.device
        sam = batch.sam and Sam(batch.sam.tokens.to(device), batch.sam.mask.to(device))
        question = pad([example.question for example in batch.examples], device)
        prompt = pad([example.prompt for example in batch.examples], device)
        return Inputs(self.vit.stack(batch.pictures) if self.vit else None, sam, *question, *prompt)

    def answer(self, batch: Batch) -> Iterator[Prediction]:
        """The likeliest option, or under `value_rule=nearest` the one nearest to the value that was written."""
        scores, values = self.rank_and_read(batch)
        for row, example in enumerate(batch.examples):
            puzzle = example.puzzle
            trace = example.caption_trace | {"rule": "rank"}
            probabilities = option_probabilities(example, scores[row]) if puzzle.options else ()
            choice = probabilities.index(max(probabilities)) if probabilities else None
            value = None
            if values:
                value, trace["value_cut"] = values[row]
                by_value = self._config.value_rule == "nearest" and not trace["value_cut"]
                nearest = nearest_option(value, puzzle.options) if by_value else None
                if nearest is not None:
                    choice = nearest
                    trace["rule"] = "nearest"
            yield Prediction(
                source=puzzle.source,
                id=puzzle.id,
                choice=choice,
                probabilities=probabilities,
                generated=value,
                trace=trace,
            )

    def rank_and_read(self, batch: Batch) -> tuple[Tensor, list[tuple[str, bool]]]:
        """The options' log-likelihoods [batch, most options]; if it writes, each value and whether that was cut."""
        examples = batch.examples
        writes = self.name == "value" and (self._config.generate_values or not examples[0].puzzle.options)
        rows = range(len(examples)) if writes else ()
        scores, written = self.rank_and_write(batch, rows, self._config.value_tokens)
        return scores, [self.prompter.read_value(examples[row], written[row]) for row in rows]


class NumberExpert(Expert):
    """`solver.head=number`: the value model with a distribution over whole numbers in place of T5's words."""

    def losses(self, batch: Batch) -> Tensor:
        return self._losses(batch, self._log_probabilities(batch))

    def validation_step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        found = self._log_probabilities(batch)
        scores = self._option_scores(batch, found)
        right = []
        for row, example in enumerate(batch.examples):
            puzzle = example.puzzle
            value = puzzle.options[int(scores[row].argmax())] if puzzle.options else str(int(found[row].argmax()))
            right.append(same_value(value, puzzle.answer_text or ""))
        return self._losses(batch, found), torch.tensor(right)

    def rank_and_read(self, batch: Batch) -> tuple[Tensor, list[tuple[str, bool]]]:
        found = self._log_probabilities(batch)
        if found.isnan().any():
            raise StageError("the model's scores are NaN; its weights are damaged")
        return self._option_scores(batch, found), [(str(number), False) for number in found.argmax(1).tolist()]

    def _log_probabilities(self, batch: Batch) -> Tensor:
        """[batch, largest number + 1]"""
        encoded = self.encode(batch)
        with self.machine.autocast():
            return self.model.apply_head("numbers", encoded)

    def _losses(self, batch: Batch, found: Tensor) -> Tensor:
        right = [self._config.whole_number(example.puzzle.answer_text or "") for example in batch.examples]
        return -found[range(len(found)), right]

    def _option_scores(self, batch: Batch, found: Tensor) -> Tensor:
        """[batch, most options], on the CPU. An option that it cannot write comes last."""
        scores = torch.full((len(found), max(len(example.answers) for example in batch.examples)), UNWRITABLE)
        for row, (example, own) in enumerate(zip(batch.examples, found.cpu(), strict=True)):
            for at, number in enumerate(map(self._config.whole_number, example.puzzle.options)):
                if number is not None:
                    scores[row, at] = own[number]
        return scores


class Classifier(Expert):
    """The paper's baseline, `solver.head=mlp`: the key model with an MLP in place of T5's words."""

    def rank(self, examples: Sequence[Example], encoded: Encoded) -> tuple[Tensor, Tensor]:
        with self.machine.autocast():
            scores = self.model.classify(encoded, [len(example.answers) for example in examples])
        return scores, torch.zeros_like(scores, dtype=torch.bool)

    def losses(self, batch: Batch) -> Tensor:
        return self.validation_step(batch)[0]

    def validation_step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        scores, _ = self.rank(batch.examples, self.encode(batch))
        right = torch.tensor([example.target for example in batch.examples], device=scores.device)
        return -scores.gather(1, right[:, None])[:, 0], scores.argmax(1) == right


def expert_prompts(prompter: Prompter, name: str, puzzles: Sequence[Puzzle], captions: Sequence[str]) -> list[Example]:
    """T5 reads instruction, caption, question and options. The Q-Former reads the bare question."""
    options = [prompter.options(puzzle) for puzzle in puzzles]
    tails = prompter.encode(
        [f"{prompter.ask(p, texts)} Answer:" for p, (texts, _) in zip(puzzles, options, strict=True)]
    )
    answers = [prompter.letters[: len(values)] if name == "key" else values for _, values in options]
    instruction = INSTRUCTIONS[name]
    if puzzles and not puzzles[0].options:  # They are withheld, so the one answer is the value to write.
        texts = prompter.encode([prompter.spell(puzzle.answer_text or "") for puzzle in puzzles])
        instruction = ""
        answers = [[ids + prompter.end] for ids in texts]
    examples = prompter.framed(instruction, puzzles, captions, tails, answers)
    return [replace(e, question=question) for e, question in zip(examples, prompter.questions(puzzles), strict=True)]
