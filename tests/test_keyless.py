"""Puzzles whose answers nobody has: a folder of photos, a table without a key, and `solve` on several pictures."""

import json
import re

import pytest
from PIL import Image

from smart_solver.data.sources import read_puzzles
from tests.mock_server import completion
from tests.test_report import browser, listed, page, step, visit  # noqa: F401


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for name, colour in {"a b.JPG": "red", "x=1.png": "blue", ".hidden.png": "green"}.items():
        Image.new("RGB", (60, 40), colour).save(folder / name)
    (folder / "2024").mkdir()  # Named like a root of SMART-101.
    (folder / "notes.txt").write_text("From the fridge door.")
    return folder


@pytest.fixture
def table(tmp_path):
    (tmp_path / "table.csv").write_text("id,Question,A,B\n1,Which?,x,y\n2,And now?,u,v\n")
    return tmp_path / "table.csv"


@pytest.fixture
def served(mock, tmp_path):
    mock.reply = lambda _: completion("I see a square.\nAnswer: B")
    return [mock.solver_setting, "solver.picture_size=28", f"cache.dir={tmp_path}/cache"]


@pytest.mark.parametrize(("data", "ids"), [("photos", ["a b.JPG", "x=1.png"]), ("table", ["1", "2"])])
def test_a_run_ends_in_a_report_and_no_score(cli, mock, served, data, ids, request, tmp_path):
    job, run = ["reasoner-small", *served, f"data.path={request.getfixturevalue(data)}"], tmp_path / "run"
    said = cli("run", *job, "--out", run).stdout

    assert "no score" in said and "report.html" in said and not (run / "score.json").exists()
    cards = json.loads(re.search(r'id="data">(.*?)</script>', (run / "report.html").read_text())[1])["cards"]
    assert [(card["id"], card["key"], card["answers"][0]["result"]) for card in cards] == [
        (name, None, "answered") for name in ids
    ]
    assert (run / "submission.json").exists() == (data == "table")
    cli("run", *job, "--out", run)
    cli("report", run)
    for refused in (["score", run], ["report", run, "--rotate"], ["compare", run, run / "predictions.jsonl"]):
        assert "no answer to score against" in cli(*refused, code=2).stderr
    assert len(mock.requests) == 2


def test_what_needs_a_score_is_refused_before_the_model_is_asked(cli, mock, served, photos, tmp_path):
    job = ["reasoner-small", *served, f"data.path={photos}", "--out", tmp_path / "run"]
    assert "lack their answers" in cli("run", *job, "shuffle_control=true", code=2).stderr
    assert "no answer to score" in cli("ablate", *job, "--vary=solver.mode=direct", code=2).stderr
    submit = ["submit", "reasoner-small", *served, "--data", photos, "--out", tmp_path / "letters.json"]
    assert "have no options" in cli(*submit, code=2).stderr
    (photos / "questions.csv").write_text("id,Question,A,B\n")
    assert "both pictures and questions.csv" in cli("run", *job, code=2).stderr
    assert not mock.requests


def test_photos_are_rehearsed(cli, served, photos, tmp_path):
    assert (
        "should take"
        in cli("rehearse", "reasoner-small", *served, f"data.path={photos}", "--out", tmp_path / "r").stdout
    )


def test_a_key_that_is_added_later_scores_the_run(cli, served, table, tmp_path):
    cli("run", "reasoner-small", *served, f"data.path={table}", "--out", tmp_path / "run")
    table.write_text("id,Question,A,B,Answer\n1,Which?,x,y,B\n2,And now?,u,v,A\n")
    assert json.loads(cli("score", tmp_path / "run", "--json").stdout)["accuracy"] == 50


@pytest.mark.integration
def test_the_report_opens_on_the_pictures(cli, served, photos, table, page, tmp_path):  # noqa: F811
    for data in (photos, table):
        cli("run", "reasoner-small", *served, f"data.path={data}", "--out", tmp_path / f"run-{data.stem}")
        visit(page, tmp_path / f"run-{data.stem}" / "report.html")
        assert len(listed(page)) == 2 and page.locator("article img").count() == (2 if data == photos else 0)
        assert "I see a square." in page.inner_text("article") and "no score" in page.inner_text("#scope")
        assert not re.search("wrong|✗|[Rr]ight answer|None|null", page.inner_text("main"))
        step(page, page.click, "#tabs >> text=What made it")
        assert "reasoner" in page.inner_text("#facts")


def test_solve_takes_several_pictures_and_one_failure_costs_only_itself(cli, mock, served, photos, monkeypatch):
    monkeypatch.chdir(photos)
    replies = iter([completion("Answer: 7"), (400, {"error": {"message": "filtered"}})])
    mock.reply = lambda _: next(replies)
    result = cli("solve", "reasoner-small", "a b.JPG", *served, "x=1.png", "solver.failure_limit=1", code=1)
    assert "1 of 2: a b.JPG" in result.stdout and "2 of 2: x=1.png" in result.stdout
    assert "Answer: 7" in result.stdout and "filtered" in result.stderr
    assert "one or more pictures" in cli("solve", "reasoner-small", *served, code=2).stderr


def test_a_browsers_name_for_a_jpeg_is_a_photo(photos):
    (photos / "a b.JPG").rename(photos / "saved.jfif")
    assert [puzzle.id for puzzle in read_puzzles(photos)] == ["saved.jfif", "x=1.png"]
