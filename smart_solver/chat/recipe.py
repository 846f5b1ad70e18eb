"""What a chat model's replies depend on, besides what it is asked: the key under which they are cached."""

import asyncio
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from smart_solver.config import ChatSettings, Settings
from smart_solver.runtime import hub
from smart_solver.runtime.cache import digest
from smart_solver.runtime.files import user_path, write_atomically
from smart_solver.runtime.machine import Machine

log = logging.getLogger(__name__)


def chat_recipe(chat: ChatSettings, settings: Settings, machine: Machine) -> dict[str, Any]:
    """A server's address is no part of it, since that changes with every cluster job."""
    shown = {"picture_size": chat.picture_size, "crop": settings.data.crop}
    if chat.server.url:
        return shown | {"served_model": chat.model} | _other_weights(chat, settings.cache.dir)
    weights = {"model": hub.fingerprint(chat.model, settings.cache.dir)}
    if chat.adapter:
        weights["adapter"] = hub.fingerprint(chat.adapter, settings.cache.dir)
    if chat.server.engine:
        precision = "auto" if settings.precision == "bf16-on-gpu" else settings.precision  # The engine chooses.
        return shown | weights | {"engine": chat.server.engine, "precision": precision}
    quantize = {} if chat.quantize == "none" else {"quantize": chat.quantize}
    return shown | weights | {"precision": machine.precision} | quantize


def _other_weights(chat: ChatSettings, cache_dir: str) -> dict[str, str]:
    """A name stands for the first weights that were seen under it; others enter the key. Unseen, they are the last."""
    record = user_path(cache_dir) / "served" / f"{digest(chat.model.encode()).hex()[:20]}.json"
    known: dict[str, str] = {}
    with suppress(OSError, ValueError):
        known = json.loads(record.read_bytes())
    weights = chat.server.weights or _served_weights(chat, cache_dir) or known.get("last")
    if not weights:
        return {}
    if weights != known.get("last"):
        if known:
            log.warning(
                "%s is now served from other weights, so its earlier replies are not used. If the weights were only "
                "moved, set %s.server.weights='%s'.",
                *(chat.model, chat.section, known["last"]),
            )
        known = {"first": weights} | known | {"last": weights}
        with suppress(OSError):  # A full cache may be read-only.
            write_atomically(record, json.dumps(known, indent=2))
    return {} if weights == known["first"] else {"weights": weights}


def _served_weights(chat: ChatSettings, cache_dir: str) -> str | None:
    """As far as the server tells: vLLM lists the `root` that it loaded, and llama.cpp its file."""
    from smart_solver.chat.server import ServerChat, is_loopback

    async def listed() -> list[dict[str, Any]] | None:
        async with (server := ServerChat(chat)).connected():
            return await server.models()

    with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already runs an event loop.
        models = thread.submit(asyncio.run, listed()).result()
    if models is None:
        return None
    own = [model for model in models if model.get("id") == chat.model] or (models if len(models) == 1 else [])
    told = str(own[0].get("root") or own[0].get("id") or "") if own else ""
    if own and not own[0].get("root") and told == chat.model:
        told = ""  # The name says nothing new.
    place = Path(told or chat.model)
    # A relative path is the server's, from a folder that is not known here.
    if is_loopback(chat.server.url or "") and (place.is_absolute() or not told):
        with suppress(OSError, ValueError):
            if (place / "config.json").is_file():
                return hub.fingerprint(str(place), cache_dir)
            if place.suffix == ".gguf":
                return f"{place.name} {place.stat().st_size} {int(place.stat().st_mtime)}"
    return told or None
