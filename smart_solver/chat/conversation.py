"""What a chat model is asked, and what it says."""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from PIL import Image

from smart_solver.config import ChatSettings

LazyPicture = Callable[[], Image.Image]
"""Opens a picture when called, so that a chat can decode it in a thread, just ahead of its use."""

TAG = re.compile(
    r"<(?=(?:[|\uff5c][^\s<>]{1,60}[|\uff5c]|/?[a-z0-9]+(?:_[a-z0-9]+)+|/?(?:function|parameter)(?:=[\w.-]+)?"
    r"|/?(?:s|bos|eos|pad|unk|image|img|global-img|video|audio|think|tools|the-reply))>)",
    re.IGNORECASE,
)
"""The start of what models take for a control token. A comparison in code is none, nor is `<module>`."""


@dataclass(frozen=True)
class Turn:
    prompt: str
    max_tokens: int


@dataclass(frozen=True)
class Call:
    """A model's call of a tool. `arguments` should be JSON. `extra` holds its other fields, as JSON."""

    id: str
    name: str
    arguments: str
    extra: str = ""


@dataclass(frozen=True)
class CallResult:
    """What a call came to. The `pictures` that it showed and their `thumbnails`, for the trace, are data URLs."""

    output: str
    pictures: tuple[str, ...] = ()
    thumbnails: tuple[str, ...] = ()
    has_failed: bool = False
    was_stopped: bool = False
    warning: str = ""


@dataclass(frozen=True)
class Message:
    """`picture_key` stands for the picture in a cache. Messages that share a `picture` object prepare it once.

    An assistant's message may hold `calls`, with the `thoughts` that led to them. A tool's names its `call_id`.
    """

    role: Literal["system", "user", "assistant", "tool"]
    text: str
    picture: LazyPicture | None = None
    picture_key: str = ""
    calls: tuple[Call, ...] = ()
    thoughts: str = ""
    call_id: str = ""


@dataclass(frozen=True)
class GenerationOptions:
    """How a reply is generated, beyond its temperature. None leaves a matter to the model's own generation config."""

    top_k: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    thinking: bool | None = None
    thinking_budget: int | None = None
    logprobs: bool = True
    extra: Mapping[str, Any] = field(default_factory=dict)
    functions: tuple[Mapping[str, Any], ...] | None = None
    tool_choice: Literal["none"] | None = None

    @classmethod
    def of(cls, settings: ChatSettings) -> Self:
        """Those that the settings have."""
        return cls(**{each.name: getattr(settings, each.name) for each in fields(cls) if hasattr(settings, each.name)})

    def changed_from(self, usual: Self) -> dict[str, Any]:
        """Only these enter a cache's key, so that a new option leaves earlier entries valid."""
        return {name: value for name, value in vars(self).items() if value != getattr(usual, name)}

    @property
    def template_arguments(self) -> dict[str, Any]:
        thinking = {} if self.thinking is None else {"enable_thinking": self.thinking}
        return dict(self.extra.get("chat_template_kwargs") or {}) | thinking


@dataclass(frozen=True)
class Request:
    """Greedy at a temperature of 0. The reply says how likely each of `labels` was, where the model tells."""

    messages: tuple[Message, ...]
    max_tokens: int
    labels: tuple[str, ...] = ()
    temperature: float | None = 0
    top_p: float | None = 1
    seed: int = 0
    options: GenerationOptions = GenerationOptions()

    @property
    def pictures(self) -> list[LazyPicture]:
        return [message.picture for message in self.messages if message.picture]

    @property
    def kind(self) -> tuple[object, ...]:
        """Requests of one kind can share a batch."""
        return len(self.pictures), self.temperature, self.top_p, self.options


@dataclass(frozen=True)
class Reply:
    """`cut` says that the token limit ended it, and `failure` why there is none. A server gives no `tokens`."""

    text: str
    cut: bool
    tokens: tuple[int, ...] = ()
    thoughts: str = ""
    probabilities: Sequence[float] = ()
    prompt_tokens: int = 0
    completion_tokens: int = 0
    failure: str | None = None
    calls: tuple[Call, ...] = ()

    @property
    def whole(self) -> str:
        """Its thoughts, and then its text."""
        return f"{self.thoughts}\n{self.text}".strip()


Ask = Callable[[Request], Awaitable[Reply]]


def opening_messages(settings: ChatSettings) -> tuple[Message, ...]:
    """The system prompt, if there is one."""
    return (Message("system", settings.system_prompt),) if settings.system_prompt else ()


def as_text(text: str, control_tokens: Iterable[str] = ()) -> str:
    """Splits whatever looks like a control token, such as `<image>`, with a space."""
    for token in control_tokens:
        text = text.replace(token, f"{token[0]} {token[1:]}")
    return TAG.sub("< ", text).encode(errors="replace").decode()  # JSON can hold half an emoji; no tokenizer can.


def message(role: str, text: str, *attachments: dict[str, Any]) -> dict[str, Any]:
    """One message as chat templates and servers take it."""
    return {"role": role, "content": [*attachments, {"type": "text", "text": text}]}
