"""LoRA adapters of chat models, as PEFT's folders: loading one, and merging it into its model."""

import logging
import shutil
import warnings
from pathlib import Path
from typing import Any

from filelock import FileLock
from safetensors import SafetensorError

from smart_solver.config import ChatSettings
from smart_solver.errors import InputError
from smart_solver.runtime import hub
from smart_solver.runtime.cache import digest
from smart_solver.runtime.files import atomic_folder, user_path
from smart_solver.runtime.memory import free_memory

log = logging.getLogger(__name__)

FILES = ("adapter_config.json", "adapter_model.safetensors")


def load_processor(model: str, adapter: str | None = None) -> Any:
    """The adapter's processor if it comes with one, since it was trained on what that makes; or else the model's."""
    from transformers import AutoProcessor

    has_own = adapter and any(adapter_folder(adapter).glob("*processor_config.json"))
    processor = hub.load(AutoProcessor, name := adapter if adapter and has_own else model)
    if not hasattr(processor, "image_processor") or not processor.chat_template:
        raise InputError(f"{name}: not a vision-language chat model (it lacks a picture processor or chat template)")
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


def save_merged(chat: ChatSettings, folder: Path) -> None:
    """Saves the model with its adapter added to its weights, in the type that the model was published in."""
    from transformers import AutoModelForImageTextToText

    assert chat.adapter
    log.info("Merging %s into %s.", chat.adapter, chat.model)
    processor = load_processor(chat.model, chat.adapter)
    model = hub.load_weights(AutoModelForImageTextToText, chat.model, dtype="auto")
    with atomic_folder(folder) as temporary:
        load_adapter(model, chat.adapter).merge_and_unload().save_pretrained(temporary)
        processor.save_pretrained(temporary)
        for path, inside in hub.model_files(chat.model).items():
            if inside.match("LICENSE*"):
                shutil.copyfile(path, temporary / inside.name)
        make_readable(temporary)
    del model
    free_memory()


def merged_in_cache(chat: ChatSettings, cache_dir: str) -> str:
    """The merged model's folder, made on first use. Every engine serves that, whichever layers it can adapt."""
    both = [hub.fingerprint(name, cache_dir) for name in (chat.model, chat.adapter or "")]
    folder = user_path(cache_dir).resolve() / "merged" / digest(" ".join(both).encode()).hex()[:20]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):  # Each node of a job starts an engine.
            if not folder.exists():
                save_merged(chat, folder)
    return str(folder)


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
