"""Lists and labelled options, from the one cell in which people's tables hold them. Their text stays as typed."""

import ast
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from smart_solver.data.tables import parse_json
from smart_solver.puzzle import LETTERS

UNQUOTED_LIST = re.compile(r"""\[([^\[\]()'"]+)\]""")
NUMPY_LIST = re.compile(r"""\[\s*(?:(?:'[^']*'|"[^"]*")\s*)+\]""")
GROUPED_NUMBER = re.compile(r"[^,]*\d(?:(?:,|\{,\})\d{3})+(?!\d)[^,]*")
GROUPED_OR_LISTED = re.compile(r".*,0\d.*|\d\d?,\d{3}(?:,\d\d?,\d{3})+")
LOST_BACKSLASH = re.compile(
    r"[\a\x08\f\v](?=[a-z])|\n(?=(?:eq|otin|abla|[lg]eq|mid|parallel|subseteq|exists|[a-z]+arrow)(?![A-Za-z]))"
    r"|\t(?=(?:anh?|au|ext[a-z]*|frac|heta|herefore|ilde|imes|op?|riangle[a-z]*)(?![A-Za-z]))"
    r"|\r(?=(?:ho|ight[a-z]*|m|angle|ceil|floor)(?![A-Za-z]))"
    r"|(?<![\w.,:;)])\n(?=(?:e|u|ot|eg)(?![A-Za-z.)]))"  # After a word or a number, a line has simply ended.
)
"""What JSON and Python make of a LaTeX command whose backslash was typed once."""
ESCAPES = dict(zip("\a\b\f\v\n\t\r", "abfvntr", strict=True))
LABELLED = re.compile(r"\(?([A-Z])[.):]\s*(.+)", re.DOTALL)
LABEL_KEYS = ("label", "letter", "key")


class Options(NamedTuple):
    """`labels` are the source's own, in capitals, if it has any. The texts are then in their order."""

    texts: Sequence[str]
    labels: Sequence[str] = ()
    is_reordered: bool = False


def as_text(value: Any) -> str:
    """Empty for None, and for the NaN that pandas writes in its place."""
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value).strip()


def as_list(value: Any) -> list[Any] | None:
    """A list, or one written as JSON or as Python prints it. Anything else gives None."""
    try:
        value = _literal(value)
    except ValueError:
        return None
    return list(map(_with_backslashes, value)) if isinstance(value, list | tuple) else None


def parse_options(cells: Sequence[Any]) -> Options:
    """From a cell for each, or from one that holds them all. Their own labels, as in `A. 3`, are taken off."""
    held: Any = _literal(cells[0]) if len(cells) == 1 and as_text(cells[0]) else cells
    if isinstance(held, Mapping):
        if "text" not in held:
            return _by_label(list(held), list(held.values()))
        texts = as_list(held["text"]) or []
        labels = as_list(held.get("label"))
        return _by_label(labels, texts) if labels else parse_options([texts])
    if not isinstance(held, list | tuple):
        return _listed(_split(as_text(cells[0])))
    if held and all(isinstance(each, Mapping) for each in held):
        if not all("text" in each for each in held):
            raise ValueError("its options are objects that have no `text`")
        texts = [each["text"] for each in held]
        labels = [each[key] for each in held for key in LABEL_KEYS if key in each]
        return _by_label(labels, texts) if len(labels) == len(texts) else parse_options([texts])
    return _listed(list(map(_with_backslashes, held)))


def without_last_blanks(texts: Sequence[str]) -> Sequence[str]:
    """Each option keeps its letter, whatever is missing before it."""
    while texts and not texts[-1]:
        texts = texts[:-1]
    return texts


def _listed(values: Sequence[Any]) -> Options:
    texts = without_last_blanks(list(map(as_text, values)))
    found = [match for match in map(LABELLED.fullmatch, texts) if match]
    labels = [match[1] for match in found]
    # "E. coli" and "S. aureus" have no labels.
    is_from_a = "A" in labels and set(labels) <= set(LETTERS[: len(texts) + 2])
    if is_from_a and len(set(labels)) == len(texts):
        return _by_label(labels, [match[2] for match in found])
    return Options(texts)


def _by_label(labels: Sequence[Any], texts: Sequence[Any]) -> Options:
    """A blank option is left out. Labels that are neither letters nor numbers keep their order."""
    names = [as_text(label).strip("().: ").upper() for label in labels]
    if len(set(names)) != len(texts):
        raise ValueError("its options' labels repeat, or are not one for each")
    given = {name: as_text(_with_backslashes(text)) for name, text in zip(names, texts, strict=True) if as_text(text)}
    ordered = list(given)
    if all(len(name) == 1 or name.isdecimal() for name in names):
        ordered.sort(key=lambda name: (len(name), name))
    return Options([given[name] for name in ordered], ordered, is_reordered=ordered != names[: len(ordered)])


def _literal(value: Any) -> Any:
    """The list or object that a text spells, or else the value itself."""
    if not (isinstance(value, str) and value.startswith(("[", "{", "("))):
        return value
    unquoted = UNQUOTED_LIST.fullmatch(value)
    if unquoted and value.replace(" ", "")[1] != "{":
        return _unquoted_items(unquoted[1])
    if NUMPY_LIST.fullmatch(value):  # It has no commas, and Python would join its strings into one.
        value = "[" + ",".join(re.findall(r"""'[^']*'|"[^"]*\"""", value)) + "]"
    try:
        return parse_json(value, parse_float=str, strict=False)
    except ValueError:
        return _python_literal(value)


def _python_literal(text: str) -> Any:
    # To Python, `\xi` and `\uparrow` are broken escapes.
    source = re.sub(r"\\\\|\\(?=x(?![\da-f]{2})|u(?![\da-f]{4})|[NU\d])", lambda _: r"\\", text)
    try:
        with warnings.catch_warnings(action="ignore"):  # Of LaTeX's other backslashes.
            return ast.literal_eval(source)
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        if text.startswith(("['", '["', "{'", '{"')):
            raise ValueError(f"its options {text[:80]!r} are no whole list; see their quotation marks") from error
        return text


def _unquoted_items(text: str) -> list[str]:
    """Where commas are followed by spaces, any other must group a number's digits."""
    items = [item.strip() for item in re.split(r",\s" if re.search(r",\s", text) else ",", text)]
    has_stray_comma = any("," in item and not GROUPED_NUMBER.fullmatch(item) for item in items)
    is_unspaced = ",".join(items) == text
    if has_stray_comma or (is_unspaced and GROUPED_OR_LISTED.fullmatch(text)):
        raise ValueError(f"the commas in [{text[:80]}] may part options or digits; put each option in quotation marks")
    return ["" if item in ("null", "nan", "NaN") else item for item in items]


def _with_backslashes(value: Any) -> Any:
    return LOST_BACKSLASH.sub(lambda found: "\\" + ESCAPES[found[0]], value) if isinstance(value, str) else value


def _split(text: str) -> list[str]:
    """Never at a comma, which may be an option's own."""
    for separator in "\n|;":
        if separator in text:
            return text.split(separator)
    raise ValueError(f"its options {text[:80]!r} are neither a list, nor set apart by line ends, | or ;")
