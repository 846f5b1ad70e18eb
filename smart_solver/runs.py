"""A run's folder: its record, settings, weights and results."""

import csv
import json
import logging
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from smart_solver import migrations
from smart_solver.changes import differences, inference_overrides
from smart_solver.config import SOLVERS, Settings, SolverSettings, model_settings
from smart_solver.errors import InputError
from smart_solver.presets import is_config, load_settings, read_values, to_yaml
from smart_solver.puzzle import Puzzle
from smart_solver.runtime.files import (
    atomic_write,
    read_text,
    remove_temporary_files,
    require_writable,
    user_path,
    write_atomically,
    write_json,
)
from smart_solver.runtime.fingerprints import content_hashes, split_hashes
from smart_solver.runtime.picture_index import PictureKeys
from smart_solver.runtime.processes import on_failure
from smart_solver.unused import refuse, unused_when_answering

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

FORMAT = 1
LIBRARIES = ("smart-solver", "torch", "transformers", "peft", "lightning", "pillow")
BUNDLED = "./models/"
"""How an exported run names the base models inside its folder."""
TRAINED_ON = "trained-on.npy"
"""Hashes of the puzzles that a run learned from. They travel with its adapter."""
COMMAND: ContextVar[str | None] = ContextVar("command", default=None)
"""The command line that is at work. A program's own is not recorded, since it may hold a key."""


class Run:
    def __init__(self, folder: str | Path) -> None:
        self.folder = user_path(folder)
        self.predictions = self.folder / "predictions.jsonl"
        self.submission = self.folder / "submission.json"
        self.score = self.folder / "score.json"
        self.control = self.folder / "shuffle-control.json"
        self.report = self.folder / "report.html"
        self.logs = self.folder / "logs"
        self.provisional = self.folder / ".provisional"
        """Marks weights that were fitted on answers of which some had failed, so that they are fitted again."""
        self._trained_on = self.folder / TRAINED_ON
        self._record = self.folder / "run.json"
        self._settings = self.folder / "settings.yaml"

    @property
    def is_begun(self) -> bool:
        return self._record.exists() and (self._settings.exists() or self._holds_weights)

    @property
    def _holds_weights(self) -> bool:
        return any(path.suffix in (".safetensors", ".ckpt") for path in self.folder.glob("*"))

    @property
    def is_exported(self) -> bool:
        return (self.folder / BUNDLED).is_dir()

    def precision(self, settings: Settings) -> str | None:
        """The one that the settings name, or else the one that it began in. None leaves it to the machine."""
        if settings.precision in ("fp32", "bf16"):
            return settings.precision
        return self.record().get("precision") if self.is_begun else None

    def check_free(self) -> None:
        """Refuses a folder that holds something other than a run."""
        require_writable(self._record)
        is_ours = self._record.exists() and (self.is_begun or '"smart-solver"' in read_text(self._record, "replace"))
        if any(not path.name.startswith(".") for path in self.folder.glob("*")) and not is_ours:
            raise InputError(f"{self.folder}: holds files but no run; choose an empty or new folder with --out")

    def locked(self) -> AbstractContextManager[object]:
        """Keeps other jobs out of the folder, which it makes. The system frees the lock if the job is killed."""
        try:
            return FileLock(self.folder / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise InputError(f"{self.folder}: another job is working in it; wait, or choose another --out") from error

    def changed_models(self, models: Mapping[str, str]) -> list[str]:
        """A line for each of these `model_hashes` that is not the one that its weights were trained with."""
        recorded = self.record().get("models", {})
        changed = [role for role, now in models.items() if recorded.get(role, now) != now]
        return [f"the {role} has changed since the run was trained with it" for role in changed]

    @contextmanager
    def training(self, settings: Settings, data: Mapping[str, str], facts: Mapping[str, Any]) -> Iterator[None]:
        """Binds the folder to these settings and data, unless training fails before it has saved anything."""
        if not self.is_begun:
            record = {
                "format": FORMAT,
                "id": uuid.uuid4().hex,
                "date": datetime.now(UTC).isoformat(timespec="seconds"),
                "command": COMMAND.get(),
                "versions": {name: version(name) for name in LIBRARIES},
                "defaults": list(migrations.EARLIER_DEFAULTS),
                "data": data,
                **facts,
            }
            write_json(self._record, record)
        self.write_settings(settings)
        remove_temporary_files(self.folder)

        def release() -> None:
            if not self._holds_weights and not any((self.folder / name).exists() for name in settings.solver.files()):
                shutil.rmtree(self.logs, ignore_errors=True)
                self._settings.unlink(missing_ok=True)

        with on_failure(release):
            yield

    def untrained(self, solver: SolverSettings) -> list[str]:
        """The models whose weights it lacks."""
        return [name for name in solver.weights() if not self.weights(name).exists()]

    def is_trained(self, solver: SolverSettings) -> bool:
        has_files = all((self.folder / name).exists() for name in solver.files())
        return self.is_begun and has_files and not self.untrained(solver) and not self.provisional.exists()

    def write_settings(self, settings: Settings) -> None:
        write_atomically(self._settings, to_yaml(settings))

    def record(self) -> dict[str, Any]:
        if not self.is_begun:
            raise InputError(f"{self.folder}: not a run's folder; `smart-solver train` makes one")
        try:
            record = dict(json.loads(read_text(self._record)))
        except (TypeError, ValueError) as error:
            raise InputError(f"{self._record}: damaged ({error})") from error
        if record.get("format") != FORMAT:
            raise InputError(f"{self._record}: format {record.get('format')} needs a later smart-solver")
        return record

    def saved_settings(self) -> dict[str, Any]:
        """As its file has them, for work that needs no solver."""
        return self._saved

    @cached_property
    def _saved(self) -> dict[str, Any]:
        return read_values(self._settings)

    @cached_property
    def has_solver(self) -> bool:
        """Whether its solver is ours, or is installed in a version that takes the saved settings."""
        kind = self.saved_settings().get("solver", {}).get("kind", "routed")
        try:
            return kind in SOLVERS or bool(self.settings())
        except InputError:
            return False

    def settings(self, overrides: Sequence[str] = ()) -> Settings:
        """The saved settings, with those overrides that a trained run allows."""
        record = self.record()
        saved = load_settings(self._settings, is_trained=True)
        settings = load_settings(self._settings, overrides, is_trained=True) if overrides else saved
        if "devices" not in settings.given:
            settings.devices = None
        for part in settings.data.show:
            if saved.solver.weights() and part not in saved.data.show:
                raise InputError(f"{self.folder}: it was trained without the {part}, so data.show cannot add that")
        by_show = () if settings.data.show == saved.data.show else ("captions.enabled",)
        if fixed := differences(saved, settings, (*inference_overrides(settings), *by_show)):
            raise InputError(
                f"{self.folder}: its weights were trained with these settings, so they cannot change", *fixed
            )
        migrations.keep_earlier_defaults(settings, record)
        for model in model_settings(settings).values():
            model.set(self._unbundled(model.get()))
        members = settings.solver.member_runs()
        members[:] = map(self._unbundled, members)
        return settings

    def _unbundled(self, name: str) -> str:
        is_bundled = name.startswith(BUNDLED) and (self.folder / name).exists()
        return str(self.folder.resolve() / name) if is_bundled else name

    def note_trained_on(self, puzzles: Iterable[Puzzle], keys: PictureKeys) -> None:
        """Also as a job that opens no picture would know them."""
        hashes = {each for puzzle in puzzles for known in (keys, {}) for each in content_hashes(puzzle, known)}
        with atomic_write(self._trained_on) as file:
            np.save(file, np.array(sorted(hashes), np.uint64))

    def learned_hashes(self, settings: Settings) -> set[int]:
        """The `content_hashes` of the puzzles that it was trained on, or that one of its models' folders says."""
        folders = [self.folder, *(user_path(model.get()) for model in settings.solver.models().values())]
        found: set[int] = set()
        for path in filter(Path.exists, (folder / TRAINED_ON for folder in folders)):
            try:
                found.update(np.load(path).tolist())
            except (EOFError, ValueError) as error:
                raise InputError(f"{path}: damaged ({error})") from error
        return found

    def copy_trained_on(self, folder: Path) -> None:
        if self._trained_on.exists():
            shutil.copyfile(self._trained_on, folder / TRAINED_ON)

    def copy_record(self, target: "Run") -> None:
        """For an export, which holds its own copies of the models, and names no path or server of this machine."""
        record = {name: value for name, value in self.record().items() if name not in ("models", "command")}
        write_json(target._record, record)
        self.copy_trained_on(target.folder)

    def trained_files(self, solver: SolverSettings) -> list[Path]:
        """All in its folder that answering reads."""
        paths = [self.chosen_weights(model, solver.uses_best_weights()) for model in solver.weights()]
        for name in solver.files():
            paths += [self.folder / name, *sorted((self.folder / name).rglob("*"))]
        return [path for path in paths if path.is_file()]

    def answer_files(self) -> list[Path]:
        controls = map(self.control_answers, ("shuffled", "rotated", "redrawn"))
        files = (self.predictions, *controls, *self.folder.glob(self.variation("?" * 10).name))
        return [path for path in files if path.exists()]

    def forget_results(self) -> None:
        """Removes what was worked out from its test answers, before those change."""
        for path in (self.submission, self.score, self.control, self.report):
            path.unlink(missing_ok=True)

    def control_answers(self, change: str) -> Path:
        return self.folder / f"{change}-answers.jsonl"

    def variation(self, name: str) -> Path:
        return self.folder / f"variation-{name}-answers.jsonl"

    def is_test(self, puzzles: Sequence[Puzzle], split: str = "test") -> bool:
        """Whether these are its test puzzles, or those of another `split`, wherever they now lie."""
        name = f"{split} puzzles"
        return bool(split_hashes(split, puzzles, {})[name] == self.record()["data"].get(name))

    def curves(self) -> dict[str, dict[str, dict[int, float]]]:
        """What was logged, by model, figure and step. A resumed training replaces the steps that it repeated."""
        curves: dict[str, dict[str, dict[int, float]]] = {}
        for path in sorted(self.logs.glob("*/version_*/metrics.csv"), key=lambda path: (len(str(path)), path)):
            # A killed job may have left half a line.
            for row in csv.DictReader(read_text(path).rpartition("\n")[0].splitlines()):
                for name in ("loss", "val_loss", "val_accuracy"):
                    with suppress(KeyError, TypeError, ValueError):
                        point = {int(row["step"]): float(row[name])}
                        curves.setdefault(path.parents[1].name, {}).setdefault(name, {}).update(point)
        return curves

    def weights(self, model: str, best: bool = False) -> Path:
        return self.folder / (f"{model}.best.safetensors" if best else f"{model}.safetensors")

    def chosen_weights(self, model: str, best: bool) -> Path:
        """A model that had nothing to be validated on has only its last."""
        return self.weights(model, best and self.weights(model, best).exists())

    def checkpoint(self, model: str) -> Path:
        return self.folder / f"{model}.ckpt"

    def require_weights(self, solver: SolverSettings) -> None:
        for model in solver.weights():
            has_best = self.weights(model, best=True).is_file()
            if not self.weights(model).is_file() and not (has_best and self.is_exported):
                raise InputError(f"{self.folder}: it has no trained {model} model; `smart-solver train` makes one")
            if solver.uses_best_weights() and not has_best and not self.settings().solver.uses_best_weights():
                raise InputError(f"solver.checkpoint=best: {self.folder} has no {model} model chosen by validation")
        if lacking := [name for name in solver.files() if not (self.folder / name).exists()]:
            raise InputError(
                f"{self.folder}: it has no {lacking[0]}, which these settings need. If its training was stopped, give "
                "that command again; or else train with these settings and a new --out."
            )

    def save_weights(self, model: str, tensors: Mapping[str, "Tensor"], best: bool = False) -> None:
        from safetensors.torch import save

        self.forget_results()
        for path in self.answer_files():  # A score needs no model, so it would take them for these weights'.
            path.unlink()
        write_atomically(self.weights(model, best), save({name: t.detach().cpu() for name, t in tensors.items()}))
        if not best:
            self.checkpoint(model).unlink(missing_ok=True)

    def load_weights(self, model: str, best: bool = False) -> dict[str, "Tensor"]:
        from safetensors.torch import load_file

        path = self.chosen_weights(model, best)
        try:
            return load_file(path)
        except SafetensorError as error:
            raise InputError(f"{path}: damaged ({error}); delete it and train again") from error


class UntrainedRun(Run):
    """A preset or a YAML file that needs no training, where a run is expected."""

    def __init__(self, config: str | Path) -> None:
        super().__init__(config)
        self._config = str(config)

    def record(self) -> dict[str, Any]:
        return {"format": FORMAT, "defaults": list(migrations.EARLIER_DEFAULTS), "data": {}}

    def saved_settings(self) -> dict[str, Any]:
        return asdict(self.settings())

    def settings(self, overrides: Sequence[str] = ()) -> Settings:
        return load_settings(self._config, overrides)


def open_run(
    name: str | Path, overrides: Sequence[str] = (), own_test: bool = False, also: tuple[str, ...] = ()
) -> tuple[Run, Settings]:
    """A run's folder, or settings that need no training, ready to answer.

    `captions.limit` was chosen for the run's own puzzles, so it holds only if `own_test` says that those are asked.
    Of the overrides that only `run` has a use for, the caller honours those whose names start with one of `also`.
    """
    run = UntrainedRun(name) if not Run(name).is_begun and is_config(name) else Run(name)
    settings = run.settings(overrides)
    if run.is_begun and not (own_test or run.is_exported or "captions.limit" in settings.given):
        settings.captions.limit = None
    refuse(
        settings, [name for name in settings.overridden if not name.startswith(also)], unused_when_answering(settings)
    )
    if not run.is_begun and (settings.solver.weights() or settings.solver.files()):
        raise InputError(f"{name}: these settings need `smart-solver train` first; then name the folder that it makes")
    if run.provisional.exists():
        log.warning("%s was fitted while requests failed. Its `run` command fits it again.", run.folder)
    run.require_weights(settings.solver)
    require_same_members(run, settings)
    return run, settings


def members_of(settings: Settings) -> list[tuple[Run, Settings]]:
    """The other runs that the solver answers with, on its device and cache."""
    members = []
    for name in settings.solver.member_runs():
        overrides = [f"cache.dir={settings.cache.dir}"]
        run, own = open_run(name, overrides)
        show = [part for part in own.data.show if part in settings.data.show]
        if show != own.data.show:
            run, own = open_run(name, [*overrides, f"data.show={show}"])
        if own.solver.member_runs():
            raise InputError(f"{name}: it has members of its own; list those in its place")
        if (settings.device, own.device) != ("auto", "cuda"):  # A member that needs a GPU goes on needing one.
            own.device = settings.device
        members.append((run, own))
    return members


def member_ids(settings: Settings) -> list[str | None]:
    return [member.record().get("id") for member, _ in members_of(settings)]


def require_same_members(run: Run, settings: Settings) -> None:
    """What was fitted on some runs does not suit others."""
    if run.is_begun and run.record().get("members", []) != member_ids(settings):
        raise InputError(f"{run.folder}: a member is not the run that it was fitted on; train again with a new --out")


def settings_with_members(settings: Settings) -> list[Settings]:
    """These settings, and those of each run that the solver answers with."""
    return [settings, *(own for _, own in members_of(settings))]
