"""What a chat model is asked, and what it says."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from PIL import Image

LazyPicture = Callable[[], Image.Image]
"""Opens a picture when called, so that a chat can decode it in a thread, just ahead of its use."""

TAG = re.compile(r"<(?=[^\s<>]{1,60}>)")


@dataclass(frozen=True)
class Turn:
    prompt: str
    max_tokens: int


@dataclass(frozen=True)
class Message:
    """`picture_key` stands for the picture in a cache."""

    role: Literal["user", "assistant"]
    text: str
    picture: LazyPicture | None = None
    picture_key: str = ""


@dataclass(frozen=True)
class Request:
    """Greedy at a temperature of 0. A model in this process then also says how likely each of `labels` is."""

    messages: tuple[Message, ...]
    max_tokens: int
    labels: tuple[str, ...] = ()
    temperature: float = 0
    top_p: float = 1
    seed: int = 0

    @property
    def kind(self) -> tuple[int, float, float]:
        """Requests of one kind can share a batch."""
        return sum(bool(message.picture) for message in self.messages), self.temperature, self.top_p


@dataclass(frozen=True)
class Reply:
    """`cut` says that the token limit ended it. A server gives no `tokens` or `shares`, but maybe `thoughts`."""

    text: str
    cut: bool
    tokens: tuple[int, ...] = ()
    thoughts: str = ""
    shares: Sequence[float] = ()
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Chat(Protocol):
    def converse(self, pictures: Sequence[LazyPicture], turns: Sequence[Turn]) -> Iterator[list[Reply]]:
        """For each picture in order, the greedy reply to each turn, with the earlier turns as history."""

    def ask(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Reply]]:
        """In any order. It takes a request only when it is about to work on it."""


def as_text(text: str, control_tokens: Iterable[str] = ()) -> str:
    """Splits whatever looks like a control token, such as `<image>`, with a space."""
    for token in control_tokens:
        text = text.replace(token, f"{token[0]} {token[1:]}")
    return TAG.sub("< ", text).encode(errors="replace").decode()  # JSON can hold half an emoji; no tokenizer can.


def message(role: str, text: str, *attachments: dict[str, Any]) -> dict[str, Any]:
    return {"role": role, "content": [*attachments, {"type": "text", "text": text}]}
