"""How an engine lays a model out on a machine's cards. It follows from the model's config, without its weights."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from smart_solver.config import ChatSettings
from smart_solver.errors import InputError
from smart_solver.runtime import hub
from smart_solver.runtime.disk import size_text

USUAL_MEMORY = 0.9
"""The part of a card that is planned with. vLLM takes 0.92 by default."""
WORKING_BYTES = 4 * 2**30
"""Of each card, for activations, the vision tower's outputs and CUDA graphs."""
USUAL_FILL = 1 / 4
"""Sequences are counted at this part of the context. When they grow longer, the engine lets some wait."""
MOST_SEQUENCES, CPU_SEQUENCES = 256, 16


class Cards(NamedTuple):
    """`memory` is the smallest one's, in bytes. An engine for a CPU has a `number` of 0."""

    number: int
    memory: int = 0


@dataclass(frozen=True)
class ModelSize:
    """In bytes: its `weights`, the cache of `each_token`, and the state that linear attention keeps `each_sequence`."""

    weights: int
    each_token: int
    each_sequence: int
    heads: list[int]
    """The counts of heads that tensor parallelism must divide."""
    kv_heads: int
    longest_context: int

    def splits_over(self, cards: int) -> bool:
        """Key and value heads are shared out, or else repeated."""
        shares_kv = self.kv_heads % cards == 0 or cards % self.kv_heads == 0
        return shares_kv and all(count % cards == 0 for count in self.heads)


@dataclass(frozen=True)
class Layout:
    """Each of the `copies` takes `tensor_parallel` cards, and runs up to `sequences` of up to `context` tokens."""

    tensor_parallel: int
    copies: int
    sequences: int
    context: int
    dtype: str | None = None
    """None leaves it to the engine."""

    def __str__(self) -> str:
        return (
            f"{self.copies} × {self.tensor_parallel} device(s), "
            f"each copy with {self.sequences} sequences of up to {self.context:,} tokens"
        )


def plan_layout(chat: ChatSettings, size: ModelSize, cards: Cards) -> Layout:
    """The smallest tensor parallelism that fits, with copies on the other cards. What the settings name holds."""
    server = chat.server
    name = f"{chat.section}.server"
    context = server.context or min(chat.tokens_needed(), size.longest_context)
    if context > size.longest_context:
        raise InputError(f"{name}.context={context}: {chat.model} reads at most {size.longest_context} tokens")
    if not cards.number:
        return Layout(server.tensor_parallel or 1, 1, server.concurrency or CPU_SEQUENCES, context)

    def room(parallel: int) -> float:
        """The bytes that one copy has left for its cache."""
        return parallel * (cards.memory * (server.memory or USUAL_MEMORY) - WORKING_BYTES) - size.weights

    def cache_bytes(parallel: int, tokens: float) -> float:
        return size.each_sequence + tokens * size.each_token * max(1, parallel // size.kv_heads)

    possible = [count for count in range(1, cards.number + 1) if size.splits_over(count)]
    if server.tensor_parallel and server.tensor_parallel not in possible:
        raise InputError(f"{name}.tensor_parallel: on {cards.number} card(s), this model's heads allow only {possible}")
    fitting = (count for count in possible if room(count) >= cache_bytes(count, context))
    parallel = server.tensor_parallel or next(fitting, None)
    if not parallel:
        raise InputError(
            f"{chat.model} does not fit on {cards.number} card(s) of {size_text(cards.memory)}: its weights take "
            f"{size_text(size.weights)}, and a context of {context:,} tokens {size_text(cache_bytes(1, context))}.",
            f"Choose a smaller or quantized model, or lower {name}.context. {name}.tensor_parallel=N tries anyway.",
        )
    copies = cards.number // parallel
    sequences = min(MOST_SEQUENCES, int(room(parallel) / cache_bytes(parallel, USUAL_FILL * context)))
    if server.concurrency:
        sequences = min(math.ceil(server.concurrency / copies), int(room(parallel) / cache_bytes(parallel, 1024)))
    return Layout(parallel, copies, max(1, sequences), context)


@cache
def model_size(model: str, is_fp32: bool) -> ModelSize:
    """Of a pinned model. Only its config is read."""
    from transformers import AutoConfig

    return size_of(hub.load(AutoConfig, model), is_fp32)


def size_of(config: Any, is_fp32: bool = False) -> ModelSize:
    import torch
    from transformers import AutoModelForImageTextToText

    with torch.device("meta"):
        parameters = AutoModelForImageTextToText.from_config(config).num_parameters()
    width = 4 if is_fp32 else 2
    text = config.get_text_config()
    quantization = getattr(config, "quantization_config", None)
    weight_width = 1.1 * quantization.get("bits", 8) / 8 if quantization else width  # Some layers stay whole.
    heads = text.num_attention_heads
    kv_heads = getattr(text, "num_key_value_heads", None) or heads
    head_size = getattr(text, "head_dim", None) or text.hidden_size // heads
    linear_layers = list(getattr(text, "layer_types", None) or ()).count("linear_attention")
    state = 0
    counts = [heads, getattr(getattr(config, "vision_config", None), "num_heads", None) or heads]
    if linear_layers:  # Its state is kept in fp32.
        state = 4 * linear_layers * text.linear_num_value_heads * text.linear_key_head_dim * text.linear_value_head_dim
        counts += [text.linear_num_key_heads, text.linear_num_value_heads]
    return ModelSize(
        weights=int(parameters * weight_width),
        each_token=2 * width * (text.num_hidden_layers - linear_layers) * kv_heads * head_size,
        each_sequence=state,
        heads=counts,
        kv_heads=kv_heads,
        longest_context=text.max_position_embeddings,
    )
