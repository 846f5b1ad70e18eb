"""Finding a run, with the weights and members that its solver needs. This loads no torch."""

from collections.abc import Sequence
from pathlib import Path

from smart_solver.config import EnigmaSettings, EnsembleSettings, RoutedSettings, Settings
from smart_solver.errors import InputError
from smart_solver.presets import is_config
from smart_solver.runs import Run, UntrainedRun
from smart_solver.solvers.routing import experts_for


def trained_models(settings: Settings) -> list[str]:
    match solver := settings.solver:
        case RoutedSettings():
            return list(experts_for(solver.routing))
        case EnigmaSettings():
            return ["rationale", "answer"] if solver.rationales else ["answer"]
    return ["ensemble"] if isinstance(solver, EnsembleSettings) else []


def wants_best(settings: Settings) -> bool:
    return getattr(settings.solver, "checkpoint", None) == "best"


def open_run(name: str | Path, overrides: Sequence[str]) -> tuple[Run, Settings]:
    """A run's folder, or settings that need no training."""
    run = UntrainedRun(name) if not Run(name).is_begun and is_config(name) else Run(name)
    settings = run.settings(overrides)
    if isinstance(run, UntrainedRun) and (trained_models(settings) or settings.solver.examples):
        raise InputError(f"{name}: these settings need `smart-solver train` first; then name the folder that it makes")
    run.require_weights(trained_models(settings), best=settings.solver.kind == "routed" and wants_best(settings))
    check_members(run, settings)
    return run, settings


def members_of(settings: Settings) -> list[tuple[Run, Settings]]:
    """An ensemble's runs, on its device and cache. Any other solver has none."""
    if not isinstance(settings.solver, EnsembleSettings):
        return []
    if len(settings.solver.runs) < 2:
        raise InputError("an ensemble needs two or more runs, as in solver.runs=[checkpoints/a,checkpoints/b]")
    members = [
        open_run(name, [f"device={settings.device}", f"cache.dir={settings.cache.dir}"])
        for name in settings.solver.runs
    ]
    if any(isinstance(own.solver, EnsembleSettings) for _, own in members):
        raise InputError("solver.runs: an ensemble cannot hold another; list that one's runs")
    return members


def check_members(run: Run, settings: Settings) -> None:
    """An ensemble's weights suit only the runs that they were fitted on."""
    if run.is_begun and run.record().get("members", []) != member_ids(settings):
        raise InputError(
            f"{run.folder}: a member is not the run that it was fitted on; train it again with a new --out"
        )


def member_ids(settings: Settings) -> list[str | None]:
    return [member.record().get("id") for member, _ in members_of(settings)]
