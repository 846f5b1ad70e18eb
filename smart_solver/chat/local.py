"""A chat model of transformers', run in this process."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, BatchFeature

from smart_solver.chat.adapters import load_adapter, load_processor
from smart_solver.chat.attention import packing_tower, use_grouped_queries, use_packed_windows
from smart_solver.chat.conversation import (
    GenerationOptions,
    LazyPicture,
    Message,
    Reply,
    Request,
    Turn,
    as_text,
    message,
)
from smart_solver.chat.decoding import CPU_PROMPTS, GPU_PROMPTS, Decoder, Prompts, Sampling
from smart_solver.chat.rows import Row
from smart_solver.config import Quantize
from smart_solver.errors import InputError, StageError
from smart_solver.evaluation.choices import deciding_token
from smart_solver.evaluation.thoughts import split_thoughts
from smart_solver.runtime import hub
from smart_solver.runtime.machine import Machine
from smart_solver.runtime.memory import AdaptiveBatchSize
from smart_solver.runtime.prefetch import chunks, prefetch_map

CUE_TOKENS = 32
REPLY_MARK = "<the-reply>"
"""Stands for a reply while the template is rendered. `as_text` keeps it out of any prompt."""
END_OF_THOUGHTS = "\n</think>\n\n"
NO_OPTIONS = GenerationOptions()


class LocalChat:
    """Works in batches, which halve when memory runs out."""

    cached_inputs: Callable[[list[str], Sequence[Request]], BatchFeature] | None = None
    """If set, it gives the inputs for some openings and their requests, with the pictures already encoded."""

    def __init__(
        self, name: str, machine: Machine, batch_size: int, quantize: Quantize = "none", adapter: str | None = None
    ) -> None:
        self.processor = load_processor(name, adapter)
        self.processor.tokenizer.padding_side = "left"
        self.model = hub.load_weights(AutoModelForImageTextToText, name, **hub.quantized(quantize, machine))
        if self.model.config.is_encoder_decoder:
            raise InputError(f"{name}: an encoder-decoder model cannot carry a conversation here; use a server for it")
        if adapter:
            load_adapter(self.model, adapter)
        self._packed_tower = packing_tower(self.model) if machine.is_fast_gpu else None
        if self._packed_tower:
            use_packed_windows(self._packed_tower)
        self._decoder = Decoder(self.model, captures=machine.is_fast_gpu)
        self.prompts_at_once = GPU_PROMPTS if machine.is_gpu else CPU_PROMPTS
        self._machine = machine
        self._batches = AdaptiveBatchSize(batch_size, f"{name} does not fit; quantize it or use a server")
        self._opened: WeakKeyDictionary[LazyPicture, Image.Image] = WeakKeyDictionary()

    def compile(self) -> None:
        """The next conversation takes a minute or two longer, and all of them are faster."""
        use_grouped_queries(self.model)
        self._decoder.compile()
        if self._packed_tower:
            for block in self._packed_tower.blocks:
                block.compile(dynamic=True)

    def converse(
        self,
        pictures: Sequence[LazyPicture],
        turns: Sequence[Turn],
        options: GenerationOptions = NO_OPTIONS,
        before: Sequence[Message] = (),
    ) -> Iterator[tuple[int, list[Reply]]]:
        """Each picture's position with the greedy reply to each turn. `before` and the earlier turns are history."""
        opening, bridges = self.script(turns, options, before)
        limits = [turn.max_tokens for turn in turns]
        sampling = _sampling(Request((), 0, options=options), sum(limits) + sum(map(len, bridges)))

        def prepare(group: Sequence[LazyPicture]) -> BatchFeature:
            opened = [[picture] for picture in prefetch_map(operator.call, group)]
            return encode(self.processor, [opening] * len(group), opened).to(self.model.dtype)

        def talk(waiting: Sequence[LazyPicture], size: int) -> Iterator[tuple[int, list[Reply]]]:
            groups = chunks(waiting, min(size, self.prompts_at_once))
            stops = self.stops
            # On a GPU, a whole batch's pictures are made ready while the card writes.
            depth = size // len(groups[0]) if self._machine.is_gpu else 1
            # One thread, since a tokenizer cannot change its padding while another uses it.
            inputs = prefetch_map(prepare, groups, threads=1, depth=depth)
            rows = (Row(lambda turn, _: bridges[turn], limits, stops) for _ in waiting)
            for at, row in self._decode(inputs, rows, size, sampling):
                yield at, [self._reply(opening, tokens, cut) for tokens, cut in row.replies]

        return self._batches.stream(talk, pictures)

    def ask(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        """Each request's position with its reply, as soon as that has ended, while the rest of its batch goes on."""
        waiting = list(range(len(requests)))
        while waiting:
            kind = requests[waiting[0]].kind
            alike = [position for position in waiting if requests[position].kind == kind]
            waiting = [position for position in waiting if requests[position].kind != kind]
            for at, reply in self._batches.stream(self._answer, [requests[position] for position in alike]):
                yield alike[at], reply

    def _answer(self, requests: Sequence[Request], size: int) -> Iterator[tuple[int, Reply]]:
        """The labels are read on the reply's own KV cache, so the pictures are encoded once."""
        openings = list(map(self._opening, requests))
        lengths = list[int]()

        def prepared() -> Iterator[BatchFeature]:
            count = min(size, self.prompts_at_once)
            for texts, group in zip(chunks(openings, count), chunks(requests, count), strict=True):
                inputs = (self.cached_inputs or self._inputs)(list(texts), group)
                lengths.extend(inputs["attention_mask"].sum(1).tolist())
                yield inputs

        sampling = _sampling(requests[0], max(request.max_tokens for request in requests) + CUE_TOKENS)
        for at, row in self._decode(prepared(), map(self._row, requests, openings), size, sampling):
            tokens, cut = row.replies[0] if requests[at].max_tokens else ([], False)
            reply = self._reply(openings[at], tokens, cut)
            probabilities = self._probabilities(row, reply, requests[at].labels)
            yield at, replace(reply, probabilities=probabilities, prompt_tokens=lengths[at])

    def _inputs(self, openings: list[str], requests: Sequence[Request]) -> BatchFeature:
        new = list(dict.fromkeys(p for request in requests for p in request.pictures if p not in self._opened))
        self._opened.update(dict(zip(new, prefetch_map(operator.call, new), strict=True)))
        return encode(self.processor, openings, [[self._opened[p] for p in request.pictures] for request in requests])

    def _row(self, request: Request, opening: str) -> Row:
        def cue_after(_: int, reply: list[int]) -> list[int]:
            return self._tokens(_cue(opening + self.processor.decode(reply), "\n"))

        def end_thoughts(reply: list[int]) -> list[int]:
            is_due = len(reply) == request.options.thinking_budget
            return (
                self._tokens(END_OF_THOUGHTS) if is_due and _is_thinking(opening + self.processor.decode(reply)) else []
            )

        limits = [request.max_tokens] if request.max_tokens else []
        if request.labels:  # They are read from one more token, after the cue.
            limits.append(1)
        labels = [token for label in request.labels for token in self._spellings(label)]
        return Row(cue_after, limits, self.stops, request.seed, labels, end_thoughts)

    def _opening(self, request: Request) -> str:
        opening, cue = self.up_to_answer(request.messages, request.options)
        return opening if request.max_tokens else opening + cue

    def up_to_answer(
        self, messages: Sequence[Message], options: GenerationOptions, rationale: str = ""
    ) -> tuple[str, str]:
        """The text before the reply, and the reply as far as `Answer:`."""
        opening = self._render(list(map(self._templated, messages)), options)
        space = "" if opening[-1].isspace() else " "
        return opening, space + self.as_text(rationale) + _cue(opening, "\n" if rationale else "")

    def _reply(self, opening: str, tokens: list[int], cut: bool) -> Reply:
        said = ("<think>" if _is_thinking(opening) else "") + self.processor.decode(tokens)
        spoken, thoughts, _ = split_thoughts(said)
        return Reply(spoken, cut, tuple(tokens), thoughts, completion_tokens=len(tokens))

    def _probabilities(self, row: Row, reply: Reply, labels: Sequence[str]) -> list[float]:
        """A reply that closes with its answer is read there: cued again, a model may start a list."""
        if not labels:
            return []
        logits = row.last_logits
        if row.label_logits and reply.text and not reply.cut:
            at = deciding_token([self.processor.decode([token]) for token in reply.tokens], labels)
            logits = logits if at is None else row.label_logits.get(at, logits)
        by_label = logits.split([len(self._spellings(label)) for label in labels])
        probabilities = torch.stack([own.logsumexp(0) for own in by_label]).double().softmax(0)
        if probabilities.isnan().any():
            raise StageError("the chat model's scores are NaN; try precision=fp32")
        return list(probabilities.tolist())

    def _spellings(self, label: str) -> list[int]:
        """Its token, with and without a space before it."""
        return sorted({self._tokens(label)[-1], self._tokens(f" {label}")[-1]})

    def _tokens(self, text: str) -> list[int]:
        return list(self.processor.tokenizer.encode(text, add_special_tokens=False))

    def _decode(
        self, groups: Iterable[BatchFeature], rows: Iterator[Row], size: int, sampling: Sampling
    ) -> Iterator[tuple[int, Row]]:
        """Each row with its position, as it ends. `groups` hold the rows' inputs, in order."""
        positions = dict[Row, int]()
        numbered = enumerate(rows)

        def prompts(inputs: BatchFeature) -> Prompts:
            own = {row: at for at, row in islice(numbered, len(inputs["input_ids"]))}
            positions.update(own)
            return Prompts(inputs.to(self.model.device, self.model.dtype), list(own))

        with self._machine.reusing_memory():
            for row in self._decoder.decode(map(prompts, groups), size, sampling):
                yield positions.pop(row), row

    @property
    def stops(self) -> set[int]:
        stops = self.model.generation_config.eos_token_id
        return set(stops) if isinstance(stops, list) else {self.processor.tokenizer.eos_token_id, stops} - {None}

    def script(
        self, turns: Sequence[Turn], options: GenerationOptions = NO_OPTIONS, before: Sequence[Message] = ()
    ) -> tuple[str, list[list[int]]]:
        """The text before the first reply, and the tokens that the template puts between each reply and the next."""
        first, *later = (self.as_text(turn.prompt) for turn in turns)
        messages = [*map(self._templated, before), message("user", first, {"type": "image"})]
        opening = self._render(messages, options)
        bridges = []
        for prompt in later:
            messages += [message("assistant", REPLY_MARK), message("user", prompt)]
            bridges.append(self._tokens(self._render(messages, options).rpartition(REPLY_MARK)[2]))
        return opening, bridges

    def _templated(self, said: Message) -> dict[str, Any]:
        pictures = [{"type": "image"}] if said.picture else []
        return message(said.role, self.as_text(said.text), *pictures)

    def _render(self, messages: list[dict[str, Any]], options: GenerationOptions) -> str:
        # The processor warns of an argument that its template does not use.
        template = str(self.processor.chat_template)
        used = {name: value for name, value in options.template_arguments.items() if name in template}
        text: str = self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **used)
        # Some templates open the thoughts whatever they are told.
        return text + END_OF_THOUGHTS if options.thinking is False and _is_thinking(text) else text

    def as_text(self, text: str) -> str:
        added = self.processor.tokenizer.added_tokens_decoder.values()
        return as_text(text, [token.content for token in added if token.special])


def encode(processor: Any, texts: list[str], pictures: list[list[Image.Image]]) -> BatchFeature:
    """A model's inputs, from rendered conversations and the pictures of each."""
    start = processor.tokenizer.bos_token
    inputs: BatchFeature = processor(
        text=texts,
        images=pictures if any(pictures) else None,
        add_special_tokens=not (start and texts[0].startswith(start)),
        padding=True,
        return_tensors="pt",
    )
    return inputs


def _sampling(like: Request, most_tokens: int) -> Sampling:
    own = like.options
    options: dict[str, Any] = {"do_sample": bool(like.temperature), "max_new_tokens": most_tokens}
    if like.temperature:
        options |= {"temperature": like.temperature, "top_p": like.top_p, "top_k": own.top_k or 0}
    if own.repetition_penalty:
        options["repetition_penalty"] = own.repetition_penalty
    return Sampling(options, own.presence_penalty or 0, own.frequency_penalty or 0)


def _is_thinking(so_far: str) -> bool:
    return so_far.rfind("<think>") > so_far.rfind("</think>")


def _cue(so_far: str, gap: str) -> str:
    """What makes a label the next token. A model that is still thinking is first brought to a stop."""
    return f"{END_OF_THOUGHTS if _is_thinking(so_far) else gap}Answer:"
