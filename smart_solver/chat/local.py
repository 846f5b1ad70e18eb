"""A chat model of transformers', run in this process."""

import operator
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, BatchFeature

from smart_solver import hub
from smart_solver.chat.conversation import LazyPicture, Reply, Turn, as_text, message
from smart_solver.chat.decoding import Row, decode_rows
from smart_solver.config import Quantize
from smart_solver.errors import InputError
from smart_solver.machine import Machine
from smart_solver.prefetch import ahead, chunks

REPLY_MARK = "<the-reply>"
"""Stands for a reply while the template is rendered. `as_text` keeps it out of any prompt."""


class LocalChat:
    def __init__(self, name: str, machine: Machine, batch_size: int, quantize: Quantize = "none") -> None:
        self.processor = hub.load(AutoProcessor, name)
        if not hasattr(self.processor, "image_processor") or not self.processor.chat_template:
            raise InputError(
                f"{name}: not a vision-language chat model (it lacks a picture processor or chat template)"
            )
        self.processor.tokenizer.padding_side = "left"
        _use_one_tile(self.processor.image_processor)
        self.model = hub.load_weights(AutoModelForImageTextToText, name, **hub.quantized(quantize, machine))
        if self.model.config.is_encoder_decoder:
            raise InputError(f"{name}: an encoder-decoder model cannot carry a conversation here; use a server for it")
        self._machine, self._batch_size = machine, batch_size

    def converse(self, pictures: Sequence[LazyPicture], turns: Sequence[Turn]) -> Iterator[list[Reply]]:
        opening, bridges = self.script(turns)
        limits = [turn.max_tokens for turn in turns]
        for inputs in ahead(partial(self._encode, opening), chunks(pictures, self._batch_size), threads=1):
            rows = [Row(bridges, limits, self.stops) for _ in inputs["input_ids"]]
            with torch.inference_mode(), self._machine.reusing_memory():
                self.model.generate(
                    **inputs.to(self.model.device, self.model.dtype),
                    custom_generate=decode_rows,
                    rows=rows,
                    do_sample=False,
                    num_beams=1,
                    use_cache=True,
                    cache_implementation="dynamic",
                    max_new_tokens=sum(limits) + sum(map(len, bridges)),
                )
            for row in rows:
                yield [Reply(self.processor.decode(tokens).strip(), cut, tuple(tokens)) for tokens, cut in row.replies]

    @property
    def stops(self) -> set[int]:
        stops = self.model.generation_config.eos_token_id
        return set(stops) if isinstance(stops, list) else {self.processor.tokenizer.eos_token_id, stops} - {None}

    def script(self, turns: Sequence[Turn]) -> tuple[str, list[list[int]]]:
        """The text before the first reply, and the tokens that the template puts between each reply and the next."""
        tokenizer = self.processor.tokenizer
        controls = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        first, *later = (as_text(turn.prompt, controls) for turn in turns)
        messages = [message("user", first, {"type": "image"})]
        opening = self._render(messages)
        for prompt in later:
            messages += [message("assistant", REPLY_MARK), message("user", prompt)]
        bridges = self._render(messages).split(REPLY_MARK)[1:]
        return opening, [tokenizer.encode(bridge, add_special_tokens=False) for bridge in bridges]

    def _render(self, messages: list[dict[str, Any]]) -> str:
        return str(self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))

    def _encode(self, opening: str, batch: Sequence[LazyPicture]) -> BatchFeature:
        start = self.processor.tokenizer.bos_token
        inputs: BatchFeature = self.processor(
            text=[opening] * len(batch),
            images=[[picture] for picture in ahead(operator.call, batch)],
            add_special_tokens=not (start and opening.startswith(start)),
            padding=True,
            return_tensors="pt",
        )
        return inputs


def _use_one_tile(image_processor: Any) -> None:
    """SmolVLM would enlarge each picture to 2,048 pixels and encode it as 17 tiles."""
    if getattr(image_processor, "do_image_splitting", False):
        image_processor.do_image_splitting = False
        if hasattr(image_processor, "max_image_size"):
            image_processor.do_resize = False
