"""The commands, from files in to files out, on tiny random models."""

import json
import shutil

import pytest
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

from smart_solver.cli.jobs import show_solution
from smart_solver.puzzle import Prediction
from smart_solver.runtime import hub
from tests.checks import SCRIPTS, assert_same_answers, python

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from smart_solver.cli import app; app()"


@pytest.fixture
def no_models(monkeypatch):
    monkeypatch.delattr(hub, "load_weights")


def test_a_run_holds_its_results_and_the_score_command_agrees(cli, trained, practice):
    saved = json.loads((trained / "score.json").read_text())
    for answers in ("predictions.jsonl", "submission.json"):
        scored = json.loads(cli("score", trained / answers, "--data", practice, "--scheme=instance", "--json").stdout)
        assert (scored["puzzles"], scored["unanswered"], scored["wosa"]) == (6, 0, saved["wosa"])
    assert saved["router_accuracy"] is not None


def test_a_finished_run_prints_its_results_again_without_a_model(cli, settings, trained, no_models):
    printed = cli("run", *settings, "--out", trained, "solver.batch_size=3").stdout
    assert "With pictures shuffled" in printed
    assert str(trained / "submission.json") in printed


def test_predict_repeats_the_runs_own_predictions(cli, trained, practice, tmp_path):
    cli("predict", trained, "--data", practice, "--out", tmp_path / "again.jsonl", "solver.batch_size=32")
    assert_same_answers(tmp_path / "again.jsonl", trained / "predictions.jsonl")


@pytest.mark.integration
def test_the_stages_apart_give_the_weights_of_run(cli, tiny, trained, tmp_path):
    refused = cli("train", "paper", *tiny, "--out", tmp_path / "run", code=2)
    assert f"smart-solver caption paper {' '.join(tiny)}" in refused.stderr

    for script, more in (("caption.py", []), ("train.py", ["--out", tmp_path / "run"])):
        done = python(SCRIPTS / script, "paper", *tiny, *more)
        assert "leaked" not in done.stderr
        assert done.returncode == 0, done.stderr

    for name in ("key.safetensors", "value.safetensors"):
        assert_close(load_file(tmp_path / "run" / name), load_file(trained / name), atol=1e-4, rtol=0)


def test_solve_shows_why(cli, trained, puzzles):
    printed = cli("solve", trained, puzzles[0].picture, "--question", "Which?", "--option", "x", "--option", "y").stdout
    assert all(part in printed for part in ("Caption", "because the router", "Probability", "Answer: "))


def test_a_models_words_cannot_drive_the_terminal(capsys):
    trace = {"route": "key", "rule": "rank", "caption": "[bold]\x1b[2J[/x]", "caption_cut": False}
    show_solution(Prediction(source="s", id="1", choice=0, probabilities=(1, 0), trace=trace), ["[/red]", ":smile:"])
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert all(text in printed for text in ("[bold]", "[/x]", "[/red]", ":smile:"))


@pytest.mark.integration
def test_one_model_alone_with_no_captions_or_sam(cli, tiny, assembled, challenge, tmp_path):
    switches = ["solver.routing=value", "captions.enabled=false", "sam.enabled=false", *assembled]
    cli("run", "paper", *tiny, *switches, "data.scheme=all", "--out", tmp_path / "run")
    assert [path.name for path in (tmp_path / "run").glob("*.safetensors")] == ["value.safetensors"]
    submit = ["submit", tmp_path / "run", "--data", challenge, "--out", tmp_path / "out.json", "--budget=inf"]
    assert "3 answers" in cli(*submit).stdout
    assert "no trained key model" in cli(*submit, "solver.routing=zero-shot", code=2).stderr


@pytest.mark.parametrize(
    ("override", "cause"),
    [("train.rate=0.5", "train.rate is 1e-05 there"), ("data.per_root=3", "the training puzzles differ")],
)
def test_a_trained_run_is_not_reused_with_other_settings(cli, settings, trained, override, cause):
    before = (trained / "settings.yaml").read_bytes()
    assert cause in cli("run", *settings, override, "--out", trained, code=2).stderr
    assert (trained / "settings.yaml").read_bytes() == before


def test_outputs_never_replace_the_users_files(cli, settings, trained, challenge, tmp_path, no_models):
    before = challenge.read_bytes()
    assert "left alone" in cli("submit", trained, "--data", challenge, "--out", challenge, code=2).stderr
    assert "holds files but no run" in cli("run", *settings, "--out", tmp_path, code=2).stderr
    assert challenge.read_bytes() == before


def test_a_trained_runs_shape_cannot_be_overridden(cli, trained, challenge, tmp_path, no_models):
    refused = cli("submit", trained, "--data", challenge, "--out", tmp_path / "out.json", "sam.grid=4", code=2)
    assert "sam.grid is 2 there" in refused.stderr


def edit_rows(old, new):
    return lambda root: (rows := root / "puzzle_201.csv").write_text(rows.read_text().replace(old, new, 1))


def first_picture(root):
    return root / "img" / "puzzle_201_1.png"


@pytest.mark.parametrize(
    ("spoil", "setting", "cause"),
    [
        (lambda root: first_picture(root).unlink(), "seed=0", "the picture is missing"),
        (lambda root: first_picture(root).write_text("no picture"), "seed=0", "broken"),
        (lambda root: Image.new("1", (10_001, 10_000)).save(first_picture(root)), "seed=0", "100 megapixels"),
        (edit_rows("D,E,B,", "D,E,Q,"), "seed=0", "the answer 'Q'"),
        (edit_rows("\n2,", "\n1,"), "seed=0", "is repeated"),
        (edit_rows("puzzle_201_1.png", "../../../../x.png"), "seed=0", "outside the data folder"),
        (lambda root: None, "train.epocs=1", "did you mean train.epochs"),
        (lambda root: None, "precision=fp16", "fp16 is refused"),
    ],
)
def test_bad_input_exits_2_before_torch_loads(practice, tmp_path, spoil, setting, cause):
    data = shutil.copytree(practice, tmp_path / "data")
    spoil(data / "SMART101-Data" / "201")
    places = [f"data.path={data}", f"cache.dir={tmp_path}/cache", "--out", tmp_path / "run"]
    done = python("-c", WITHOUT_TORCH, "run", "small", setting, *places)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_help_score_and_check_need_no_torch(trained, practice):
    score = ["score", trained / "predictions.jsonl", "--data", practice, "--scheme", "instance"]
    for arguments, expected in ((["--help"], "submit"), (score, "O_acc"), (["check", practice], "40 puzzles")):
        done = python("-c", WITHOUT_TORCH, *arguments)
        assert done.returncode == 0, done.stderr
        assert expected in done.stdout
