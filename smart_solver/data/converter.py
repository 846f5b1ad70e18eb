"""A table's row to a puzzle's content. `--data` and `import table` both come through here.

They differ only in how they find a row's columns and its picture. A faulty row is repaired as far as is safe, and the
caller decides if that is an error.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TypedDict

from smart_solver.data.cells import Options, without_last_blanks
from smart_solver.data.keys import AnswerForm, parse_answer
from smart_solver.puzzle import LETTERS, Skill

MAX_QUESTION_CHARACTERS = 10_000
MAX_OPTION_CHARACTERS = 1_000
MAX_WEIGHT = 1e15
"""Far below where a sum of weights, or of their squares, overflows."""
SKILL_NAMES = {skill.value: skill for skill in Skill} | {"arithmetic": Skill.MATH}
SURROGATE = re.compile("[\ud800-\udfff]")


class Content(TypedDict):
    """These fields of a Puzzle."""

    question: str
    options: tuple[str, ...]
    answer: int | None
    answer_text: str | None
    rationale: str
    skill: Skill | None
    weight: float


def convert(
    cells: Mapping[str, str],
    options: Options,
    faults: list[str],
    form: AnswerForm = "letter",
    may_be_open: bool = False,
    keeps_last_blank: bool = False,
) -> Content:
    """`cells` are by our names for the columns. Adds to `faults` whatever had to be repaired.

    At the end of a user's row a blank option is none, while SMART-101's and the challenge's rows `keeps_last_blank`.
    """
    question = cells.get("question", "")
    key = cells.get("answer", "")
    texts = options.texts
    # One blank among five is a real, empty option.
    has_empty_option = len(texts) == 5 and texts.count("") == 1 and (keeps_last_blank or texts[-1])
    if texts and not any(texts):  # They are drawn in the picture, or else the question is open.
        letters = LETTERS[: len(texts)]
        options = Options(letters if not may_be_open or key.strip("(). ") in letters else ())
    elif "" in texts and not has_empty_option:
        options = Options(without_last_blanks(texts))
        if "" in options.texts:
            faults.append(f"option {LETTERS[min(texts.index(''), len(LETTERS) - 1)]} is empty, but a later one is not")
    try:
        check_text(question, options.texts, may_be_open)
    except ValueError as error:
        faults.append(str(error))
        question = SURROGATE.sub("?", question[:MAX_QUESTION_CHARACTERS])
        options = Options(_repaired(options.texts))
    answer = None
    answer_text = key or None
    if options.texts:
        answer = parsed(lambda text: parse_answer(text, options, form), key, None, faults)
        answer_text = None if answer is None else options.texts[answer]
    return {
        "question": question,
        "options": tuple(options.texts),
        "answer": answer,
        "answer_text": answer_text,
        "rationale": cells.get("rationale", ""),
        "skill": parsed(parse_skill, cells.get("skill"), None, faults),
        "weight": parsed(parse_weight, cells.get("weight"), 1.0, faults),
    }


def parsed[Value, Default](
    parse: Callable[[str], Value], text: str | None, otherwise: Default, faults: list[str]
) -> Value | Default:
    """`otherwise` for a cell that is empty or faulty."""
    try:
        return parse(text) if text else otherwise
    except ValueError as error:
        faults.append(str(error))
        return otherwise


def is_unicode(text: str) -> bool:
    """False for half a surrogate pair, which JSON can spell and no tokenizer takes."""
    return text.isascii() or not SURROGATE.search(text)


def parse_skill(text: str) -> Skill:
    """By its name, in any case."""
    if text.lower() not in SKILL_NAMES:
        raise ValueError(f"the skill {text!r} is none of {', '.join(SKILL_NAMES)}")
    return SKILL_NAMES[text.lower()]


def check_text(question: str, options: Sequence[str], may_be_open: bool = False) -> None:
    """Raises ValueError unless these make a puzzle."""
    if not is_unicode(question + "".join(options)):
        raise ValueError("its text holds a broken character; save the file as UTF-8")
    if not question:
        raise ValueError("the question is empty")
    if len(question) > MAX_QUESTION_CHARACTERS:
        raise ValueError(f"the question is over the limit of {MAX_QUESTION_CHARACTERS:,} characters")
    if may_be_open and not options:
        return
    if not 2 <= len(options) <= len(LETTERS):
        raise ValueError(f"a puzzle needs 2 to {len(LETTERS)} options, and this has {len(options)}")
    if max(map(len, options)) > MAX_OPTION_CHARACTERS:
        raise ValueError(f"an option is over the limit of {MAX_OPTION_CHARACTERS:,} characters")


def parse_weight(text: str) -> float:
    """With a point or a comma before its decimals."""
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"the comma in the weight {text!r} could mark decimals or thousands; write it with none")
    with suppress(ValueError):
        weight = float(text.replace(",", "."))
        if 0 <= weight <= MAX_WEIGHT:
            return weight
    raise ValueError(f"the weight {text!r} is not a number from 0 to {MAX_WEIGHT:g}")


def _repaired(texts: Sequence[str]) -> Sequence[str]:
    """Where there are too few, there are taken to be five, as in the challenge."""
    kept = tuple(SURROGATE.sub("?", text[:MAX_OPTION_CHARACTERS]) for text in texts)
    return kept + LETTERS[len(kept) : 5] if len(kept) < 2 else kept
