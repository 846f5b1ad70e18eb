"""Captions out of one cache and into another. They cost GPU-days, and are a few hundred bytes each."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from smart_solver.config import CacheSettings, Settings
from smart_solver.data.tables import numbered_lines, parse_json
from smart_solver.errors import InputError
from smart_solver.pipeline.job import hash_pictures, read_job
from smart_solver.presets import flatten
from smart_solver.runtime.cache import Store
from smart_solver.runtime.files import atomic_write, require_writable, user_path
from smart_solver.runtime.prefetch import chunks

NOT_IN_RECIPE = ("captions.enabled", "captions.limit", "captions.batch_size", "captions.server.")


class Header(msgspec.Struct):
    """The file's first line. `settings` are the overrides under which a job reads these captions."""

    format: Literal[1]
    recipe: dict[str, Any]
    settings: list[str]


class SharedCaption(msgspec.Struct):
    """`sha256` is that of the picture's file. `picture` is its name, for a reader."""

    sha256: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$", max_length=64)]
    pairs: str
    pairs_cut: bool
    text: str
    cut: bool
    picture: str = ""


@dataclass(frozen=True)
class ImportedCaptions:
    """`settings` are the overrides under which a job reads them. A caption that was there already stays."""

    added: int
    already_there: int
    settings: list[str]
    is_served: bool


def export_captions(settings: Settings, out: str | Path) -> tuple[int, int]:
    """Writes the cached captions of the settings' puzzles as JSON lines. Returns how many, and how many are lacking."""
    out = user_path(out)
    require_writable(out)
    if out.exists() and out.stat().st_size:
        raise InputError(f"{out}: exists, so it is left alone; choose another --out")
    if not settings.captions.enabled:
        raise InputError("these settings have no captions; see captions.enabled")
    job = read_job(settings)
    settings = job.settings
    settings.sam.enabled = False
    if settings.device != "cpu":  # No model runs, so the card that it names need not be there.
        settings.device = "auto"
    keys = hash_pictures(job.puzzles, settings, "single")

    from smart_solver.features.captions import caption_recipe
    from smart_solver.features.store import FeatureStore
    from smart_solver.runtime.machine import choose_machine

    machine = choose_machine(settings)
    features = FeatureStore(settings, machine)
    features.use(keys, *job.splits)
    assert features.captions
    cache = features.captions.cache
    recipe = caption_recipe(settings, machine)
    cached = [key for key in features.pictures if key in cache]
    if not cached:
        raise InputError(
            "the cache holds no caption for these puzzles and settings; `smart-solver caption` writes them"
        )
    with atomic_write(out) as file:
        file.write(msgspec.json.encode(Header(1, recipe, _overrides(settings, recipe))) + b"\n")
        for batch in chunks(cached, 10_000):
            for key, stored in zip(batch, cache.read(batch), strict=True):
                line = {"sha256": key.hex(), "picture": features.pictures[key].name} | json.loads(stored)
                file.write(json.dumps(line).encode() + b"\n")
    return len(cached), len(features.captions.missing)


def import_captions(path: str | Path, cache_dir: str | Path = CacheSettings.dir) -> ImportedCaptions:
    """Adds a file from `export_captions` to a cache. Nothing is added unless every line is sound."""
    path = user_path(path)
    lines = list(numbered_lines(path, whole=True))
    if not lines:
        raise InputError(f"{path}: the file is empty")
    header = _decode(*lines[0], Header)
    shared = [_decode(*line, SharedCaption) for line in lines[1:]]
    captions = {bytes.fromhex(each.sha256): each for each in shared}
    cache = Store(cache_dir, "captions", header.recipe)
    new = [key for key in captions if key not in cache]
    with cache.writer() as add:
        for key in new:
            fields = {name: getattr(captions[key], name) for name in ("pairs", "pairs_cut", "text", "cut")}
            add({key: json.dumps(fields).encode()})
    return ImportedCaptions(len(new), len(captions) - len(new), header.settings, "served_model" in header.recipe)


def _overrides(settings: Settings, recipe: dict[str, Any]) -> list[str]:
    found = {
        name: value
        for name, value in flatten(settings).items()
        if name.startswith("captions.") and not name.startswith(NOT_IN_RECIPE) and value is not None
    }
    found["captions.thinking"] = settings.captions.thinking
    found["data.crop"] = settings.data.crop
    if recipe.get("precision", "auto") != "auto":
        found["precision"] = recipe["precision"]
    if "@" in recipe.get("model", ""):  # A hub model's commit. A folder is known by its content, wherever it lies.
        found["captions.model"] = recipe["model"]
    return [f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in found.items()]


def _decode[Line](place: str, line: str, kind: type[Line]) -> Line:
    try:
        return msgspec.convert(parse_json(line), kind)
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{place}: not as `export-captions` writes it ({error})") from error
