"""A table, and how it is written. Text from data or from a model stays text in each format."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, zip_longest
from typing import Any, Literal

import numpy as np

from smart_solver.evaluation.intervals import Estimate, verdict

Format = Literal["markdown", "csv", "latex"]
SUFFIXES: dict[Format, str] = {"markdown": ".md", "csv": ".csv", "latex": ".tex"}

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
FORMULA = re.compile(r"\s*[=+\-@]|\t")
NUMBER = re.compile(r"-\d+(?:\.\d+)?")
MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])")
GAIN = "Gain on the first"

Kind = Literal["answers", "baseline", "quoted", "count"]


class Gain(Estimate):
    """An estimate that is written with its sign."""


class Judged(Gain):
    """A gain that is written with its verdict."""


Cell = str | int | float | Estimate | None


@dataclass
class Table:
    """A short row ends in empty cells, and a column that no row fills is left out.

    `notes` are what a reader must know of the figures. CSV has no place for them.
    """

    header: list[str]
    rows: list[list[Cell]]
    notes: list[str] = field(default_factory=list)
    kinds: Sequence[Kind] = ()
    """Of each row, where rows are compared. Answers and baselines vie for a column's best value."""
    headings: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """For a column that people see apart from the first ones: the title of its part, and its own there."""
    verdicts: Mapping[tuple[int, int], str] = field(default_factory=dict)
    """By row and column, how a score stands against the first row's."""

    def __post_init__(self) -> None:
        columns = zip_longest(self.header, *self.rows)
        filled = [column for column in columns if any(cell is not None for cell in column[1:])]
        self.header, *self.rows = map(list, zip(*filled, strict=True))
        self.columns = [column[1:] for column in filled]

    def text(self, format: Format) -> str:
        """The whole table, ending with a line end."""
        from smart_solver.evaluation.latex import latex

        return {"markdown": _markdown, "csv": _csv, "latex": latex}[format](self)

    def records(self) -> list[dict[str, Any]]:
        """One dictionary a row, unrounded, as `pandas.DataFrame` takes them. An interval has two keys of its own."""
        header, *rows = _flattened(self)
        return [dict(zip(header, row, strict=True)) for row in rows]

    def parts(self) -> list["Table"]:
        """One table for each part that the `headings` name."""
        if not self.headings:
            return [self]
        headings = [self.headings.get(title, (self.header[0], title)) for title in self.header]
        found = []
        for part, own in groupby(range(1, len(headings)), lambda column: headings[column][0]):
            columns = list(own)
            found.append(self._panel(columns, [part, *(headings[column][1] for column in columns)]))
        return found

    def panels(self, widths: Sequence[float], room: float) -> list["Table"]:
        """The fewest tables of about as many columns each that fit the `room`. Each starts with the first column."""
        shares = [list(range(1, len(widths)))]
        while any(len(own) > 1 and widths[0] + sum(widths[column] for column in own) > room for own in shares):
            shares = [each.tolist() for each in np.array_split(np.arange(1, len(widths)), len(shares) + 1)]
        if len(shares) == 1:
            return [self]
        return [self._panel(own, [self.header[column] for column in (0, *own)]) for own in shares]

    def best(self) -> set[tuple[int, int]]:
        """The row and column of each score that is its column's highest, unless all are."""
        found = set()
        for column, cells in enumerate(self.columns):
            values = {
                row: round(cell.value, 2)
                for row, (cell, kind) in enumerate(zip(cells, self.kinds, strict=False))
                if kind in ("answers", "baseline") and isinstance(cell, Estimate) and not isinstance(cell, Gain)
            }
            if len(set(values.values())) > 1:
                found |= {(row, column) for row, value in values.items() if value == max(values.values())}
        return found

    def starts_block(self, row: int) -> bool:
        """Whether the row is of another kind than the one above."""
        return 0 < row < len(self.kinds) and self.kinds[row] != self.kinds[row - 1]

    def text_columns(self) -> list[bool]:
        """Which columns hold text, and so are set flush left."""
        return [any(isinstance(cell, str) for cell in cells) for cells in self.columns]

    def _panel(self, columns: Sequence[int], header: list[str]) -> "Table":
        """The first column and these, in the rows that fill one of them."""
        kept = [at for at, row in enumerate(self.rows) if any(row[column] is not None for column in columns)]
        rows = [[self.rows[at][column] for column in (0, *columns)] for at in kept]
        return Table(header, rows, kinds=[self.kinds[at] for at in kept] if self.kinds else ())


def cell_text(cell: Cell) -> str:
    """A cell as a person reads it, such as `74.50 (68.0 to 80.1)`."""
    if isinstance(cell, Estimate):
        sign = "+" if isinstance(cell, Gain) else ""
        interval = f" ({cell.interval[0]:{sign}.1f} to {cell.interval[1]:{sign}.1f})" if cell.interval else ""
        return f"{cell.value:{sign}.2f}{interval}" + (f" {verdict(cell)}" if isinstance(cell, Judged) else "")
    if isinstance(cell, float):
        return f"{cell:.2f}"
    return f"{cell:,}" if isinstance(cell, int) else cell or ""


def one_line(text: str) -> str:
    """Without line ends or control characters."""
    return " ".join(CONTROL_CHARACTERS.sub(" ", text).split())


def _flattened(table: Table) -> Iterator[tuple[Any, ...]]:
    """The header and the rows, with columns of their own for the ends of intervals and for verdicts."""
    columns: list[list[Any]] = []
    for title, cells in zip(table.header, table.columns, strict=True):
        columns.append([title, *(cell.value if isinstance(cell, Estimate) else cell for cell in cells)])
        intervals = [cell.interval if isinstance(cell, Estimate) else None for cell in cells]
        if any(intervals):
            columns.append([f"{title} low", *(each and each[0] for each in intervals)])
            columns.append([f"{title} high", *(each and each[1] for each in intervals)])
        verdicts = [verdict(cell) if isinstance(cell, Judged) else None for cell in cells]
        if any(verdicts):
            columns.append([title.replace(GAIN, "Verdict"), *verdicts])
    return zip(*columns, strict=True)


def _csv(table: Table) -> str:
    def inert(cell: object) -> object:
        """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
        if not isinstance(cell, str):
            return cell
        text = CONTROL_CHARACTERS.sub(" ", cell)
        return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text

    text = io.StringIO()
    # Quoted, so that a spreadsheet which splits at semicolons does not find a formula inside a cell.
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(inert, row) for row in _flattened(table))
    return text.getvalue()


def _markdown(table: Table) -> str:
    def escaped(cell: Cell) -> str:
        return MARKDOWN_SPECIAL.sub(r"\\\g<0>", one_line(cell_text(cell)))

    def grid(part: Table) -> str:
        rows = [list(map(escaped, row)) for row in part.rows]
        for row, column in part.best():
            rows[row][column] = re.sub(r"^\S+", r"**\g<0>**", rows[row][column])
        rule = ["---" if is_text else "---:" for is_text in part.text_columns()]
        return "\n".join(f"| {' | '.join(row)} |" for row in [map(escaped, part.header), rule, *rows])

    return "\n\n".join([*map(grid, table.parts()), *map(escaped, table.notes)]) + "\n"
