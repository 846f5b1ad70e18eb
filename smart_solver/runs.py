"""A run's folder. No other code knows what is in it."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from smart_solver.config import Settings
from smart_solver.errors import InputError
from smart_solver.files import read_text, require_writable, write_whole
from smart_solver.picture_index import PictureKeys
from smart_solver.presets import flatten, load_settings, to_yaml
from smart_solver.puzzle import Expert, Puzzle

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
LIBRARIES = ("smart-solver", "torch", "transformers", "peft", "lightning", "pillow")
PLACEMENT = (
    "device",
    "cache.",
    "captions.batch_size",
    "captions.server.",
    "sam.batch_size",
    "solver.batch_size",
    "train.save_every",
)
"""Settings for where and how fast the work is done. They may change when a run goes on."""
ANSWERING = (
    "precision",
    "captions.",
    "solver.routing",
    "solver.calibrate_router",
    "solver.value_",
    "solver.generate_values",
    "solver.prompt_tokens",
)
"""Settings that may also change when a trained run answers."""


class Run:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        self.predictions = self.folder / "predictions.jsonl"
        self.submission = self.folder / "submission.json"
        self.score = self.folder / "score.json"
        self.control = self.folder / "shuffle-control.json"
        self.logs = self.folder / "logs"
        self._record = self.folder / "run.json"
        self._settings = self.folder / "settings.yaml"

    def check_free(self) -> None:
        """Refuses a folder that holds something other than a run."""
        require_writable(self._record)
        if not self._record.exists() and any(not path.name.startswith(".") for path in self.folder.glob("*")):
            raise InputError(f"{self.folder}: holds files but no run; choose an empty or new folder with --out")

    def begin(self, settings: Settings, data: str) -> None:
        """Starts the run, or goes on with it. Trained weights bind it to their settings and data."""
        self.check_free()
        if any(self.folder.glob("*.safetensors")):
            free = (*PLACEMENT, "data.path", "shuffle_control")
            saved = self.settings()
            differences = _differences(saved, settings, free)
            if bool(saved.captions.server.url) != bool(settings.captions.server.url):
                differences.append("one takes its captions from a server, and the other does not")
            if self._read_record().get("data") != data:
                differences.append("the puzzles or their pictures differ")
            if differences:
                raise InputError(f"{self.folder} holds another run; choose a new folder with --out", *differences)
        else:
            record = {"format": FORMAT, "data": data, "versions": {name: version(name) for name in LIBRARIES}}
            write_whole(self._record, json.dumps(record, indent=2) + "\n")
        write_whole(self._settings, to_yaml(settings))

    def settings(self, overrides: Sequence[str] = ()) -> Settings:
        self._read_record()
        settings = load_settings(self._settings, overrides)
        if fixed := _differences(load_settings(self._settings), settings, PLACEMENT + ANSWERING):
            raise InputError(f"{self.folder}: these settings were fixed when it was trained", *fixed)
        return settings

    def weights(self, expert: Expert, finished: bool = True) -> Path:
        return self.folder / (f"{expert}.safetensors" if finished else f"{expert}.partial.safetensors")

    def require_weights(self, experts: Iterable[Expert]) -> None:
        if missing := [expert for expert in experts if not self.weights(expert).is_file()]:
            raise InputError(f"{self.folder}: it has no trained {missing[0]} model; `smart-solver train` makes one")

    def save_weights(self, expert: Expert, tensors: Mapping[str, "Tensor"], finished: bool) -> None:
        from safetensors.torch import save

        if finished:  # Results of earlier weights would pass for these weights'.
            for stale in (self.predictions, self.submission, self.score, self.control):
                stale.unlink(missing_ok=True)
        write_whole(self.weights(expert, finished), save({name: t.detach().cpu() for name, t in tensors.items()}))
        if finished:
            self.weights(expert, finished=False).unlink(missing_ok=True)

    def load_weights(self, expert: Expert) -> dict[str, "Tensor"]:
        from safetensors.torch import load_file

        try:
            return load_file(self.weights(expert))
        except SafetensorError as error:
            raise InputError(f"{self.weights(expert)}: damaged ({error}); delete it and train again") from error

    def _read_record(self) -> dict[str, Any]:
        if not self._record.is_file():
            raise InputError(f"{self.folder}: not a run's folder; `smart-solver train` makes one")
        try:
            record = dict(json.loads(read_text(self._record)))
        except (TypeError, ValueError) as error:
            raise InputError(f"{self._record}: damaged ({error})") from error
        if record.get("format") != FORMAT:
            raise InputError(f"{self._record}: format {record.get('format')} needs a later smart-solver")
        return record


def data_fingerprint(splits: Iterable[Sequence[Puzzle]], keys: PictureKeys) -> str:
    """Stays the same when the data moves, and changes when anything that a model or a score reads does."""
    running = hashlib.sha256()
    for position, puzzles in enumerate(splits):
        for p in puzzles:
            picture = keys.get(p.picture, b"").hex() if p.picture else ""
            facts = [position, p.source, p.id, p.context, p.question, p.options, p.answer, p.skill, picture]
            running.update(json.dumps(facts).encode())
    return running.hexdigest()


def _differences(saved: Settings, asked: Settings, free: tuple[str, ...]) -> list[str]:
    before = flatten(saved)
    return [
        f"{name} is {before[name]} there, and {value} here"
        for name, value in flatten(asked).items()
        if value != before[name] and not name.startswith(free)
    ]
