"""Whether two texts give the same value. Options, open answers, votes and S_acc are all compared here."""

import re
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from smart_solver.evaluation.maths import has_variable, is_formula, same_formula
from smart_solver.evaluation.notation import as_latex, plain
from smart_solver.evaluation.numerals import exact_number
from smart_solver.evaluation.units import Unit, split_unit

LONGEST_FORMULA = 300
"""Characters. A longer value is compared as text."""
LONGEST_TEXT = 2000
"""A longer one is compared as it stands."""
CURRENCY = re.compile(r"[-$*\s]*?(?:\\(\$)|([€£¥])|(\$)(?=[\d.][^$]*$))")
IDLE_SPACE = re.compile(r"(?<![^\W\d]) (?!\d)|(?<!\d) (?![^\W\d])|(?<=\D) (?=\d)")
"""One that parts neither two words nor two numbers."""
EQUATION = re.compile(r"(?:[^=≈<>!,;]|,\d{3})+(?:[=≈](?:[^=≈<>!,;]|,\d{3})+)+")
SEVERAL_RESULTS = re.compile(r"\b(?:or|and|if|not)\b|[或和、]|= ?[-\d.]+ [A-Za-z](?:_\S+)? ?=")
ORDERED = re.compile(r"[^{}()\[\]]*,[^{}]*|\d+(?: ?\\times ?\d+)+")
"""Among options, `1, 2` is not `2, 1`, nor is a 2 by 6 rectangle a 3 by 4 one."""
ASSIGNMENT = re.compile(r"\\?[A-Za-z]+(?:_\w|_\{\w+\})? ?=[^=]+")
LIST = re.compile(r"[^{}]*,[^{}]*")
OPERATION = re.compile(r"[x×*/÷+] ?\d+")


class Value(NamedTuple):
    """`text` is all of it, in one spelling. It is an `amount` in LaTeX, which may be a `number`, and a `unit`."""

    text: str
    latex: str = ""
    amount: str = ""
    unit: Unit = Unit()
    number: Fraction | None = None


def same_value(answer: str, reference: str) -> bool:
    """Equal as text, as exact numbers or as formulas. A unit may be missing on one side, but not differ."""
    return answer == reference or _same(read_value(answer), read_value(reference))


def matching_options(value: str, options: Sequence[str]) -> list[int]:
    """Those that have this very text, or else this value, with its own unit if any has. A repeat is left out."""
    if value in options:
        return [options.index(value)]
    ours = read_value(value)
    theirs = list(map(read_value, options))
    equal = [own for own in theirs if own.latex == ours.latex != ""]
    if not equal:
        alike = [own for own in theirs if own.text == ours.text] or theirs
        equal = [own for own in alike if not _differ_in_order(ours, own) and _same(ours, own)]
    in_same_unit = [own for own in equal if own.unit == ours.unit]
    return sorted(set(map(theirs.index, in_same_unit or equal)))


def nearest_option(value: str, options: Sequence[str]) -> int | None:
    """The option that equals `value`, else the nearest numeric one (the first on a tie), else None."""
    if equal := matching_options(value, options):
        return equal[0]
    ours = read_value(value)
    # Beside `x9` and `/4`, `-7` is an operation too, and none is nearer than another.
    if ours.number is None or any(OPERATION.fullmatch(option.lower()) for option in options):
        return None
    distances = {
        index: abs(own.number - ours.number)
        for index, own in enumerate(map(read_value, options))
        if own.number is not None and _units_agree(ours.unit, own.unit)
    }
    return min(distances, key=distances.__getitem__, default=None)


def number_in(text: str) -> Fraction | None:
    """The number, if the text is one, with or without a unit."""
    return read_value(text).number


@lru_cache(maxsize=2**14)
def read_value(text: str) -> Value:
    """A text's parts. Words have neither amount nor unit."""
    if text.isascii() and text.isdecimal() and len(text) <= LONGEST_FORMULA:
        return Value(text, text, text, Unit(), Fraction(int(text)))
    if len(text) > LONGEST_TEXT:
        return Value(text)
    # In JSON with one backslash too few, as in a reference of MATH-Vision's, `\frac` starts with a form feed.
    latex = as_latex(plain(text.replace("\frac", r"\frac")))
    spelled = IDLE_SPACE.sub("", latex.casefold())
    if len(latex) > LONGEST_FORMULA:
        return Value(spelled, latex)
    if currency := CURRENCY.match(text):
        amount = re.sub("[€£¥] ?", "", latex)
        unit = Unit(currency[currency.lastindex or 0])
        if " per " in amount:
            amount, _, each = amount.partition(" per ")
            unit = Unit(f"{unit.name}/{each}")
    elif exact_number(latex) is not None:
        return Value(spelled, latex, latex, Unit(), exact_number(latex))
    else:
        amount, unit = split_unit(latex)
    number = exact_number(amount)
    if number is None and (unit.may_be_variable or not is_formula(amount) or has_variable(amount)):
        return Value(spelled, latex, latex)
    return Value(spelled, latex, amount, unit, number)


def _same(ours: Value, theirs: Value) -> bool:
    if ours.text == theirs.text != "":
        return _units_agree(ours.unit, theirs.unit)
    if ("=" in ours.latex or "≈" in ours.latex) != ("=" in theirs.latex):
        return _same_result(ours, theirs)
    if ours.unit.may_be_variable or theirs.unit.may_be_variable:
        is_same_unit = ours.unit.is_same(theirs.unit)
        return _same_amount(ours, theirs) if is_same_unit else same_formula(ours.latex, theirs.latex)
    if not _units_agree(ours.unit, theirs.unit):
        return False
    if _same_amount(ours, theirs):
        return True
    # To "what percentage?", 25% is 25. As a probability, it is 1/4.
    percent, bare = (ours, theirs) if ours.unit.name == "%" else (theirs, ours)
    if percent.unit.name != "%" or bare.unit.name or percent.number is None:
        return False
    return _same_amount(read_value(str(percent.number / 100)), bare)


def _differ_in_order(ours: Value, theirs: Value) -> bool:
    are_lists = all(each.number is None and ORDERED.fullmatch(each.amount) for each in (ours, theirs))
    return are_lists and ours.amount.replace(" ", "") != theirs.amount.replace(" ", "")


def _same_result(ours: Value, theirs: Value) -> bool:
    """One of them is an equation. An answer gives what it comes to; a reference does so only as in `x = 3`."""
    if "=" in theirs.latex:
        return bool(ASSIGNMENT.fullmatch(theirs.latex)) and _same(ours, read_value(theirs.latex.partition("=")[2]))
    if not EQUATION.fullmatch(ours.latex) or SEVERAL_RESULTS.search(ours.latex):
        return False
    results = ours.latex.rpartition("=")[2].split("≈")[-2:]  # The exact one, and any rounded one.
    return any(_same(read_value(result), theirs) for result in results)


def _same_amount(ours: Value, theirs: Value) -> bool:
    if ours.number is not None and theirs.number is not None:
        return ours.number == theirs.number
    has_number = ours.number is not None or theirs.number is not None
    other = ours if ours.number is None else theirs
    if has_number and (has_variable(other.amount) or LIST.fullmatch(other.amount)):
        return False  # Which spares starting math-verify.
    return ours.amount == theirs.amount != "" or same_formula(_formula(ours), _formula(theirs))


def _formula(value: Value) -> str:
    return value.amount if value.number is None else str(value.number)


def _units_agree(ours: Unit, theirs: Unit) -> bool:
    return not (ours.name and theirs.name) or ours.is_same(theirs)
