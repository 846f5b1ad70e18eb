"""Which option a table's answer key names: by its letter or label, its text, or its index."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal, get_args

from smart_solver.data.cells import Options
from smart_solver.data.tables import plain_id
from smart_solver.puzzle import LETTERS, letter_index

AnswerForm = Literal["letter", "text", "index", "index-from-1"]
FORMS: tuple[AnswerForm, ...] = get_args(AnswerForm)
Readings = tuple[int | None, ...]
"""The option that one answer names under each of FORMS."""

WITH_TEXT = re.compile(r"(\(?[A-Za-z][.):])\s*(.+)", re.DOTALL)


def parse_answer(answer: str, options: Options, form: AnswerForm) -> int:
    """The option's index. Letters and texts may be mixed, but a number is never read in another form than `form`."""
    if form == "letter" and not options.labels and answer in LETTERS[: len(options.texts)]:  # As nearly all are.
        return LETTERS.index(answer)
    readings = dict(zip(FORMS, readings_of(answer, options), strict=True))
    index = readings[form]
    if index is None and form in ("letter", "text") and not plain_id(answer).isdecimal():
        index = readings["text" if form == "letter" else "letter"]
    if index is None:
        labels = ", ".join(options.labels or LETTERS[: len(options.texts)])
        raise ValueError(f"the answer {answer!r} is not an option's {form}; it has the options {labels}")
    return index


def readings_of(answer: str, options: Options) -> Readings:
    """None under each form in which it names no option."""
    label = _by_label(answer, options)
    text = _by_text(answer, options.texts)
    digits = plain_id(answer)
    # A number that is a label is no index. Nor is it known what an index counts where the labels are out of order.
    if not re.fullmatch(r"\d{1,2}", digits) or label is not None or options.is_reordered:
        return label, text, None, None
    indexes = (int(digits), int(digits) - 1)
    return label, text, *(index if 0 <= index < len(options.texts) else None for index in indexes)


def likeliest_form(seen: Counter[Readings]) -> tuple[AnswerForm, AnswerForm | None, int]:
    """The form that fits the most answers; the best of those that would read some otherwise; and its lead on that."""
    forms = range(len(FORMS))
    fits = [sum(count for readings, count in seen.items() if readings[form] is not None) for form in forms]
    best = fits.index(max(fits))
    rivals = [form for form in forms if any(each[form] not in (None, each[best]) for each in seen)]
    if not rivals:
        return FORMS[best], None, fits[best]
    rival = max(rivals, key=fits.__getitem__)
    return FORMS[best], FORMS[rival], fits[best] - fits[rival]


def _by_text(answer: str, texts: Sequence[str]) -> int | None:
    if answer in texts:
        return texts.index(answer)
    alike = [at for at, text in enumerate(texts) if plain_id(text).casefold() == plain_id(answer).casefold()]
    return alike[0] if len(alike) == 1 else None


def _by_label(answer: str, options: Options) -> int | None:
    """Alone, or with that option's own text. Options that are labelled by letters go by those, not by their places."""
    index = letter_index(answer)
    label = plain_id(answer).upper() if index is None else LETTERS[index]
    if label in options.labels:
        return options.labels.index(label)
    if index is not None:
        return index if index < len(options.texts) and not set(options.labels) & set(LETTERS) else None
    if found := WITH_TEXT.fullmatch(answer):
        index = _by_label(found[1], options)
        if index is not None and found[2] == options.texts[index]:
            return index
    return None
