"""The challenge's JSON files of puzzles: `{"VLAR": [item, ...]}`."""

import re
from pathlib import Path
from typing import Any

from smart_solver.data.records import to_puzzles
from smart_solver.data.tables import Record, object_record, parse_json
from smart_solver.errors import InputError
from smart_solver.puzzle import Puzzle
from smart_solver.runtime.files import read_text

STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}]', re.DOTALL)
DEEPEST = 20


def read_challenge(path: Path, problems: list[str], forgiving: bool) -> list[Puzzle]:
    """With `forgiving`, what would stop a JSON parser inside one item is that item's problem, and not the file's."""
    try:
        if forgiving:
            content = parse_json(_flattened(read_text(path, "surrogateescape")), parse_int=str, strict=False)
        else:
            content = parse_json(read_text(path))
    except ValueError as error:
        advice = "; `smart-solver import table` reads JSON lines" if "Extra data" in str(error) else ""
        raise InputError(f"{path}: {error}{advice}") from error
    if not isinstance(content, dict) or not isinstance(content.get("VLAR"), list):
        raise InputError(f'{path}: expected {{"VLAR": [...]}}; `smart-solver import table` reads other JSON')
    items = enumerate(content["VLAR"], 1)
    records = [_record(f"{path}, item {number}", item) for number, item in items if not _is_header(item)]
    if not records:
        raise InputError(f"{path}: there are no puzzles in it")
    return to_puzzles(path, records, "challenge", problems)


def _is_header(item: Any) -> bool:
    return isinstance(item, dict) and bool(item) and all(key == value for key, value in item.items())


def _record(place: str, item: Any) -> Record:
    _, values, fault = object_record(place, item)
    if nested := [name for name, value in values.items() if isinstance(value, list | dict)]:
        fault = f"the key {nested[0]!r} holds a list or an object, where text is expected"
    return Record(place, {name: "" if value is None else str(value).strip() for name, value in values.items()}, fault)


def _flattened(text: str) -> str:
    """The JSON with an empty list in place of whatever is nested more than DEEPEST levels down."""
    kept = []
    start = depth = 0
    for token in STRING_OR_BRACKET.finditer(text):
        if token[0] in ("[", "{"):
            depth += 1
            if depth == DEEPEST:
                kept.append(text[start : token.start()] + "[]")
                start = len(text)
        elif token[0] in ("]", "}"):
            if depth == DEEPEST:
                start = token.end()
            depth -= 1
    return "".join(kept) + text[start:]
