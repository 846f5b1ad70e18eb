"""LoRA adapters of chat models, as PEFT's folders: loading one, and merging it into its model."""

import logging
import shutil
import warnings
from pathlib import Path
from typing import Any

from filelock import FileLock
from safetensors import SafetensorError

from smart_solver.config import ChatSettings, Settings
from smart_solver.errors import InputError
from smart_solver.runtime import hub
from smart_solver.runtime.cache import digest
from smart_solver.runtime.files import atomic_folder, read_text, user_path, write_atomically
from smart_solver.runtime.memory import free_memory

log = logging.getLogger(__name__)

FILES = ("adapter_config.json", "adapter_model.safetensors")
MERGED = "merged.json"
"""Marks a merged model, whose processor is used as it is."""


def load_processor(model: str, adapter: str | None = None) -> Any:
    """The adapter's processor if it comes with one, unchanged, since it was trained on that; or else the model's."""
    from transformers import AutoProcessor

    has_own = adapter and any(adapter_folder(adapter).glob("*processor_config.json"))
    processor = hub.load(AutoProcessor, name := adapter if adapter and has_own else model)
    if not hasattr(processor, "image_processor") or not processor.chat_template:
        raise InputError(f"{name}: not a vision-language chat model (it lacks a picture processor or chat template)")
    if not (has_own or (user_path(model) / MERGED).is_file()):
        _use_one_tile(processor.image_processor)
    return processor


def adapter_folder(adapter: str) -> Path:
    """Raises InputError unless it is PEFT's, with weights that need no unpickling."""
    folder = user_path(adapter)
    if lacking := [name for name in FILES if not (folder / name).is_file()]:
        raise InputError(f"{adapter}: not a folder with a PEFT adapter, since it has no {lacking[0]}")
    return folder


def load_adapter(model: Any, adapter: str) -> Any:
    """Puts the adapter's layers into `model`, and returns the PeftModel around it.

    PEFT would only warn of another model's adapter, and answer without its weights. This refuses.
    """
    hub.import_bitsandbytes()
    from peft import LoraConfig, PeftConfig, PeftModel

    folder = str(adapter_folder(adapter))
    try:
        if not isinstance(config := PeftConfig.from_pretrained(folder), LoraConfig):
            raise InputError(f"{adapter}: not a LoRA adapter")
        config.inference_mode = True
        with warnings.catch_warnings(action="ignore"):
            tuned = PeftModel(model, config)
            report = tuned.load_adapter(folder, "default", torch_device="cpu")
    except (KeyError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"{adapter}: damaged, or not an adapter of this model ({reason})") from error
    if odd := [*report.missing_keys, *report.unexpected_keys]:
        raise InputError(f"{adapter}: not an adapter of this model; {len(odd)} weights differ, such as {odd[0]}")
    return tuned.eval()


def save_merged(chat: ChatSettings, precision: str, folder: Path) -> None:
    """Saves the model with its adapter added to its weights: in fp32 if asked, or else in its published type."""
    from transformers import AutoModelForImageTextToText

    assert chat.adapter
    log.info("Merging %s into %s.", chat.adapter, chat.model)
    processor = load_processor(chat.model, chat.adapter)
    model = hub.load_weights(
        AutoModelForImageTextToText, chat.model, dtype="float32" if precision == "fp32" else "auto"
    )
    with atomic_folder(folder) as temporary:
        load_adapter(model, chat.adapter).merge_and_unload().save_pretrained(temporary)
        processor.save_pretrained(temporary)
        (temporary / MERGED).write_text('{"format": 1}\n')
        for path, inside in hub.model_files(chat.model).items():
            if inside.match("LICENSE*"):
                shutil.copyfile(path, temporary / inside.name)
        make_readable(temporary)
    del model
    free_memory()


def merged_in_cache(chat: ChatSettings, settings: Settings) -> str:
    """The merged model's folder, made on first use. Every engine serves that, whichever layers it can adapt."""
    cache_dir, adapter = settings.cache.dir, hub.pin(chat.adapter or "")
    recipe = [*(hub.fingerprint(name, cache_dir) for name in (chat.model, adapter)), settings.precision == "fp32"]
    folder = user_path(cache_dir).resolve() / "merged" / digest(str(recipe).encode()).hex()[:20]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):  # Each node of a job starts an engine.
            if not folder.exists():
                forget_orphans(cache_dir)
                write_atomically(folder.with_suffix(".adapter"), adapter)
                save_merged(chat, settings.precision, folder)
    return str(folder)


def forget_orphans(cache_dir: str) -> None:
    """Removes the merged models whose adapter is gone, as a rehearsal's is. Each is as large as its base model."""
    for note in (user_path(cache_dir) / "merged").glob("*.adapter"):
        if not Path(read_text(note)).exists():
            shutil.rmtree(note.with_suffix(""), ignore_errors=True)
            note.unlink(missing_ok=True)


def make_readable(folder: Path) -> None:
    """safetensors makes its files private, and a container or a colleague is another user."""
    for path in folder.glob("*.safetensors"):
        path.chmod(folder.stat().st_mode & 0o666)


def _use_one_tile(image_processor: Any) -> None:
    """SmolVLM would enlarge each picture to 2,048 pixels and encode it as 17 tiles."""
    if getattr(image_processor, "do_image_splitting", False):
        image_processor.do_image_splitting = False
        if hasattr(image_processor, "max_image_size"):
            image_processor.do_resize = False
