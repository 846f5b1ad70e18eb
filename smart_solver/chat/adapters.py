"""LoRA adapters of chat models, as PEFT's folders: loading one, and merging it into its model."""

import json
import logging
import re
import shutil
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from smart_solver.config import ChatSettings, Settings
from smart_solver.errors import InputError
from smart_solver.runtime import hub
from smart_solver.runtime.cache import digest
from smart_solver.runtime.files import atomic_folder, read_text, unfinished_folder, user_path, write_atomically
from smart_solver.runtime.memory import free_memory

log = logging.getLogger(__name__)

FILES = ("adapter_config.json", "adapter_model.safetensors")
WEIGHT_SUFFIXES = (".bin", ".pt", ".pth", ".safetensors")
KNOWN_FILES = ("adapter_model.", "training_args", "optimizer", "scheduler", "scaler", "rng_state", "pytorch_model_fsdp")
"""The starts of the names of an adapter's own weights, and of a trainer's state."""
MERGED = "merged.json"
"""Marks a merged model, whose processor is used as it is."""


def load_processor(model: str, adapter: str | None = None) -> Any:
    """The model's processor, with whichever parts the adapter brings, unchanged, since it was trained on those."""
    from transformers import AutoProcessor

    try:
        processor = hub.load(AutoProcessor, model)
    except InputError:
        if not (adapter and any(adapter_folder(adapter).glob("*processor_config.json"))):
            raise
        processor = hub.load(AutoProcessor, str(adapter_folder(adapter)))  # The model was saved without one.
    if hasattr(processor, "image_processor"):
        vars(processor.image_processor).update(_one_tile(model, processor.image_processor))
        if adapter:
            processor = _with_own_parts(processor, adapter_folder(adapter))
    if not (hasattr(processor, "image_processor") and processor.chat_template):
        raise InputError(f"{model}: not a vision-language chat model (it lacks a picture processor or chat template)")
    return processor


def _with_own_parts(base: Any, folder: Path) -> Any:
    from transformers import AutoImageProcessor, AutoTokenizer

    try:
        own, _ = base.get_processor_dict(folder)
    except (OSError, ValueError) as error:
        raise InputError(f"{folder}: its processor's files are damaged ({error})") from error
    parts = {name: getattr(base, name) for name in base.get_attributes()}
    template = own.get("chat_template")
    if "image_processor" in own or (folder / "preprocessor_config.json").exists():
        parts["image_processor"] = hub.load(AutoImageProcessor, str(folder))
    if any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        parts["tokenizer"] = hub.load(AutoTokenizer, str(folder))
    if not template and (folder / "tokenizer_config.json").exists():
        # Older tokenizers carry a template for text alone, which the processor's own replaces.
        template = json.loads(read_text(folder / "tokenizer_config.json")).get("chat_template")
        template = template if template != base.tokenizer.chat_template else None
    arguments = base.to_dict() | own | {"chat_template": template or base.chat_template}
    return base.from_args_and_dict(list(parts.values()), arguments)


def adapter_folder(adapter: str) -> Path:
    """It is downloaded if it is a hub id. Raises InputError unless PEFT's two files hold all of its weights."""
    folder = hub.model_folder(adapter)
    for name in FILES:
        if not (folder / name).is_file():
            raise InputError(f"{adapter}: not a PEFT adapter, since it has no {name}")
    for path in sorted(folder.iterdir()):
        if path.suffix in WEIGHT_SUFFIXES and not path.name.startswith((".", *KNOWN_FILES)):
            raise InputError(
                f"{adapter}: the weights in {path.name} are no part of a PEFT adapter, and would be left out. "
                "Merge the model with the tool that trained it, and name that as the model."
            )
    return folder


def load_adapter(model: Any, adapter: str) -> Any:
    """Puts the adapter's layers into `model`, and returns the PeftModel around it.

    PEFT would only warn of another model's adapter, and answer without its weights. This refuses.
    """
    hub.import_bitsandbytes()
    from peft import LoraConfig, PeftConfig, PeftModel

    folder = adapter_folder(adapter)
    try:
        config = PeftConfig.from_pretrained(str(folder))
        if not isinstance(config, LoraConfig):
            raise InputError(f"{adapter}: not a LoRA adapter")
        config.inference_mode = True
        renamed = _follow_renamed_layers(model, config, folder)
        with warnings.catch_warnings(action="ignore"):
            tuned = PeftModel(model, config)
            report = tuned.load_adapter(str(folder), "default", torch_device="cpu", key_mapping=renamed)
    except (KeyError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"{adapter}: damaged, or not an adapter of this model ({reason})") from error
    if odd := [*report.missing_keys, *report.unexpected_keys]:
        raise InputError(f"{adapter}: not an adapter of this model; {len(odd)} weights differ, such as {odd[0]}")
    return tuned.eval()


def _follow_renamed_layers(model: Any, config: Any, folder: Path) -> dict[str, str]:
    """PEFT's `key_mapping` for layers that transformers has renamed since. `config` then targets their new names."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    with safe_open(folder / FILES[1], "numpy") as file:
        keys = [key.removeprefix("base_model.model.") for key in list(file.keys())]
    rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    layers = dict(model.named_modules())
    new = {key: key if key.partition(".lora_")[0] in layers else rename_source_key(key, rules, [])[0] for key in keys}
    moved = {old.partition(".lora_")[0]: now.partition(".lora_")[0] for old, now in new.items() if ".lora_" in old}
    if all(old == now for old, now in new.items()):
        return {}
    config.target_modules = set(moved.values())
    config.layers_to_transform = config.exclude_modules = None
    for patterns in (config.rank_pattern, config.alpha_pattern):
        for pattern, value in list(patterns.items()):
            patterns |= {now: value for old, now in moved.items() if re.fullmatch(rf"(.*\.)?({pattern})", old)}
    return {f"^{re.escape(old)}$": now for old, now in new.items()}


def save_merged(chat: ChatSettings, precision: str, folder: Path) -> None:
    """Saves the model with its adapter added to its weights: in fp32 if asked, or else in its published type."""
    from transformers import AutoModelForImageTextToText

    assert chat.adapter
    with atomic_folder(folder) as temporary:
        log.info("Merging %s into %s.", chat.adapter, chat.model)
        processor = load_processor(chat.model, chat.adapter)
        dtype = "float32" if precision == "fp32" else "auto"
        model = hub.load_weights(AutoModelForImageTextToText, chat.model, dtype=dtype)
        _merged(model, chat.adapter).save_pretrained(temporary)
        processor.save_pretrained(temporary)
        (temporary / MERGED).write_text('{"format": 1}\n')
        for path, inside in hub.model_files(chat.model).items():
            if inside.match("LICENSE*"):
                shutil.copyfile(path, temporary / inside.name)
        make_readable(temporary)
    del model
    free_memory()


def _merged(model: Any, adapter: str) -> Any:
    """An output head that is tied to the embeddings stays so only if the adapter leaves the two equal."""
    from torch import nn

    head = model.get_output_embeddings()
    was_tied = head.weight is model.get_input_embeddings().weight
    tuned = load_adapter(model, adapter)
    if not was_tied:
        return tuned.merge_and_unload()
    head.weight = nn.Parameter(head.weight.detach().clone())
    model = tuned.merge_and_unload()
    head = model.get_output_embeddings()
    embeddings = model.get_input_embeddings().weight
    is_tied = head.weight.equal(embeddings)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
    if is_tied:
        head.weight = embeddings
    return model


def merged_in_cache(chat: ChatSettings, settings: Settings) -> str:
    """The merged model's folder, made on first use. Every engine serves that, whichever layers it can adapt."""
    cache_dir = settings.cache.dir
    adapter = hub.pin(chat.adapter or "")
    hashes = [hub.fingerprint(name, cache_dir) for name in (chat.model, adapter)]
    recipe = [*hashes, settings.precision == "fp32", "a tied head is parted"]
    folder = user_path(cache_dir).resolve() / "merged" / digest(str(recipe).encode()).hex()[:20]
    if not folder.exists():
        forget_orphans(cache_dir)
        write_atomically(folder.with_suffix(".adapter"), str(adapter_folder(adapter)))
        with suppress(FileExistsError):  # Each node of a job starts an engine, and the first to come merges.
            save_merged(chat, settings.precision, folder)
    return str(folder)


def forget_orphans(cache_dir: str) -> None:
    """Removes the merged models whose adapter is gone, as a rehearsal's is. Each is as large as its base model."""
    for note in (user_path(cache_dir) / "merged").glob("*.adapter"):
        if not Path(read_text(note)).exists():
            for folder in (note.with_suffix(""), unfinished_folder(note.with_suffix(""))):
                shutil.rmtree(folder, ignore_errors=True)
            note.unlink(missing_ok=True)


def make_readable(folder: Path) -> None:
    """safetensors makes its files private, and a container or a colleague is another user."""
    for path in folder.glob("*.safetensors"):
        path.chmod(folder.stat().st_mode & 0o666)


def one_tile_options(model: str) -> dict[str, bool]:
    """What `load_processor` changes in the model's picture processor, for an engine to do the same."""
    from transformers import AutoImageProcessor

    return _one_tile(model, hub.load(AutoImageProcessor, model))


def _one_tile(model: str, image_processor: Any) -> dict[str, bool]:
    """SmolVLM would enlarge each picture to 2,048 pixels and encode it as 17 tiles."""
    if (user_path(model) / MERGED).is_file() or not getattr(image_processor, "do_image_splitting", False):
        return {}
    return {"do_image_splitting": False} | ({"do_resize": False} if hasattr(image_processor, "max_image_size") else {})
