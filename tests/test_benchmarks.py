"""The benchmarks run, and their rivals do the same work. No speed is asserted."""

import json
import re
import sys
from dataclasses import replace

import pytest
import torch

from benchmarks import finetuning, paper_size, text_training
from benchmarks.__main__ import STAGES
from benchmarks.bench import Bench, Sizes
from benchmarks.timing import count_flops
from smart_solver.presets import load_settings
from tests.checks import python
from tests.test_finetune import tiny_job

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")


@pytest.fixture
def bench(tiny, puzzles, tmp_path):
    sizes = Sizes(alone=2, plain_batch=3, captions=3, sam=2, answers=8, training=8, validation=4, repeats=1)
    return Bench(load_settings("paper", tiny), sizes, puzzles[14:26], tmp_path)


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("captions", "2 of 2 have our tokens.*3 of 3 have our tokens. A step of [23] rows takes"),
        ("sam", r"differ by \d\.\de-0[4-9]"),
        ("answering", "smart-solver, warm"),
        ("ranking", r"differ by at most \d\.\de-0[6-9]"),
    ],
)
def test_a_stage_runs(bench, capsys, stage, expected):
    STAGES[stage](bench)
    assert re.search(expected, capsys.readouterr().out)


def test_both_rivals_train_to_the_same_loss(bench, capsys):
    """With one batch an epoch and no dropout, they differ only in the order of a batch's rows."""
    bench.settings.train = replace(
        bench.settings.train, dropout=False, epochs=4, batch_size=8, global_batch_size=8, rate=3e-3, lora_rate=3e-3
    )
    STAGES["training"](bench)
    stock, ours, untrained = map(
        float, re.search(r"stock (\S+); ours (\S+); untrained (\S+)\.", capsys.readouterr().out).groups()
    )
    assert ours == pytest.approx(stock, abs=0.01)
    assert abs(untrained - ours) > 0.05


def test_fine_tuning_runs_both_rivals(chat_models, practice, tmp_path, capsys):
    finetuning.main(practice, tiny_job(chat_models, practice, tmp_path), puzzles=2)
    rows = [line.split(" | ")[:2] for line in capsys.readouterr().out.splitlines()]
    assert ["| Stock PEFT from pixels", "2"] in rows and ["| smart-solver", "2"] in rows


@pytest.mark.hub
def test_training_on_text_runs_both_rivals(real_data, capsys):
    text_training.main(real_data / "smart101-sample", puzzles=4)
    rows = [line.split(" | ")[:2] for line in capsys.readouterr().out.splitlines()]
    assert ["| Stock transformers", "4"] in rows and ["| smart-solver", "4"] in rows


@pytest.mark.integration
def test_the_challenge_runs(bench, capsys):
    paper_size.challenge(bench, count=3)
    assert re.search(r"and reasoning +3", capsys.readouterr().out)


@pytest.mark.integration
def test_the_gpu_check_passes_at_tiny_sizes_and_goes_on_past_a_failing_part(tmp_path):
    def check(*parts):
        done = python(
            "-m", "benchmarks.gpu_check", *parts, "--tiny", "--work", tmp_path, "--out", tmp_path / "out.json"
        )
        return done, json.loads((tmp_path / "out.json").read_text())

    done, figures = check("challenge", "paper", "enigma", "reasoner", "finetune")  # The first has no run to export.
    assert (done.returncode, [part["passed"] for part in figures.values()]) == (1, [False, *[True] * 4]), done.stderr
    assert figures["paper"]["rehearsal"]["seconds"] > 0
    done, figures = check("challenge")
    assert (done.returncode, figures["challenge"]["in_full"], len(figures)) == (0, 6, 5), done.stderr


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_arithmetic_is_counted(mode):
    layer, heads = torch.nn.Linear(8, 4), torch.ones(1, 2, 5, 8)
    with mode():
        assert count_flops(lambda: layer(heads)) == 2 * 10 * 8 * 4
        assert (
            count_flops(lambda: torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)) == 4 * 2 * 25 * 8
        )
