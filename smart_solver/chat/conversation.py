"""What a chat model is asked, and what it says."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from PIL import Image

LazyPicture = Callable[[], Image.Image]
"""Opens a picture when called, so that a chat can decode it in a thread, just ahead of its use."""

TAG = re.compile(r"<(?=[^\s<>]{1,60}>)")


@dataclass(frozen=True)
class Turn:
    prompt: str
    max_tokens: int


@dataclass(frozen=True)
class Reply:
    """`cut` says that the token limit ended it. A server gives no `tokens`."""

    text: str
    cut: bool
    tokens: tuple[int, ...] = ()


class Chat(Protocol):
    def converse(self, pictures: Sequence[LazyPicture], turns: Sequence[Turn]) -> Iterator[list[Reply]]:
        """For each picture in order, the greedy reply to each turn, with the earlier turns as history."""


def as_text(text: str, control_tokens: Iterable[str] = ()) -> str:
    """Splits whatever looks like a control token, such as `<image>`, with a space."""
    for token in control_tokens:
        text = text.replace(token, f"{token[0]} {token[1:]}")
    return TAG.sub("< ", text)


def message(role: str, text: str, *attachments: dict[str, Any]) -> dict[str, Any]:
    return {"role": role, "content": [*attachments, {"type": "text", "text": text}]}
