"""Finding and loading pretrained models. A model is a folder, a hub id, or `id@revision`."""

import json
import logging
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

from smart_solver.config import Quantize, Settings, model_settings
from smart_solver.errors import InputError
from smart_solver.runtime.cache import Store, digest
from smart_solver.runtime.files import user_path, write_atomically
from smart_solver.runtime.picture_index import file_digest, file_stamp
from smart_solver.runtime.prefetch import prefetch_map
from smart_solver.runtime.timing import LOADING, timed

if TYPE_CHECKING:
    from smart_solver.runtime.machine import Machine

NEEDED = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "README.md", "LICENSE*", "*.npy", "non_lora*"]
LOADED = re.compile(
    r".*\.(safetensors|pth|model|jinja|index\.json)|pytorch_model.*|.*config\.json"
    r"|(tokenizer|vocab|merges|special_tokens_map|added_tokens|chat_template)\.\w+",
    re.IGNORECASE,
)
"""The names of the files that a loader reads."""
CONFIGS = ("config.json", "adapter_config.json")


def pin(model: str) -> str:
    """A name that means the same model tomorrow and from any folder: an absolute path, or `id@commit`.

    A model already downloaded keeps its commit, or an edit to its card on the hub would orphan days of captions.
    """
    if (path := user_path(model)).is_dir() or (is_pth(model) and path.is_file()):
        return str(path.resolve())
    if is_pth(model):
        raise InputError(f"{model}: no such file")
    name, _, revision = model.partition("@")
    known = (huggingface_hub.try_to_load_from_cache(name, config, revision=revision or None) for config in CONFIGS)
    try:
        config = next((path for path in known if isinstance(path, str)), None) or _download_config(name, revision)
    except (EntryNotFoundError, HfHubHTTPError, HFValidationError, OSError) as error:
        raise InputError(f"{model}: not a folder, and the hub did not serve it ({_reason(error)})") from error
    return f"{name}@{Path(config).parent.name}"


def _download_config(name: str, revision: str) -> str:
    with suppress(EntryNotFoundError):
        return huggingface_hub.hf_hub_download(name, CONFIGS[0], revision=revision or None)
    return huggingface_hub.hf_hub_download(name, CONFIGS[1], revision=revision or None)


def is_pth(model: str) -> bool:
    """Meta publishes SAM as single files."""
    return model.lower().endswith(".pth")


def pin_models(settings: Settings) -> None:
    """Pins, in place, each model that the settings use."""
    for model in model_settings(settings).values():
        model.set(pin(model.get()))


def fingerprint(model: str, cache_dir: str | Path) -> str:
    """What stands for the model in a cache's recipe: its commit, or a hash of its files."""
    place = Path(pinned := pin(model))
    if not place.is_absolute():
        return pinned
    return files_hash(_top_files(place), cache_dir, _noted_hashes(place))


def weights_hash(model: str, cache_dir: str | Path) -> str:
    """Like `fingerprint`, but notes and results in a folder leave it the same, and a commit needs no hub."""
    pinned = model if re.fullmatch(r"[\w./-]+@[0-9a-f]{40}", model) else pin(model)
    if not (place := Path(pinned)).is_absolute():
        return pinned
    files = [path for path in _top_files(place) if LOADED.fullmatch(path.name) and path.name[0] != "."]
    return files_hash(files, cache_dir, _noted_hashes(place))


def files_hash(files: Sequence[Path], cache_dir: str | Path, noted: Mapping[str, str]) -> str:
    """Of their content. A file is read only if its path, size or modification time is new to the cache."""
    stamps, known = {path: file_stamp(path) for path in files}, Store(cache_dir, "model-files", {})
    new = [path for path in files if stamps[path] not in known]

    def hashed(path: Path) -> bytes:
        return bytes.fromhex(noted.get(_label(path), "")) or file_digest(path)

    with known.writer() as add:
        add(dict(zip(map(stamps.__getitem__, new), prefetch_map(hashed, new), strict=True)))
    return digest(b"".join(known.read(list(stamps.values())))).hex()


def note_hashes(model: Path) -> None:
    """Beside an exported model, so that a submission does not spend its minutes on hashing tens of gigabytes."""
    files = _top_files(model)
    hashes = {_label(path): found.hex() for path, found in zip(files, prefetch_map(file_digest, files), strict=True)}
    write_atomically(_notes(model), json.dumps(hashes, indent=2))


def _noted_hashes(model: Path) -> dict[str, str]:
    try:
        return dict(json.loads(_notes(model).read_bytes()))
    except (OSError, ValueError):
        return {}


def _notes(model: Path) -> Path:
    return model.with_name(f"{model.name}.hashes.json")


def _label(file: Path) -> str:
    """To the second, which is what a container image keeps. A file that was changed has another, and is hashed."""
    return f"{file.name} {file.stat().st_size} {int(file.stat().st_mtime)}"


def _top_files(model: Path) -> list[Path]:
    return sorted(path for path in model.iterdir() if path.is_file()) if model.is_dir() else [model]


def model_files(model: str) -> dict[Path, Path]:
    """The files that loading needs, each with its place inside the model. Those of a hub model are downloaded."""
    place = Path(pinned := pin(model))
    if place.is_file():
        return {place: Path()}
    if not place.is_dir():
        name, _, revision = pinned.partition("@")
        snapshot_download = huggingface_hub.snapshot_download
        try:
            place = Path(snapshot_download(name, revision=revision, allow_patterns=NEEDED, ignore_patterns="onnx/*"))
            if not any(place.glob("*.safetensors")):
                snapshot_download(name, revision=revision, allow_patterns="pytorch_model*.bin")
        except (EntryNotFoundError, HfHubHTTPError, OSError) as error:
            raise InputError(f"{model}: the hub did not serve it ({_reason(error)})") from error
    needed = NEEDED if any(place.glob("*.safetensors")) else [*NEEDED, "pytorch_model*.bin"]
    files = {path: path.relative_to(place) for pattern in needed for path in place.rglob(pattern)}
    return {path: inside for path, inside in files.items() if not inside.parts[0].startswith((".", "onnx"))}


def model_folder(model: str) -> Path:
    """Where the model's files are. Those of a hub model are downloaded."""
    if (place := Path(pin(model))).is_absolute():
        return place
    return next(path.parent for path, inside in model_files(model).items() if len(inside.parts) == 1)


def import_bitsandbytes() -> None:
    """Call it before anything else imports the package, as peft does.

    On a CPU with AVX-512 bf16, its import would fetch a kernel's code from the hub, for a path that `load_weights`
    turns off. Without the package `kernels` it fetches nothing.
    """
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), ModuleType("kernels")
    try:
        with suppress(ImportError):  # It is needed only to quantise, and transformers then asks for it.
            import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def quantized(quantize: Quantize, machine: "Machine", spared: Sequence[str] | None = None) -> dict[str, Any]:
    """Options for `load_weights`: the type and device, with all but the `spared` linear layers in 8 or 4 bits."""
    options: dict[str, Any] = {"dtype": machine.dtype, "device_map": {"": machine.device}}
    if quantize != "none":
        from transformers import BitsAndBytesConfig

        import_bitsandbytes()
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_8bit=quantize == "8bit",
            load_in_4bit=quantize == "4bit",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=machine.dtype,
            llm_int8_skip_modules=spared and list(spared),
        )
    return options


def load(loader: Any, model: str, **options: Any) -> Any:
    """`loader.from_pretrained`, which never runs a repository's own code."""
    pinned = pin(model)
    name, _, revision = (pinned, "", "") if Path(pinned).is_dir() else pinned.partition("@")
    try:
        with timed(LOADING):
            return loader.from_pretrained(name, revision=revision or "main", trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise InputError(f"{model}: {loader.__name__} cannot load it ({_reason(error)})") from error


def load_weights(loader: Any, model: str, **options: Any) -> Any:
    """`load` for a network. Where transformers would fill missing weights with noise, this refuses."""
    from smart_solver.runtime.attention import use_batched_products
    from smart_solver.runtime.memory import if_out_of_memory

    with if_out_of_memory(f"{model} does not fit; a `quantize` setting of 8bit or 4bit makes a model smaller"):
        network, report = load(loader, model, output_loading_info=True, use_kernels=False, **options)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{model}: lacks {len(missing)} weights of a {type(network).__name__}, such as {missing[0]}")
    for layer in network.modules():
        # On some CPUs bitsandbytes repacks 4-bit weights for a kernel that passes no gradient and refuses odd widths.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    if network.device.type == "cpu":
        use_batched_products(network)
    return network


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
