"""Gradient checkpointing, with or without dropout."""

from typing import Any

from torch import nn
from transformers.models.t5.modeling_t5 import T5Block


def recompute_activations(t5: Any) -> None:
    """The reentrant kind would give LoRA no gradients behind frozen inputs, and breaks DDP."""
    # transformers renamed it within the supported versions.
    enable = getattr(t5, "activation_checkpointing_enable", None) or t5.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def set_training(model: nn.Module, dropout: bool) -> None:
    """Only a block in training mode is recomputed, so each is put in it, apart from the dropout layers inside."""
    model.train(dropout)
    for layer in model.modules():
        if isinstance(layer, T5Block):
            layer.training = True
