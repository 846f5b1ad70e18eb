"""Two attentions that transformers' `sdpa` lacks. Both give its results."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from smart_solver.runtime.attention import force_attention, replace_sdpa

GROUPED = "grouped_queries"
PACKED = "flash_of_torch"
"""A vision tower hands its windows over together only if the name holds `flash`."""


def use_grouped_queries(model: Any) -> None:
    """For a compiled step, in which `sdpa` would repeat the KV cache for every head."""
    replace_sdpa(model.get_decoder(), GROUPED, _attend_grouped)


def use_packed_windows(tower: Any) -> None:
    """Under `sdpa`, Qwen's tower calls attention once for each window: 450 times a picture."""
    force_attention(tower, PACKED, _attend_packed)


def packing_tower(model: Any) -> Any:
    """The vision tower, if it is of Qwen's kind and on a card that torch's flash attention serves. Otherwise None."""
    has_kernel = torch.cuda.get_device_capability(model.device) >= (8, 0)
    return getattr(model.base_model, "visual", None) if has_kernel and model.dtype == torch.bfloat16 else None


def _attend_grouped(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    """`query` is [batch, heads, queries, width], and `key` and `value` are [batch, groups, keys, width]."""
    batch, heads, queries, width = query.shape
    if queries > 1 or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    query = query.reshape(batch, key.shape[1], -1, width)
    output = functional.scaled_dot_product_attention(query, key, value, attention_mask, scale=options.get("scaling"))
    return output.reshape(batch, 1, heads, -1), None


def _attend_packed(module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
    """Each is [1, heads, patches of all the pictures, width]."""
    starts = options["cu_seq_lens_q"].int()
    longest = options["max_length_q"]
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    return varlen_attn(query, key, value, starts, starts, longest, longest, scale=options["scaling"]), None
