"""A stock T5, set up for speed and memory. Its results are the stock ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from smart_solver.errors import InputError
from smart_solver.runtime import hub
from smart_solver.runtime.attention import attention_of

ATTENTION = "t5_shared_mask"
SHORT = 256
"""On a CPU in bf16, plain products train faster than the fused kernel. They keep every score, so longer ones do not."""


def t5_config(name: str) -> Any:
    config = hub.load(AutoConfig, name)
    if config.model_type != "t5":
        raise InputError(f"{name}: this is a {config.model_type} model, not a T5")
    fuse_activation(config)
    return config


def fuse_activation(config: Any) -> None:
    """The same formula, in one kernel rather than eight."""
    if config.dense_act_fn == "gelu_new":
        config.dense_act_fn = "gelu_pytorch_tanh"


def share_attention_mask(t5: Any) -> None:
    """Stock T5 builds the same mask [batch, heads, tokens, tokens] in every layer, and training keeps each copy.

    For Flan-T5-XL on 16 prompts of 512 tokens, the copies take 7 GiB.
    """
    AttentionInterface.register(ATTENTION, _attend)
    AttentionMaskInterface.register(ATTENTION, _whole_mask)
    for stack in (t5.get_encoder(), t5.get_decoder()):
        stack.set_attn_implementation(ATTENTION)
    t5.get_encoder().register_forward_pre_hook(_add_bias_to_mask, with_kwargs=True)


@contextmanager
def compiled_blocks(t5: Any) -> Iterator[None]:
    """For training steps. Two graphs serve every length: the encoder's blocks share one, and the decoder's another.

    A stack's first block, which also makes the position bias, is not worth a graph of its own.
    """
    blocks = [block for stack in (t5.get_encoder(), t5.get_decoder()) for block in stack.block[1:]]
    for block in blocks:
        block.forward = partial(_run_block, block.forward, torch.compile(block.forward, dynamic=True))
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


def recompute_activations(t5: Any) -> None:
    """Gradient checkpointing. The reentrant kind would give LoRA no gradients behind frozen inputs, and breaks DDP."""
    t5.activation_checkpointing_enable({"use_reentrant": False})


def _run_block(plain: Callable[..., Any], compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (compiled if torch.is_grad_enabled() else plain)(*args, **kwargs)


def _add_bias_to_mask(encoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Makes the encoder's `attention_mask` [batch, tokens] into [batch, heads, tokens, tokens], with the bias in it."""
    mask = kwargs.get("attention_mask")
    if attention_of(encoder) != ATTENTION or mask is None or mask.ndim != 2:
        return
    length = mask.shape[1]
    device = mask.device.type
    bias = encoder.block[0].layer[0].SelfAttention.compute_bias(length, length)
    bias = bias.to(torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else bias.dtype)
    kwargs["attention_mask"] = torch.where(mask[:, None, None].bool(), bias.contiguous(), torch.finfo(bias.dtype).min)


def _whole_mask(**sizes: Any) -> Any:
    """Leaving out a mask that hides nothing would wait for the card to say so, and need another compiled graph."""
    sizes.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    return sdpa_mask(**sizes)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Any:
    """`query`, `key` and `value` are [batch, heads, tokens, width]."""
    has_bias = mask is not None and not module.is_decoder and mask.is_floating_point()
    if has_bias or (module.is_decoder and not module.is_causal):  # Cross-attention's bias is all zeros.
        del options["position_bias"]
    trains_on_cpu = query.is_cpu and query.requires_grad and query.dtype == torch.bfloat16
    if trains_on_cpu and mask is not None and key.shape[2] <= SHORT:
        scores = query @ key.mT + options.get("position_bias", 0)
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, torch.finfo(query.dtype).min)
        weights = functional.dropout(scores.softmax(-1), options.get("dropout", 0.0))
        return (weights @ value).transpose(1, 2).contiguous(), None
    return sdpa_attention_forward(module, query, key, value, mask, **options)
