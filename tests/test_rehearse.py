"""`rehearse`: its arithmetic on known timings, and the whole command on tiny models."""

import json

import pytest

from smart_solver.data.practice.folder import write_practice
from smart_solver.pipeline.rehearsal.forecast import ONCE, count_pairs, forecast
from smart_solver.runtime import picture_index, timing
from smart_solver.runtime.timing import Timing, recording, timed
from smart_solver.solvers.routed.model import FusedInstructBlip
from tests.mock_server import completion


def rehearse(cli, *arguments):
    found = json.loads(cli("rehearse", *arguments, "--json").stdout)
    assert found["seconds"] == pytest.approx(sum(stage["seconds"] for stage in found["stages"]))
    return found, {stage["name"]: stage for stage in found["stages"]}


def test_a_stage_is_not_charged_for_those_inside_it(monkeypatch):
    clock = [0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    with recording(lambda: clock[0]) as recorder, timed("outer", in_batches=True) as count:
        for seconds in (5, 2):
            clock[0] += seconds
            with timed("inner"):
                clock[0] += 100
            count(4)
    assert recorder.timings == {"outer": Timing(7, 8, [(4, 5), (4, 2)], 207), "inner": Timing(200, 0, [], 207)}


def test_the_forecast_scales_the_items_and_counts_the_rest_once():
    warming_up = Timing(14.5, 25, [(8, 10), (8, 2), (8, 2), (1, 0.5)], peak_bytes=7)
    steps = "Training the key model"
    shards = [Timing(seconds, 10, cached_bytes=30) for seconds in (5, 10)]
    ranks = [{"shards": own, steps: warming_up} for own in shards]
    counts = {"shards": 20 + 300, steps: 400, "done": 0, "never tried": 5}

    stages = forecast(ranks, counts, {steps: 0}, took=40).stages

    assert [(s.name, s.rate, s.seconds, s.disk_bytes) for s in stages] == [
        ("shards", 3, 100, 900),
        (steps, 4, 100, 0),
        ("never tried", None, 0, 0),
        (ONCE, None, 40 - 5 - 25 / 4, 0),
    ]


@pytest.mark.parametrize(
    ("text", "pairs"),
    [
        ("1. What is it? A box.\n2. Where? Left.\n3. How many? 3", 3),
        ("**Q1:** What is it?\n**A1:** A box.\n\nQ2: How many?\nA2: 3.\nQ3: Where?", 2),
        ("1. What is it? 2. Where is it? 3. How many? 4. Why?", 0),
        ("1. What is it?\n2. Where is it?\n3. How many?", 0),
        ("A box on a table.", 0),
    ],
)
def test_a_pair_is_a_question_with_its_answer(text, pairs):
    assert count_pairs(text) == pairs


def test_its_work_does_not_grow_with_the_data_and_it_counts_what_run_then_does(cli, tiny, tmp_path, monkeypatch):
    opened, lengths = [], []
    open_picture, forward = picture_index.open_picture, FusedInstructBlip.forward
    monkeypatch.setattr(picture_index, "open_picture", lambda path: opened.append(path) or open_picture(path))
    monkeypatch.setattr(
        FusedInstructBlip,
        "forward",
        lambda self, inputs: lengths.append(inputs.prompt_ids.shape[1]) or forward(self, inputs),
    )

    def work_on(instances):
        write_practice(data := tmp_path / f"data-{instances}", instances, seed=instances, roots=[201, 202])
        rows = data / "SMART101-Data" / "202" / "puzzle_202.csv"
        rows.write_text(rows.read_text().replace("\n7,", "\n7," + "Look at the ball. " * 60, 1))
        opened.clear(), lengths.clear()
        sizes = ["captions.batch_size=2", "sam.batch_size=2", "solver.batch_size=2", "train.epochs=5"]
        found, stages = rehearse(cli, "paper", *tiny, f"data.path={data}", *sizes, "--out", tmp_path / "run")
        assert max(lengths) > 300  # The longest puzzle was among them.
        return found, stages, (len(opened), len(lengths))

    (_, _, few), (found, stages, many) = work_on(40), work_on(200)

    assert abs(few[0] - many[0]) <= 4 and many[0] < 50 and abs(few[1] - many[1]) <= 4
    left = 400 - many[0]
    expected = {"Checking pictures": left, "Captions": left, "Training the key model": 5 * 160, "Answering": 60}
    assert {name: stages[name]["items"] for name in expected} == expected
    assert all(stages[name]["rate"] > 0 and stages[name]["peak_bytes"] > 0 for name in expected)
    assert stages["SAM tokens"]["disk_bytes"] == left * 2 * 4 * 16
    assert (found["captions"]["count"], found["captions"]["cut"], found["captions"]["three_pairs"]) == (many[0], 1, 0)
    assert {"name": "Checkpoints", "found": "2 saved and loaded again", "ok": True} in found["checks"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "data-200", "data-40"]


def test_a_finished_run_has_only_its_report_left_and_is_not_touched(cli, settings, trained):
    before = {path: path.stat().st_mtime_ns for path in trained.rglob("*")}
    assert list(rehearse(cli, *settings, "--out", trained)[1]) == ["Report", ONCE]
    assert {path: path.stat().st_mtime_ns for path in trained.rglob("*")} == before
    said = cli("rehearse", *settings, "train.rate=0.5", "--out", trained).stdout
    assert all(part in said for part in ("WARNING  Folder", "Training the key model", "Caption: ", "should take about"))


@pytest.mark.parametrize("kind", ["enigma", "ensemble"])
def test_every_solver_is_rehearsed(cli, models, practice, trained, tmp_path, kind):
    t5 = [
        f"solver.t5={models}/t5",
        f"solver.vision={models}/vit",
        "solver.picture_size=56",
        "solver.rationale_tokens=4",
    ]
    job, expected = {
        "enigma": (
            ["enigma-small", *t5],
            {"Training the rationale model": 96, "Training the answer model": 96, "Answering": 6},
        ),
        "ensemble": (["ensemble", f"solver.runs=[{trained},{trained}]"], {"Answering, member 1": 2 + 6}),
    }[kind]
    data = [f"data.path={practice}", "data.scheme=instance", f"cache.dir={tmp_path}/cache", "device=cpu"]

    _, stages = rehearse(cli, *job, *data, "--out", tmp_path / "run")

    assert {name: stages[name]["items"] for name in expected if stages[name]["rate"]} == expected


def test_a_chat_model_has_left_only_the_puzzles_whose_replies_are_not_cached(cli, mock, tmp_path):
    write_practice(tmp_path / "data", 200, seed=0, roots=[201, 202])
    mock.reply = lambda _: completion("Answer: A")
    job = ["reasoner-small", mock.solver_setting, "solver.picture_size=28", f"data.path={tmp_path}/data"]
    job += ["data.scheme=instance", f"cache.dir={tmp_path}/cache"]
    cli("run", *job, "data.per_root=10", "--out", tmp_path / "part")

    _, stages = rehearse(cli, *job, "--out", tmp_path / "run")

    asked = len(mock.requests)
    cli("run", *job, "--out", tmp_path / "run")
    assert 0 < stages["Answering"]["items"] == len(mock.requests) - asked <= 60 - 20 - 8
    assert "Answering" not in rehearse(cli, *job, "--out", tmp_path / "again")[1]


def test_a_missing_picture_is_found_though_it_is_not_in_the_sample(cli, tiny, tmp_path):
    write_practice(tmp_path / "data", 20, seed=0, roots=[201, 202])
    (tmp_path / "data" / "SMART101-Data" / "202" / "img" / "puzzle_202_9.png").unlink()
    said = cli("rehearse", "paper", *tiny, f"data.path={tmp_path}/data", "--out", tmp_path / "run", code=2).stderr
    assert "puzzle 202/9" in said and "missing" in said
