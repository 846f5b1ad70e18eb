"""A chat model that many puzzles talk to at once, each in a coroutine of its own.

The coroutines run on an event loop in a second thread. The caller's thread takes their results, and does the slow work
that Ctrl-C must be able to end: loading the model or starting its engine, and running a model in this process.
"""

import asyncio
import logging
import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator, Sequence
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from smart_solver.chat.circuit_breaker import CircuitBreaker
from smart_solver.chat.conversation import Ask, Reply, Request
from smart_solver.chat.replies import ReplyCache
from smart_solver.config import ChatSettings, Settings
from smart_solver.errors import InputError, StageError
from smart_solver.evaluation.thoughts import split_thoughts
from smart_solver.runtime.machine import Machine
from smart_solver.runtime.memory import free_memory, if_out_of_memory
from smart_solver.runtime.timing import LOADING, count_request, timed

if TYPE_CHECKING:
    from smart_solver.chat.local import LocalChat
    from smart_solver.chat.server import ServerChat

log = logging.getLogger(__name__)


ITEMS_A_SLOT = 4
"""Items under way for each request that a server takes, so that one is always ready for a slot that comes free."""
SETTLING_TURNS = 12
"""More turns of the event loop than lie between a reply and its coroutine's next request."""
LACKING = "lacking"
"""Among a job's results, it asks the caller's thread to work on replies that the cache lacks."""

Worker = Callable[[], Coroutine[Any, Any, None]]


class _CapReachedError(Exception):
    pass


class Chat:
    """Every reply is cached, and the model is loaded, or its engine started, only when one is lacking.

    `spent` counts the `prompt` and `completion` tokens of new replies. None is asked for once they reach `cap`.
    With a `cap` of 0, only the items that the cache can answer are given.
    """

    on_load: "Callable[[LocalChat], None] | None" = None
    """If set, it is given the model in this process each time that has been loaded."""
    _local: "LocalChat | None" = None
    _server: "ServerChat | None" = None

    def __init__(self, config: ChatSettings, settings: Settings, machine: Machine, cap: int | None = None) -> None:
        self.config = config
        self.cap = cap
        self.spent = Counter[str]()
        self._settings = settings
        self._machine = machine

    @cached_property
    def cache(self) -> ReplyCache:
        return ReplyCache(self.config, self._settings, self._machine.precision)

    def each[Item, Result](
        self,
        items: Sequence[Item],
        work: Callable[[Item, Ask], Awaitable[Result]],
        fault: Callable[[Result], str | None],
        until: float = math.inf,
    ) -> Iterator[tuple[int, Result]]:
        """Each item's position with the result of `work`, as soon as that is known.

        `fault` says why a result is of no use, if so. When most of the first results are, the job stops.
        What a server has not finished at `until`, by `time.time`, is left out.
        """
        breaker = CircuitBreaker[Result](len(items), self.config, self.cache)
        waiting = iter(breaker.order)
        job = _Job(self)

        async def take_items() -> None:
            for position in waiting:
                try:
                    result = await work(items[position], partial(job.ask, breaker.keys[position]))
                except _CapReachedError:
                    if self.cap:
                        raise
                else:
                    for released in breaker.record(position, result, fault(result)):
                        job.events.put(released)

        with self.cache.writing(), closing(breaker):
            yield from job.run(take_items, until)

    async def prose(self, ask: Ask, request: Request) -> Reply:
        """The reply without its thoughts. One that holds nothing else has failed, and is not kept."""
        reply = await ask(request)
        text = split_thoughts(reply.text).spoken
        if text or reply.failure:
            return replace(reply, text=text)
        self.cache.forget(self.cache.key(request))
        return replace(reply, text="", failure="the reply holds no text outside its thoughts; raise its token limit")

    def local(self) -> "LocalChat":
        """The model in this process, loaded on first use."""
        config = self.config
        if unused := config.extra.keys() - {"chat_template_kwargs"}:
            raise InputError(
                f"{config.section}.extra.{min(unused)}: a model in this process takes only chat_template_kwargs"
            )
        if self._local is None:
            with timed(LOADING), if_out_of_memory(config.memory_advice):
                from smart_solver.chat.local import LocalChat

                self._local = LocalChat(config.model, self._machine, config.batch_size, config.quantize, config.adapter)
            if self.on_load:
                self.on_load(self._local)
        return self._local

    def server(self) -> "ServerChat":
        """The server's client. An engine is started on first use, and again if it has ended."""
        from smart_solver.chat.engines import Engine, concurrency_of
        from smart_solver.chat.server import ServerChat

        if self._server and self._server.engine and self._server.engine.has_ended:
            self.close()
        if self._server is None:
            engine = None
            if self.config.starts_engine:
                free_memory()
                with timed(LOADING):
                    engine = Engine(self.config, self._settings)
            self._server = ServerChat(self.config, engine, concurrency_of(self.config, self._settings))
        return self._server

    def close(self) -> None:
        """Frees the GPUs for the next stage. A later request loads the model again."""
        if self._server and self._server.engine:
            self._server.engine.stop()
        self._server = None
        if self._local:
            self._local = None
            free_memory()


class _Job:
    """The requests of one `Chat.each`. The `async` methods run on the event loop, and the others in the caller."""

    def __init__(self, chat: Chat) -> None:
        self.events = queue.SimpleQueue[Any]()
        """For the caller's thread: a result, LACKING, or None at the end."""
        self._chat = chat
        self._slots = asyncio.Semaphore(chat.config.batch_size)
        self._under_way: dict[bytes, asyncio.Task[Reply]] = {}
        self._batch: list[tuple[Request, asyncio.Future[Reply]]] = []
        self._counts = Counter[str]()
        self._connections = AsyncExitStack()
        self._loop = asyncio.new_event_loop()
        self._server: asyncio.Future[ServerChat] = self._loop.create_future()

    def run(self, worker: Worker, until: float) -> Iterator[Any]:
        """Runs as many of `worker` as keep the model busy, and yields what they put into `events`."""
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        local_steps = self._local_steps()
        try:
            workers = asyncio.run_coroutine_threadsafe(self._run_workers(worker), self._loop)
            workers.add_done_callback(lambda _: self.events.put(None))
            while event := self.events.get(timeout=max(0, min(until - time.time(), threading.TIMEOUT_MAX))):
                if event is not LACKING:
                    yield event
                elif self._chat.config.is_served:
                    self._call(self._connect(self._chat.server()))
                else:
                    next(local_steps, None)
            workers.result()
        except queue.Empty:  # Time is up.
            pass
        finally:
            local_steps.close()
            self._call(self._cancel())
            self._loop.call_soon_threadsafe(self._loop.stop)
            thread.join()
            self._loop.close()
            self._log_counts()

    def _local_steps(self) -> Generator[None]:
        """Each step hands over one reply. A batch is taken when all workers wait, so it does not depend on timing."""
        self._call(self._settle())
        while self._batch:
            requests, futures = zip(*self._batch, strict=True)
            self._batch = []
            for at, reply in self._chat.local().ask(requests):
                self._loop.call_soon_threadsafe(futures[at].set_result, reply)
                self._call(self._settle())
                self.events.put(LACKING)  # The next step comes after the results of this one.
                yield

    def _call(self, coroutine: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _log_counts(self) -> None:
        counts = self._counts + self._chat.spent
        if counts["new"] or counts["cached"] or counts["failed"]:
            log.info(
                "Replies: %s new, %s from the cache, %s failed. New ones took %s prompt and %s completion tokens.",
                *(f"{counts[name]:,}" for name in ("new", "cached", "failed", "prompt", "completion")),
            )

    async def _run_workers(self, worker: Worker) -> None:
        first = asyncio.create_task(worker())
        count = self._chat.config.batch_size
        if self._chat.config.is_served:
            # How much a server takes is known only once it is needed, and an engine's only with the engine at hand.
            awaited: list[asyncio.Future[Any]] = [first, self._server]
            await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
            count = ITEMS_A_SLOT * self._server.result().concurrency if self._server.done() else 1
        try:
            await asyncio.gather(first, *(worker() for _ in range(count - 1)))
        except _CapReachedError:
            await asyncio.gather(*self._under_way.values(), return_exceptions=True)
            raise StageError(
                f"stopped at solver.token_cap={self._chat.cap}, after {self._chat.spent.total():,} tokens. "
                "Every reply is kept, so the same command goes on from here."
            ) from None

    async def ask(self, keys: list[bytes], request: Request) -> Reply:
        """Adds the request's cache key to `keys`."""
        key, reply = self._chat.cache.find(request)
        keys.append(key)
        if reply:
            self._counts["cached"] += 1
            await asyncio.sleep(0)  # Or a full cache would keep the loop from ever hearing of Ctrl-C.
            return reply
        if self._chat.cap == 0:
            raise _CapReachedError
        if not self._counts["lacking"]:
            self.events.put(LACKING)
        self._counts["lacking"] += 1
        if key not in self._under_way:  # Equal puzzles share one request.
            self._under_way[key] = asyncio.create_task(self._new_reply(key, request))
            self._under_way[key].add_done_callback(lambda _: self._under_way.pop(key))
        return await self._under_way[key]

    async def _new_reply(self, key: bytes, request: Request) -> Reply:
        chat = self._chat
        if chat.config.is_served:
            server = await self._server
            pictures = await server.data_urls(request)
        async with self._slots:
            if chat.cap and chat.spent.total() >= chat.cap:
                raise _CapReachedError
            if chat.config.is_served:
                reply = await server.send(request, pictures)
                count_request(reply.prompt_tokens, reply.completion_tokens)
            else:
                future = self._loop.create_future()
                self._batch.append((request, future))
                reply = await future
        chat.spent.update(prompt=reply.prompt_tokens, completion=reply.completion_tokens)
        self._counts["failed" if reply.failure else "new"] += 1
        if not reply.failure:
            chat.cache.put(key, reply)
        return reply

    async def _connect(self, server: "ServerChat") -> None:
        await self._connections.enter_async_context(server.connected())
        self._slots = asyncio.Semaphore(server.concurrency)
        self._server.set_result(server)

    async def _settle(self) -> None:
        """Returns when every worker waits for the model."""
        before = None
        while before != (self._counts.total(), len(self._batch)):
            before = self._counts.total(), len(self._batch)
            for _ in range(SETTLING_TURNS):
                await asyncio.sleep(0)

    async def _cancel(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._connections.aclose()
