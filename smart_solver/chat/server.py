"""A chat model behind an OpenAI-compatible server, such as vLLM or SGLang."""

import asyncio
import ipaddress
import json
import logging
import os
import random
import time
import urllib.request
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

import aiohttp

from smart_solver.chat import completions
from smart_solver.chat.completions import RequestError
from smart_solver.chat.conversation import LazyPicture, Reply, Request
from smart_solver.config import KEY_VARIABLE, ChatSettings
from smart_solver.errors import InputError, StageError
from smart_solver.runtime.pictures import DECODERS, png_url

if TYPE_CHECKING:
    from smart_solver.chat.engines import Engine

log = logging.getLogger(__name__)

FIRST_PAUSE, LONGEST_PAUSE, LONGEST_ASKED_PAUSE = 0.5, 8.0, 120.0
PROBE_SECONDS = 5
SHORTEST_TIMEOUT, SLOWEST_TOKENS_A_SECOND = 300, 5
"""By default a request may take as long as its longest reply would on a full engine, with a wait in its queue."""
OUTAGE_STATUSES = (502, 503, 504)
FATAL_STATUSES = (401, 402, 404, 405)
"""A wrong key, an empty account, and a wrong address or model, which no other puzzle would escape."""


class ServerChat:
    """Sends requests inside `connected`. With an `engine`, that is the server."""

    def __init__(self, settings: ChatSettings, engine: "Engine | None" = None, concurrency: int = 1) -> None:
        self.engine = engine
        self.concurrency = concurrency
        self._settings = settings
        self._url = (engine.url if engine else settings.server.url or "").rstrip("/")
        self._key = engine.key if engine else os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds characters that no key has")
        self._refused = {completions.TOOL_PICTURES}  # Only vLLM is known to take those.
        self._was_reached = self._is_vllm = False

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Holds the connections, and the threads that prepare pictures."""
        self._pictures = WeakKeyDictionary[LazyPicture, asyncio.Future[str]]()
        self._probing = asyncio.Lock()
        with ThreadPoolExecutor(DECODERS) as self._decoders:
            async with aiohttp.ClientSession(
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                proxy=_proxy_for(self._url),
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),  # uvicorn hangs up after 5 idle seconds.
            ) as self._http:
                self.loaded = await self._loaded()
                if self._is_vllm:
                    self._refused.discard(completions.TOOL_PICTURES)
                yield

    async def data_urls(self, request: Request) -> dict[LazyPicture, str]:
        """Of the request's pictures. Each is encoded once, and kept while any message holds it."""
        for picture in request.pictures:
            if picture not in self._pictures:
                self._pictures[picture] = asyncio.wrap_future(self._decoders.submit(_data_url, picture))
        return {picture: await self._pictures[picture] for picture in request.pictures}

    async def send(self, request: Request, pictures: Mapping[LazyPicture, str]) -> Reply:
        """Retries a passing failure. One that lasts is the reply's `failure`, unless it would be every request's."""
        server = self._settings.server
        timeout = server.timeout or max(SHORTEST_TIMEOUT, request.max_tokens / SLOWEST_TOKENS_A_SECOND)
        model = self.engine.model if self.engine else self._settings.model
        refused = set(self._refused)
        attempts = 0
        while True:
            body = completions.request_body(model, request, pictures, refused, server.engine if self.engine else None)
            try:
                reply = completions.read_reply(await self._post(body, timeout), request)
                break
            except RequestError as error:
                failure = error
            # Out here, so that no traceback carries the server's own words, which may repeat the key.
            cause = (str(failure).replace(self._key, "[key]") if self._key else str(failure))[:500]
            if field := completions.refused_field(failure, body, request):
                refused.add(field)
            elif failure.status in FATAL_STATUSES:
                raise self._stop(f"the server refused the key; set {KEY_VARIABLE}" if failure.status == 401 else cause)
            elif not failure.is_passing or attempts == server.retries:
                self._check_engine()
                if isinstance(failure.__cause__, aiohttp.ClientConnectorError):
                    raise self._stop(cause)
                return Reply("", cut=False, failure=cause)
            else:
                pause = min(FIRST_PAUSE * 2**attempts, LONGEST_PAUSE) * random.uniform(0.75, 1)
                attempts += 1
                await asyncio.sleep(pause if failure.wait is None else failure.wait)
                if failure.status in OUTAGE_STATUSES or isinstance(failure.__cause__, aiohttp.ClientError):
                    await self._wait_out_restart()
        if learned := refused - self._refused:
            log.info("%s refuses %s; going on without.", self._url, " and ".join(sorted(learned)))
            self._refused |= learned
        return reply

    async def _loaded(self) -> str | None:
        """What the server says that it has loaded, if that is more than the model's name. None if it is down."""
        try:
            async with self._http.get(f"{self._url}/models", timeout=aiohttp.ClientTimeout(PROBE_SECONDS)) as response:
                if response.status in OUTAGE_STATUSES:
                    return None
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError):
            return None
        models = []
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            models = [model for model in json.loads(content)["data"] if isinstance(model, dict)]
        self._is_vllm = any(model.get("owned_by") == "vllm" for model in models)
        for model in models:
            if model.get("id") == self._settings.model:
                return str(model.get("root") or "")
            if len(models) == 1:
                return str(model.get("root") or model.get("id") or "")
        return ""

    async def _post(self, body: Mapping[str, Any], seconds: float) -> bytes:
        timeout = aiohttp.ClientTimeout(total=seconds, ceil_threshold=float("inf"))
        try:
            async with self._http.post(f"{self._url}/chat/completions", json=body, timeout=timeout) as response:
                self._was_reached = True
                content = await response.read()
        except TimeoutError:
            limit = f"{self._settings.section}.server.timeout={seconds:g}"
            raise RequestError(f"no reply within {limit} seconds") from None
        except aiohttp.ClientError as error:
            # The text of an error about a proxy holds that proxy's password.
            reason = error.message if isinstance(error, aiohttp.ClientResponseError) else error
            raise RequestError(f"the connection failed: {reason}") from error
        if response.ok:
            return content
        said: Any = content.decode(errors="replace")
        with suppress(ValueError, RecursionError):
            said = json.loads(said)
        cause = f"status {response.status}: {completions.error_text(said)}"
        raise RequestError(cause, response.status, _asked_pause(response.headers))

    async def _wait_out_restart(self) -> None:
        """Returns once the server is up. One that was never reached is more likely a wrong address."""
        self._check_engine()
        async with self._probing:
            if not self._was_reached:
                return
            patience = self._settings.server.patience
            deadline = time.monotonic() + patience
            loaded = await self._loaded()
            if loaded is None:
                log.warning("%s is down; waiting up to %g seconds for it.", self._url, patience)
            while loaded is None:
                self._check_engine()
                if time.monotonic() >= deadline:
                    raise self._stop(f"still down after {self._settings.section}.server.patience={patience:g} seconds")
                await asyncio.sleep(FIRST_PAUSE)
                loaded = await self._loaded()
            if self.loaded and loaded and loaded != self.loaded and not self._settings.server.weights:
                raise self._stop(f"it came back with other weights, {loaded}, so no more is asked of it")

    def _check_engine(self) -> None:
        if self.engine:
            self.engine.check()

    def _stop(self, cause: str) -> StageError:
        return StageError(f"{self._url}: {cause}\nWhat was finished is kept; run again to go on.")


def is_loopback(url: str) -> bool:
    """Whether the address is this machine's own."""
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _proxy_for(url: str) -> str | None:
    """The environment's proxy, which a server on this machine never needs."""
    parts = urlsplit(url)
    proxies = urllib.request.getproxies()
    if is_loopback(url) or urllib.request.proxy_bypass(parts.netloc):
        return None
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def _asked_pause(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("Retry-After-Ms", 0.001), ("Retry-After", 1)):
        with suppress(KeyError, ValueError):
            return max(0, min(LONGEST_ASKED_PAUSE, float(headers[name]) * unit))
    return None


def _data_url(picture: LazyPicture) -> str:
    return png_url(picture())
