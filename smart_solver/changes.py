"""Which settings may change during a run's life, and which of them its answers depend on."""

import json
from collections.abc import Collection
from functools import reduce
from hashlib import sha256

from smart_solver.config import Settings, model_settings
from smart_solver.migrations import EARLIER_DEFAULTS
from smart_solver.presets import flatten
from smart_solver.unused import unused_settings, why_unused

PLACEMENT = (
    "device",
    "cache.",
    "captions.batch_size",
    "captions.server.",
    "captions.failure_limit",
    "sam.batch_size",
    "solver.batch_size",
    "solver.server.",
    "solver.failure_limit",
    "solver.token_cap",
    "train.batch_size",
    "train.gradient_checkpointing",
    "train.save_seconds",
    "train.logger",
)
"""Settings for where and how fast the work is done. They may change when a run goes on."""
SERVING = (".server.engine", ".server.weights", ".server.context", "_parser")
"""The ends of the names of those among them that change a server's replies."""
SELECTION = ("data.scheme", "data.shots", "data.roots", "data.per_root", "data.fold", "data.group_duplicates")
"""Settings that choose among the puzzles."""


def short_hash(value: object, digits: int = 12) -> str:
    """Of anything that JSON can hold."""
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:digits]


def answering_hash(settings: Settings) -> str:
    """Of the settings that answers depend on, besides their weights and puzzles.

    Only those count that differ from their first default, so that a later release's new setting changes no hash.
    """
    first = flatten(Settings(solver=type(settings.solver)())) | EARLIER_DEFAULTS
    models = [*(model.get() for model in model_settings(settings).values()), settings.solver.member_runs()]
    unused = unused_settings(settings)
    found = {"solver.kind": settings.solver.kind}
    for name, value in flatten(settings).items():
        is_elsewhere = value in models or name.startswith((*PLACEMENT, "train.", "data.", "shuffle_control"))
        counts = not is_elsewhere or name.endswith((*SERVING, "data.crop", "data.show"))
        if counts and value != first[name] and not why_unused(name, unused):
            found[name] = value
    return short_hash(found)


def copy_settings(source: Settings, target: Settings, starts: tuple[str, ...]) -> None:
    """Gives `target` the values of the settings whose names have one of these `starts`."""
    for name, value in flatten(source).items():
        if name.startswith(starts):
            *path, field = name.split(".")
            setattr(reduce(getattr, path, target), field, value)


def inference_overrides(settings: Settings) -> tuple[str, ...]:
    """The starts of the names of the settings that a trained run takes other values of."""
    fixed = settings.solver.fixed_in_training()
    captions = [name for name in flatten(settings) if name.startswith("captions.") and name not in fixed]
    data = ("data.path", "data.show", "data.redraw", *SELECTION)
    return (*PLACEMENT, "precision", *data, *captions, *settings.solver.inference_overrides())


def differences(saved: Settings, asked: Settings, free: tuple[str, ...], fixed: Collection[str] = ()) -> list[str]:
    """A line for each setting in use that differs, unless its name starts with one of `free` and is none of `fixed`."""
    before = flatten(saved)
    unused = unused_settings(asked)
    return [
        f"{name} is {before.get(name)} there, and {value} here"
        for name, value in flatten(asked).items()
        if value != before.get(name) and (name in fixed or not name.startswith(free)) and not why_unused(name, unused)
    ]
