"""A KV cache that grows a block at a time. transformers' own copies all of itself for every token."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

BLOCK = 32


class BlockLayer(DynamicLayer):
    """`keys` and `values` are [batch, heads, whole blocks of tokens, width]. The attention mask hides the spare ones.

    Attention is given them whole, since a matrix product in bf16 would copy a slice.
    """

    def __init__(self, filled: DynamicLayer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        vars(self).update(vars(filled))
        self._length = filled.get_seq_length()

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        assert self.keys is not None and self.values is not None
        start, new = self._length, key_states.shape[2]
        if lacking := self.get_mask_sizes(new)[0] - self.keys.shape[2]:
            self.keys, self.values = _longer(self.keys, lacking), _longer(self.values, lacking)
        self._length += new
        self.keys[:, :, start : self._length], self.values[:, :, start : self._length] = key_states, value_states
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return -(-(self._length + query_length) // BLOCK) * BLOCK, 0

    def get_seq_length(self) -> int:
        return self._length


def grow_in_blocks(state: dict[str, Any], prompt: Tensor) -> None:
    """Changes `generate`'s state once it holds the `prompt` [batch, tokens]. Sliding and recurrent layers stay."""
    if state.get("attention_mask") is None:  # With none, transformers would let a query see the spare tokens.
        state["attention_mask"] = prompt.new_ones(len(prompt), prompt.shape[1] + 1)
    for cache in (value for value in state.values() if isinstance(value, Cache)):
        for at, layer in enumerate(cache.layers):
            if type(layer) is DynamicLayer and layer.is_initialized:
                cache.layers[at] = BlockLayer(layer)


def _longer(states: Tensor, tokens: int) -> Tensor:
    return torch.cat([states, states.new_zeros(*states.shape[:2], tokens, states.shape[3])], dim=2)
