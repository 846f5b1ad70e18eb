from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smart_solver.errors import InputError
from smart_solver.evaluation import maths
from smart_solver.evaluation.answers import read_answers, write_predictions, write_submission
from smart_solver.evaluation.intervals import verdict
from smart_solver.evaluation.metrics import is_right
from smart_solver.evaluation.scores import compare, score
from smart_solver.evaluation.values import nearest_option, same_value
from smart_solver.puzzle import Prediction, Puzzle, Skill
from tests.reply_cases import DIFFERENT, EQUAL


def puzzle(id, **facts):
    usual = {"group": id, "options": ("1", "2", "3"), "answer": 0, "answer_text": "1"}
    return Puzzle(source="s", id=id, question="?", **usual | facts)


def said(id, choice, **more):
    return Prediction(source="s", id=id, choice=choice, **more)


def test_the_papers_row():
    weights = {"text right": 30, "text wrong": 67, "vision right": 34, "vision wrong": 105}
    puzzles = [puzzle(name, weight=weight, text_only="text" in name) for name, weight in weights.items()]
    result = score(puzzles, [said(name, int("wrong" in name)) for name in weights])
    assert [round(figure, 2) for figure in (result.text_wosa, result.vl_wosa, result.wosa)] == [30.93, 24.46, 27.12]
    assert result.accuracy == 50


def test_unanswered_puzzles_are_wrong_and_counted():
    result = score([puzzle(name) for name in "abcd"], [said("a", 0), said("b", None)])
    assert (result.puzzles, result.unanswered, result.accuracy, result.text_wosa) == (4, 3, 25, None)


@pytest.mark.parametrize(
    ("answers", "cause"),
    [([said("z", 0)], "unknown id 'z'"), ([said("a", 0)] * 2, "repeated id 'a'"), ([said("a", 3)], "its 3 options")],
)
def test_answers_that_do_not_fit_are_errors(answers, cause):
    with pytest.raises(InputError, match=cause):
        score([puzzle("a")], answers)


def test_by_skill_by_root_values_and_the_router():
    puzzles = [puzzle("1/1", group="1", skill=Skill.MATH), puzzle("2/1", group="2", skill=Skill.PATH)]
    answers = [
        said("1/1", 0, generated="0", trace={"route": "value", "routed_skill": "algebra"}),
        said("2/1", 1, generated="1.0", trace={"route": "value", "routed_skill": "math"}),
    ]
    result = score(puzzles, answers)
    assert (result.by_skill["math"].accuracy, result.by_skill["math"].s_acc) == (100, 0)
    assert (result.by_root["2"].accuracy, result.by_root["2"].s_acc) == (0, 100)
    assert (result.router_accuracy, result.router_skill_accuracy) == (50, 0)


@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        ("7", ["1", "6", "8"], 1),
        ("07", ["7", "07"], 1),
        ("4", ["4", "4"], 0),
        ("impossible", ["3", "Impossible"], 1),
        ("9", ["Impossible", "3"], 1),
        ("11 cm", ["2 cm", "12 cm"], 1),
        ("-6", ["-7", "/4", "+6", "x9"], None),
        ("a cat", ["1", "2"], None),
    ],
)
def test_nearest_option(value, options, expected):
    assert nearest_option(value, options) == expected


def test_unlike_words_are_not_one_value():
    assert not same_value("cat", "dog")
    assert not same_value("cat", "0")


@given(st.lists(st.tuples(st.none() | st.integers(0, 8), st.text()), min_size=1, max_size=5))
def test_both_kinds_of_answer_file_read_back(tmp_path_factory, entries):
    path = tmp_path_factory.getbasetemp() / "answers"
    answers = [said(str(n), c, generated=text, trace={"caption": text}) for n, (c, text) in enumerate(entries)]
    write_predictions(path, answers)
    assert read_answers(path) == answers
    write_submission(path, answers)
    assert [(a.id, a.choice) for a in read_answers(path)] == [(a.id, a.choice) for a in answers]


def test_a_comparison_has_the_scores_figures():
    puzzles = [puzzle(str(n), group=str(n % 3 + 10), weight=n + 1, text_only=n < 2, skill=Skill.MATH) for n in range(9)]
    answers = [said(str(n), n % 2, trace={"route": "value", "routed_skill": "math"}) for n in range(8)]
    for fixed_roots in (False, True):
        result, [row] = score(puzzles, answers, None, fixed_roots), compare(puzzles, {"a": [answers]}, fixed_roots)
        for metric in ("accuracy", "s_acc", "wosa", "text_wosa", "vl_wosa", "router_accuracy"):
            assert row.estimate(metric) == result.estimate(metric) is not None
        assert row.by_root == {root: figures.estimate("accuracy") for root, figures in result.by_root.items()}


def test_lost_replies_are_counted_with_their_causes():
    traces = [{"replies_failed": 2, "failures": ["400", "400"]}, {"replies_unread": 1, "replies_cut": 3}]
    traces.append({"reasoning_cut": True, "replies_failed": "many"})
    result = score(
        [puzzle(name) for name in "abc"], [said(n, None, trace=t) for n, t in zip("abc", traces, strict=True)]
    )
    assert (result.replies_cut, result.replies_unread, result.replies_failed, result.failures) == (4, 1, 2, {"400": 2})


def test_baselines_are_paired_and_get_no_open_question_right():
    puzzles = [puzzle(str(n), answer=n % 3) for n in range(30)]
    puzzles += [puzzle(str(n), options=(), answer=None) for n in range(30, 60)]
    chance = score(puzzles, [said(p.id, p.answer) for p in puzzles]).baselines["Chance"]
    assert (chance["accuracy"].value, chance["gain"].value) == pytest.approx((100 / 6, 100 / 3))
    assert verdict(chance["gain"]) == "better"


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("0.5", r"$\frac{1}{2}$"),
        ("5√3", r"$5 \sqrt{3}$"),
        ("4*pi", r"4\pi"),
        ("sqrt(2)/2", r"\frac{1}{\sqrt2}"),
        ("360/7", r"$\boxed{\frac{360}7}$"),
        ("69°", "69{degrees}"),
        ("6 cm", "6"),
        ("2 dogs", "2"),
        ("1,000", "1000"),
        ("(3, -4)", "(3,-4)"),
        ("1 : 2", "1:2"),
        ("A Dog ", "a dog"),
        ("20%", "20"),
        (r"12.5\%", "12.5"),
        ("0.125", "12.5 %"),
        (r"2(\frac{1}{2})", "1"),
        (r"4\left(\frac{1}{3}\right)", "4/3"),
        ("(2)(3)", "6"),
        (r"2\sqrt2-2", r"$2(\sqrt{2}-1)$"),
        (r"\log_2(8)", "3"),
        ("2 1/2", "2.5"),
        (".5", "0.5"),
        ("$5", "5"),
        ("36/13", "\frac{36}{13}"),
        (r"8\sqrt3 \text{ square inches}", r"8\sqrt{3}{squareinches}"),
        ("12 square units", "12"),
        ("5 centimeters", "5 cm"),
        ("5m", "5 metres"),
        ("6 months", "6"),
        ("5 mins", "5 minutes"),
        ("$12 per hour", "12"),
        ("x + x", "2x"),
        ("3", "x = 3"),
        (r"\sqrt2 \approx 1.41", "√2"),
        ("2**3", "8"),
        ("0.1 + 0.2", "0.3"),
        (r"2^{0.5}", "√2"),
        ("y = 0.5x", r"y=\frac{x}{2}"),
        *EQUAL,
    ],
)
def test_open_answers_that_are_right(answer, reference):
    assert same_value(answer, reference)


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("on", "no"),
        ("a1", "1a"),
        ("12:30", "2:05"),
        ("3 pm", "3 am"),
        ("5 cm", "5 mm"),
        ("5 or 6", "5"),
        ("(-4,3)", "(3,-4)"),
        ("1/3", "0.3"),
        ("1000%", "10%"),
        ("10%", "10 cm"),
        (r"2(\frac{1}{2})", "2.5"),
        ("2(1/2)", "5/2"),
        ("2(3)", "5"),
        ("5 meters", "5 cm"),
        (r"\frac{1}{", "1"),
        (r"\frac{1}{2004!}", r"\frac{1}{2006!}"),
        (r"(10^{-20}, 1)", r"(10^{-21}, 1)"),
        ("0.3333333", "1/3"),
        ("1.4142136", "√2"),
        ("5m", "5"),
        ("one hundredth", "1"),
        ("x_1 = 2 \\quad x_2 = 3", "3"),
        ("$12 per hour", "$12 per day"),
        ("2", "$2 s$"),
        ("s^2 - 2 s", "s^2 - 2"),
        ("1", "2x + z = 1"),
        ("x = 2 or x = 3", "3"),
        ("5 cents", "$5"),
        *DIFFERENT,
    ],
)
def test_open_answers_that_are_wrong(answer, reference):
    assert not same_value(answer, reference)


def test_an_answer_is_never_run_and_cannot_hang_the_scorer(tmp_path, monkeypatch, caplog):
    assert not same_value(f"open('{tmp_path}/ran', 'w').write('1')+1", "1+1")
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(maths, "CPU_SECONDS", 0.3)
    assert not same_value("9^{9^{9^{9}}}", "5") and "took too long" in caplog.text
    monkeypatch.undo()
    assert same_value("2^3", "8")


def test_mathvistas_floats_are_rounded_as_its_authors_do():
    asked = replace(puzzle("a", options=(), answer=None, answer_text="0.33", tags=("float",)), source="mathvista")
    answer = said("a", None, generated="0.3333")
    assert is_right(asked, answer) and not is_right(replace(asked, source="s"), answer)
    finer = replace(asked, answer_text="1.2", question="How far? Round the answer to 2 decimal places.")
    assert [is_right(finer, said("a", None, generated=text)) for text in ("1.24", "1.204")] == [False, True]


@given(st.fractions(max_denominator=999), st.fractions(max_denominator=999), st.integers(-99, 99))
def test_numbers_are_equal_only_if_they_are(first, second, power):
    assert same_value(str(first), str(second)) == (first == second)
    small, other = f"{first.numerator}e{power}", rf"{second.numerator} \times 10^{{{power}}}"
    assert same_value(small, other) == (first.numerator == second.numerator)
