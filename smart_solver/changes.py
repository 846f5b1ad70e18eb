"""Which settings may change during a run's life."""

from typing import Any

from smart_solver.config import ReasonerSettings, Settings
from smart_solver.presets import flatten

PLACEMENT = (
    "device",
    "cache.",
    "captions.batch_size",
    "captions.server.",
    "sam.batch_size",
    "solver.batch_size",
    "solver.server.",
    "solver.token_cap",
    "train.batch_size",
    "train.gradient_checkpointing",
    "train.save_seconds",
    "train.logger",
)
"""Settings for where and how fast the work is done. They may change when a run goes on."""
ANSWERING = (
    "precision",
    "captions.",
    "solver.quantize",
    "solver.checkpoint",
    "solver.routing",
    "solver.calibrate_router",
    "solver.value_",
    "solver.generate_values",
    "solver.prompt_tokens",
    "solver.rationale_tokens",
    "solver.answer_tokens",
)
"""Settings that may also change when a trained run answers."""


def shaping(settings: Settings) -> dict[str, Any]:
    """All the settings that can change a result."""
    return {name: value for name, value in flatten(settings).items() if not name.startswith(PLACEMENT)}


def placing(settings: Settings) -> list[str]:
    """The others, as overrides."""
    found = {name: value for name, value in flatten(settings).items() if name.startswith(PLACEMENT)}
    return [f"{name}={'null' if value is None else value}" for name, value in found.items()]


def free_when_answering(settings: Settings) -> tuple[str, ...]:
    if not isinstance(settings.solver, ReasonerSettings):
        return PLACEMENT + ANSWERING
    own = (f"solver.{name}" for name in vars(settings.solver) if name not in ("kind", "examples"))
    return (*PLACEMENT, *ANSWERING, "data.crop", "seed", *own)  # Nothing was trained; only its examples were chosen.


def differences(saved: Settings, asked: Settings, free: tuple[str, ...]) -> list[str]:
    before = flatten(saved)
    return [
        f"{name} is {before.get(name)} there, and {value} here"
        for name, value in flatten(asked).items()
        if value != before.get(name) and not name.startswith(free)
    ]
