import pytest
from hypothesis import given
from hypothesis import strategies as st

from smart_solver.errors import InputError
from smart_solver.evaluation.answers import read_answers, write_predictions, write_submission
from smart_solver.evaluation.scores import score
from smart_solver.evaluation.values import nearest_option, same_value
from smart_solver.puzzle import Prediction, Puzzle, Skill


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
