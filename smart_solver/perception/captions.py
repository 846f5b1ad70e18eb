"""The paper's two-turn captions: question-and-answer pairs first, then a description that builds on them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from smart_solver import hub
from smart_solver.chat.conversation import Chat, LazyPicture, Turn
from smart_solver.config import CaptionSettings, Settings
from smart_solver.machine import Machine
from smart_solver.pictures import prepare_picture


@dataclass(frozen=True)
class Caption:
    """`pairs_cut` and `cut` say that the token limit ended that reply."""

    pairs: str
    pairs_cut: bool
    text: str
    cut: bool

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        return cls(**json.loads(stored))


def caption_turns(captions: CaptionSettings) -> list[Turn]:
    return [Turn(captions.pairs_prompt, captions.pairs_tokens), Turn(captions.caption_prompt, captions.caption_tokens)]


def caption_recipe(settings: Settings, machine: Machine) -> dict[str, Any]:
    captions = settings.captions
    if captions.server.url:  # Not by its address, which changes with every cluster job.
        writer = {"served_model": captions.model}
    else:
        writer = {"model": hub.fingerprint(captions.model, settings.cache.dir), "precision": machine.precision}
        writer |= {} if captions.quantize == "none" else {"quantize": captions.quantize}
    turns = [asdict(turn) for turn in caption_turns(captions)]
    return writer | {"turns": turns, "picture_size": captions.picture_size, "crop": settings.data.crop}


def lazy_pictures(pictures: Sequence[Path], settings: Settings) -> list[LazyPicture]:
    return [partial(prepare_picture, path, settings.captions.picture_size, settings.data.crop) for path in pictures]


def write_captions(pictures: Sequence[Path], settings: Settings, chat: Chat) -> Iterator[Caption]:
    for pairs, description in chat.converse(lazy_pictures(pictures, settings), caption_turns(settings.captions)):
        yield Caption(pairs.text, pairs.cut, description.text, description.cut)


def open_chat(captions: CaptionSettings, machine: Machine) -> Chat:
    if captions.server.url:
        from smart_solver.chat.server import ServerChat

        return ServerChat(captions.model, captions.server)
    from smart_solver.chat.local import LocalChat

    return LocalChat(captions.model, machine, captions.batch_size, captions.quantize)
