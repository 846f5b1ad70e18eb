"""Finding and loading pretrained models. A model is a folder, a hub id, or `id@revision`."""

from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

from smart_solver.cache import Store, digest
from smart_solver.config import Settings
from smart_solver.errors import InputError
from smart_solver.picture_index import file_digest, file_stamp


def pin(model: str) -> str:
    """A name that means the same model tomorrow and from any folder: an absolute path, or `id@commit`.

    A model already downloaded keeps its commit, or an edit to its card on the hub would orphan days of captions.
    """
    if (folder := Path(model).expanduser()).is_dir():
        return str(folder.resolve())
    name, _, revision = model.partition("@")
    try:
        known = try_to_load_from_cache(name, "config.json", revision=revision or None)
        config = known if isinstance(known, str) else hf_hub_download(name, "config.json", revision=revision or None)
    except (EntryNotFoundError, HfHubHTTPError, HFValidationError, OSError) as error:
        raise InputError(f"{model}: not a folder, and the hub did not serve it ({_reason(error)})") from error
    return f"{name}@{Path(config).parent.name}"


def pin_models(settings: Settings) -> None:
    """Pins, in place, each model that the settings use."""
    solver, captions, sam = settings.solver, settings.captions, settings.sam
    if solver.instructblip:
        solver.instructblip = pin(solver.instructblip)
    else:
        solver.parts.vit, solver.parts.t5 = pin(solver.parts.vit), pin(solver.parts.t5)
    if captions.enabled and not captions.server.url:
        captions.model = pin(captions.model)
    if sam.enabled:
        sam.model = pin(sam.model)


def fingerprint(model: str, cache_dir: str | Path) -> str:
    """What stands for the model in a cache's recipe: its commit, or a hash of its folder's files."""
    pinned = pin(model)
    if not Path(pinned).is_dir():
        return pinned
    files = sorted(path for path in Path(pinned).iterdir() if path.is_file())
    stamps = [file_stamp(path) for path in files]
    known = Store(cache_dir, "model-files", {})
    with known.writer() as add:
        add({stamp: file_digest(path) for path, stamp in zip(files, stamps, strict=True) if stamp not in known})
    return digest(b"".join(known.read(stamps))).hex()


def load(loader: Any, model: str, **options: Any) -> Any:
    """`loader.from_pretrained`, which never runs a repository's own code."""
    pinned = pin(model)
    name, _, revision = (pinned, "", "") if Path(pinned).is_dir() else pinned.partition("@")
    try:
        return loader.from_pretrained(name, revision=revision or "main", trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise InputError(f"{model}: {loader.__name__} cannot load it ({_reason(error)})") from error


def load_weights(loader: Any, model: str, **options: Any) -> Any:
    """`load` for a network. Where transformers would fill missing weights with noise, this refuses."""
    network, report = load(loader, model, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{model}: lacks {len(missing)} weights of a {type(network).__name__}, such as {missing[0]}")
    return network


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
