"""Sweeps and what they cost: `ablate --split val`, tokens beside scores, the forecast bill, and a run's record."""

import csv
import json
import sys
from datetime import UTC, datetime, timedelta

import pytest

from smart_solver import pipeline
from smart_solver.data.practice.folder import write_practice
from smart_solver.evaluation.answers import read_answers
from smart_solver.evaluation.scores import score
from smart_solver.presets import load_settings
from smart_solver.runs import Run
from smart_solver.solvers.ensemble.solver import combine
from tests.mock_server import completion, last_text
from tests.test_scores import puzzle, said


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Ten validation puzzles, and 30 for the test."""
    write_practice(folder := tmp_path_factory.mktemp("data"), 200, seed=0, roots=[202])
    return folder


@pytest.fixture
def job(mock, data, tmp_path):
    mock.reply = lambda _: completion("Answer: A")
    places = [f"data.path={data}", "data.scheme=instance", f"cache.dir={tmp_path}/cache"]
    return ["reasoner-small", mock.solver_setting, "solver.picture_size=28", *places]


def test_ablate_ranks_on_validation_and_names_each_rows_runs_and_usage(cli, mock, job, data, tmp_path):
    val, out = pipeline.read_puzzles(data, "val", "instance"), tmp_path / "out"

    def reply(request):
        """Only the direct mode answers. The other is asked twice, in vain."""
        return completion("Hm." if "step by step" in json.dumps(request) else "Answer: A")

    mock.reply = reply
    command = ["ablate", *job, "solver.failure_limit=1", "--vary=solver.mode=direct", "--seeds=2", "--out", out]
    printed = cli(*command, "--split=val", "--figure", tmp_path / "f.svg").stdout

    first, second, chance, *_ = csv.DictReader((out / "table-val.csv").read_text().splitlines())
    assert [(row["Rank"], row["Settings"]) for row in (first, second)] == [("2", ""), ("1", "solver.mode=direct")]
    assert [second[name] for name in ("Requests", "Prompt tokens", "Reply tokens")] == ["10", "70", "30"]
    assert (first["Requests"], chance["Requests"]) == ("20", "")
    assert float(second["Accuracy"]) == pytest.approx(10 * sum(puzzle.answer == 0 for puzzle in val))
    for row, mode in ((first, "reason"), (second, "direct")):
        runs = [Run(out / name) for name in row["Runs"].split()]
        assert [(run.settings().seed, run.settings().solver.mode) for run in runs] == [(0, mode), (1, mode)]
        [file] = runs[0].answer_files()
        assert [each.id for each in read_answers(file)] == [puzzle.id for puzzle in val]
    assert "of the validation split" in printed and second["Runs"].split()[0] in printed

    cli(*command)
    assert [json.loads((out / name).read_text())["puzzles"] for name in ("table-val.json", "table.json")] == [10, 30]
    assert "give one" in cli(*command, "--split=val", "--folds=2", code=2).stderr


def test_the_forecast_bill_is_what_run_then_spends(cli, mock, job, tmp_path):
    def reply(request):
        return completion("Answer: A" if "Answer" in last_text(request) else "A ribbon.")

    mock.reply = reply
    job += ["captions.enabled=true", mock.setting, "captions.picture_size=28", "--out", tmp_path / "run"]
    found = json.loads(cli("rehearse", *job, "--prices", 2, 10, "--json").stdout)
    tried = len(mock.requests)
    assert found["spent"]["requests"] == tried

    printed = cli("run", *job).stdout

    left = len(mock.requests) - tried
    usage = {"requests": left, "prompt_tokens": 7 * left, "completion_tokens": 3 * left}
    assert found["usage"] == usage | {"cost": pytest.approx(left * (7 * 2 + 3 * 10) / 1e6)}
    assert [stage["name"] for stage in found["stages"] if stage["usage"]["requests"]] == ["Captions", "Answering"]
    assert "Tokens: 210 of prompts and 90 of replies, in 30 requests." in printed


def test_no_cost_is_made_up(cli, mock, job, tmp_path):
    job += ["--out", tmp_path / "run"]
    assert "--prices PROMPT COMPLETION" in cli("rehearse", *job).stdout
    assert "from 0 up" in cli("rehearse", *job, "--prices", "nan", 1, code=2).stderr
    assert "asks no server" in cli("rehearse", "demo", "--prices", 1, 1, code=2).stderr
    mock.reply = lambda _: (200, {"choices": completion("Answer: A")[1]["choices"]})
    assert "the cost is not known" in cli("rehearse", *job, "--prices", 1, 1).stdout


def test_a_run_records_its_date_and_command_line(cli, job, tmp_path, monkeypatch):
    arguments = ["run", *job, "data.per_root=1", "--out", str(tmp_path / "my run")]
    monkeypatch.setattr(sys, "argv", ["/somewhere/bin/smart-solver", *arguments])
    cli(*arguments)

    record = Run(tmp_path / "my run").record()
    assert timedelta(0) <= datetime.now(UTC) - datetime.fromisoformat(record["date"]) < timedelta(minutes=5)
    assert record["command"].startswith("smart-solver run reasoner-small ") and record["command"].endswith("my run'")
    assert record["date"] in (tmp_path / "my run" / "report.html").read_text()
    assert pipeline.train(load_settings(job[0], job[1:]), tmp_path / "python").record()["command"] is None


def test_the_command_line_holds_no_key_and_stays_in_its_run(cli, job, tmp_path, monkeypatch):
    """A setting that a later one replaces is never checked."""
    arguments = ["run", job[0], "solver.server.url=http://me:hunter2/x@127.0.0.1/v1?k=hunter2", *job[1:]]
    monkeypatch.setattr(sys, "argv", ["smart-solver", *arguments, "solver.api_key=hunter2", "x={a: 1, token: hunter2}"])
    cli(*arguments, "data.per_root=1", "--out", tmp_path / "run")

    run = Run(tmp_path / "run")
    assert "hunter2" not in run.record()["command"] and "url=http://127.0.0.1/v1 " in run.record()["command"]
    assert "smart-solver run reasoner-small" not in run.report.read_text()
    run.copy_record(exported := Run(tmp_path / "export"))
    assert "command" not in json.loads((exported.folder / "run.json").read_text())


def test_an_ensemble_adds_up_what_its_members_asked():
    trace = {"failures": [], "requests": 2, "prompt_tokens": 7, "completion_tokens": 3}
    member = said("a", 0, probabilities=(1, 0, 0), trace=trace)
    result = score([puzzle("a")], [combine({0: member, 1: member}, [0.5, 0.5])])
    assert (result.requests, result.tokens) == (4, {"prompt": 14, "completion": 6})
