"""The libraries' private parts that the package uses. Each test fails when one moves, and names its one user."""

import torch
from transformers import AutoModelForImageTextToText
from transformers.cache_utils import DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from smart_solver.chat.static_cache import join_caches
from smart_solver.runtime import hub
from smart_solver.runtime.attention import attention_of, force_attention


def test_runtime_attention_reads_and_sets_a_models_attention(models):
    decoder = hub.load(AutoModelForImageTextToText, str(models / "qwen3")).get_decoder()
    assert attention_of(decoder) == "sdpa"
    layers = []

    def attend(module, *inputs, **options):
        layers.append(module.layer_idx)
        return sdpa_attention_forward(module, *inputs, **options)

    force_attention(decoder, "counting", attend)
    decoder(input_ids=torch.tensor([[1, 2]]))
    assert layers == list(range(len(decoder.layers)))


def test_chat_decoding_has_generate_extend_the_mask_and_positions(models):
    model = hub.load(AutoModelForImageTextToText, str(models / "qwen3"))
    state = {"attention_mask": torch.tensor([[0, 1]]), "position_ids": torch.tensor([[0, 0]])}

    state = model._update_model_kwargs_for_generation({}, state)

    assert state["attention_mask"].tolist() == [[0, 1, 1]] and state["position_ids"][0, -1] == 1


def test_chat_static_cache_fills_a_layer_that_transformers_goes_on_writing():
    def tokens(*values):
        return torch.tensor(values).view(1, 1, -1, 1)

    cache = DynamicCache()
    cache.update(tokens(1.0, 2.0), tokens(1.0, 2.0), 0)

    joined = join_caches([cache], [torch.tensor([0])], [2], used=2, size=4)
    keys, _ = joined.update(tokens(3.0), tokens(3.0), 0)

    assert keys.flatten().tolist() == [1, 2, 3, 0]


def test_runtime_hub_finds_the_switch_for_repacking_4bit_weights():
    hub.import_bitsandbytes()
    from bitsandbytes.nn import Linear4bit

    assert hasattr(Linear4bit(8, 8), "support_avx512bf16_for_cpu")
