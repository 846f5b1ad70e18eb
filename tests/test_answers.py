"""Predictions that know their puzzles, other people's files, and the Python API for scores. No model runs here."""

import json
import lzma
import shutil
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from smart_solver import pipeline
from smart_solver.data.practice.folder import write_practice
from smart_solver.data.sources import read_puzzles
from smart_solver.errors import InputError
from smart_solver.evaluation.answers import require_replaceable, write_predictions
from smart_solver.evaluation.asked import Selection, with_record
from smart_solver.puzzle import Prediction, Puzzle
from tests.checks import python
from tests.large_release import stretch

INSTANCE = Selection(split="test", scheme="instance")
WITH_PEAK = """
import atexit, pathlib
from smart_solver.cli import app
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]))
app()
"""
"""Runs a command, and then prints its peak memory in KiB."""
SHEET = """id,Question,A,B,C,D,Answer
1,How many stars?,2,3,4,5,B
2,How many moons?,10,20,30,40,D
3,Who is tallest?,Anna,Ben,Carla,Dev,C
4,Is 7 even?,yes,no,,,B
"""


def first_right(puzzles, right):
    choices = [(p.answer + (number >= right)) % len(p.options) for number, p in enumerate(puzzles)]
    return [Prediction(source=p.source, id=p.id, choice=choice) for p, choice in zip(puzzles, choices, strict=True)]


def recorded(path, data, selection, right):
    chosen = selection.choose(read_puzzles(data), data)
    write_predictions(path, with_record(first_right(chosen, right), chosen, selection, {}))
    return path


def lines(path, entries):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path


@pytest.fixture
def sheet(tmp_path):
    (path := tmp_path / "puzzles.csv").write_text(SHEET)
    return path


def test_a_file_needs_no_flags_and_a_subset_says_so(practice, tmp_path):
    whole = pipeline.score(recorded(tmp_path / "whole", practice, INSTANCE, 3), practice)
    assert (whole.puzzles, whole.accuracy, whole.subset, whole.resampled) == (6, 50, None, "instances")
    assert pipeline.score(tmp_path / "whole", practice, "test", "instance") == whole

    part = pipeline.score(recorded(tmp_path / "part", practice, INSTANCE.but(roots=[202], per_root=2), 1), practice)
    assert (part.puzzles, part.accuracy, part.subset) == (2, 50, "2 of the test split's 6 puzzles")


def test_flags_narrow_a_file_that_knows_its_puzzles(practice, tmp_path):
    file = recorded(tmp_path / "all", practice, INSTANCE.but(split="all"), 20)
    assert (pipeline.score(file, practice).puzzles, pipeline.score(file, practice, "val").puzzles) == (40, 2)
    with pytest.raises(InputError, match="none of the answers"):
        pipeline.score(recorded(file, practice, INSTANCE, 1), practice, "val")


def test_dropping_or_reordering_lines_raises_no_score(practice, tmp_path):
    kept = (file := recorded(tmp_path / "file", practice, INSTANCE, 3)).read_text().splitlines(keepends=True)
    file.write_text("".join(kept[2::-1]))
    result = pipeline.score(file, practice)
    assert (result.puzzles, result.unanswered, result.accuracy) == (6, 3, 50)
    result = pipeline.score(file, practice, subset=True)
    assert (result.accuracy, result.subset) == (100, "3 of the test split's 6 puzzles")


def test_joined_files_score_as_one(practice, tmp_path):
    parts = [recorded(tmp_path / name, practice, INSTANCE.but(split=name), 2).read_text() for name in ("test", "val")]
    (tmp_path / "both").write_text("".join(parts))
    result = pipeline.score(tmp_path / "both", practice)
    assert (result.accuracy, result.subset) == (50, "8 of the data's 40 puzzles")


def test_other_puzzles_and_changed_pictures_are_refused(practice, tmp_path, caplog):
    file, copy = recorded(tmp_path / "file", practice, INSTANCE, 3), shutil.copytree(practice, tmp_path / "copy")
    assert recorded(tmp_path / "of-copy", copy, INSTANCE, 3).read_bytes() == file.read_bytes()
    assert pipeline.score(file, copy) == pipeline.score(file, practice)

    write_practice(tmp_path / "seed7", instances=20, seed=7, roots=[201, 202])
    with pytest.raises(InputError, match="to other puzzles"):
        pipeline.score(file, tmp_path / "seed7")
    Image.new("RGB", (9, 9), "red").save(picture := read_puzzles(copy)[-1].picture)
    with pytest.raises(InputError, match="1 of 6 have another picture: id '202/"):
        pipeline.score(file, copy)
    picture.unlink()
    assert pipeline.score(file, copy).accuracy == 50 and "lacks the pictures of 1 puzzles" in caplog.text


def test_groups_that_a_sets_own_split_holds_out_are_resampled():
    own = [
        Puzzle(
            source="s",
            id=str(n),
            group=f"kind {n // 3}",
            group_is_root=True,
            question=f"{n}?",
            options=("a", "b"),
            answer=0,
            split="train" if n < 9 else "test",
        )
        for n in range(18)
    ]
    assert pipeline.evaluate(lambda _: 0, own, split="test").resampled == "roots"


def test_an_answer_key_can_be_corrected_but_not_an_option(sheet, tmp_path):
    file = recorded(tmp_path / "file", sheet, Selection(split="all"), 4)
    sheet.write_text(SHEET.replace("no,,,B", "no,,,A"))
    assert pipeline.score(file, sheet).accuracy == 75
    sheet.write_text(SHEET.replace("yes,no", "no,yes"))
    with pytest.raises(InputError, match="other options: id '4'"):
        pipeline.score(file, sheet)


def test_compare_refuses_different_puzzles_or_takes_those_in_common(practice, tmp_path):
    files = [
        recorded(tmp_path / "a", practice, INSTANCE, 6),
        recorded(tmp_path / "b", practice, INSTANCE.but(per_root=1), 1),
    ]
    with pytest.raises(InputError, match=r"different puzzles \(6 and 2\)"):
        pipeline.compare(files, practice)
    rows = pipeline.compare(files, practice, subset=True)
    assert [(row.accuracy.value, row.subset) for row in rows] == [
        (v, "2 of the test split's 6 puzzles") for v in (100, 50)
    ]


def test_a_file_without_a_record_from_the_split_by_position(tmp_path, caplog):
    rows = "".join(f"{n},Is {n % 17} even?,yes,no,A\n" for n in range(20))
    (data := tmp_path / "repeats.csv").write_text("id,Question,A,B,Answer\n" + rows)
    old, new = (INSTANCE.but(group_duplicates=each).choose(read_puzzles(data), data) for each in (False, True))
    assert old != new
    for puzzles in (new, old):
        write_predictions(tmp_path / "file", first_right(puzzles, len(puzzles)))
        assert pipeline.score(tmp_path / "file", data, scheme="instance").accuracy == 100
        assert ("group_duplicates=false" in caplog.text) == (puzzles is old)


@pytest.mark.parametrize(
    ("scheme", "resampled"), [("puzzle", "instances"), ("instance", "instances"), ("group", "roots")]
)
def test_a_benchmarks_groups_are_fixed_unless_they_are_held_out(tmp_path, scheme, resampled):
    rows = "".join(f"{n},Is {n} even?,yes,no,A,kind {n % 14}\n" for n in range(140))
    (data := tmp_path / "kinds.csv").write_text("id,Question,A,B,Answer,Group\n" + rows)
    assert pipeline.evaluate(lambda _: 0, data, scheme=scheme).resampled == resampled


@pytest.mark.parametrize(
    ("scheme", "resampled"), [("puzzle", "roots"), ("instance", "instances"), ("answer", "instances")]
)
def test_smart_101s_roots_are_fixed_where_training_saw_them(real_data, scheme, resampled):
    assert pipeline.evaluate(lambda _: 0, real_data / "smart101-sample", scheme=scheme).resampled == resampled


@pytest.mark.parametrize("name", ["pred.jsonl", "pred_array.jsonl"])
def test_ids_that_a_spreadsheet_made_floats(real_data, name):
    sheets = real_data / "faults" / "sheets"
    assert pipeline.score(sheets / name, sheets / "float_ids.csv").accuracy == 75


@pytest.mark.parametrize(
    ("name", "text", "fields"),
    [
        ("a.csv", "id,choice\n1.0,1.0\n2.0,3.0\n3.0,2E+00\n4.0,\n", []),
        ("a.csv", "Id;Answer\n1;b\n2;40\n3;carla\n4;A\n", []),
        ("a.txt", "".join(f'{{"id": {n}, "choice": {c}}}\n' for n, c in enumerate([1, 3, 2, 0], 1)), []),
        ("a.json", '{"1": {"out": ["B"]}, "2": {"out": ["D"]}, "3": {"out": ["C"]}}', ["choice=out.0"]),
        ("a.csv", "n,answer,source,pred\n1,B,book,B\n2,D,book,D\n3,C,web,C\n4,B,web,A\n", ["id=n", "answer=pred"]),
    ],
)
def test_other_peoples_files(sheet, tmp_path, name, text, fields):
    (tmp_path / name).write_text(text)
    assert pipeline.score(tmp_path / name, sheet, fields=fields).accuracy == 75


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"id": 1, "answer": "B", "response": "C"}', "--field reply=COLUMN"),
        ('{"id": 1, "answer": "seven"}', "letter or text, unlike 'seven'"),
        ('{"id": 1, "choice": "it is B"}', "raw text is read as a reply"),
        ('{"id": 1, "choice": true}', "not an index"),
        ('{"id": 1, "choice": 4}', "index from 0"),
        ('{"id": 1, "choice": 1, "probabilities": [NaN]}', "probabilities"),
        ('{"id": 1, "choice": 1, "fingerprint": "0", "asked": 7}', "asked"),
        ('{"id": 1, "reply": {"text": "B"}}', "must be text"),
        ('{"name": 1, "choice": 1}', "--field id=COLUMN"),
        ('{"id": 1, "choice": 1, "trace": ' + "[" * 100_000 + "]" * 100_000 + "}", "nested too deeply"),
        ('{"id": 1, "choice": ' + "9" * 5000 + "}", "too many digits"),
        (" \n", "empty"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_answers_are_named(sheet, tmp_path, text, cause):
    (tmp_path / "bad.jsonl").write_text(text)
    with pytest.raises(InputError, match=cause):
        pipeline.score(tmp_path / "bad.jsonl", sheet)


def test_ids_may_be_picture_names(practice, puzzles, tmp_path):
    for name_of in (lambda path: path.name, lambda path: path.stem, lambda path: f"C:\\data\\{path.name}"):
        file = lines(tmp_path / "a.jsonl", [{"id": name_of(p.picture), "choice": p.answer} for p in puzzles[:10]])
        assert pipeline.score(file, practice, "all").accuracy == 25
    with pytest.raises(InputError, match="could mean any"):
        pipeline.score(file, [puzzles[0], replace(puzzles[1], picture=puzzles[0].picture)])


def test_raw_replies_are_read_by_the_named_rule(cli, sheet, tmp_path):
    replies = [{"reply": "I count three.\nAnswer: B"}, {"reply": "The answer is 38."}, {"reply": None}]
    replies.append({"reply": "Answer: B", "finish_reason": "length"})
    file = lines(tmp_path / "replies.jsonl", [{"id": n} | reply for n, reply in enumerate(replies, 1)])
    strict, nearest = (pipeline.score(file, sheet, rule=rule) for rule in ("strict", "nearest"))
    assert (strict.accuracy, strict.replies_cut, strict.replies_unread, strict.replies_failed) == (25, 1, 1, 1)
    assert (nearest.accuracy, nearest.s_acc, nearest.replies_unread, nearest.reading) == (50, 25, 0, "nearest")

    ours = recorded(tmp_path / "ours.jsonl", sheet, Selection(split="all"), 4)
    theirs = lines(tmp_path / "theirs.jsonl", [{"n": 2, "said": "41"}])
    said = cli("compare", ours, theirs, "--data", sheet, "--field=id=n", "--field=reply=said", "--rule=nearest").stdout
    assert "nearest-number rule" in said and "-75.00" in said
    assert (
        "no column is called 'sayd'" in cli("compare", ours, file, "--data", sheet, "--field=reply=sayd", code=2).stderr
    )
    with pytest.raises(InputError, match="left alone"):
        require_replaceable(file, "predictions")


@pytest.mark.integration
def test_two_published_files_of_replies(real_data, all_rows, tmp_path):
    files = [tmp_path / "smart101-bakllava.json", tmp_path / "smart101-llava_dpt.json"]
    for file in files:
        file.write_bytes(lzma.decompress((real_data / "replies" / f"{file.name}.xz").read_bytes()))
    rows = pipeline.compare(files, all_rows, fields=["id=im", "reply=answer_llava"])
    assert [(row.puzzles, row.verdict) for row in rows] == [(6300, ""), (6300, "noise")]
    # The first file has the right value beside each bare reply. Where options are letters, its prompt showed numbers.
    lettered, replies = {"66", "70", "73", "77", "95", "98"}, json.loads(files[0].read_text())
    exact = [r["answer_llava"] == str(r["answer_value"]) and r["puzzle_id"] not in lettered for r in replies]
    assert rows[0].accuracy.value == pytest.approx(100 * np.mean(exact), abs=0.1)


def test_a_report_of_a_file_needs_no_preset(cli, sheet, tmp_path):
    files = [
        recorded(tmp_path / name, sheet, Selection(split="all"), n)
        for n, name in enumerate(["base.jsonl", "best.jsonl"])
    ]
    cli("report", files[1], "--data", sheet, "--against", files[0])
    assert "<title>best.jsonl" in (tmp_path / "best.html").read_text()
    assert "need the run" in cli("report", files[1], "--data", sheet, "--shuffle", code=2).stderr


def test_evaluate_hides_the_answer_and_gives_the_usual_score(practice, puzzles):
    seen, key = [], {puzzle.id: puzzle.answer for puzzle in puzzles}

    def solve(puzzle):
        seen.append(puzzle)
        return np.int64(key[puzzle.id]) if puzzle.root == "201" else None

    result = pipeline.evaluate(solve, practice, split="test", scheme="instance")
    assert {(puzzle.answer, puzzle.answer_text, puzzle.rationale) for puzzle in seen} == {(None, None, "")}
    assert (result.puzzles, result.accuracy, result.unanswered) == (6, 50, 3)
    answers = [Prediction(source=None, id=p.id, choice=key[p.id]) for p in seen[:3]]
    assert pipeline.score(answers, practice, scheme="instance") == result


def test_puzzles_made_in_python():
    picture = Image.new("RGB", (4, 4))
    own = [
        Puzzle(source="mine", id="a", group="a", question="?", options=(3, 4), answer=1, picture=picture),
        Puzzle(source="mine", id="b", group="b", question="?", options=(), answer_text="six"),
    ]
    result = pipeline.evaluate(lambda puzzle: 1 if puzzle.picture is picture else "Six", iter(own))
    assert (result.accuracy, result.s_acc, result.subset) == (100, 100, None)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda data: pipeline.evaluate(lambda _: "B", data), "returned 'B'; expected None or an index from 0 to 3"),
        (lambda data: pipeline.evaluate(lambda _: -1, data), "returned -1"),
        (lambda data: pipeline.evaluate(lambda _: True, data), "returned True"),
        (lambda data: pipeline.evaluate(lambda _: 2, data), "puzzle 4: "),
        (lambda data: pipeline.evaluate(data, len), "must be a function"),
        (lambda data: pipeline.evaluate(len, data, scheme="random"), "choose from"),
        (lambda data: pipeline.evaluate(len, data, split="dev"), "no split is called"),
        (lambda data: pipeline.evaluate(len, 7), "must be a path"),
        (lambda data: pipeline.score([{"id": 1, "choice": 1}], data), "Prediction objects"),
        (lambda data: pipeline.score([Prediction(source=None, id="1", choice="B")], data), "index from 0"),
        (lambda data: pipeline.score([Prediction(source=None, id="1", choice=1)]), "need --data"),
        (lambda data: pipeline.compare(data, data), "a list"),
    ],
)
def test_bad_calls_are_input_errors(sheet, call, cause):
    with pytest.raises(InputError, match=cause):
        call(sheet)


@pytest.mark.slow
def test_time_and_memory_grow_linearly(all_rows, tmp_path):
    """Each answer has its record, and a caption's worth of trace."""
    costs, trace = [], {"route": "key", "routed_skill": "math", "pairs": "word " * 60, "caption": "word " * 60}
    for total in (101_000, 303_000):
        stretch(data := shutil.copytree(all_rows, tmp_path / str(total)), total)
        puzzles = read_puzzles(data)
        answers = [replace(each, probabilities=(0.2,) * 5, trace=trace) for each in first_right(puzzles, total // 4)]
        write_predictions(file := tmp_path / "file", with_record(answers, puzzles, Selection(split="all"), {}))
        start = time.perf_counter()
        *printed, peak = python("-c", WITH_PEAK, "score", file, "--data", data, "--json").stdout.splitlines()
        costs.append((time.perf_counter() - start, int(peak) * 1024 / 1e9))
        print("{:,} answers: {:.1f} s, {:.2f} GB".format(total, *costs[-1]))
        assert json.loads("".join(printed))["accuracy"] == 25
    assert all(large < 4.5 * small for small, large in zip(*costs, strict=True))


def test_records_inside_a_log_are_named_and_their_endings_found(sheet, tmp_path):
    def sample(number, reply, ending):
        choices = [{"message": {"content": reply}, "stop_reason": ending}]
        return {"id": number, "output": {"choices": choices, "completion": reply}}

    samples = [sample(1, "B", "stop"), sample(2, "D", "max_tokens"), sample(3, "C", "stop"), sample(4, "B", "stop")]
    (log := tmp_path / "log.json").write_text(json.dumps({"samples": samples, "reductions": [{"scorer": "choice"}]}))
    for path in ("output.completion", "output.choices.0.message.content"):
        score = pipeline.score(log, sheet, fields=["records=samples", f"reply={path}"])
        assert (score.accuracy, score.replies_cut) == (75, 1)
    for fields, cause in (
        (["reply=output.completion"], "--field records=samples"),
        (["records=rows"], "no records at 'rows'"),
        (["records=samples", "reply=output.text"], "no line has anything at that path"),
    ):
        with pytest.raises(InputError, match=cause):
            pipeline.score(log, sheet, fields=fields)


def test_unread_replies_say_why_in_the_score_the_table_and_the_report(cli, sheet, tmp_path):
    replies = ["Answer: A, B and C", "Answer: 38", "<think>Answer: C", "Answer: 7"]
    file = lines(tmp_path / "a.jsonl", [{"id": n, "reply": reply} for n, reply in enumerate(replies, 1)])
    other = lines(tmp_path / "b.jsonl", [{"id": n, "reply": "I see nothing."} for n in range(1, 5)])
    causes = ["several options", "a value that is no option", "thoughts never closed", "a value that is no option"]

    assert pipeline.score(file, sheet).unread == Counter(causes)
    assert "1 unread: several options." in cli("score", file, "--data", sheet).stdout
    assert [row["unread"] for row in pipeline.table([file], sheet, by="puzzle").records()] == causes
    cli("report", file, "--data", sheet, "--against", other)
    page = (tmp_path / "a.html").read_text()
    assert "#puzzles?unread=several+options" in page and "#puzzles?other_unread=no+verdict" in page
