"""The sizes of the random models: the papers' own, and tiny ones for the tests."""

from dataclasses import dataclass
from typing import Any

import torch

Config = dict[str, Any]


@dataclass(frozen=True)
class ModelSizes:
    """What one leaves out is transformers' default, which is the full size for InstructBLIP's ViT, Qwen3.5 and DETR."""

    vit: Config
    qformer: Config
    t5: Config
    queries: int
    sam: Config
    chat_vision: Config
    chat_text: Config
    reasoner_vision: Config
    reasoner_text: Config
    enigma_t5: Config
    detr: Config
    resnet: Config
    dtype: torch.dtype


FULL = ModelSizes(
    vit={},
    qformer={"vocab_size": 30523},
    t5={"d_model": 2048, "d_kv": 64, "d_ff": 5120, "num_layers": 24, "num_heads": 32, "vocab_size": 32128},
    queries=32,
    sam={
        "hidden_size": 1280,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "mlp_dim": 5120,
        "global_attn_indexes": [7, 15, 23, 31],
    },
    chat_vision={"hidden_size": 1280, "intermediate_size": 3420, "depth": 32, "num_heads": 16, "out_hidden_size": 3584},
    chat_text={
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    },
    reasoner_vision={"out_hidden_size": 4096},
    reasoner_text={"vocab_size": 248320},
    enigma_t5={"d_model": 1024, "d_kv": 64, "d_ff": 2816, "num_layers": 24, "num_heads": 16, "vocab_size": 32128},
    detr={},
    resnet={},
    dtype=torch.bfloat16,
)
"""InstructBLIP with Flan-T5-XL, SAM ViT-H and Qwen2.5-VL-7B; Qwen3.5-9B; Flan-T5-large and DETR with ResNet-50."""

_LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
TINY = ModelSizes(
    vit=_LAYERS | {"image_size": 56, "patch_size": 14},
    qformer=_LAYERS | {"initializer_range": 0.2},
    t5=_T5,
    queries=4,
    sam={
        "hidden_size": 32,
        "mlp_dim": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "output_channels": 16,
        "image_size": 128,
        "window_size": 3,
        "global_attn_indexes": [1],
    },
    chat_vision={
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_heads": 2,
        "out_hidden_size": 32,
        "initializer_range": 0.2,
        "fullatt_block_indexes": [1],
    },
    chat_text=_LAYERS
    | {
        "num_key_value_heads": 2,
        "vocab_size": 400,
        "initializer_range": 0.3,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
    },
    reasoner_vision={"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 32},
    reasoner_text=_LAYERS
    | {
        "vocab_size": 400,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "layer_types": ["linear_attention", "full_attention"],
    },
    enigma_t5=_T5,
    detr={
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 32,
        "decoder_ffn_dim": 32,
        "num_queries": 4,
    },
    resnet={"embedding_size": 8, "hidden_sizes": [8, 8, 8, 8], "depths": [1, 1, 1, 1]},
    dtype=torch.float32,
)
