"""The cache of a chat model's replies, and of its tool calls' results."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import msgspec

from smart_solver import migrations
from smart_solver.chat.conversation import CallResult, GenerationOptions, Message, Reply, Request
from smart_solver.chat.recipe import chat_recipe, chat_store, may_be_vllm
from smart_solver.config import ChatSettings, Settings
from smart_solver.runtime.cache import digest


class ReplyCache:
    """Entries are added inside `writing`."""

    def __init__(self, chat: ChatSettings, settings: Settings, precision: str) -> None:
        self._store = chat_store("replies", chat_recipe(chat, settings, precision), chat, settings.cache.dir)
        self._defaults = GenerationOptions.of(type(chat)())
        self._is_vllm = may_be_vllm(chat, settings.cache.dir)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Each entry is on disk when its call returns, so a kill loses none."""
        with self._store.writer(at_once=True) as self._add:
            yield

    def find(self, request: Request) -> tuple[bytes, Reply | None]:
        """Where the request's reply is or will be, and that reply."""
        asked = vars(request) | {"messages": list(map(_identity, request.messages))}
        del asked["options"]
        options = json.loads(json.dumps(request.options.changed_from(self._defaults), sort_keys=True))
        key, stored = self._latest(digest(json.dumps(asked | options).encode()))
        wants_probabilities = request.labels and request.options.logprobs
        if stored and self._is_vllm and wants_probabilities and migrations.lost_its_probabilities(stored):
            key, stored = self._latest(_derived(key, "again"))
        return key, msgspec.convert(migrations.reply_fields(stored), Reply) if stored else None

    def key(self, request: Request) -> bytes:
        return self.find(request)[0]

    def _latest(self, key: bytes) -> tuple[bytes, dict[str, Any] | None]:
        while _derived(key, "forgotten") in self._store:  # A store's entries are never replaced.
            key = _derived(key, "next")
        return key, json.loads(self._store.read([key])[0]) if key in self._store else None

    def put(self, key: bytes, reply: Reply) -> None:
        self._add({key: json.dumps(asdict(replace(reply, tokens=()))).encode()})

    def get_result(self, key: bytes) -> CallResult | None:
        return msgspec.json.decode(self._store.read([key])[0], type=CallResult) if key in self._store else None

    def put_result(self, key: bytes, result: CallResult) -> None:
        self._add({key: msgspec.json.encode(result)})

    def forget(self, key: bytes) -> None:
        """The same request will be asked again."""
        if key in self._store:
            self._add({_derived(key, "forgotten"): b"1"})

    def note_fault(self, key: bytes) -> None:
        """Notes that the puzzle which began with this request came to nothing, in a job that otherwise went well."""
        if not self.is_known_fault(key):
            self._add({_derived(key, "fault"): b"1"})

    def is_known_fault(self, key: bytes) -> bool:
        return _derived(key, "fault") in self._store


def _identity(message: Message) -> list[object]:
    """A message's part of a key. What only tools bring is left out without them, so earlier keys stay valid."""
    calls = [[call.id, call.name, call.arguments, *filter(None, [call.extra])] for call in message.calls]
    of_tools = [calls, message.thoughts, message.call_id]
    return [message.role, message.text, message.picture_key, *(of_tools if any(of_tools) else ())]


def _derived(key: bytes, word: str) -> bytes:
    return digest(key + word.encode())
