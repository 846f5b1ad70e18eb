"""Tables: which columns they have, and that text stays text in each format."""

import csv
import io

import pytest

from smart_solver.evaluation import tables
from smart_solver.evaluation.formats import Gain, Table
from smart_solver.evaluation.intervals import Estimate
from smart_solver.evaluation.scores import compare, score
from smart_solver.puzzle import Skill
from tests.test_scores import puzzle, said

PUZZLES = [puzzle(str(n), skill=Skill.MATH if n < 2 else Skill.PATH, tags=("odd",) * (n % 2)) for n in range(4)]
HALF, ALL = ([said(str(n), int(n >= right)) for n in range(4)] for right in (2, 4))


def test_plain_data_shows_accuracy_alone_and_weights_bring_the_papers_names():
    assert tables.shown_metrics(score(PUZZLES, HALF)) == {"accuracy": "Accuracy"}
    assert tables.breakdown_table(score(PUZZLES, HALF), "skill").header == ["Skill", "Puzzles", "Accuracy"]
    weighted = [puzzle("0", weight=3, text_only=True), puzzle("1")]
    assert list(tables.shown_metrics(score(weighted, [])).values()) == ["O_acc", "WOSA", "Text-WOSA", "VL-WOSA"]


@pytest.mark.parametrize(("by", "expected"), [("skill", {"math": 100, "path": 0}), ("tag", {"odd": 50})])
def test_runs_by_skills_or_tags(by, expected):
    first, second, _ = tables.comparison_table(compare(PUZZLES, {"half": [HALF], "all": [ALL]}), by).records()
    assert {name: first[name] for name in expected} == expected
    assert (first["Accuracy"], second["Gain on the first"], second["Verdict"]) == (50, 50, "noise")


def test_one_row_a_puzzle():
    rows = tables.puzzle_table(PUZZLES, {"half": HALF[1:]}).records()
    assert [(row["answer"], row["choice"], row["right"]) for row in rows] == [
        ("A", None, 0),
        ("A", "A", 1),
        ("A", "B", 0),
        ("A", "B", 0),
    ]
    assert [row["b: right"] for row in tables.puzzle_table(PUZZLES, {"a": HALF, "b": ALL}).records()] == [1] * 4


def test_text_stays_text_in_a_spreadsheet():
    texts = ["=1+1", " @SUM(A1)", "+A1", "-A1", "\t=1", "-2", 'a,"b"\nc;=1']
    table = Table(["=name", "x"], [[text, Estimate(-1.5, (-2, 0))] for text in texts])
    header, *rows = csv.reader(io.StringIO(table.text("csv")))
    assert header == ["'=name", "x", "x low", "x high"] and rows[0][1:] == ["-1.5", "-2", "0"]
    assert [row[0] for row in rows] == [f"'{text}" for text in texts[:5]] + texts[5:]


def test_text_stays_text_in_latex_and_markdown():
    table = Table(["a_b", "x"], [["[1] 5% & $\\input{x}\n|<b>", Gain(-1.5, (-2, 1))]], ["one\n\\two"])
    latex = table.text("latex")
    assert r"a\_b & x \\" in latex and r"one \textbackslash{}two\par" in latex
    cell = r"{[}1] 5\% \& \$\textbackslash{}input\{x\} \textbar{}\textless{}b\textgreater{}"
    assert cell + r" & $-$1.50 ($-$2.0 to +1.0) \\" in latex
    assert table.text("markdown").splitlines()[:3] == [
        "| a_b | x |",
        "| --- | ---: |",
        r"| \[1\] 5% \& \$\\input{x} \|\<b\> | -1.50 (-2.0 to +1.0) |",
    ]
