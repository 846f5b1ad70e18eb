"""Finding and loading pretrained models. A model is a folder, a hub id, or `id@revision`."""

import json
import logging
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

from smart_solver.config import Quantize, Settings, model_settings
from smart_solver.errors import InputError, first_line
from smart_solver.runtime.cache import Store, digest
from smart_solver.runtime.files import user_path, write_json
from smart_solver.runtime.picture_index import file_digest, file_stamp
from smart_solver.runtime.prefetch import prefetch_map
from smart_solver.runtime.timing import LOADING, timed

if TYPE_CHECKING:
    from smart_solver.runtime.machine import Machine

NEEDED = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "README.md", "LICENSE*", "*.npy", "non_lora*"]
LOADED = (
    r"(?i)(?!\.)(.*\.(safetensors|pth|model|jinja|index\.json)|pytorch_model.*|.*config\.json"
    r"|(tokenizer|vocab|merges|special_tokens_map|added_tokens|chat_template)\.\w+)"
)
"""The names of the files that a loader reads. Notes and results in a model's folder are not among them."""
COMMIT = re.compile(r"[\w./-]+@[0-9a-f]{40}")
OLD_WEIGHTS = "pytorch_model*.bin"
HUB_ERRORS = (EntryNotFoundError, HfHubHTTPError, HFValidationError, OSError)
CONFIGS = ("config.json", "adapter_config.json")


def pin(model: str) -> str:
    """A name that means the same model tomorrow and from any folder: an absolute path, or `id@commit`.

    A model already downloaded keeps its commit, or an edit to its card on the hub would orphan days of captions.
    """
    path = user_path(model)
    if path.is_dir() or (is_pth(model) and path.is_file()):
        return str(path.resolve())
    if is_pth(model):
        raise InputError(f"{model}: no such file")
    name, _, revision = model.partition("@")
    known = (huggingface_hub.try_to_load_from_cache(name, config, revision=revision or None) for config in CONFIGS)
    try:
        config = next((path for path in known if isinstance(path, str)), None) or _download_config(name, revision)
    except HUB_ERRORS as error:
        raise InputError(f"{model}: not a folder, and the hub did not serve it ({first_line(error)})") from error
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


def fingerprint(model: str, cache_dir: str | Path, names: str = ".*") -> str:
    """What stands for the model in a cache's recipe: its commit, or a hash of its files that match `names`."""
    pinned = model if COMMIT.fullmatch(model) else pin(model)  # A commit needs no hub.
    place = Path(pinned)
    if not place.is_absolute():
        return pinned
    files = [path for path in _top_files(place) if re.fullmatch(names, path.name)]
    return files_hash(files, cache_dir, _noted_hashes(place))


def files_hash(files: Sequence[Path], cache_dir: str | Path, noted: Mapping[str, str]) -> str:
    """Of their content. A file is read only if its path, size or modification time is new to the cache."""
    known = Store(cache_dir, "model-files", {})
    stamps = {file_stamp(path): path for path in files}

    def hashed(stamp: bytes) -> tuple[bytes, bytes]:
        path = stamps[stamp]
        return stamp, bytes.fromhex(noted.get(_label(path), "")) or file_digest(path)

    with known.writer() as add:
        add(dict(prefetch_map(hashed, [stamp for stamp in stamps if stamp not in known])))
    return digest(b"".join(known.read(list(stamps)))).hex()


def note_hashes(model: Path) -> None:
    """Beside an exported model, so that a submission does not spend its minutes on hashing tens of gigabytes."""
    hashes = dict(prefetch_map(lambda path: (_label(path), file_digest(path).hex()), _top_files(model)))
    write_json(_notes(model), hashes)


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


def model_folder(model: str) -> Path:
    """Where the model's files are. Those of a hub model are downloaded."""
    pinned = pin(model)
    if Path(pinned).is_absolute():
        return Path(pinned)
    name, _, revision = pinned.partition("@")
    download = partial(huggingface_hub.snapshot_download, name, revision=revision, ignore_patterns="onnx/*")
    try:
        folder = Path(download(allow_patterns=NEEDED))
        if not any(folder.glob("*.safetensors")):
            download(allow_patterns=OLD_WEIGHTS)
    except HUB_ERRORS as error:
        raise InputError(f"{model}: the hub did not serve it ({first_line(error)})") from error
    return folder


def model_files(model: str) -> dict[Path, Path]:
    """The files that loading needs, each with its place inside the model."""
    place = model_folder(model)
    if place.is_file():
        return {place: Path()}
    needed = NEEDED if any(place.glob("*.safetensors")) else [*NEEDED, OLD_WEIGHTS]
    files = {path: path.relative_to(place) for pattern in needed for path in place.rglob(pattern)}
    return {path: inside for path, inside in files.items() if not inside.parts[0].startswith((".", "onnx"))}


def import_bitsandbytes() -> None:
    """Call it before anything else imports the package, as peft does.

    On a CPU with AVX-512 bf16, its import would fetch a kernel's code from the hub, for a path that `load_weights`
    turns off. Without the package `kernels` it fetches nothing.
    """
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = ModuleType("kernels")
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
        raise InputError(f"{model}: {loader.__name__} cannot load it ({first_line(error)})") from error


def load_weights(loader: Any, model: str, **options: Any) -> Any:
    """`load` for a network. Where transformers would fill missing weights with noise, this refuses."""
    from smart_solver.runtime.attention import use_batched_products
    from smart_solver.runtime.linear import put_weights_first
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
        put_weights_first(network)
    return network
