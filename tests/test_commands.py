"""The commands, from files in to files out, on tiny random models."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

from smart_solver import hub
from smart_solver.display import show_solution
from smart_solver.puzzle import Prediction

SCRIPTS = Path(__file__).parents[1] / "scripts"
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from smart_solver.cli import app; app()"


@pytest.fixture(scope="module")
def settings(tiny_sizes, tmp_path_factory):
    return ["paper", *tiny_sizes, f"cache.dir={tmp_path_factory.mktemp('cache')}", "shuffle_control=true"]


@pytest.fixture(scope="module")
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


@pytest.fixture
def no_models(monkeypatch):
    monkeypatch.delattr(hub, "load_weights")


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)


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
    assert (tmp_path / "again.jsonl").read_text() == (trained / "predictions.jsonl").read_text()


def test_the_stages_apart_give_the_weights_of_run(cli, tiny, trained, tmp_path):
    refused = cli("train", "paper", *tiny, "--out", tmp_path / "run", code=2)
    assert f"smart-solver caption paper {' '.join(tiny)}" in refused.stderr

    for script, more in (("caption.py", []), ("train.py", ["--out", tmp_path / "run"])):
        done = python(SCRIPTS / script, "paper", *tiny, *more)
        assert done.returncode == 0, done.stderr

    for name in ("key.safetensors", "value.safetensors"):
        assert_close(load_file(tmp_path / "run" / name), load_file(trained / name), atol=1e-4, rtol=0)


def test_submit_computes_what_it_lacks_and_writes_the_challenges_shape(trained, challenge, tmp_path):
    done = python(SCRIPTS / "submit.py", trained, "--data", challenge, "--out", tmp_path / "new" / "submission.json")
    assert done.returncode == 0, done.stderr
    items = json.loads((tmp_path / "new" / "submission.json").read_text())["VLAR"]
    assert [item["Id"] for item in items] == ["0", "1", "2"]
    assert all(set(item) == {"Id", "Answer"} and item["Answer"] in list("ABCDE") for item in items)


def test_solve_shows_why(cli, trained, puzzles):
    printed = cli("solve", trained, puzzles[0].picture, "--question", "Which?", "--option", "x", "--option", "y").stdout
    assert all(part in printed for part in ("Caption", "because the router", "Probability", "Answer: "))


def test_a_models_words_cannot_drive_the_terminal(capsys):
    trace = {"route": "key", "rule": "rank", "caption": "[bold]\x1b[2J[/x]", "caption_cut": False}
    show_solution(Prediction(source="s", id="1", choice=0, probabilities=(1, 0), trace=trace), ["[/red]", ":smile:"])
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert all(text in printed for text in ("[bold]", "[/x]", "[/red]", ":smile:"))


def test_one_model_alone_with_no_captions_or_sam(cli, tiny, challenge, tmp_path):
    switches = ["solver.routing=value", "captions.enabled=false", "sam.enabled=false", "solver.instructblip=null"]
    cli("run", "paper", *tiny, *switches, "data.scheme=all", "--out", tmp_path / "run")
    assert [path.name for path in (tmp_path / "run").glob("*.safetensors")] == ["value.safetensors"]
    submit = ["submit", tmp_path / "run", "--data", challenge, "--out", tmp_path / "out.json"]
    assert "3 answers" in cli(*submit).stdout
    assert "no trained key model" in cli(*submit, "solver.routing=zero-shot", code=2).stderr


@pytest.mark.parametrize(
    ("override", "cause"), [("train.rate=0.5", "train.rate is 1e-05 there"), ("data.per_root=3", "puzzles or their")]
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
    for arguments, expected in ((["--help"], "submit"), (score, "VL-WOSA"), (["check", practice], "40 puzzles")):
        done = python("-c", WITHOUT_TORCH, *arguments)
        assert done.returncode == 0, done.stderr
        assert expected in done.stdout
