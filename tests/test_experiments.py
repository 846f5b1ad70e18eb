"""Redrawn options and withheld parts: what they change, for which solvers, and how their answers pair."""

import csv
import json
import random
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from smart_solver import pipeline
from smart_solver.config import DataSettings
from smart_solver.data.experiments import answer_pools, redrawn, training_pools
from smart_solver.data.sources import read_puzzles
from smart_solver.evaluation.answers import read_answers
from smart_solver.pipeline.job import read_job
from smart_solver.presets import load_settings
from smart_solver.puzzle import Puzzle
from smart_solver.runs import Run
from smart_solver.runtime import hub
from smart_solver.runtime.memory import AdaptiveBatchSize
from smart_solver.training.batches import Steps
from tests.mock_server import completion, last_text

ROOTS = {9: "math", 7: "algebra", 61: "math", 2: "counting"}
"""A text-only training root, a validation root, a test root, and a training root with pictures."""
FAILS = "solver.failure_limit=1"
"""A random model's replies are of no use, which would stop the job."""


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """A small SMART-101 with no pictures. The answer is the number in the question, and the least of the options."""
    folder, rng = tmp_path_factory.mktemp("rows"), random.Random(0)
    skills = "".join(f"{root},{skill}\n" for root, skill in ROOTS.items())
    (folder / "puzzle_type_info.csv").write_text(f"puzzle_id,type\n{skills}")
    for root in ROOTS:
        lines = [["id", "Question", "image", *"ABCDE", "Answer"]]
        for number in range(40):
            options = rng.sample([right := number % 8, 50, 60, 70, 80], 5)
            question = f"Which box {'ab'[number % 2] * number} holds {right} balls?"
            lines.append([number, question, f"{number}.png", *options, "ABCDE"[options.index(right)]])
        (folder / "SMART101-Data" / str(root)).mkdir(parents=True)
        with (folder / "SMART101-Data" / str(root) / f"puzzle_{root}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(lines)
    return folder


@pytest.fixture
def loaded(monkeypatch):
    """The class of each network that is loaded."""
    names, load = [], hub.load_weights

    def spy(*arguments, **options):
        names.append(type(network := load(*arguments, **options)).__name__)
        return network

    monkeypatch.setattr(hub, "load_weights", spy)
    return names


def puzzle(number, options, answer=0):
    fields = {"options": tuple(options), "answer": answer, "answer_text": options[answer]}
    return Puzzle(source="s", id=str(number), group="root", question="?", **fields)


def redrawn_splits(job):
    return [name for name, own in job.splits._asdict().items() if any("redrawn" in p.changes for p in own)]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=30), st.integers(2, 6), st.integers(0, 9))
def test_redrawing_keeps_the_right_value_and_takes_the_others_from_the_pool(answers, count, seed):
    puzzles = [puzzle(at, [str(right), *["wrong"] * (count - 1)]) for at, right in enumerate(answers)]
    found = redrawn(puzzles, pools := answer_pools(puzzles), seed)
    if len(set(answers)) < count:
        assert found == puzzles
        return
    for before, after in zip(puzzles, found, strict=True):
        assert after.options[after.answer] == before.answer_text and after.as_given is before
        assert len(set(after.options)) == count and set(after.options) <= set(map(str, answers))
    assert redrawn(puzzles[-1:], pools, seed) == found[-1:]


def test_the_right_option_takes_every_place_and_the_seed_moves_it():
    puzzles = [puzzle(at, [str(at % 20), "x1", "x2", "x3"]) for at in range(400)]
    first, second = (redrawn(puzzles, answer_pools(puzzles), seed) for seed in (0, 1))
    assert min(Counter(each.answer for each in first)[place] for place in range(4)) > 70
    assert sum(a.options == b.options for a, b in zip(first, second, strict=True)) < 5


@pytest.mark.parametrize("options", ["ABC", "XYZ", ("1", "2", "None of the above"), ("1", "2", "A and B")])
def test_options_that_are_labels_or_refer_to_each_other_stay(options):
    others = [puzzle(at, [str(at), "7", "8"]) for at in range(9)]
    assert redrawn([own := puzzle("own", options)], answer_pools(others), 0) == [own]


def test_a_roots_pool_is_its_training_answers_however_few_are_used():
    puzzles = [puzzle(at, [str(at), "x", "y"]) for at in range(20)]
    pools = training_pools(puzzles, DataSettings(scheme="instance", per_root=2, group_duplicates=False), 0)
    assert pools == {("s", "root"): tuple(map(str, range(16)))}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["small"], ["train", "val"]),
        (["small", "data.folds=2"], ["train", "test"]),
        (["small", "data.show=[question]"], ["val"]),
        (["small", "data.redraw=[test]"], ["test"]),
        (["small", "data.redraw=[]", "data.folds=2"], []),
        (["paper"], ["val"]),
        (["paper", "data.folds=2"], ["test"]),
    ],
)
def test_what_chooses_on_smart_101_is_redrawn_by_default(rows, settings, expected):
    preset, *overrides = settings
    assert redrawn_splits(read_job(load_settings(preset, [*overrides, f"data.path={rows}"]))) == expected


def test_other_data_is_redrawn_only_on_request(practice):
    own = [f"data.path={practice}", "data.scheme=instance"]
    assert redrawn_splits(read_job(load_settings("small", own))) == []
    assert redrawn_splits(read_job(load_settings("small", [*own, "data.redraw=[val]"]))) == ["val"]


def test_training_draws_anew_in_each_epoch_and_the_same_after_a_restart(routed, puzzles):
    solver = routed("train.epochs=2", "sam.enabled=false")
    fair = redrawn([replace(p, rationale="") for p in puzzles[20:]], answer_pools(puzzles), 0)

    def options(start=0, validates=False):
        steps = Steps(
            solver.experts["value"], fair, solver.settings, solver.machine.ranks, AdaptiveBatchSize(4, ""), validates
        )
        steps.start = start
        return [(each.puzzle.id, each.puzzle.options) for step in steps.grouped() for each in step]

    first, second = dict(options()[:20]), dict(options()[20:])
    assert sum(first[name] != second[name] for name in first) > 15
    assert options(start=7) == options()[28:]
    assert dict(options(validates=True)) == {p.id: p.options for p in fair}


def asked_options(request):
    return [line[3:] for line in last_text(request).splitlines() if line[1:3] == ". "]


@pytest.mark.parametrize("leans", [True, False])
def test_the_redraw_control_tells_solving_from_guessing(cli, rows, mock, tmp_path, leans):
    def reply(request):
        solved = last_text(request).partition(" holds ")[2].split()[0]
        right = min(asked_options(request), key=int) if leans else solved
        return completion(f"Answer: {'ABCDE'[asked_options(request).index(right)]}")

    mock.reply, run = reply, tmp_path / "run"
    own = [f"data.path={rows}", "data.scheme=instance", f"cache.dir={tmp_path}/cache", "data.show=[question,options]"]
    cli("run", "reasoner-small", mock.solver_setting, *own, "--out", run)
    assert pipeline.score(run).baselines["Guess from the options"]["accuracy"].value == 100

    said = cli("report", run, "--redraw").stdout

    assert ("worse" if leans else "noise") in said and "Options redrawn, 24 puzzles: accuracy from 100.00" in said
    control = pipeline.score(run / "redrawn-answers.jsonl")
    assert control.changes["redrawn"] == 24 and (control.accuracy < 50) == leans
    assert control.s_acc == control.accuracy and control.baselines["Guess from the options"]["accuracy"].value < 60
    table = cli("compare", run, run / "redrawn-answers.jsonl", "--by=skill").stdout
    assert "algebra" in table and "CHANGED PUZZLES: options redrawn" in table
    cli("report", run, "--against", run / "redrawn-answers.jsonl", "--out", tmp_path / "both.html")
    assert "Its options" in (tmp_path / "both.html").read_text()


def test_validation_answers_are_redrawn_and_a_redrawn_test_has_no_submission(cli, rows, mock, tmp_path):
    mock.reply, out = lambda _: completion("Answer: A"), tmp_path / "out.jsonl"
    own = ["reasoner-small", mock.solver_setting, f"cache.dir={tmp_path}/cache", "data.show=[question,options]"]
    for split, more, expected in (("val", [], 40), ("val", ["data.redraw=[]"], None), ("test", [], None)):
        cli("predict", *own, *more, "--data", rows, "--split", split, "--out", out)
        assert pipeline.score(out).changes.get("redrawn") == expected

    said = cli("run", *own, f"data.path={rows}", "data.redraw=[test]", "--out", tmp_path / "run").stdout
    assert "options redrawn" in said and not (tmp_path / "run" / "submission.json").exists()
    assert "already" in cli("report", tmp_path / "run", "--redraw", code=2).stderr


def test_a_control_pairs_on_the_puzzles_that_it_changed(cli, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    cli("report", run, "--rotate")
    for change, count in (("rotated", 3), ("shuffled", 6)):
        plain, control = pipeline.compare([run, run / f"{change}-answers.jsonl"])
        assert (plain.puzzles, plain.changes, control.changes) == (count, {}, {change: count})


@pytest.mark.parametrize("show", ["picture", "caption", "question", "options", "caption,question,options"])
def test_a_chat_model_is_sent_only_what_is_shown(tiny, puzzles, mock, show):
    def reply(request):
        return completion("A striped thing." if request["model"] == "captioner" else f"Answer: {ribbon.answer_text}")

    ribbon, mock.reply = puzzles[20], reply
    served = [mock.setting, mock.solver_setting, "captions.model=captioner", tiny[-1], f"data.show=[{show}]"]

    [found] = pipeline.answer("reasoner-small", [ribbon], served)

    sent = json.dumps([body for body in mock.bodies if body["model"] != "captioner"])
    marks = {"picture": "image_url", "caption": "striped", "question": ribbon.question, "options": "E. "}
    assert [part for part, mark in marks.items() if mark in sent] == show.split(",")
    assert any(body["model"] == "captioner" for body in mock.bodies) == ("caption" in show)
    assert found.choice == ribbon.answer
    assert found.trace["changes"] == [f"no {part}" for part in marks if part not in show]


@pytest.mark.parametrize(("written", "choice"), [("52", 0), ("1000", 2), ("blue", None)])
def test_a_written_value_takes_the_nearest_option(mock, tmp_path, written, choice):
    mock.reply = lambda _: completion(f"Answer: {written}")
    settings = [mock.solver_setting, f"cache.dir={tmp_path}", "data.show=[question]"]
    found = pipeline.solve("reasoner-small", tmp_path / "absent.png", "How many?", ["50", "60", "70"], settings)
    assert (found.generated, found.choice) == (written, choice)


def small(tiny, models, rows, kind):
    """A job of each kind on the rows, whose pictures do not exist."""
    shared = [each for each in tiny if not each.startswith(("solver.", "data.path"))]
    shared += [f"data.path={rows}", "data.per_root=4"]
    return {
        "instructblip": ["paper", *tiny, *shared],
        "assembled": ["small", *tiny, *shared, "solver.instructblip=null", f"solver.parts.t5={models}/t5"],
        "enigma": ["enigma-small", *shared, f"solver.t5={models}/t5", "solver.rationales=false"],
        "finetune": ["finetune-small", *shared, f"solver.model={models}/qwen3", "solver.max_tokens=3", FAILS],
        "reasoner": [
            "reasoner-small",
            *(each for each in shared if not each.startswith("train.")),
            f"solver.model={models}/qwen3",
            "solver.max_tokens=3",
            "solver.examples=1",
            FAILS,
        ],
    }[kind]


@pytest.mark.parametrize("show", ["[question]", "[question,options]"])
@pytest.mark.parametrize("kind", ["instructblip", "assembled", "enigma", "finetune", "reasoner"])
def test_every_solver_trains_and_answers_without_pictures(cli, tiny, models, rows, loaded, tmp_path, kind, show):
    job = [*small(tiny, models, rows, kind), f"data.show={show}", "--out", run := tmp_path / "run"]
    if kind == "finetune" and "options" in show:  # It then chooses, and writes nothing.
        job.remove("solver.max_tokens=3")

    done = cli("run", *job)

    assert "CHANGED PUZZLES: no picture, no caption" in done.stdout and "lacks" not in done.stderr
    assert set(loaded) <= {"T5ForConditionalGeneration", "Qwen3VLForConditionalGeneration"}
    answers = read_answers(run / "predictions.jsonl")
    assert len(answers) == 16 and all(("no options" in a.trace["changes"]) == (show == "[question]") for a in answers)
    assert not pipeline.score(run).trained_on
    if kind != "reasoner":
        cli("predict", run, "--data", rows, "--split=train", "--out", out := tmp_path / "train.jsonl")
        assert pipeline.score(out).trained_on == 16
        refused = cli("predict", run, "--data", rows, "--out", out, "data.show=[picture,question]", code=2)
        assert "trained without the picture" in refused.stderr


def test_an_ensemble_votes_on_written_values(cli, rows, mock, tmp_path):
    def reply(request):
        right = last_text(request).partition(" holds ")[2].split()[0]
        return completion(f"Answer: {right if request['model'] == 'good' else 77}")

    mock.reply, shared = reply, [f"data.path={rows}", "data.scheme=instance", f"cache.dir={tmp_path}/cache"]
    shared.append("data.show=[question]")
    for name in ("bad", "good"):
        cli("train", "reasoner-small", mock.solver_setting, f"solver.model={name}", *shared, "--out", tmp_path / name)
    members = f"solver.runs=[{tmp_path}/bad,{tmp_path}/good]"
    score = pipeline.run(load_settings("ensemble", [*shared, members]), tmp_path / "both").score
    assert (score.s_acc, score.accuracy, score.changes["no options"]) == (100, 100, 24)


def test_a_run_that_saw_everything_can_be_shown_less(cli, trained, practice, loaded, tmp_path):
    out = tmp_path / "less.jsonl"
    cli("predict", trained, "--data", practice, "--out", out, "data.show=[question]", f"cache.dir={tmp_path}")
    assert loaded == ["InstructBlipForConditionalGeneration"]
    assert all(each.trace["route"] == "value" and "caption" not in each.trace for each in read_answers(out))
    assert pipeline.compare([trained, out])[1].changes == {"no picture": 6, "no caption": 6, "no options": 6}


def test_a_model_can_learn_from_captions_alone(cli, tiny, loaded, tmp_path):
    cli("run", "paper", *tiny, "data.per_root=3", "data.show=[caption,question,options]", "--out", tmp_path / "run")
    assert set(loaded) == {"Qwen2_5_VLForConditionalGeneration", "T5ForConditionalGeneration"}
    assert all("caption" in each.trace for each in read_answers(tmp_path / "run" / "predictions.jsonl"))


def test_a_text_only_roots_blank_pictures_need_not_exist(cli, tiny, rows, tmp_path):
    job = ["paper", *tiny, f"data.path={rows}", "solver.routing=value", "data.per_root=4"]
    assert "lacks" not in cli("run", *job, "data.roots=[9]", "--out", tmp_path / "text").stderr
    assert "the picture is missing" in cli("run", *job, "data.roots=[2]", "--out", tmp_path / "other", code=2).stderr


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.show=[question]", "solver.routing=key"], "can only choose among them"),
        (["data.show=[caption]", "captions.enabled=false"], "cannot hold"),
        (["data.show=[text]"], "picture"),
        (["data.redraw=[dev]"], "train, val, test"),
        (["solver.head=number"], "needs solver.routing=value"),
        (["solver.tune=blocks"], "needs solver.routing=key or value"),
    ],
)
def test_settings_that_cannot_work_are_refused(cli, overrides, message):
    assert message in cli("run", "small", *overrides, code=2).stderr


def test_the_score_is_also_given_without_training_questions(rows):
    puzzles = read_puzzles(rows / "SMART101-Data" / "9" / "puzzle_9.csv")
    puzzles[-2:] = (replace(each, question=puzzles[0].question) for each in puzzles[-2:])
    known = {puzzles[0].question: 0}
    score = pipeline.evaluate(
        lambda p: p.options.index(min(p.options, key=int)) if p.question in known else None, puzzles, "test", "instance"
    )
    assert (round(score.accuracy), score.new_questions.puzzles, score.new_questions.accuracy) == (33, 4, 0)


def test_the_text_subset_preset_learns_numbers(cli, models, rows, tmp_path):
    own = [f"data.path={rows}", f"cache.dir={tmp_path}/cache", f"solver.parts.t5={models}/t5", "data.roots=null"]
    job = ["text-subset", *own, "precision=fp32", "train.rate=1e-2", "train.epochs=25"]

    cli("run", *job, "--out", run := tmp_path / "run")

    assert pipeline.score(run).s_acc > 80
    weights = Run(run).load_weights("value")
    assert not any("qformer" in name or "lora" in name or "shared" in name for name in weights)
    cli("export", run, "--out", tmp_path / "exported")
    assert yaml.safe_load((tmp_path / "exported" / "settings.yaml").read_text())["data"]["show"] == ["question"]
    asked = pipeline.solve(tmp_path / "exported", None, "Which box bbb holds Three balls?", ["1", "3", "7"], own[1:2])
    assert (asked.generated, asked.choice) == ("3", 1)
    refused = cli("run", *job, "solver.largest_number=5", "--out", tmp_path / "other", code=2)
    assert "solver.largest_number=5" in refused.stderr
