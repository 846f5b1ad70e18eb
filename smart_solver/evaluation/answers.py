"""Files of answers: our predictions, the challenge's submissions, and other people's choices or raw replies."""

import contextlib
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import msgspec

from smart_solver.data.sheets import SHEET_SUFFIXES
from smart_solver.data.tables import MissingColumnError, Record, cell, parse_json, plain_id, read_records
from smart_solver.errors import InputError
from smart_solver.puzzle import LETTERS, Prediction, letter_index
from smart_solver.runtime.files import UNPACKERS, atomic_write, require_writable, text_lines, write_atomically

KINDS = ("choice", "reply", "answer")
"""An option's index or letter; a model's raw text; an option's letter or text, or an open answer."""
FIELDS = ("id", *KINDS, "records")
ENDINGS = ("finish_reason", "stop_reason", "finishreason", "done_reason")
INNER_ENDINGS = ("choices.0.finish_reason", "choices.0.stop_reason", "incomplete_details.reason")
CUT = ("length", "max_tokens", "max_output_tokens", "model_length")
"""What servers and tools say, under those names, of a reply that its token limit ended."""
OWN_KEYS = ("source", "id", "choice", "probabilities", "generated", "trace")
MOST_PROBLEMS = 10
HEAD_LINES = 20
HEAD_WIDTH = 4096


class _Details(TypedDict, total=False):
    """The optional keys of a prediction."""

    source: str | None
    probabilities: tuple[Annotated[float, msgspec.Meta(ge=0, le=1.001)], ...] | None
    generated: str | None
    trace: dict[str, Any] | None
    fingerprint: str | None
    asked: dict[str, Any] | None
    made_by: dict[str, str] | None


def write_predictions(path: Path, predictions: Iterable[Prediction]) -> None:
    """One line of JSON each."""
    with atomic_write(path) as file:
        file.writelines(f"{to_line(prediction)}\n".encode() for prediction in predictions)


def write_submission(path: Path, predictions: Iterable[Prediction]) -> None:
    """The challenge's file of letters."""
    items = [{"Id": p.id, "Answer": "" if p.choice is None else LETTERS[p.choice]} for p in predictions]
    write_atomically(path, json.dumps({"VLAR": items}, indent=2) + "\n")


def require_replaceable(path: Path, kind: Literal["predictions", "submission"]) -> None:
    """An output may replace a file of its own kind, as we write it, and no other."""
    require_writable(path)
    if path.suffix in UNPACKERS:
        raise InputError(f"{path}: it would not be packed, so leave {path.suffix} out of --out")
    if not path.exists() or not path.stat().st_size:
        return
    with contextlib.suppress(InputError):
        if _head(path).startswith("{") and _is_submission(path) == (kind == "submission"):
            keys = [values.keys() for _, values, _ in read_records(path)]
            if all(own == {"id", "answer"} if kind == "submission" else own >= set(OWN_KEYS) for own in keys):
                return
    raise InputError(f"{path}: exists and is not our own {kind}, so it is left alone; choose another --out")


def read_answers(path: Path, fields: Mapping[str, str] | None = None) -> list[Prediction]:
    """Any table of answers. `fields` gives its names for FIELDS.

    A raw reply or a written answer needs its puzzle to be read, so it waits in the trace for `replies.interpret`.
    """
    fields = fields or {}
    is_submission = _is_submission(path)
    is_sheet = path.suffix.lower() in SHEET_SUFFIXES and not _head(path).startswith(("{", "["))
    predictions: list[Prediction] = []
    problems: dict[str, str] = {}  # The first place of each cause, as a wrong column is wrong on every line.
    earlier: dict[str, Any] = {}
    for place, values, fault in _records(path, fields):
        try:
            if fault:
                raise ValueError(fault)
            kind = _kind(values, fields, is_submission)
            # In other people's files, or as a spreadsheet's text, a column need not mean what ours does.
            details = _details(values) if kind == "choice" and not (fields or is_sheet) else {}
            if is_sheet and not fields:
                details["generated"] = values.get("generated") or None
            for key in ("source", "asked", "made_by"):
                if key in details and details[key] == earlier.get(key):
                    details[key] = earlier[key]  # One copy serves all the lines.
            earlier = details
            predictions.append(_prediction(values, fields, kind, details))
        except ValueError as error:
            problems.setdefault(str(error), f"{place}: {error}")
            if len(problems) == MOST_PROBLEMS:
                raise InputError(*problems.values(), f"{path}: the rest was not read") from error
    if problems or not predictions:
        raise InputError(*problems.values() or [f"{path}: the file is empty"])
    return predictions


def to_line(prediction: Prediction) -> str:
    """The prediction as JSON, without a line end."""
    record = [key for key in ("fingerprint", "asked", "made_by") if getattr(prediction, key)]
    return json.dumps(
        {key: getattr(prediction, key) for key in (*OWN_KEYS, *record)} | {"trace": dict(prediction.trace)}
    )


def from_line(line: str) -> Prediction:
    """The reverse of `to_line`."""
    values = parse_json(line)
    return _prediction(values, {}, "choice", _details(values))


def _records(path: Path, fields: Mapping[str, str]) -> Iterator[Record]:
    """Without a submission's header item. The first whole record must have an id, and some record each of `fields`."""
    id_column = fields.get("id", "id")
    named = [kind for kind in KINDS if kind in fields]
    if len(named) > 1:
        raise InputError(f"--field: name either {' or '.join(named)}, not both")
    absent = [fields[kind] for kind in named]
    first = None
    for record in read_records(path, [id_column], id_column, fields.get("records", "")):
        values = record.values
        if first is None and not record.fault:
            first = record
            if id_column not in values and cell(values, id_column) is None:
                raise _missing(
                    first, id_column, "" if "id" in fields else "; name the one that holds ids with --field id=COLUMN"
                )
            if all(str(value).strip().lower() == name for name, value in values.items()):
                continue
        absent = [name for name in absent if name not in values and cell(values, name) is None]
        yield record
    if first and absent:
        raise _missing(first, absent[0], "; no line has anything at that path" if "." in absent[0] else "")


def _missing(record: Record, column: str, advice: str) -> MissingColumnError:
    return MissingColumnError(f"{record.place}: no column is called {column!r} among {_names(record.values)}{advice}")


def _is_cut(values: Mapping[str, Any], column: str) -> bool:
    """By what is said nearest to the reply: beside it, or in an object around it."""
    steps = [] if column in values else column.split(".")[:-1]
    names = (*ENDINGS, *INNER_ENDINGS) if steps else ENDINGS
    for depth in range(len(steps), -1, -1):
        for name in names:
            ending = cell(values, ".".join([*steps[:depth], name]))
            if isinstance(ending, str):
                return ending.lower() in CUT
    return False


def _kind(values: Mapping[str, Any], fields: Mapping[str, str], is_submission: bool) -> str:
    """Beside other columns, `answer` is often the right answer, which would score 100. So it must be named."""
    for kind in KINDS:
        if kind in fields:
            return kind
    for kind in ("choice", "reply"):
        if kind in values:
            return kind
    if "answer" in values and (is_submission or values.keys() <= {fields.get("id", "id"), "source", "answer", ""}):
        return "answer"
    advice = "name the model's column with --field reply=COLUMN, choice=COLUMN or answer=COLUMN"
    raise ValueError(f'expected "id" with "choice" or "reply", and found {_names(values)}; {advice}')


def _prediction(values: Mapping[str, Any], fields: Mapping[str, str], kind: str, details: dict[str, Any]) -> Prediction:
    name = cell(values, fields.get("id", "id"))
    if type(name) not in (str, int, float) or name == "":
        raise ValueError("the id must be text or a number")
    column = fields.get(kind, kind)
    given = cell(values, column)
    if given != given:  # NaN, which pandas writes for a missing value.
        given = None
    trace = {sys.intern(key): value for key, value in details.get("trace", {}).items()}
    if kind == "choice":
        choice = _choice(given)
    elif isinstance(given, list | dict):
        raise ValueError(f"the {kind} must be text; reach inside it as in --field {kind}={column}.0")
    else:
        trace[kind] = "" if given is None else str(given)
        choice = letter_index(trace[kind]) if kind == "answer" else None
        if kind == "reply" and _is_cut(values, column):
            trace["replies_cut"] = 1
    details = {"source": None} | details | {"trace": trace}
    return Prediction(id=name if isinstance(name, str) else plain_id(name), choice=choice, **details)


def _details(values: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return {key: value for key, value in msgspec.convert(values, _Details).items() if value is not None}
    except msgspec.ValidationError as error:
        raise ValueError(str(error).replace("`$.", "`")) from error


def _choice(given: object) -> int | None:
    if given is None or type(given) is int:
        return given
    shown = ""
    if isinstance(given, str | float):
        text = plain_id(given)
        with contextlib.suppress(ValueError):
            if float(text).is_integer():
                return int(float(text))
        letter = letter_index(text)
        if letter is not None or not text:
            return letter
        shown = f" {given!r:.40}"
    raise ValueError(f"the choice{shown} is not an index from 0, a letter or null; raw text is read as a reply")


def _is_submission(path: Path) -> bool:
    return bool(re.search(r'(?<!\\)"VLAR"\s*:', _head(path)))


def _head(path: Path) -> str:
    return "".join(line[:HEAD_WIDTH] for line in islice(text_lines(path, "replace"), HEAD_LINES)).lstrip()


def _names(values: Mapping[str, Any]) -> str:
    return ", ".join(values)[:300] or "none"
