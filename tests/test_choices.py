"""Reading a choice, or an open answer, from a model's words."""

import json
import time
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smart_solver.evaluation.choices import deciding_token, read_choice, read_open_answer
from smart_solver.evaluation.metrics import is_right
from smart_solver.evaluation.naming import Unread
from smart_solver.evaluation.replies import interpret
from smart_solver.puzzle import LETTERS, Prediction, Puzzle
from tests.published_replies import outcomes
from tests.reply_cases import CHOSEN, UNREAD

COLOURS = ("A red star", "blue", "12", "3.5", "green")


def puzzle_with(*options):
    return Puzzle(source="", id="", group="", question="", options=options)


@pytest.mark.parametrize(
    "reply",
    [
        "Answer: A\nWait, I miscounted. The correct answer is B.",
        "Answer: A\nWait, I miscounted: three.\n\\boxed{B}",
        "Answer: A. Recounting gives \\boxed{3}",
        "Answer: A\nOn a second look there are three.\n\n**B**",
        "\\boxed{B}",
        "Answer: \\(B\\)",
        "Answer: \\( \\text{B} \\)",
        "\\[\n\\text{Answer: B}\n\\]",
        "\\[\n\\boxed{\\text{Answer: } B}\n\\]",
        "Answer: **B**. 3",
        "### Answer\nB. 3",
        "Answer: B, because there are three.",
        "Answer: 3, because there are three.",
        "<answer>B</answer>",
        "It is <|begin_of_box|>B<|end_of_box|>.",
        "So $x = \\boxed{\\textbf{(B) }3}$.",
        "The answer is (B) \\boxed{17}.",
        '```json\n{"answer": "B"}\n```',
        '{"answer": "B", "why": "There are three."}',
        "所以答案是B。",
        "There are three, so option B is correct.",
        "If the answer is A.\nBut that fails, so I choose B.",
        "There are three.\nThat is option B.",
        "Answer: B\nThe answer is unique.",
        "Answer: B\nCompare that with option C.",
        "Answer: B\n\nWhy:\nA. 2 is too few.\nC. 4",
        "b",
        "b)",
        "I first thought the answer is A.\nThat fails, so the only possible answer is B.",
        "The answer is B.\nOption A gives 2. This is incorrect.",
        "Answer: B\nA is correct. C is correct.",
        "Option A is correct. Wait. Option B is the correct answer.",
        "\\boxed{3} \\quad \\boxed{B}",
    ],
)
def test_the_forms_that_models_write(reply):
    assert read_choice(reply, puzzle_with("2", "3", "4", "5")) == 1


@pytest.mark.parametrize(
    ("reply", "choice"),
    [
        ("So it is blue.\nAnswer: B", 1),
        ("**Final answer:** (c)", 2),
        ("Answer:\n\n$\\boxed{\\text{D}}$", 3),
        ("Answer: B. No, wait.\nAnswer: E.", 4),
        ("The answer is B - blue", 1),
        ("Answer: A red star", 0),
        ("Answer: E. green", 4),
        ("Answer: 3.50", 3),
        ("Blue.", 1),
        ("<think>Answer: A</think>Answer: C", 2),
        ("Answer: C\nThis answer is consistent.", 2),
    ],
)
def test_a_choice_by_label_or_text(reply, choice):
    assert read_choice(reply, puzzle_with(*COLOURS)) == choice


@pytest.mark.parametrize(
    "reply",
    [
        "Answer: A\n</think>\nI cannot tell.",
        "<think>Answer: A",
        "A star is hard to see. B is blue.",
        "Answer: A star, perhaps.",
        "Answer: A or B",
        "Answer: A, B, C",
        "Answer: (A) or (B)",
        "\\boxed{A} or \\boxed{B}",
        "Answer: C. blue",
        "Answer: A. Actually it is D.",
        "Answer: A. Hmm, it is D.",
        "Answer: A\nWait, that is wrong.",
        "Answer: A\nThe answer is not A.",
        "Answer: A\nAnswer: 13",
        "Answer: B - no, wait, C",
        "Answer: B. 17",
        "Answer: F",
        "Answer: LETTER",
        "A (B)",
        "\\boxed{A} \\text{ and } \\boxed{C}",
        "\\boxed{A} \\quad \\boxed{C}",
        "Answer: \\boxed{A} or C",
        "所以不应选A。",
        "A, A, D",
        "A 10 is",
        "Neither (A) nor (B) is the answer.",
        "A is correct. B is correct.",
        "If the answer is B.",
        "The wrong answer is B.",
        "It cannot be option C.",
        "The options are:\nA. A red star\nB. blue",
        "",
    ],
)
def test_reading_never_guesses(reply):
    assert isinstance(read_choice(reply, puzzle_with(*COLOURS)), Unread)


@pytest.mark.parametrize(("options", "reply", "expected"), [*CHOSEN, *UNREAD])
def test_a_reply_gives_its_choice_or_why_it_has_none(options, reply, expected):
    found = read_choice(reply, puzzle_with(*options), labels=LETTERS)
    assert (found if isinstance(found, Unread) else LETTERS[found]) == expected


def test_the_labels_are_those_that_the_model_was_shown():
    mixed, shuffled = puzzle_with("A, B, and C", "C", "E", "B and E"), puzzle_with("C", "A", "B")
    assert [read_choice(f"Answer: {said}", mixed) for said in "PQRSCEA"] == [0, 1, 2, 3, 1, 2, Unread.NO_OPTION]
    for reply in ("A", "(A)", "Answer: A"):
        assert [read_choice(reply, shuffled, labels=labels) for labels in (None, LETTERS)] == [1, 0]


def test_the_last_letter_is_a_label_and_the_pronoun_is_not():
    many = puzzle_with(*(f"{number} cm" for number in range(len(LETTERS))))
    replies = (f"Answer: {LETTERS[-1]}", "Answer: I", "Answer: I cannot tell.")
    assert [read_choice(reply, many) for reply in replies] == [len(LETTERS) - 1, 8, Unread.NO_VERDICT]


@pytest.mark.parametrize(
    ("options", "reply", "choice"),
    [
        (("1, 2, 3", "2, 1, 3"), "Answer: 1,2,3", 0),
        (("1, 2, 3", "4, 5, 6"), "Answer: 3, 1, 2", Unread.NO_OPTION),
        (("3 \\times 4", "5 \\times 5"), "Answer: 2 \\times 6", Unread.NO_OPTION),
        (("Yes", "No"), "No, the bar is not the tallest.", 1),
        (("about 2 hours", "about 3.5 hours"), "B. 3.5", 1),
    ],
)
def test_an_option_by_its_value(options, reply, choice):
    assert read_choice(reply, puzzle_with(*options)) == choice


def test_a_pattern_replaces_the_usual_forms():
    replies = ("PICK=A PICK=blue\nAnswer: C", "Answer: C")
    assert [read_choice(reply, puzzle_with(*COLOURS), r"PICK=(\w+)") for reply in replies] == [1, Unread.NO_VERDICT]
    assert read_open_answer("1, then 25!", r"\d+") == ("25", None)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("So $\\boxed{\\frac{1}{2}}$.", "\\frac{1}{2}"),
        ("The answer is $\\boxed{\\{1, 2\\}}$", "\\{1, 2\\}"),
        ("Answer: 3\nWait. The answer is **12.5 cm**.", "12.5 cm"),
        ("Answer: 7, because 3 + 4 = 7.", "7"),
        ("Answer: the red one", "the red one"),
        ("13", "13"),
        ("So it is 40 + 1.\n#### 41", "41"),
        ("The answer is 41. No, it is 42.", Unread.TAKEN_BACK),
        ("Answer:\n1. Count the cubes in", Unread.NO_VERDICT),
        ("<think>Answer: 3", Unread.STILL_THINKING),
        ("Answer: ANSWER", Unread.NO_VERDICT),
        ("Answer: 3\nWait, that is wrong.", Unread.TAKEN_BACK),
        ("I cannot see the picture.", Unread.NO_VERDICT),
        ("\\boxed{1} or \\boxed{2}", Unread.SEVERAL),
        ("", Unread.NO_VERDICT),
    ],
)
def test_an_open_answer(reply, answer):
    assert read_open_answer(reply) == ((None, answer) if isinstance(answer, Unread) else (answer, None))


@pytest.mark.parametrize(
    ("tokens", "at"),
    [(["B", "?", " Answer", ":", " (B", ")", ", since", " B", " fits"], 4), (["Look", " at", " B"], None)],
)
def test_the_token_that_decides(tokens, at):
    assert deciding_token(tokens, "ABC") == at


@given(st.lists(st.sampled_from(["Answer:", "\\boxed{", "}", "A", "(B)", " ", "\n", "<answer>", "$", "3", " or "])))
def test_a_closing_answer_line_wins_over_whatever_came_before(pieces):
    assert read_choice("".join(pieces) + "\n\nAnswer: C", puzzle_with("2", "3", "4", "5")) == 2


@pytest.mark.parametrize(
    "loop", ["Answer: ", "\\boxed{", "<answer>", " ", "\n", "*", "the answer is so ", "(A) ", "B,"]
)
def test_a_model_that_loops_is_read_quickly(loop):
    start = time.process_time()
    read_choice("Answer:" + loop * (100_000 // len(loop)) + "?", puzzle_with(*COLOURS))
    assert time.process_time() - start < 2


def test_replies_in_the_forms_of_public_bug_reports(real_data):
    for case in map(json.loads, (real_data / "faults" / "replies.jsonl").read_text(encoding="utf-8").splitlines()):
        answer = LETTERS.index(case["answer"]) if case["options"] else None
        puzzle = replace(puzzle_with(*case["options"]), answer=answer, answer_text=case["answer"])
        [found] = interpret([(puzzle, Prediction(source="", id="", choice=None, trace=case))], "strict")
        assert is_right(puzzle, found) == case["right"], case


@pytest.mark.integration
def test_published_replies(real_data):
    counts = [Counter(outcome for outcome, _ in outcomes(file)) for file in (real_data / "replies").glob("*.jsonl.xz")]
    closing = [count.total() - count["other"] for count in counts]
    assert sum(closing) > 3000
    assert all(count["read"] >= 0.99 * total for count, total in zip(counts, closing, strict=True))
    assert sum(count["misread"] for count in counts) <= sum(closing) / 1000
