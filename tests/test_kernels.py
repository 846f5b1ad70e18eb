"""The CPU's own attention and linear layers give stock results."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForImageTextToText
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from smart_solver.chat.conversation import Turn
from smart_solver.chat.local import LocalChat
from smart_solver.config import Settings
from smart_solver.runtime import attention, hub, machine
from smart_solver.runtime.linear import FEW_ROWS, WeightFirstLinear
from smart_solver.runtime.machine import choose_machine
from smart_solver.runtime.pictures import open_picture


def error(found, exact):
    return float((found.float() - exact).norm() / exact.norm())


@pytest.mark.parametrize(
    ("capabilities", "kernels", "expected"),
    [
        ({"avx2": True}, "AVX2", "fp32"),
        ({"avx512_f": True}, "AVX512", "fp32"),
        ({"avx512_bf16": True}, "AVX512", "bf16"),
        ({"amx_bf16": True}, "AVX512", "bf16"),
        ({"sve_bf16": True}, "SVE256", "bf16"),
        ({"bf16": True}, "DEFAULT", "fp32"),  # Apple's: torch has no fast products for it.
    ],
)
def test_auto_is_bf16_where_the_cpu_has_it(monkeypatch, capabilities, kernels, expected):
    monkeypatch.setattr(machine.torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(machine.torch.backends.cpu, "get_cpu_capability", lambda: kernels)
    asked = ("auto", "bf16-on-gpu", "fp32", "bf16")
    found = [choose_machine(Settings(device="cpu", precision=each)).precision for each in asked]
    assert found == [expected, "fp32", "fp32", "bf16"]


@pytest.mark.parametrize("at_once", [2**21, 500])
@pytest.mark.parametrize(
    ("queries", "groups", "is_causal", "mask"),
    [(1, 2, True, None), (1, 2, True, "padding"), (96, 6, False, None), (96, 2, True, None), (96, 3, False, "added")],
)
@torch.no_grad()
def test_batched_products_err_as_little_as_the_fused_kernel(monkeypatch, at_once, queries, groups, is_causal, mask):
    monkeypatch.setattr(attention, "SCORES_AT_ONCE", at_once)
    torch.manual_seed(0)
    # Real keys share a large part, which makes the scores large and their rounding coarse.
    inputs = torch.randn(3, queries, 6, 16).transpose(1, 2) + 3, torch.randn(3, groups, 96, 16) / 3 + 3
    inputs = [each.bfloat16() for each in (*inputs, torch.randn(3, groups, 96, 16))]
    masks = {"padding": torch.arange(96) >= torch.tensor([0, 5, 90]).view(3, 1, 1, 1)}
    masks["added"] = torch.randn(3, 1, queries, 96).bfloat16()
    layer, given = SimpleNamespace(is_causal=is_causal, num_key_value_groups=6 // groups), masks.get(mask)

    exact, _ = sdpa_attention_forward(
        layer, *(each.float() for each in inputs), given.float() if mask == "added" else given, scaling=0.3
    )
    ours, fused = (each(layer, *inputs, given, scaling=0.3)[0] for each in (attention.attend, sdpa_attention_forward))

    assert not torch.equal(ours, fused)
    assert error(ours, exact) < 3 * error(fused, exact)  # Without the shift it is 15 times or more.


@pytest.mark.parametrize("family", ["qwen2.5", "qwen3"])
@torch.no_grad()
def test_a_chat_model_in_bf16_is_as_near_to_fp32_as_stock_bf16_is(models, puzzles, monkeypatch, family):
    monkeypatch.setattr(attention, "products_are_faster", lambda: True)
    name = str(models / family)
    chat = LocalChat(name, choose_machine(Settings(device="cpu", precision="bf16")), 8)
    exact, stock = (hub.load(AutoModelForImageTextToText, name, dtype=d) for d in (torch.float32, torch.bfloat16))
    pictures = [[open_picture(puzzle.picture).resize((64 + 32 * n, 96))] for n, puzzle in enumerate(puzzles[17:23])]
    text = [chat.script([Turn("Where is the ball? " * 8, 1)])[0]] * len(pictures)
    inputs = chat.processor(text=text, images=pictures, padding=True, return_tensors="pt")

    exact, stock, ours = (each(**inputs).logits[inputs.attention_mask.bool()] for each in (exact, stock, chat.model))

    assert chat.model.config.text_config._attn_implementation == attention.NAME
    assert not torch.equal(ours, stock)
    assert error(ours, exact) < 1.1 * error(stock, exact)  # Other rounding, so equal only within noise.


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(6,), (0, 6), (3, 1, 6), (2, 5, 6), (FEW_ROWS + 1, 6)])
def test_a_linear_layer_with_its_weights_first_gives_stock_outputs_and_gradients(shape, bias):
    ours, stock = WeightFirstLinear(6, 4, bias), torch.nn.Linear(6, 4, bias)
    ours.load_state_dict(stock.state_dict())
    values = torch.randn(shape, requires_grad=True)

    def results(layer):
        outputs = layer(values)
        return outputs, torch.autograd.grad(outputs.square().sum(), [values, *layer.parameters()])

    torch.testing.assert_close(results(ours), results(stock))
    assert ours(values).is_contiguous()
