import re
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from smart_solver.config import SOLVERS, Settings, solver_settings
from smart_solver.errors import InputError
from smart_solver.presets import flatten, load_settings, to_yaml


def test_the_paper_preset_has_the_papers_figures():
    paper = load_settings("paper")
    train, lora = paper.train, paper.solver.lora
    assert (train.epochs, train.batch_size, train.rate, train.lora_rate, paper.precision) == (2, 16, 1e-5, 1e-6, "bf16")
    assert (lora.rank, lora.alpha, lora.targets, paper.solver.value_rule) == (16, 32, ["q", "v"], "nearest")
    assert paper.solver.instructblip == "Salesforce/instructblip-flan-t5-xl"


def test_a_file_builds_on_a_preset_and_overrides_come_last(tmp_path):
    (tmp_path / "mine.yaml").write_text("preset: paper\nseed: 3\ntrain:\n  epochs: 5\n")
    settings = load_settings(tmp_path / "mine.yaml", ["seed=4"])
    assert (settings.seed, settings.train.epochs, settings.train.rate) == (4, 5, 1e-5)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("train.epoch=3", "did you mean train.epochs"),
        ("train.epochs=many", "train.epochs"),
        ("train.epochs=0", "at least 1"),
        ("train.rate=.nan", "train.rate"),
        ("solver.routing=random", "solver.routing"),
        ("precision=fp16", "overflows"),
        ("solver.lora.targets=[q,query]", "T5's layers"),
        ("epochs", "key=value"),
        ("captions.server.url=http://me:secret@127.0.0.1/v1", "SMART_SOLVER_API_KEY"),
    ],
)
def test_a_wrong_setting_is_named(override, cause):
    with pytest.raises(InputError, match=cause) as raised:
        load_settings("small", [override])
    assert "secret" not in str(raised.value)


@given(st.text("a\\${}: \n'#é", max_size=12))
@example("costs ${price}")
@example("1e5")
def test_saved_settings_read_back_whatever_a_prompt_holds(tmp_path_factory, prompt):
    settings, path = Settings(), tmp_path_factory.getbasetemp() / "settings.yaml"
    settings.captions.caption_prompt = prompt
    path.write_text(to_yaml(settings), encoding="utf-8")
    assert load_settings(path) == settings


@pytest.mark.parametrize("value", ["${oc.env:HOME}", "a \\\\${ oc.env:HOME}", "${${captions.model}:HOME}"])
def test_someone_elses_file_cannot_read_the_environment(tmp_path, value):
    (tmp_path / "theirs.yaml").write_text(f"captions:\n  model: oc.env\n  caption_prompt: '{value}'\n")
    with pytest.raises(InputError, match="is not read"):
        load_settings(tmp_path / "theirs.yaml")


def test_the_docs_list_exactly_the_settings():
    page = (Path(__file__).parents[1] / "docs" / "settings.md").read_text(encoding="utf-8")
    page = re.sub(r"(?m)^\| `\*(\S+) \|", r"| `captions\1 |\n| `solver\1 |", page)
    assert set(re.findall(r"^\| `([a-z_.0-9]+)` \|", page, re.MULTILINE)) == {
        name for kind in SOLVERS for name in flatten(Settings(solver=solver_settings(kind)))
    }


@pytest.mark.parametrize("path", ["Set #1/a.csv", "2024_01", "1.10", "a: b", "${x}"])
def test_text_is_taken_as_typed(path):
    assert load_settings("small", [f"data.path={path}"]).data.path == path


@pytest.mark.parametrize("content", ["42", "", "- a"])
def test_a_file_that_holds_no_settings_is_refused(tmp_path, content):
    (tmp_path / "mine.yaml").write_text(content)
    with pytest.raises(InputError, match="expected `name: value` lines"):
        load_settings(tmp_path / "mine.yaml")
