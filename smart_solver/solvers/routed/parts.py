"""The pieces of an InstructBLIP: loaded whole, or assembled from small pretrained models."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoTokenizer,
    InstructBlipForConditionalGeneration,
    InstructBlipProcessor,
    InstructBlipQFormerConfig,
    InstructBlipQFormerModel,
    T5ForConditionalGeneration,
)

from smart_solver.errors import InputError
from smart_solver.features.vit import VisionEncoder
from smart_solver.runtime import hub
from smart_solver.runtime.machine import Machine
from smart_solver.solvers.routed.numbers import number_tokens
from smart_solver.solvers.routed.settings import PartsSettings, RoutedSettings
from smart_solver.solvers.t5.network import fuse_activation, share_attention_mask, t5_config

T5_SPARED = ("wo", "lm_head")
"""Never quantised. The input of `wo` outgrows fp16, through which bitsandbytes would pass it."""


@dataclass
class Vision:
    """All that brings a picture to T5.

    `gain` scales the projected queries: a fresh projection's output is far smaller than T5's embeddings.
    """

    vit: VisionEncoder
    picture_size: int
    query_tokens: nn.Parameter
    qformer: Any
    language_projection: nn.Linear
    gain: float


@dataclass
class Parts:
    """`vision` is None for a model that is shown no picture. `numbers` has the tokens of each that it can write."""

    t5: Any
    vision: Vision | None
    numbers: list[list[int]] | None = None


def load_parts(config: RoutedSettings, machine: Machine) -> Parts:
    """The frozen ones are on the machine's device, in its precision."""
    if config.instructblip and config.pictures:
        parts = _load_whole(config.instructblip, config, machine)
    else:
        t5 = _load_t5(config, machine)
        parts = Parts(t5, _assemble(config.parts, t5, machine) if config.pictures else None)
    share_attention_mask(parts.t5)
    if config.head == "number":
        parts.numbers = number_tokens(tokenizers(config)[0], config.largest_number)
    return parts


def tokenizers(config: RoutedSettings) -> tuple[Any, Any]:
    """T5's and the Q-Former's."""
    _t5_config(config)  # A model of the wrong kind is named there.
    if config.instructblip:
        processor = hub.load(InstructBlipProcessor, config.instructblip)
        return processor.tokenizer, processor.qformer_tokenizer
    tokenizer = hub.load(AutoTokenizer, config.parts.t5)
    return tokenizer, tokenizer


def _t5_config(config: RoutedSettings) -> Any:
    return _whole_config(config.instructblip).text_config if config.instructblip else t5_config(config.parts.t5)


def _whole_config(name: str) -> Any:
    config = hub.load(AutoConfig, name)
    if config.model_type != "instructblip" or config.text_config.model_type != "t5":
        raise InputError(f"solver.instructblip={name}: expected an InstructBLIP whose language model is a T5")
    fuse_activation(config.text_config)
    return config


def _loading(config: RoutedSettings, machine: Machine, spared: Sequence[str]) -> dict[str, Any]:
    """A T5 that is trained itself stays in fp32, because small updates vanish in bf16."""
    options = hub.quantized(config.quantize, machine, spared)
    return options | {"dtype": torch.float32} if config.tune == "blocks" else options


def _load_whole(name: str, config: RoutedSettings, machine: Machine) -> Parts:
    options = _loading(config, machine, ["vision_model", "qformer", "language_projection", *T5_SPARED])
    whole = hub.load_weights(InstructBlipForConditionalGeneration, name, config=_whole_config(name), **options)
    vit = VisionEncoder(whole.vision_model.to(machine.dtype), hub.load(AutoImageProcessor, name))
    size = whole.config.vision_config.image_size
    vision = Vision(vit, size, whole.query_tokens, whole.qformer, whole.language_projection, gain=1.0)
    return Parts(whole.language_model, vision)


def _load_t5(config: RoutedSettings, machine: Machine) -> Any:
    """Of an InstructBLIP, only the language model's weights are read."""
    options = _loading(config, machine, T5_SPARED)
    if config.instructblip:
        options["key_mapping"] = {r"^language_model\.": ""}
    name = config.instructblip or config.parts.t5
    return hub.load_weights(T5ForConditionalGeneration, name, config=_t5_config(config), **options)


def _assemble(parts: PartsSettings, t5: Any, machine: Machine) -> Vision:
    """A pretrained ViT, with a fresh Q-Former between it and T5."""
    if not hasattr(hub.load(AutoConfig, parts.vit), "patch_size"):
        raise InputError(f"solver.parts.vit={parts.vit}: expected a plain vision transformer, such as DINOv2")
    vit = hub.load_weights(AutoModel, parts.vit, dtype=machine.dtype).to(machine.device)
    qformer = InstructBlipQFormerConfig(
        vocab_size=len(hub.load(AutoTokenizer, parts.t5)),
        hidden_size=parts.qformer_width,
        intermediate_size=4 * parts.qformer_width,
        num_hidden_layers=parts.qformer_layers,
        num_attention_heads=parts.qformer_heads,
        cross_attention_frequency=1,
        initializer_range=parts.qformer_width**-0.5,  # At BERT's 0.02 the picture barely moves the output.
        encoder_hidden_size=vit.config.hidden_size,
    )
    return Vision(
        vit=VisionEncoder(vit, hub.load(AutoImageProcessor, parts.vit)),
        picture_size=parts.picture_size,
        query_tokens=nn.Parameter(0.02 * torch.randn(1, parts.queries, parts.qformer_width)),
        qformer=InstructBlipQFormerModel(qformer),
        language_projection=nn.Linear(parts.qformer_width, t5.config.d_model),
        gain=t5.get_input_embeddings().weight.detach().float().std().item(),
    )
