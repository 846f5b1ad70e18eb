"""A chat model with a fresh LoRA adapter, and the loss on its reply."""

import copy
import math
import random
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature

from smart_solver.chat.conversation import GenerationOptions, Request, Turn
from smart_solver.chat.local import LocalChat, encode
from smart_solver.config import Settings
from smart_solver.errors import InputError
from smart_solver.evaluation.choices import labels_of, read_open_answer
from smart_solver.evaluation.values import same_value
from smart_solver.features.store import FeatureStore
from smart_solver.puzzle import Detail, Puzzle
from smart_solver.runtime import hub
from smart_solver.runtime.machine import Machine
from smart_solver.solvers.base import merge_repeats
from smart_solver.solvers.reasoner.finetune.lessons import Lesson, lesson, shuffled
from smart_solver.solvers.reasoner.finetune.settings import WEIGHTS, FinetuneSettings
from smart_solver.solvers.reasoner.finetune.vision import PictureTokens, fit_tile
from smart_solver.training.learner import Learner

LORA_DROPOUT = 0.05
DOUBT = 0.1
"""After its own rationale a model is sure of its letter, right or wrong, and surer as it trains. So that this does not
raise the validation loss while the answers improve, this much of the probability is spread evenly."""
TOKEN_PIXELS = 32
"""The side of the square that becomes one token: near enough for most models."""
PER_TOKEN = ("input_ids", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class Example:
    """`text` is the rendered prompt and reply. The last `reply` of its `tokens` are learned, and then the stop."""

    puzzle: Puzzle
    lesson: Lesson
    text: str
    tokens: int
    reply: int


@dataclass(frozen=True)
class Batch:
    """`targets` [batch, tokens] holds the next token where that is the reply's, and -1 elsewhere."""

    examples: Sequence[Example]
    inputs: dict[str, Tensor]
    targets: Tensor
    pictures: Sequence[Tensor]


class ChatLearner(Learner[Example, Batch]):
    """A training puzzle's `rationale` is learned if it has one. Those `held_out` are asked as in answering."""

    name = WEIGHTS

    def __init__(
        self,
        config: FinetuneSettings,
        settings: Settings,
        machine: Machine,
        features: FeatureStore,
        held_out: Collection[Puzzle] = (),
    ) -> None:
        self._config, self._seed, self._machine, self._features = config, settings.seed, machine, features
        self._held_out = set(held_out)
        self._options = replace(GenerationOptions.of(config), top_k=None)
        chat = LocalChat(config.model, machine, config.batch_size, config.quantize)
        self.chat = chat
        fit_tile(chat.processor, chat.model.config, config.picture_size)
        self._pictures = PictureTokens.of(chat, config, settings, machine)
        chat.cached_inputs = self._pictures.inputs if self._pictures else None
        # A tokenizer cannot change its padding while another thread uses it, so each use has one, set here.
        self._processor = copy.deepcopy(chat.processor)
        self._counter = copy.deepcopy(chat.processor.tokenizer)
        self._tokens("")
        encode(self._processor, ["."], [])
        [after_reply] = chat.script([Turn("", 0)] * 2, self._options)[1]
        self._stop = next((token for token in after_reply if token in chat.stops), self._counter.eos_token_id)
        if settings.train.gradient_checkpointing:
            chat.model.activation_checkpointing_enable({"use_reentrant": False})
        torch.manual_seed(settings.seed)
        self.model = self.peft = with_lora(chat.model, config, LORA_DROPOUT * settings.train.dropout)
        self.trained = {name: tensor for name, tensor in self.model.named_parameters() if tensor.requires_grad}

    def prepare(self, puzzles: Sequence[Puzzle]) -> None:
        if self._pictures:
            shown = [self._features.shown("", puzzle, self._config.picture_size) for puzzle in puzzles]
            self._pictures.keep([message for message in shown if message.picture])

    def set_training(self, dropout: bool) -> None:
        """Only a layer in training mode is recomputed. LoRA's dropout was settled when it was made."""
        self.chat.model.get_decoder().train()

    def examples(self, puzzles: Sequence[Puzzle], details: Sequence[Detail]) -> list[Example]:
        # Seeded by the puzzles' order, which is another in each epoch, and the same on any ranks and after a restart.
        rng = random.Random(ascii([self._seed, *(puzzle.id for puzzle in puzzles)]))
        shown = [puzzle if detail == Detail.CAPTION else None for puzzle, detail in zip(puzzles, details, strict=True)]
        captions = [caption.text if caption else "" for caption in self._features.read_captions(shown)]
        return [self._example(puzzle, caption, rng) for puzzle, caption in zip(puzzles, captions, strict=True)]

    def _example(self, puzzle: Puzzle, caption: str, rng: random.Random) -> Example:
        if puzzle in self._held_out:
            reasons = self._config.mode == "reason"
        else:
            reasons = bool(puzzle.rationale)
            if not (reasons and self._config.samples_rationales):  # A sampled one was written for this order.
                puzzle = shuffled(puzzle, rng)
        asked = lesson(puzzle, caption, reasons, self._config, self._features)
        opening, reply = self.chat.up_to_answer(asked.messages, self._options, asked.rationale)
        text = f"{opening}{reply} {self.chat.as_text(asked.answer)}"
        tokens = self._tokens(text)
        shared = 0  # The opening's last token may merge with the reply's first.
        for own, of_opening in zip(tokens, self._tokens(opening), strict=False):
            if own != of_opening:
                break
            shared += 1
        return Example(puzzle, asked, text, len(tokens), len(tokens) - shared)

    def _tokens(self, text: str) -> list[int]:
        return list(self._counter.encode(text, add_special_tokens=False))

    def lengths(self, example: Example) -> tuple[int, ...]:
        if not example.lesson.messages[-1].picture:
            return example.tokens, example.reply
        return example.tokens + max(1, self._config.picture_size // TOKEN_PIXELS) ** 2, example.reply

    def load(self, examples: Sequence[Example]) -> Batch:
        """Padded on the right, where a causal model needs no mask."""
        rows, targets, pictures = [], [], []
        for example in examples:
            asked = example.lesson.messages[-1]
            images = []
            if asked.picture and self._pictures:
                pictures.append(self._pictures.load(asked))
                images.append(self._pictures.blank)
            elif asked.picture:
                images.append(asked.picture())
            row = encode(self._processor, [example.text], [images])
            following = functional.pad(row["input_ids"][0, 1:], (0, 1), value=self._stop)
            following[: -example.reply - 1] = -1
            rows.append(row)
            targets.append(following)
        inputs = {}
        for name in {name for row in rows for name in row} - {"attention_mask"}:
            if name in PER_TOKEN:
                each = [row.get(name, torch.zeros_like(row["input_ids"]))[0] for row in rows]
                inputs[name] = pad_sequence(each, True, self._stop if name == "input_ids" else 0)
            elif not (self._pictures and name.startswith("pixel_")):
                inputs[name] = torch.cat([row[name] for row in rows if name in row])
        return Batch(examples, inputs, pad_sequence(targets, True, -1), pictures)

    def losses(self, batch: Batch) -> Tensor:
        """[batch]: the mean over each reply's tokens, so that a long rationale weighs no more than a letter."""
        model = self.chat.model
        targets = batch.targets.to(self._machine.device)
        inputs = dict(BatchFeature(batch.inputs).to(model.device, model.dtype))
        if self._pictures:
            inputs = self._pictures.attach(inputs, batch.pictures)
        in_reply = targets >= 0
        with self._machine.autocast():
            logits = model(**inputs, use_cache=False, logits_to_keep=in_reply).logits  # [reply tokens, vocabulary]
        each = functional.cross_entropy(logits.float(), targets[in_reply], reduction="none")
        return each.new_zeros(targets.shape).masked_scatter(in_reply, each).sum(1) / in_reply.sum(1)

    def validation_step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """It answers greedily, after its own rationale if it reasons. The loss is that of the right letter.

        Where the options are withheld it writes its answer, and the loss is training's.
        """
        puzzles = [each.puzzle for each in batch.examples]
        is_open = not puzzles[0].options
        limit = self._config.max_tokens if self._config.mode == "reason" or is_open else 0
        requests = [
            Request(each.lesson.messages, limit, labels=tuple(labels_of(each.puzzle)), options=self._options)
            for each in batch.examples
        ]
        losses = torch.zeros(len(puzzles))
        right = torch.zeros(len(puzzles), dtype=torch.bool)
        for at, reply in self.chat.ask(requests):
            if is_open:
                right[at] = same_value(read_open_answer(reply.text)[0] or "", puzzles[at].answer_text or "")
                continue
            options = puzzles[at].options
            said = merge_repeats(reply.probabilities, options)
            of_answer = said[options.index(options[puzzles[at].answer or 0])]
            right[at] = of_answer == max(said)
            if self._config.mode == "reason":
                of_answer = (1 - DOUBT) * of_answer + DOUBT / len(options)
            losses[at] = -math.log(max(of_answer, 1e-12))
        return self.losses(batch) if is_open else losses, right


def with_lora(model: Any, config: FinetuneSettings, dropout: float) -> Any:
    """A PeftModel, with LoRA on the linear layers of the language model's blocks, or of its last `lora_layers`."""
    hub.import_bitsandbytes()
    from peft import LoraConfig, get_peft_model

    decoder = model.get_decoder()
    blocks = getattr(decoder, "layers", None)
    if not isinstance(blocks, nn.ModuleList):
        raise InputError(f"{config.model}: its language model has no list of `layers` to put LoRA on")
    path = next(name for name, module in model.named_modules() if module is blocks)
    numbers = range(len(blocks))[-(config.lora_layers or 0) :]
    linear = {name for at in numbers for name, layer in blocks[at].named_modules() if isinstance(layer, nn.Linear)}
    targets = rf"{re.escape(path)}\.({'|'.join(map(str, numbers))})\.({'|'.join(map(re.escape, sorted(linear)))})"
    lora = LoraConfig(r=config.lora_rank, lora_alpha=config.lora_alpha, lora_dropout=dropout, target_modules=targets)
    return get_peft_model(model, lora)
