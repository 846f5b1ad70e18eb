"""What a chat model's replies depend on, besides what it is asked: the key under which they are cached."""

import asyncio
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from smart_solver import migrations
from smart_solver.config import ChatSettings, Settings
from smart_solver.errors import StageError
from smart_solver.runtime import hub
from smart_solver.runtime.cache import Store, digest
from smart_solver.runtime.files import user_path, write_atomically

log = logging.getLogger(__name__)


def chat_recipe(chat: ChatSettings, settings: Settings, precision: str) -> dict[str, Any]:
    """`precision` is this process's. A server's address is no part of it, since that changes with every cluster job."""
    cache_dir = settings.cache.dir
    server = chat.server
    recipe: dict[str, Any] = {"picture_size": chat.picture_size, "crop": settings.data.crop}
    if server.url:
        recipe["served_model"] = chat.model
        if weights := served_weights(chat, cache_dir) or _seen(chat, cache_dir).get("last"):
            recipe["weights"] = weights
    else:
        recipe |= {"model": hub.fingerprint(chat.model, cache_dir), "precision": precision}
        if chat.adapter:
            recipe["adapter"] = hub.fingerprint(chat.adapter, cache_dir)
        if server.engine:  # It chooses its own precision.
            recipe["engine"] = server.engine
            recipe["precision"] = "auto" if settings.precision == "bf16-on-gpu" else settings.precision
        elif chat.quantize != "none":
            recipe["quantize"] = chat.quantize
    serving = [server.reasoning_parser, server.tool_parser, server.context]
    return recipe | {"serving": serving} if chat.is_served and any(serving) else recipe


def chat_store(kind: str, recipe: dict[str, Any], chat: ChatSettings, cache_dir: str) -> Store:
    """Where the replies or captions of this recipe are kept."""
    if chat.is_served:
        first = _seen(chat, cache_dir).get("first", None if chat.server.weights else recipe.get("weights"))
        recipe = migrations.served_recipe(cache_dir, kind, recipe, first)
    return Store(cache_dir, kind, recipe)


def served_weights(chat: ChatSettings, cache_dir: str) -> str | None:
    """Stands for the weights behind `server.url`. A server that is down or does not tell has those last seen there."""
    seen = _seen(chat, cache_dir)
    url = str(chat.server.url)
    weights = chat.server.weights or _told_weights(chat, cache_dir) or seen.get(url)
    noted = seen | {"last": weights, url: weights}
    if weights and noted != seen:
        last = seen.get(url) or seen.get("last")
        if last and last != weights:
            log.warning(
                f"{chat.model} is now served from other weights, so its earlier replies are not used. "
                f"If the weights were only moved, set {chat.section}.server.weights='{last}'."
            )
        with suppress(StageError):  # A full cache may be read-only.
            write_atomically(_note(chat, cache_dir), json.dumps(noted, indent=2))
    return weights


def may_be_vllm(chat: ChatSettings, cache_dir: str) -> bool:
    """Of the servers behind a `url`, vLLM is among the few that tell their weights."""
    return bool(_seen(chat, cache_dir)) if chat.server.url else chat.server.engine == "vllm"


def _seen(chat: ChatSettings, cache_dir: str) -> dict[str, str]:
    """The weights that were `last` served under the model's name, and the last at each address."""
    with suppress(OSError, ValueError):
        return dict(json.loads(_note(chat, cache_dir).read_bytes()))
    return {}


def _note(chat: ChatSettings, cache_dir: str) -> Path:
    return user_path(cache_dir) / "served" / f"{digest(chat.model.encode()).hex()[:20]}.json"


def _told_weights(chat: ChatSettings, cache_dir: str) -> str | None:
    """As far as the server tells: vLLM lists the `root` that it loaded, and llama.cpp its file."""
    from smart_solver.chat.server import ServerChat, is_loopback

    async def ask() -> str | None:
        server = ServerChat(chat)
        async with server.connected():
            return server.loaded

    with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already runs an event loop.
        told = thread.submit(asyncio.run, ask()).result()
    if told is None:
        return None
    place = Path(told or chat.model)
    # A relative path is the server's, from a folder that is not known here.
    if is_loopback(chat.server.url or "") and (place.is_absolute() or not told):
        with suppress(OSError, ValueError):
            if (place / "config.json").is_file():
                return hub.fingerprint(str(place), cache_dir)
            if place.suffix == ".gguf":
                return f"{place.name} {place.stat().st_size} {int(place.stat().st_mtime)}"
    return told or None
