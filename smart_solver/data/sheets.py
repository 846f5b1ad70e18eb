"""Spreadsheets as people save them, in CSV or xlsx: the header, and the rows under it."""

import csv
import datetime
import logging
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

from smart_solver.errors import InputError
from smart_solver.runtime.files import NOT_UTF8, text_lines

log = logging.getLogger(__name__)

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
SHEET_SUFFIXES = (*TABLE_SUFFIXES, ".txt")
"""A text file is read as a table only when it is named."""
SEPARATORS = ",;\t|"
HEADER_LINES = 50
"""How far down the header may be."""
LONGEST_CELL = 2**28
"""A cell can hold a picture in base64."""

SheetRow = tuple[str, list[str], str]
"""Its place, its stripped cells, and what is wrong with it, if anything."""
Sheet = tuple[list[str], Iterator[SheetRow]]
"""Lower-case column names, and a stream of the rows that are not empty."""


def open_sheet(path: Path, required: Sequence[str], check_quotes: bool = False, errors: str = "strict") -> Sheet:
    """The header is the first row that holds the `required` names; a title above it is passed over.

    `check_quotes` also faults a quoted cell that seems to have swallowed the next row. `errors` is as in `open`.
    """
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _open_workbook(path, required)
    lines = text_lines(path, errors)
    head = list(islice(lines, HEADER_LINES))
    if head and "\0" in head[0][:1000]:
        raise InputError(f"{path}: {NOT_UTF8}")
    tried = [(number, separator) for number in range(len(head)) for separator in SEPARATORS]
    candidates = (_split_line(head[number][:100_000], separator) for number, separator in tried)
    position, separator = tried[_find_header(path, candidates, required)]
    above = [(f"{path}, line {n}", _split_line(line, separator), "") for n, line in enumerate(head[:position], 1)]
    # The header may hold quoted separators and line ends, like any row.
    rows = _csv_rows(path, chain(head[position:], lines), position + 1, separator, check_quotes)
    return _columns(above, next(rows)), rows


def _find_header(path: Path, candidates: Iterable[list[str]], required: Sequence[str]) -> int:
    rejected: list[list[str]] = [[]]
    for position, cells in enumerate(candidates):
        names = [cell.lower() for cell in cells if cell]
        if set(required) <= set(names) and len(names) > 1:
            return position
        if all(len(name) < 40 for name in names):
            rejected.append(names)
    closest = max(rejected, key=lambda names: (len(set(required) & set(names)), len(names)))
    missing = ", ".join(name for name in required if name not in closest)
    wanted = f"the column(s) {missing}" if missing else "two or more columns"
    likeliest = f"; the likeliest has {', '.join(closest[:40])}" if closest else ""
    raise InputError(f"{path}: found no header with {wanted}{likeliest}")


def _columns(above: Sequence[SheetRow], header: SheetRow) -> list[str]:
    place, cells, fault = header
    if fault:
        raise InputError(f"{place}: {fault}")
    columns = [cell.lower() for cell in cells]
    if repeated := [name for name, count in Counter(columns).items() if name and count > 1]:
        raise InputError(f"{place}: the column {repeated[0]!r} appears twice")
    for place, cells, _ in above:
        if sum(map(bool, cells)) >= max(2, sum(map(bool, columns)) - 2):
            raise InputError(f"{place}: this looks like a row of data, but the header is below it")
    while not columns[-1]:
        columns.pop()
    return columns


def _split_line(line: str, separator: str) -> list[str]:
    """One line's cells, whether or not its quotation marks pair up."""
    csv.field_size_limit(LONGEST_CELL)
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _csv_rows(path: Path, lines: Iterator[str], number: int, separator: str, check_quotes: bool) -> Iterator[SheetRow]:
    """A stray quotation mark costs only its own line: the lines that it swallowed are read again."""
    width = 0
    while True:
        start, lines = tee(lines)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        place = f"{path}, line {number}"
        try:
            cells = list(map(str.strip, next(reader)))
            if check_quotes and width and reader.line_num > 1 and _swallows_a_row(cells, separator, width):
                raise csv.Error("a quoted cell runs on into what looks like the next row")
        except StopIteration:
            return
        except csv.Error as error:
            cells = [cell.strip().strip('"') for cell in next(start).split(separator)]
            yield place, cells, f"{error}; look for a stray quotation mark"
            lines = start
            number += 1
            continue
        if any(cells):
            width = width or max(position for position, cell in enumerate(cells, 1) if cell)
            yield place, cells, ""
        number += reader.line_num


def _swallows_a_row(cells: list[str], separator: str, width: int) -> bool:
    """Whether a cell starts with the rest of one row, and ends with the start of another."""
    for position, cell in enumerate(cells):
        if "\n" in cell:
            first, *_, last = (line.count(separator) for line in cell.split("\n"))
            if first >= width - position - 2 and last >= position:
                return True
    return False


def _open_workbook(path: Path, required: Sequence[str]) -> Sheet:
    """The first worksheet that has the header."""
    sheets = _worksheets(path)
    headers = {}
    refusals: list[str] = []
    for title, rows in sheets.items():
        try:
            headers[title] = _find_header(path, (cells for _, cells, _ in rows[:HEADER_LINES]), required)
        except InputError as error:
            refusals += error.problems
    if not headers:
        raise InputError(refusals[0] if refusals else f"{path}: it has no worksheet")
    title, *others = headers
    if others:
        log.warning("%s: only the worksheet %r is read, and not %s.", path, title, ", ".join(others))
    rows, header = sheets[title], headers[title]
    columns = _columns(rows[:header], rows[header])
    return columns, ((place, cells + [""] * (len(columns) - len(cells)), "") for place, cells, _ in rows[header + 1 :])


def _worksheets(path: Path) -> dict[str, list[SheetRow]]:
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # Of styles that it would not save.
            if any(name.startswith("xl/media/") for name in zipfile.ZipFile(file).namelist()):
                log.warning("%s: pictures pasted into a workbook are not read; name their files in a column.", path)
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            return {sheet.title: list(_worksheet_rows(path, sheet)) for sheet in book.worksheets}
    except Exception as error:  # openpyxl lets through whatever its zip and XML readers raise.
        raise InputError(f"{path}: not a readable xlsx workbook ({error})") from error


def _worksheet_rows(path: Path, sheet: Any) -> Iterator[SheetRow]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    dates = []
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = list(map(_cell_text, row))
        if any(cells):
            dates += [cell.coordinate for cell in row if isinstance(cell.value, datetime.date)]
            yield f"{path}, row {number}", cells, ""
    if dates:
        log.warning("%s: %d cell(s) hold dates, as %s. Was that typed as 1/2 or the like?", path, len(dates), dates[0])


def _cell_text(cell: Any) -> str:
    """As the spreadsheet shows it, but that numbers are not rounded and dates are in ISO form."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and cell.number_format.endswith("%"):
        return f"{100 * value:.15g}%"
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime.time) and not value.second:
        return f"{value.hour}:{value.minute:02}"
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value).strip()
