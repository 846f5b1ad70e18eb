"""Giving a model of transformers' another attention, and one for bf16 on a CPU with AVX-512 but no AMX."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "batched_products"
SCORES_AT_ONCE = 2**21
"""Two heads of a picture of 1,024 patches. Their scores stay in the processor's cache."""
MANY_QUERIES, KEY_STRIDE = 64, 8


def attention_of(network: Any) -> str:
    """Its name, for which transformers has no public getter."""
    return str(network.config._attn_implementation)


def replace_sdpa(network: Any, name: str, attend: Callable[..., Any]) -> None:
    """Leaves a network alone if it has another attention, or cannot take one from outside."""
    if attention_of(network) == "sdpa" and network.is_backend_compatible():
        AttentionInterface.register(name, attend)
        AttentionMaskInterface.register(name, sdpa_mask)
        network.set_attn_implementation(name)


def force_attention(network: Any, name: str, attend: Callable[..., Any]) -> None:
    """For a name that holds `flash`, for which the public setter would look for the flash-attn package."""
    AttentionInterface.register(name, attend)
    network.config._attn_implementation = name


def products_are_faster() -> bool:
    """Than torch's fused kernel."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") and not capabilities.get("amx_bf16"))


def use_batched_products(network: Any) -> None:
    """Gives a network on the CPU `attend`, if that is the faster here and in its precision."""
    if network.dtype == torch.bfloat16 and products_are_faster():
        replace_sdpa(network, NAME, attend)


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    """In place of transformers' `sdpa`. `query` is [batch, heads, queries, width].

    `key` and `value` are [batch, groups, keys, width], and the result is [batch, queries, heads, width].
    """
    is_plain = (
        query.is_cpu
        and not options.get("dropout")
        and all(options.get(name) is None for name in ("position_bias", "softcap"))
    )
    # Training keeps the fused kernel, which does not hold every layer's scores for the backward pass.
    if not is_plain or torch.is_grad_enabled() or not query.dtype == key.dtype == value.dtype == torch.bfloat16:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    (batch, heads, queries, width) = query.shape
    (groups, keys) = key.shape[1:3]
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    mask = attention_mask
    if mask is None and is_causal and queries > 1:
        mask = query.new_ones(queries, keys, dtype=torch.bool).tril()
    if mask is not None:
        mask = torch.where(mask, 0, torch.finfo(query.dtype).min / 2) if mask.dtype == torch.bool else mask
        mask = mask.to(query.dtype).expand(batch, heads, queries, keys).reshape(batch * groups, -1, keys)
    # The heads that share a key are folded into the queries' axis, so the KV cache is never repeated.
    query, key, value = (each.reshape(batch * groups, -1, each.shape[-1]).contiguous() for each in (query, key, value))
    output = value.new_empty(*query.shape[:2], value.shape[-1])
    scale = options.get("scaling") or width**-0.5
    step = max(1, SCORES_AT_ONCE // (query.shape[1] * keys))
    for at in (slice(start, start + step) for start in range(0, len(query), step)):
        scores = _scores(query[at], key[at], scale)
        torch.bmm((scores if mask is None else scores.add_(mask[at])).softmax(-1), value[at], out=output[at])
    return output.view(batch, heads, queries, -1).transpose(1, 2).contiguous(), None


def _scores(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """[groups, queries, keys], less about each query's highest score.

    A softmax ignores that shift. The product adds it before rounding to bf16, so the scores that matter keep their
    digits, as they do in the fused kernel.
    """
    some = key[:, ::KEY_STRIDE].contiguous() if query.shape[1] >= MANY_QUERIES else key
    return torch.baddbmm(-scale * (query @ some.mT).amax(-1, keepdim=True), query, key.mT, alpha=scale)
