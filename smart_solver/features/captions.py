"""The paper's two-turn captions: question-and-answer pairs first, then a description that builds on them."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from smart_solver.chat.chat import Chat
from smart_solver.chat.conversation import (
    Ask,
    GenerationOptions,
    LazyPicture,
    Message,
    Reply,
    Request,
    Turn,
    opening_messages,
)
from smart_solver.chat.recipe import chat_recipe, chat_store
from smart_solver.config import CaptionSettings, Settings
from smart_solver.features.filling import Entries, Feature
from smart_solver.puzzle import Detail
from smart_solver.runtime.cache import Store, digest
from smart_solver.runtime.machine import Machine
from smart_solver.runtime.pictures import prepare_picture
from smart_solver.runtime.timing import LOADING, timed

log = logging.getLogger(__name__)

COMPILE_FROM = 8000
"""Compiling takes a minute or two, which only a long job earns back."""


@dataclass(frozen=True)
class Caption:
    """`pairs_cut` and `cut` say that the token limit ended that reply."""

    pairs: str
    pairs_cut: bool
    text: str
    cut: bool

    @property
    def trace(self) -> dict[str, Any]:
        return {"pairs": self.pairs, "caption": self.text, "caption_cut": self.cut}

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        return cls(**json.loads(stored))


class Captions(Feature):
    title, detail = "Captions", Detail.CAPTION

    def __init__(self, settings: Settings, machine: Machine) -> None:
        self._settings, self._config, self._machine = settings, settings.captions, machine
        self.chat = Chat(self._config, settings, machine)
        self._options = GenerationOptions.of(self._config)
        self._recipe = caption_recipe(settings, machine)
        store = chat_store("captions", self._recipe, self._config, settings.cache.dir)
        super().__init__(store, machine.ranks.sharing(self._config))

    def precision_advice(self) -> str:
        """Empty unless the cache has some of the missing captions in another precision."""
        missing = self.missing
        for precision in ("fp32", "bf16"):
            if missing and self._recipe.get("precision", precision) != precision:
                other = Store(self._settings.cache.dir, "captions", self._recipe | {"precision": precision})
                if count := sum(key in other for key in missing):
                    own = self._recipe["precision"]
                    return (
                        f"The cache has {count:,} of them in {precision}, not {own}; precision={precision} reads those."
                    )
        return ""

    @property
    def batch_size(self) -> int:
        if not self._config.is_served:
            return self._config.batch_size
        from smart_solver.chat.engines import concurrency_of

        return 4 * concurrency_of(self._config, self._settings)

    def bytes_each(self) -> int:
        each = 100 + 5 * (self._config.pairs_tokens + self._config.caption_tokens)
        return 2 * each if self._config.is_served else each  # A server's replies are kept too.

    def compute(self, pictures: Mapping[bytes, Path]) -> Entries:
        if self._config.is_served:
            if not pictures:  # The caller wants only the model loaded.
                self.chat.server()
            return _counted(self._from_server(pictures), size=1)
        keys = list(pictures)
        lazy = lazy_pictures(list(pictures.values()), self._settings)
        chat = self.chat.local()
        turns = caption_turns(self._config)
        before = opening_messages(self._config)
        may_compile = self._machine.can_compile and (self._machine.is_fast_gpu or not self._machine.is_gpu)
        if lazy and may_compile and max(self.job_size, len(lazy)) >= COMPILE_FROM:
            with timed(LOADING):  # A short conversation takes the compiler's time, so that no rate counts it.
                chat.compile()
                short = [replace(turn, max_tokens=2) for turn in turns]
                list(chat.converse(lazy[: chat.prompts_at_once], short, self._options, before))
        conversations = chat.converse(lazy, turns, self._options, before)
        return _counted(((keys[at], _caption(replies)) for at, replies in conversations), self.batch_size)

    def unload(self) -> None:
        self.chat.close()

    def failure(self, key: bytes) -> str | None:
        if not self._config.is_served or key in self.cache or _failure_key(key) not in self.cache:
            return None
        return self.cache.read([_failure_key(key)])[0].decode()

    def read(self, keys: Sequence[bytes | None]) -> list[Caption | None]:
        """None for a picture that is not wanted, or whose caption failed."""
        keys = [key if key and key in self.wanted and not self.failure(key) else None for key in keys]
        stored = iter(self.cache.read([key for key in keys if key]))
        return [Caption.from_bytes(next(stored)) if key else None for key in keys]

    def _from_server(self, pictures: Mapping[bytes, Path]) -> Iterator[tuple[bytes, Caption | str]]:
        items = list(pictures.items())
        for at, result in self.chat.each(items, self._converse, _failure_of):
            if isinstance(result, str):
                log.warning("%s has no caption: %s", items[at][1], result)
            yield items[at][0], result

    async def _converse(self, item: tuple[bytes, Path], ask: Ask) -> Caption | str:
        """The caption, or why there is none."""
        [picture] = lazy_pictures([item[1]], self._settings)
        key = item[0].hex()
        messages = opening_messages(self._config)
        replies = list[Reply]()
        for turn in caption_turns(self._config):
            messages += (Message("user", turn.prompt) if replies else Message("user", turn.prompt, picture, key),)
            reply = await self.chat.prose(ask, Request(messages, turn.max_tokens, options=self._options))
            if reply.failure:
                return reply.failure
            replies.append(reply)
            messages += (Message("assistant", reply.text),)
        return _caption(replies)


def _caption(replies: Sequence[Reply]) -> Caption:
    pairs, description = replies
    return Caption(pairs.text, pairs.cut, description.text, description.cut)


def _counted(results: Iterable[tuple[bytes, Caption | str]], size: int) -> Entries:
    """The cache's entries, `size` at a time. A failure is noted under a key of its own, so a rerun asks again."""
    counts = Counter[str]()
    batch = {}
    for key, result in results:
        if isinstance(result, str):
            batch[_failure_key(key)] = result.encode(errors="replace")
            counts["failed"] += 1
        else:
            batch[key] = result.to_bytes()
            counts.update(new=1, cut=result.cut, empty=not result.text)
        if len(batch) == size:
            yield batch
            batch = {}
    if batch:
        yield batch
    figures = counts["new"], counts["cut"], counts["empty"]
    log.info("Of %d new captions, %d stop at the token limit and %d are empty.", *figures)
    if counts["failed"]:
        log.warning("%d pictures go without a caption. The same command asks for them again.", counts["failed"])


def _failure_of(result: Caption | str) -> str | None:
    return result if isinstance(result, str) else None


def _failure_key(key: bytes) -> bytes:
    return digest(key + b"failed")


def caption_turns(captions: CaptionSettings) -> list[Turn]:
    return [Turn(captions.pairs_prompt, captions.pairs_tokens), Turn(captions.caption_prompt, captions.caption_tokens)]


def caption_recipe(settings: Settings, machine: Machine) -> dict[str, Any]:
    """All that a caption depends on, besides its picture."""
    captions = settings.captions
    turns = [asdict(turn) for turn in caption_turns(captions)]
    system = {"system_prompt": captions.system_prompt} if captions.system_prompt else {}
    changed = GenerationOptions.of(captions).changed_from(GenerationOptions.of(CaptionSettings()))
    return chat_recipe(captions, settings, machine.precision) | {"turns": turns} | system | changed


def lazy_pictures(pictures: Sequence[Path], settings: Settings) -> list[LazyPicture]:
    return [partial(prepare_picture, path, settings.captions.picture_size, settings.data.crop) for path in pictures]
