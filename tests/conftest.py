"""Tiny random models, built once with no download, and the real puzzles if they are at hand."""

import gc
import json
import os
import platform
import tarfile
from pathlib import Path

# So that `precision=auto` is fp32 on every CPU, here and in the processes that tests start. bf16 is asked for by name.
os.environ["ATEN_CPU_CAPABILITY"] = "avx2" if platform.machine() in ("x86_64", "AMD64") else "default"

import pytest
import torch
import transformers
from hypothesis import settings as hypothesis_settings
from PIL import Image
from typer.testing import CliRunner

from smart_solver.cli import app
from smart_solver.config import ENGINE_VARIABLE
from smart_solver.data.practice.folder import write_practice
from smart_solver.data.sources import read_puzzles
from smart_solver.presets import resolve_settings
from smart_solver.runs import Run
from smart_solver.runtime.picture_index import index_pictures
from smart_solver.solvers.runner import Runner
from tests import random_models
from tests.mock_server import mock  # noqa: F401
from tests.sizes import TINY

hypothesis_settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")
# A GPU's TF32 convolutions would hide differences below 1e-3.
torch.backends.cudnn.allow_tf32 = False

TEXTS = [
    "Which box holds the ball? In which box is the ball? Where is the ball?",
    "Which small shape is like the large one? Which small shape matches the large shape?",
    "How many centimetres long is the ribbon? What is the ribbon's length in centimetres?",
    "less than at most least times divided by square root of pi to the power about",
]
QWEN_TEXT = TINY.chat_text
QWEN_VISION = {name: size for name, size in TINY.chat_vision.items() if name != "fullatt_block_indexes"}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder, fp32 = tmp_path_factory.mktemp("models"), torch.float32
    torch.manual_seed(0)
    random_models.save_instructblip(folder / "instructblip", TEXTS, TINY.vit, TINY.qformer, TINY.t5, TINY.queries, fp32)
    random_models.save_sam(folder / "sam", TINY.sam, fp32)
    torch.manual_seed(0)  # Again, so that the chat tests do not depend on the sizes above.
    old, new = TINY.chat_vision, QWEN_VISION | {"deepstack_visual_indexes": [0]}
    random_models.save_qwen(folder / "qwen2.5", TEXTS, "Qwen2_5_VL", old, QWEN_TEXT, fp32)
    random_models.save_qwen(folder / "qwen3", TEXTS, "Qwen3VL", new, QWEN_TEXT | {"head_dim": 8}, fp32)

    whole = transformers.InstructBlipForConditionalGeneration.from_pretrained(folder / "instructblip")
    whole.language_model.save_pretrained(folder / "t5")
    random_models.t5_tokenizer(TEXTS).save_pretrained(folder / "t5")
    dino = transformers.Dinov2Config(hidden_size=32, num_hidden_layers=2, num_attention_heads=4, image_size=56)
    transformers.Dinov2Model(dino).save_pretrained(folder / "vit")
    transformers.BitImageProcessor().save_pretrained(folder / "vit")
    gc.freeze()  # Every freed model sets off a collection, which would walk all of torch and transformers.
    return folder


@pytest.fixture(scope="session")
def chat_models(models):
    """With a model of Qwen3.5's class, whose first layer has linear attention."""
    linear = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    linear |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
    torch.manual_seed(0)
    random_models.save_qwen(models / "qwen3.5", TEXTS, "Qwen3_5", QWEN_VISION, QWEN_TEXT | linear, torch.float32)
    return models


@pytest.fixture(scope="session")
def practice(tmp_path_factory):
    """Twenty puzzles for the key model and twenty for the value model."""
    folder = tmp_path_factory.mktemp("practice")
    write_practice(folder, instances=20, seed=0, roots=[201, 202])
    return folder


@pytest.fixture(scope="session")
def puzzles(practice):
    return read_puzzles(practice)


@pytest.fixture(scope="session")
def tiny_sizes(models, practice):
    """Overrides that shrink the `paper` preset."""
    return [
        *(f"data.path={practice}", "data.scheme=instance", "precision=fp32", "device=cpu", "devices=1"),
        *(f"captions.model={models}/qwen2.5", "captions.picture_size=56"),
        *("captions.pairs_tokens=4", "captions.caption_tokens=6"),
        *(f"sam.model={models}/sam", "sam.picture_size=128", "sam.grid=2"),
        *(f"solver.instructblip={models}/instructblip", "solver.value_tokens=4"),
        *("train.epochs=1", "train.batch_size=4", "train.global_batch_size=4"),
    ]


@pytest.fixture(scope="session")
def assembled(models):
    """More overrides, for a model that is assembled from parts."""
    parts = [f"vit={models}/vit", f"t5={models}/t5", "picture_size=56", "qformer_width=32"]
    return ["solver.instructblip=null", *(f"solver.parts.{part}" for part in parts)]


@pytest.fixture
def tiny(tiny_sizes, tmp_path):
    """The same, with a cache of the test's own."""
    return [*tiny_sizes, f"cache.dir={tmp_path}/cache"]


@pytest.fixture
def open_solver(tiny, assembled, puzzles, tmp_path):
    """Makes the tiny paper's solver for some puzzles, with no feature computed and no model loaded."""

    def build(*overrides, puzzles=puzzles):
        parts = assembled if "solver.instructblip=null" in overrides else []
        settings, _ = resolve_settings("paper", [*tiny, *parts, *overrides])
        solver = Runner(Run(tmp_path / "run"), settings).solver
        solver.features.use(index_pictures(puzzles, settings.cache.dir), puzzles)
        return solver

    return build


@pytest.fixture
def perceive(open_solver, puzzles):
    return lambda *overrides, puzzles=puzzles: open_solver(*overrides, puzzles=puzzles).features


@pytest.fixture
def routed(open_solver, puzzles):
    """Makes that solver ready to answer, with untrained models."""

    def build(*overrides, puzzles=puzzles):
        solver = open_solver("captions.enabled=false", *overrides, puzzles=puzzles)
        solver.features.fill()
        solver.use(solver.build())
        return solver

    return build


@pytest.fixture(scope="session")
def cli():
    def invoke(*arguments, code=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return invoke


@pytest.fixture(scope="session")
def settings(tiny_sizes, tmp_path_factory):
    return ["paper", *tiny_sizes, f"cache.dir={tmp_path_factory.mktemp('cache')}", "shuffle_control=true"]


@pytest.fixture(scope="session")
def trained(cli, settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "tiny"
    cli("run", *settings, "--out", folder)
    return folder


@pytest.fixture
def challenge(tmp_path):
    (tmp_path / "test-images").mkdir()
    items = []
    for number, colour in enumerate(("red", "white", "blue")):
        Image.new("RGB", (60, 40), colour).save(tmp_path / "test-images" / f"{number}.png")
        options = dict(zip("ABCDE", "12345", strict=True))
        items.append({"Id": str(number), "Question": "How many?", "Image": f"{number}.png", "Answer": "A"} | options)
    (tmp_path / "VLAR-test.json").write_text(json.dumps({"VLAR": items}))
    return tmp_path / "VLAR-test.json"


@pytest.fixture(scope="session")
def real_data():
    if folder := os.environ.get("SMART_SOLVER_TEST_DATA"):
        return Path(folder).resolve()
    if os.environ.get("CI"):
        pytest.fail("CI must set SMART_SOLVER_TEST_DATA")
    pytest.skip("SMART_SOLVER_TEST_DATA names no folder of real puzzles")


@pytest.fixture(scope="session")
def vllm_env():
    home = os.environ.get(ENGINE_VARIABLE)
    if not (home and Path(home, "bin", "vllm").expanduser().exists()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{ENGINE_VARIABLE} names no environment with vLLM")
    return Path(home).expanduser()


@pytest.fixture(scope="session")
def all_rows(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    with tarfile.open(real_data / "smart101-rows.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "smart101-rows"
