"""What other machines and tools take: a run with its base models, an adapter, or the splits as chat messages."""

import io
import shutil
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import batched
from pathlib import Path
from typing import Any

from smart_solver.changes import copy_settings
from smart_solver.chat.conversation import Message, as_text
from smart_solver.config import CacheSettings, ChatSettings, Devices, Settings, model_settings, served_chats
from smart_solver.data.experiments import withheld
from smart_solver.errors import InputError
from smart_solver.pipeline.job import load_and_check_job, start_runner
from smart_solver.presets import flatten
from smart_solver.puzzle import Puzzle
from smart_solver.runs import BUNDLED, Run, members_of, open_run, settings_with_members
from smart_solver.runtime import hub
from smart_solver.runtime.files import atomic_folder, require_new_folder
from smart_solver.runtime.prefetch import prefetch_map
from smart_solver.runtime.progress import progress_bar
from smart_solver.solvers.provenance import require_same_base
from smart_solver.unused import refuse

OPTIONAL_MODELS = ("solver.parts.vit", "solver.parts.t5", "solver.vision", "solver.entailment_model", "solver.teacher")
"""An export bundles these only if it answers with them. Otherwise one may still name a local folder."""
SPLITS = ("train", "validation", "test")
GROUP_ROWS = 100


def export(run: str | Path, out: str | Path, overrides: Sequence[str] = (), merged: bool = False) -> Run:
    """Copies a run, with its base models, to a new folder that needs no network.

    With `merged`, the solver's adapter is added into its chat model, which is then a plain folder of transformers'.
    """
    source, settings = open_run(run, overrides, also=("data.redraw",))
    out = require_new_folder(out)
    require_same_base(source, settings)
    for own in settings_with_members(settings):
        if served := served_chats(own):
            raise InputError(
                f"an exported run can reach no server; it needs {served[0]}.server.url=null, "
                f"and {served[0]}.server.engine=null"
            )
    with atomic_folder(out) as folder:
        if merged:
            _merge(source, settings, folder)
        _export(source, settings, folder)
    return Run(out)


def export_adapter(run: str | Path, out: str | Path, overrides: Sequence[str] = ()) -> Path:
    """Copies a run's LoRA adapter, with its processor and model card, to a new folder that PEFT loads."""
    source, settings = open_run(run, overrides)
    out = require_new_folder(out)
    idle = settings.overridden - {"solver.adapter", "solver.model", "cache.dir"}
    refuse(settings, idle, dict.fromkeys(idle, "an adapter is copied as it is, without settings"))
    adapter = _with_adapter(source, settings).adapter or ""

    from smart_solver.chat.adapters import adapter_folder

    with atomic_folder(out) as folder:
        for path in filter(Path.is_file, adapter_folder(adapter).iterdir()):
            shutil.copyfile(path, folder / path.name)
        source.copy_trained_on(folder)
    return out


def _with_adapter(source: Run, settings: Settings) -> ChatSettings:
    """Changes the solver, in place, to one that names its adapter and has nothing to train."""
    chat = settings.solver = settings.solver.as_trained(source.folder)
    if not (isinstance(chat, ChatSettings) and chat.adapter):
        raise InputError(f"{source.folder}: it has no chat model with an adapter; a `finetune` preset trains one")
    return chat


def _merge(source: Run, settings: Settings, folder: Path) -> None:
    """Saves the merged model in its place inside `folder`, and points the settings at it."""
    chat = _with_adapter(source, settings)

    from smart_solver.chat.adapters import save_merged

    [role] = (role for role, setting in settings.solver.models().items() if setting.field == "model")
    place = folder / f"{BUNDLED}{role}"
    save_merged(chat, settings.precision, place)
    source.copy_trained_on(place)
    chat.model = str(place)
    chat.adapter = None


def _export(source: Run, settings: Settings, folder: Path) -> None:
    solver = settings.solver
    folder.mkdir(parents=True, exist_ok=True)
    _bundle_models(settings, folder)
    for number, (member, own) in enumerate(members_of(settings)):
        solver.member_runs()[number] = place = f"{BUNDLED}member-{number}"
        _export(member, own, folder / place)
    for model in solver.weights():
        weights = source.chosen_weights(model, solver.uses_best_weights())
        shutil.copyfile(weights, folder / weights.name)
    for name in solver.files():
        if (source.folder / name).is_dir():
            shutil.copytree(source.folder / name, folder / name)
        else:
            shutil.copyfile(source.folder / name, folder / name)
    # Paths of the machine that trained it mean nothing on the next, but a need for a GPU does.
    settings.data.path = None
    settings.data.extra = []
    settings.cache = CacheSettings()
    settings.device = "cuda" if settings.device == "cuda" else "auto"
    values = flatten(settings)
    local = tuple(name for name in OPTIONAL_MODELS if Path(values.get(name) or "").is_absolute())
    copy_settings(Settings(solver=type(solver)()), settings, local)
    source.copy_record(Run(folder))
    Run(folder).write_settings(settings)


def _bundle_models(settings: Settings, folder: Path) -> None:
    """Also points the settings at the copies."""
    for role, setting in model_settings(settings).items():
        bundled = f"{BUNDLED}{role}{'.pth' if hub.is_pth(setting.get()) else ''}"
        is_in_place = (folder / bundled).exists()  # A merged model was saved there.
        for path, inside in ({} if is_in_place else hub.model_files(setting.get())).items():
            if setting.field == "adapter" and len(inside.parts) > 1:  # Trainers leave their checkpoints in there.
                continue
            target = folder / bundled / inside
            target.parent.mkdir(parents=True, exist_ok=True)
            if setting.is_cast and settings.precision == "bf16" and path.suffix == ".safetensors":
                _copy_in_bf16(path, target)
            else:
                shutil.copyfile(path, target)
        hub.note_hashes(folder / bundled)
        setting.set(bundled)


def _copy_in_bf16(source: Path, target: Path) -> None:
    """Loading would round them so anyway, and a submission then has half as much to read."""
    from safetensors.torch import load_file, save_file

    tensors = {name: each.bfloat16() if each.is_floating_point() else each for name, each in load_file(source).items()}
    save_file(tensors, target, {"format": "pt"})
    target.chmod(target.parent.stat().st_mode & 0o666)  # safetensors makes it private, and a container has other users.


def export_messages(settings: Settings, out: str | Path, devices: Devices = "configured") -> dict[str, int]:
    """Writes what a `finetune` preset would train on, and its held-out puzzles. Returns each split's size."""
    out = require_new_folder(out)
    if not find_spec("datasets"):
        raise InputError("writing messages needs its package: pip install datasets")
    job = load_and_check_job(settings, None, devices, will_answer=False)
    with start_runner(Run(out), job.settings, devices, job.keys, *job.splits) as runner:
        solver = runner.solver
        solver.conversations([], is_training=False)  # A solver that has none says so before any caption is written.
        solver.features.fill()
        splits = {name: withheld(own, settings.data.show) for name, own in zip(SPLITS, job.splits, strict=True) if own}
        found = {name: solver.conversations(puzzles, name == "train") for name, puzzles in splits.items()}
        if runner.ranks.is_lead:
            with atomic_folder(out) as folder:
                for name, puzzles in splits.items():
                    _write_split(folder / f"{name}.parquet", puzzles, found[name])
        runner.ranks.barrier()
    return {name: len(puzzles) for name, puzzles in splits.items()}


def _write_split(path: Path, puzzles: Sequence[Puzzle], conversations: Sequence[Sequence[Message]]) -> None:
    """The schema's metadata tells `datasets` that the bytes are images."""
    import pyarrow
    from datasets import Features, Image, List, Value
    from pyarrow.parquet import ParquetWriter

    text = Value("string")
    columns = {"id": text, "source": text, "images": List(Image()), "messages": List({"role": text, "content": text})}
    schema = Features(columns).arrow_schema
    rows = prefetch_map(_row, list(zip(puzzles, conversations, strict=True)))
    with ParquetWriter(path, schema) as file, progress_bar(f"Writing {path.name}", len(puzzles), "puzzles") as bar:
        for group in batched(rows, GROUP_ROWS):
            file.write_table(pyarrow.Table.from_pylist(group, schema))
            bar.update(len(group))


def _row(each: tuple[Puzzle, Sequence[Message]]) -> dict[str, Any]:
    """A picture is as the model is shown it. TRL puts it before the text of the user's message."""
    puzzle, messages = each
    images = []
    for picture in (said.picture for said in messages if said.picture):
        png = io.BytesIO()
        picture().save(png, "PNG")
        images.append({"bytes": png.getvalue(), "path": None})
    said = [{"role": message.role, "content": as_text(message.text)} for message in messages]
    return {"id": as_text(puzzle.id), "source": as_text(puzzle.source), "images": images, "messages": said}
