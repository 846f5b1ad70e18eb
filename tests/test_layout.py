"""An engine's layout on cards that this machine lacks, and what is checked before it starts."""

import copy
import itertools
import json
import os
import shutil
import subprocess
import sys
from dataclasses import astuple
from pathlib import Path

import pytest
import transformers

from smart_solver import pipeline
from smart_solver.chat.engines import arguments
from smart_solver.chat.layout import WORKING_BYTES, Cards, Layout, plan_layout, size_of
from smart_solver.config import ENGINE_VARIABLE
from smart_solver.errors import InputError
from smart_solver.presets import load_settings
from smart_solver.runtime import hub, machine
from tests.sizes import FULL

CARDS = {40: 40_536 * 2**20, 80: 81_559 * 2**20, 141: 143_771 * 2**20}
"""As nvidia-smi shows an A100, an H100 and an H200."""
QWEN_27B = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64, "num_attention_heads": 24}
QWEN_27B |= {"linear_num_value_heads": 48, "max_position_embeddings": 262_144}


@pytest.fixture(scope="module")
def configs():
    """Of each preset's chat model. The Qwen3.5 models keep their state in fp32, which is the most that it takes."""
    captioner = transformers.Qwen2_5_VLConfig(vision_config=FULL.chat_vision, text_config=FULL.chat_text)
    hybrid = {"max_position_embeddings": 262_144, "mamba_ssm_dtype": "float32"}
    small, large = (transformers.Qwen3_5Config(text_config=hybrid | sizes) for sizes in ({}, QWEN_27B))
    return {"paper": captioner, "reasoner": small, "finetune": small, "reasoner-vllm": large, "reasoner-tools": large}


@pytest.fixture(scope="module")
def presets(configs):
    """Each with its chat model's settings and size."""
    found = {}
    for name, config in configs.items():
        section = "captions" if name == "paper" else "solver"
        found[name] = getattr(load_settings(name, [f"{section}.server.engine=vllm"]), section), size_of(config)
    assert [round(found[name][1].weights / 1e9) for name in ("reasoner", "reasoner-vllm")] == [19, 55]
    return found


@pytest.mark.parametrize("gigabytes", CARDS)
@pytest.mark.parametrize("preset", ["paper", "reasoner", "finetune", "reasoner-vllm", "reasoner-tools"])
def test_every_preset_on_one_to_eight_cards(presets, preset, gigabytes):
    chat, size = presets[preset]
    parallel = 2 if gigabytes == 40 and size.weights > 40e9 else 1
    for count in range(1, 9):
        cards = Cards(count, CARDS[gigabytes])
        if count < parallel:
            with pytest.raises(InputError, match="does not fit"):
                plan_layout(chat, size, cards)
            continue
        layout = plan_layout(chat, size, cards)
        assert (layout.tensor_parallel, layout.copies) == (parallel, count // parallel)
        assert layout.context > getattr(chat, "max_tokens", 448) + 1000
        free = parallel * 0.92 * cards.memory - size.weights
        assert free > layout.sequences * size.each_sequence + layout.context * size.each_token
        assert layout.sequences >= (128 if preset == "paper" else 4)


@pytest.mark.integration
def test_vllm_takes_every_layout_and_its_cache_holds_the_sequences(vllm_env, configs, presets, chat_models, tmp_path):
    """The models are their full-size configs beside a tiny one's processor."""
    table, lines = [], []
    for name, (chat, size) in presets.items():
        tiny = chat_models / ("qwen2.5" if name == "paper" else "qwen3.5")
        folder = shutil.copytree(tiny, tmp_path / name)
        own = transformers.AutoConfig.from_pretrained(tiny)
        config = copy.deepcopy(configs[name])
        config.update({"architectures": own.architectures, "dtype": "bfloat16"})
        config.save_pretrained(folder)
        for count, memory in itertools.product(range(1, 9), CARDS.values()):
            if count * memory > size.weights:
                layout = plan_layout(chat, size, Cards(count, memory))
                table.append((layout, size, 0.92 * memory - size.weights / layout.tensor_parallel - WORKING_BYTES))
                lines.append(arguments(chat, "auto", str(folder), 8000, layout))
    lines.append(arguments(presets["paper"][0], "auto", str(tmp_path / "paper"), 8000, Layout(8, 1, 1, 1000)))

    command = [vllm_env / "bin" / "python", "-I", Path(__file__).with_name("vllm_config.py")]
    on_cpu = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1"}  # So that it counts no cards.
    done = subprocess.run(command, input=json.dumps(lines), env=on_cpu, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    *taken, refused = json.loads(done.stdout.partition("\nfound:")[2].splitlines()[0])
    assert len(taken) == 118 and "must be divisible" in refused["error"]
    for (layout, size, free), found in zip(table, taken, strict=True):
        assert found.get("layout") == list(astuple(layout)[:4]), found
        assert free > layout.sequences * found["each_sequence"] + layout.context * found["each_token"]
        for name in ("each_token", "each_sequence"):
            assert layout.tensor_parallel * found[name] == pytest.approx(getattr(size, name), rel=0.05)


def test_what_the_settings_name_holds_unless_it_cannot_work(presets):
    size, cards = presets["paper"][1], Cards(8, CARDS[80])

    def plan(*overrides):
        given = [f"captions.server.{each}" for each in ("engine=vllm", *overrides)]
        return plan_layout(load_settings("paper", given).captions, size, cards)

    layout = plan("tensor_parallel=4", "concurrency=30", "context=2000")
    assert (layout.tensor_parallel, layout.copies, layout.sequences, layout.context) == (4, 2, 15, 2000)
    with pytest.raises(InputError, match=r"allow only \[1, 2, 4\]"):
        plan("tensor_parallel=8")
    with pytest.raises(InputError, match="reads at most"):
        plan("context=9999999")


@pytest.mark.parametrize("command", [pipeline.run, pipeline.rehearse])
@pytest.mark.parametrize(
    ("found", "driver", "cause"),
    [
        (None, None, "pip install vllm"),
        ({"memory": []}, None, "no NVIDIA driver"),
        ({"memory": []}, (12, 8), "built for CUDA 13.0, and the driver runs only up to CUDA 12.8"),
        ({"has_headers": False}, (13, 0), "python3-dev"),
        ({"memory": [2**30]}, (13, 0), "does not fit"),
    ],
)
def test_the_machine_is_checked_first(models, practice, tmp_path, monkeypatch, command, found, driver, cause):
    (programs := tmp_path / "env" / "bin").mkdir(parents=True)
    if found is not None:
        told = {"cuda": "13.0", "memory": [CARDS[80]], "has_cpu_kernels": False, "has_headers": True} | found
        for name in ("vllm", "python", "gcc"):
            (programs / name).write_text(f"#!{sys.executable}\nprint({json.dumps(told)!r})")
            (programs / name).chmod(0o755)
    monkeypatch.setenv(ENGINE_VARIABLE, str(tmp_path / "env"))
    monkeypatch.setenv("CC", str(programs / "gcc"))
    monkeypatch.setattr(machine, "driver_version", lambda: driver)
    monkeypatch.delattr(hub, "model_files")
    job = [f"solver.model={models}/qwen3", "solver.server.engine=vllm", f"cache.dir={tmp_path}/cache"]
    with pytest.raises(InputError, match=cause):
        command(
            load_settings("reasoner-small", [*job, f"data.path={practice}", "data.scheme=instance"]), tmp_path / "run"
        )
