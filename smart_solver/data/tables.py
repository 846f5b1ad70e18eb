"""Records from a user's table: CSV, xlsx, JSON lines, JSON or Parquet. Puzzles, imports and answers all use it."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from smart_solver.data.sheets import SHEET_SUFFIXES, WORKBOOK_SUFFIXES, open_sheet
from smart_solver.errors import InputError
from smart_solver.runtime.files import UNPACKERS, read_text, text_lines

WHOLE_NUMBER = re.compile(r"^(\d+)(?:\.0+|,00?)$")


class MissingColumnError(InputError):
    """The file lacks what `--field` names."""


class Record(NamedTuple):
    """One row or object, by lower-case column name. A spreadsheet's values are stripped text; others are typed."""

    place: str
    """The file and line, for messages."""
    values: dict[str, Any]
    fault: str = ""
    """Why it could not be read whole."""


def read_records(path: Path, required: Sequence[str] = (), key: str = "id", within: str = "") -> Iterator[Record]:
    """Streams the file's records. One that is broken comes with its `fault`; a broken file raises InputError.

    A spreadsheet's header is the first row that holds the `required` names. In a JSON object of objects, each one's
    name fills the column `key`. JSON is known by its content, under any suffix. `within` is the path to the records
    inside one JSON document.
    """
    suffix = Path(path.stem if path.suffix in UNPACKERS else path.name).suffix.lower()
    if within:
        return _document_records(path, _inner_records(path, within), key)
    if suffix in SHEET_SUFFIXES and not _starts_like_json(path):
        return sheet_records(path, required)
    return _parquet_records(path) if suffix == ".parquet" else _json_records(path, key)


def parse_fields(pairs: Iterable[str] | Mapping[str, str], known: Collection[str]) -> dict[str, str]:
    """`--field ours=theirs` arguments as `{ours: theirs}`, in lower case. `known` are our names."""
    fields: dict[str, str] = {}
    for pair in map("=".join, pairs.items()) if isinstance(pairs, Mapping) else pairs:
        ours, equals, theirs = (part.strip().lower() for part in pair.partition("="))
        if not equals or ours not in known:
            names = ", ".join(name for name in known if len(name) > 1)
            raise InputError(f"--field {pair}: write OURS=THEIRS, where OURS is one of {names}")
        if fields.setdefault(ours, theirs) != theirs:
            raise InputError(f"--field {pair}: {ours} is given twice")
    return fields


def cell(values: Mapping[str, Any], column: str) -> Any:
    """The column's value, or None. A name such as `meta.kind` or `replies.0` reaches into objects and lists."""
    if column in values or "." not in column:
        return values.get(column)
    value: Any = values
    for step in column.split("."):
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = {name.lower(): item for name, item in value.items()}.get(step) if isinstance(value, Mapping) else None
    return value


def plain_id(value: object) -> str:
    """An id as text, without the `.0` that pandas and spreadsheets put after a whole number."""
    return WHOLE_NUMBER.sub(r"\1", str(value).strip())


def parse_json(text: str, **options: Any) -> Any:
    """`json.loads`, whose every failure is a ValueError that says the cause."""
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        line = f" on line {error.lineno}" if "\n" in text.strip() else ""
        raise ValueError(f"not valid JSON ({error.msg}{line})") from error
    except RecursionError as error:
        raise ValueError("the JSON is nested too deeply") from error
    except ValueError as error:
        raise ValueError("the JSON holds a number with too many digits") from error


def object_record(place: str, item: Any) -> Record:
    """From an object of JSON, Parquet or the hub."""
    if not isinstance(item, dict):
        return Record(place, {}, "expected an object")
    values = {name.strip().lower(): value for name, value in item.items()}
    return Record(place, values, "" if len(values) == len(item) else "two keys differ only in case")


def is_blank_beyond(columns: list[str], cells: list[str]) -> bool:
    return not any(cells[len(columns) :])


def sheet_records(
    path: Path,
    required: Sequence[str],
    may_overflow: Callable[[list[str], list[str]], bool] = is_blank_beyond,
    **options: Any,
) -> Iterator[Record]:
    """`may_overflow` can allow a row that has more cells than there are columns. `options` are for `open_sheet`."""
    columns, rows = open_sheet(path, required, **options)
    for place, cells, fault in rows:
        if missing := [name for name in columns[len(cells) :] if name not in ("", "note")]:
            fault = fault or f"the row ends before the column {missing[0]!r}"
        elif not fault and len(cells) > len(columns) and not may_overflow(columns, cells):
            fault = f"{len(cells)} cells under {len(columns)} columns"
            if path.suffix.lower() not in WORKBOOK_SUFFIXES:
                fault += "; put quotation marks around text that holds a separator"
        yield Record(place, dict(zip(columns, cells, strict=False)), fault)


def numbered_lines(path: Path, whole: bool = False) -> Iterator[tuple[str, str]]:
    """The lines that are not blank, each with its place. A file that is read `whole` has a limit on its size."""
    lines = read_text(path).split("\n") if whole else text_lines(path)
    return ((f"{path}, line {number}", line) for number, line in enumerate(lines, 1) if line.strip())


def hub_library(name: str) -> Any:
    """A module that comes with the optional package `datasets`."""
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError("hub ids and Parquet files need the package `datasets`: pip install datasets") from error


def _starts_like_json(path: Path) -> bool:
    start = next((line for line in text_lines(path, errors="replace") if line.strip()), "")
    return bool(re.match(r'\s*(?:\[\s*)?(?:\{\s*(?:"|$)|$)', start))


def _json_records(path: Path, key: str) -> Iterator[Record]:
    """The content tells JSON lines from one document, since either is found under either suffix."""
    lines = numbered_lines(path)
    head = list(islice(lines, 2))
    if not head:
        return
    first, *second = (line for _, line in head)
    if not (second and re.fullmatch(r"\{.*\}", first.strip())):
        try:
            yield from _document_records(path, parse_json(read_text(path)), key)
            return
        except ValueError as error:
            # JSON lines whose first line is broken. In a document, no later line is an object at the margin.
            if not second or first.lstrip().startswith("[") or not second[0].startswith("{"):
                raise InputError(f"{path}: {error}") from error
    for place, line in chain(head, lines):
        try:
            yield object_record(place, parse_json(line))
        except ValueError as error:
            yield Record(place, {}, str(error))


def _inner_records(path: Path, within: str) -> Any:
    try:
        found = cell(object_record("", parse_json(read_text(path))).values, within)
    except ValueError as error:
        raise MissingColumnError(f"{path}: --field records={within} needs one JSON document: {error}") from error
    if not (found and isinstance(found, list | dict)):
        raise MissingColumnError(f"{path}: it has no records at {within!r}")
    return found


def _document_records(path: Path, content: Any, key: str) -> Iterator[Record]:
    """A list of objects, an object of objects, an object around one list of objects, or a lone object."""
    if isinstance(content, dict):
        lists = [name for name, own in content.items() if isinstance(own, list) and own and isinstance(own[0], dict)]
        is_record = {name.lower() for name in content} & {key, "question"}
        if content and all(isinstance(value, dict) for value in content.values()):
            content = [{key: name} | value for name, value in content.items()]
        elif len(lists) > 1 and not is_record:
            raise InputError(
                f"{path}: it holds the lists {', '.join(lists)}; name one, as in --field records={lists[0]}"
            )
        elif lists and not is_record:
            content = content[lists[0]]
    items = content if isinstance(content, list) else [content]
    return (object_record(f"{path}, record {number}", item) for number, item in enumerate(items, 1))


def _parquet_records(path: Path) -> Iterator[Record]:
    parquet = hub_library("pyarrow.parquet")
    try:
        batches = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False).iter_batches(64)
        for number, item in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield object_record(f"{path}, row {number}", item)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: not a whole Parquet file ({error})") from error
