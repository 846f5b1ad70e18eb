"""`compare` as a paper's main table: names and fields, published figures, LaTeX that fits, and the figure."""

import csv
import gzip
import io
import json
import lzma
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from smart_solver import pipeline
from smart_solver.data.splits import TEST_ROOTS
from smart_solver.errors import InputError
from smart_solver.evaluation import latex, tables
from smart_solver.evaluation.answers import read_answers
from smart_solver.evaluation.asked import Selection
from smart_solver.evaluation.estimator import Estimator, baselines
from smart_solver.evaluation.formats import Gain, Table
from smart_solver.evaluation.published import PUBLISHED, TEXT_SUBSET, published_for
from smart_solver.evaluation.scope import Scope
from smart_solver.evaluation.scores import compare, score
from smart_solver.puzzle import LETTERS, Skill
from smart_solver.report import figure
from tests.test_scores import puzzle, said

SKILLS = [skill for skill in Skill if skill != Skill.ORDER]
AWKWARD = r"50% of a_b & {c} \input{x} $#^~ <|> [1]* -- café " + "checkpoints/solver.value_rule=nearest/" * 2


def many(roots=21, instances=30):
    """As in SMART-101's test split, some skills have one root."""
    return [
        puzzle(
            f"{root}/{n}",
            group=str(root),
            skill=SKILLS[root if root < 8 else root % 6],
            answer=n % 3,
            answer_text=str(n % 3 + 1),
        )
        for root in range(roots)
        for n in range(instances)
    ]


def scoring(puzzles, share, seed=0, **trace):
    """Answers that are right for about this share, and more so in some roots."""
    rng = np.random.default_rng(seed)
    ease = {root: share * rng.uniform(0.5, 1.5) for root in dict.fromkeys(p.group for p in puzzles)}
    return [said(p.id, p.answer if rng.random() < ease[p.group] else (p.answer + 1) % 3, trace=trace) for p in puzzles]


def main_table(names=("a", "b", "c", "d"), by="skill", puzzles=None, **trace):
    puzzles = puzzles or many()
    answers = {name: [scoring(puzzles, 0.1 + 0.2 * at, at, **trace)] for at, name in enumerate(names)}
    beside = baselines(Estimator(puzzles, False), [0] * len(puzzles))
    return tables.comparison_table(compare(puzzles, answers), by, beside, PUBLISHED["puzzle"].rows)


def test_every_cell_has_its_interval_and_every_gain_its_verdict():
    table = main_table()
    rows = {row["Answers"]: row for row in table.records()}
    for skill in SKILLS:
        for name in (*"abcd", "Best single letter (A)", "Guess from the options"):
            assert 0 <= rows[name][f"{skill} low"] <= rows[name][skill] <= rows[name][f"{skill} high"] <= 100
        gain = f"Gain on the first: {skill}"
        assert rows["d"][gain] == pytest.approx(rows["d"][skill] - rows["a"][skill])
        assert rows["d"][f"Verdict: {skill}"] == ("better" if rows["d"][f"{gain} low"] > 0 else "noise")
        assert rows["Chance"][skill] == pytest.approx(100 / 3)
    assert [rows[name][SKILLS[-1]] for name in ("Puzzles", "Roots")] == [30, 1]
    assert [rows[name]["Accuracy"] for name in ("Puzzles", "Roots", "CLIP (quoted)")] == [630, 21, 24.1]
    assert rows["d"]["Verdict"] == rows["d"][f"Verdict: {SKILLS[-1]}"] == "better"
    assert any("single root (as in algebra, measure)" in note for note in table.notes)


def test_the_best_value_is_bold_and_a_quoted_one_never():
    table = main_table("abcd", None)
    value = f"{table.rows[3][1].value:.2f}"
    assert re.findall(r"\*\*(.*?)\*\*", table.text("markdown")) == [value]
    assert re.findall(r"\\textbf\{(.*?)\}", table.text("latex")) == [value]


def test_a_gain_on_chance_is_the_score_less_chance():
    puzzles = [puzzle(str(n), options=tuple("12345"), answer=n % 5, answer_text=str(n % 5 + 1)) for n in range(200)]
    result = score(puzzles, [said(p.id, p.answer if int(p.id) > 6 else None) for p in puzzles])
    assert result.baselines["Chance"]["gain"].interval == pytest.approx(np.array(result.intervals["accuracy"]) - 20)
    assert result.baselines["Chance"]["gain"].interval[1] < 80
    assert "| Chance | 20.00 | +76.50 (+72.9 to +78.3) | ours is better |" in tables.score_table(result, "ours").text(
        "markdown"
    )


@pytest.mark.parametrize(
    ("roots", "share", "note"), [(21, 0.04, "end at 15.5 "), (3, 0.01, "end at 56.1 "), (21, 9, "start at 84.5 ")]
)
def test_an_end_that_only_the_roots_set_is_explained(roots, share, note):
    puzzles = many(roots)
    answers = scoring(puzzles, share)
    for table in (
        tables.score_table(score(puzzles, answers)),
        tables.comparison_table(compare(puzzles, {"a": [answers]})),
    ):
        assert any(note in each for each in table.notes)
    assert "whatever" not in str(tables.score_table(score(puzzles, answers, fixed_roots=True)).notes)
    assert "whatever" not in str(tables.score_table(score(many(), scoring(many(), 0.5))).notes)


def test_a_gain_that_seems_impossible_is_explained():
    assert "seems to allow" in str(main_table().notes)
    assert "seems to allow" not in str(main_table("ab", None).notes)


def test_the_table_by_puzzle_says_why_one_is_unanswered():
    traces = [{"replies_cut": 1}, {"replies_unread": 1}, {"replies_failed": 2}, {}]
    answers = [said(str(n), None, trace=trace) for n, trace in enumerate(traces)] + [said("4", 0, trace=traces[0])]
    rows = tables.puzzle_table([puzzle(str(n)) for n in range(6)], {"a": answers}).records()
    assert [row["unanswered"] for row in rows] == ["cut", "unread", "failed", "blank", None, "missing"]


@pytest.fixture
def files(puzzles, tmp_path, monkeypatch):
    """Both files have both columns, so only a field of its own tells them apart."""
    monkeypatch.chdir(tmp_path)
    rows = [{"q": p.id, "good": LETTERS[p.answer], "bad": LETTERS[(p.answer + 1) % 5]} for p in puzzles]
    (tmp_path / "lr=1.json.xz").write_bytes(lzma.compress(json.dumps(rows).encode()))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    return ["lr=1.json.xz", "k=2=b.jsonl.gz"]


def test_each_file_has_its_own_name_and_fields(cli, files, practice):
    shared = ["--data", practice, "--split=all", "--field=id=q", "--field=reply=bad"]
    printed = cli("compare", *files, *shared, "--field=k=2:choice=good", "--format=csv").stdout
    rows = [(row["Answers"], float(row["Accuracy"])) for row in csv.DictReader(io.StringIO(printed))]
    assert rows[:3] == [("lr=1.json.xz", 0), ("k=2", 100), ("Chance", pytest.approx(20))]
    named = {"x": files[0], "y": files[0]}
    found = pipeline.compare(named, practice, "all", fields={"id": "q", "x:answer": "good", "y:reply": "bad"})
    assert [(row.name, row.accuracy.value) for row in found] == [("x", 100), ("y", 0)]

    for more, cause in {
        "--field=z:reply=good": "z is none of the files",
        "--field=k=2:reply=gone": "no column is called 'gone'",
        "k=2=lr=1.json.xz": "k=2 is given twice",
        "--published": "only for SMART-101",
    }.items():
        assert cause in cli("compare", *files, *shared, more, code=2).stderr


def test_a_damaged_archive_is_named(cli, files, practice, tmp_path):
    (tmp_path / files[0]).write_bytes((tmp_path / files[0]).read_bytes()[:-40])
    assert "cannot be unpacked" in cli("score", files[0], "--data", practice, code=2).stderr


def quoted_for(roots=TEST_ROOTS, instances=300, are_changed=False, **selection):
    puzzles = [replace(puzzle(f"{r}/{n}", group=r), source="smart101") for r in roots for n in range(instances)]
    scope = Scope(puzzles, puzzles, [], Selection(**{"split": "test"} | selection), False, None, "", "")
    rows, notes = published_for(scope, are_changed)
    return {row.name: row.accuracy for row in rows}, " ".join(notes)


def test_published_figures_are_those_of_the_split_and_say_when_the_puzzles_differ():
    rows, notes = quoted_for()
    assert rows == {"ResNet-50 + BERT": 18.9, "CLIP": 24.1, "Challenge solution": 29.5, "Second graders": 77.1}
    assert "arXiv 2406.05963" in notes and "NOT THE SAME" not in notes
    assert "on 6,300, the rest on 126" in quoted_for(instances=6)[1]
    assert "NOT THE SAME PUZZLES" in quoted_for(are_changed=True)[1]
    assert "NOT THE SAME PUZZLES" in quoted_for(scheme="answer")[1]
    assert "this split has 100" in quoted_for(scheme="few-shot")[1]
    assert "NOT THE SAME" not in quoted_for(scheme="few-shot", shots=10)[1]
    assert quoted_for(scheme="instance")[0]["ResNet-50 + BERT"] == 50.2
    assert quoted_for(TEXT_SUBSET, scheme="instance")[0]["The authors' model"] == 55.9
    assert np.mean(list(TEXT_SUBSET.values())) == pytest.approx(55.9, abs=0.1)
    for other in ({"split": "val"}, {"scheme": "group"}, {"folds": 5}):
        with pytest.raises(InputError, match="no figure is known"):
            quoted_for(**other)


def test_the_figure_draws_the_table_and_needs_no_colour():
    table = main_table(["a", "b", "c", r"$\frac{$"])
    drawn = figure.draw(table)
    assert len(drawn.axes) == len(SKILLS) + 1
    lines = drawn.axes[-1].lines
    marks = [line for line in lines if line.get_label() in figure.MARKS]
    overall = [row["Accuracy"] for row in table.records()[:-2]]
    assert [mark.get_xdata()[0] for mark in marks] == overall
    assert [mark.get_marker() for mark in marks] == [*"o^^^", *"sss", *"xxxx"]
    assert table.rows[0][len(SKILLS) + 1].interval in [tuple(line.get_xdata()) for line in lines]
    assert len({shape for shape, _, _ in figure.MARKS.values()}) == len(figure.MARKS)


def test_a_mark_shows_its_own_verdict_whatever_a_tag_is_called():
    puzzles = [puzzle(str(n), tags=("WOSA" if n < 50 else "Accuracy",)) for n in range(200)]
    first = [said(p.id, int(p.tags == ("Accuracy",))) for p in puzzles]
    second = [said(p.id, int(p.tags == ("WOSA",))) for p in puzzles]
    drawn = figure.draw(tables.comparison_table(compare(puzzles, {"a": [first], "b": [second]}), "tag"))
    marks = [[line.get_marker() for line in axes.lines if line.get_label() in figure.MARKS] for axes in drawn.axes]
    assert marks == [["o", "^"], ["o", "v"], ["o", "^"]]


def test_a_figure_tells_apart_long_names_that_differ_in_the_middle():
    names = [f"checkpoints/sweep-lr1e-{power}/run/predictions.jsonl" for power in (4, 5)]
    labels = figure.draw(main_table(names, None)).axes[0].get_yticklabels()
    assert [label.get_text().replace("\n", "") for label in labels[:2]] == names


def test_the_file_that_answers_other_puzzles_is_named(cli, tmp_path):
    (tmp_path / "data.csv").write_text("id,Question,A,B,Answer\n1,Which?,x,y,A\n2,And now?,x,y,B\n")
    for name, last in {"ours": 2, "theirs": 9}.items():
        (tmp_path / f"{name}.csv").write_text(f"id,choice\n1,A\n{last},B\n")
    refused = cli("compare", tmp_path / "ours.csv", tmp_path / "theirs.csv", "--data", tmp_path / "data.csv", code=2)
    assert "theirs.csv: unknown id '9'" in refused.stderr


def test_a_table_is_utf8_in_any_locale(tmp_path):
    (data := tmp_path / "data.csv").write_text("id,Question,A,B\n1,Is β small?,x,y\n", encoding="utf-8")
    (answers := tmp_path / "answers.csv").write_text("id,choice\n1,A\n")
    command = [sys.executable, "-m", "smart_solver", "score", answers, "--data", data, "--by=puzzle", "--format=csv"]
    assert "β".encode() in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_a_packed_submission_is_read_and_no_output_is_named_as_packed(cli, practice, tmp_path):
    (file := tmp_path / "s.json.gz").write_bytes(gzip.compress(b'{"VLAR": [{"Id": "1", "Answer": "B", "Time": 2}]}'))
    assert [answer.choice for answer in read_answers(file)] == [1]
    refused = cli("predict", "reasoner-small", "--data", practice, "--out", tmp_path / "p.jsonl.gz", code=2)
    assert "leave .gz out" in refused.stderr


def test_a_packed_table_is_read_as_a_table(tmp_path):
    (file := tmp_path / "answers.csv.gz").write_bytes(gzip.compress(b"id,answer\n1,B\n"))
    assert [answer.choice for answer in read_answers(file)] == [1]


def test_a_figure_is_written_in_each_format_and_replaces_only_its_like(cli, files, practice, tmp_path):
    command = ["compare", files[0], r"$\frac{$=b.jsonl.gz", "--data", practice, "--split=all", "--field=id=q"]
    command += ["--field=reply=good", "--figure"]
    for name, start in {"f.pdf": b"%PDF", "f.svg": b"<?xml", "f.png": b"\x89PNG"}.items():
        for _ in range(2):
            cli(*command, name)
        assert (tmp_path / name).read_bytes().startswith(start)
    Image.new("RGB", (9, 9)).save("photo.png")
    assert "left alone" in cli(*command, "photo.png", code=2).stderr
    assert ".pdf, .svg, .png" in cli(*command, "f.jpg", code=2).stderr


@pytest.fixture
def pdflatex(tmp_path):
    """Gives the number of pages, and fails on an error or on anything that is too wide or too high."""
    if not shutil.which("pdflatex"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("pdflatex is not on PATH")

    def compile(body, size=10):
        start = rf"\documentclass[{size}pt]{{article}}\usepackage{{booktabs}}\begin{{document}}"
        (tmp_path / "page.tex").write_text(f"{start}\n{body}\n\\end{{document}}\n", encoding="utf-8")
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "page.tex"]
        log = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False
        ).stdout
        assert not re.findall(r"(?m)^(?:!|Overfull|.*too large).*\n.*", log)[:5]
        return int(re.search(r"\((\d+) pages?,", log)[1])

    return compile


def floated(table):
    return rf"\begin{{table}}\centering\caption{{Ours.}}{table.text('latex')}\end{{table}}"


@pytest.mark.integration
@pytest.mark.parametrize("size", [10, 12])
def test_the_main_table_fits_one_page_of_a_plain_article(pdflatex, size):
    usage = {"requests": 3, "prompt_tokens": 90_000, "completion_tokens": 50_000}
    for table in (main_table(), main_table(by=None, **usage), main_table(["BakLLaVA", AWKWARD], **usage)):
        assert pdflatex(floated(table), size) == 1


@pytest.mark.integration
def test_every_other_table_fits_the_pages_width(pdflatex):
    puzzles = [
        replace(p, weight=n % 3 + 1, text_only=n % 2, tags=(AWKWARD, "W" * 70)) for n, p in enumerate(many(101, 4))
    ]
    answers = scoring(puzzles, 0.5, route="value", routed_skill="math")
    result = score(puzzles, answers)
    every = [tables.score_table(result, AWKWARD), tables.puzzle_table(puzzles[:80], {"a": answers[:80]})]
    every += [tables.breakdown_table(result, by) for by in ("skill", "tag", "root")]
    every += [main_table([AWKWARD, "M" * 90, "c"], by, puzzles) for by in (None, "skill", "tag", "root")]
    every.append(Table(["Ours (β=0.5, τ≥1)", "!`"], [[latex.MATHS, 1]]))
    every.append(Table([AWKWARD, "x"], [["*", Gain(-1.5, (-2, 1))], ["[1]", None]], [AWKWARD]))
    assert pdflatex("\n".join(table.text("latex") for table in every)) > 5


@pytest.mark.integration
def test_two_published_files_as_a_table_and_a_figure(cli, real_data, all_rows, pdflatex, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    files = [f"{name}={real_data}/replies/smart101-{name}.json.xz" for name in ("bakllava", "llava_dpt")]
    command = ["compare", *files, "--data", all_rows, "--field=id=im", "--field=reply=answer_llava", "--published"]
    latex = cli(*command, "--by=skill", "--format=latex", "--figure", tmp_path / "f.pdf").stdout
    assert all(part in latex for part in ("11.89", "29.50", "Guess from the", "end at 15.5")) and "SAME" not in latex
    assert pdflatex(rf"\begin{{table}}{latex}\end{{table}}") == 1
