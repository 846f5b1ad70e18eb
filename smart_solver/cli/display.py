"""Text and tables for a terminal."""

import sys
from collections.abc import Collection, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from smart_solver.evaluation import formats
from smart_solver.evaluation.formats import CONTROL_CHARACTERS
from smart_solver.evaluation.intervals import Estimate
from smart_solver.runtime.processes import is_lead

MOST_PROBLEMS = 50
WIDEST_TEXT = 26
GAP = 3


def say(text: str, stderr: bool = False) -> None:
    _console(stderr).print(_plain(text), soft_wrap=True)


def show_problems(problems: Sequence[str], every: bool) -> None:
    shown = problems if every else problems[:MOST_PROBLEMS]
    say("Error: " + "\n".join(shown), stderr=True)
    if len(shown) < len(problems):
        say(f"... and {len(problems) - len(shown):,} more. `smart-solver check` names all in the data.", stderr=True)


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]], bold: Collection[tuple[int, int]] = ()) -> None:
    """`bold` has the row and column of some cells."""
    table = Table(box=box.SIMPLE_HEAD)
    for position, title in enumerate(header):
        table.add_column(_plain(title), justify="right" if position else "left", overflow="fold")
    for number, row in enumerate(rows):
        table.add_row(*(Text(_plain(cell), "bold" if (number, at) in bold else "") for at, cell in enumerate(row)))
    _console().print(table)


def show_figures(table: formats.Table) -> None:
    """One that is too wide gets each interval under its figure, and is then cut into panels."""

    def texts(table: formats.Table, is_stacked: bool) -> list[list[str]]:
        return [[_stacked(cell) if is_stacked else formats.cell_text(cell) for cell in row] for row in table.rows]

    def widths(is_stacked: bool) -> list[int]:
        columns = zip(table.header, *texts(table, is_stacked), strict=True)
        return [GAP + min(WIDEST_TEXT, max(map(len, "\n".join(column).split("\n")))) for column in columns]

    room = _console().width - 1
    is_wide = sum(widths(False)) > room
    for panel in table.panels(widths(is_wide), room):
        show_table(panel.header, texts(panel, is_wide), panel.best())


def _stacked(cell: formats.Cell) -> str:
    text = formats.cell_text(cell)
    return text.replace(" (", "\n(").replace(") ", ")\n") if isinstance(cell, Estimate) else text


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _console(stderr: bool = False) -> Console:
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 200  # A file needs no folded cells.
    return Console(
        stderr=stderr, width=width, quiet=not (stderr or is_lead()), markup=False, emoji=False, highlight=False
    )


def _plain(text: str) -> str:
    """Keeps text from a file or a model from driving the terminal."""
    return CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text)
