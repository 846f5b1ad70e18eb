"""A run with its base models inside it, for a machine with no network."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from smart_solver.changes import copy_settings
from smart_solver.config import CacheSettings, ChatSettings, Settings, model_settings, served_chats
from smart_solver.errors import InputError
from smart_solver.presets import flatten
from smart_solver.runs import BUNDLED, Run, members_of, open_run, settings_with_members
from smart_solver.runtime import hub
from smart_solver.runtime.files import atomic_folder, require_new_folder
from smart_solver.solvers.provenance import require_same_base
from smart_solver.unused import refuse

OPTIONAL_MODELS = ("solver.parts.vit", "solver.parts.t5", "solver.vision", "solver.entailment_model", "solver.teacher")
"""An export bundles these only if it answers with them. Otherwise one may still name a local folder."""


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
