"""A comparison's table as a figure for a paper. Rows are named and marks differ in shape, so it needs no colour."""

import io
import math
import textwrap
from itertools import accumulate, pairwise
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from smart_solver.errors import InputError
from smart_solver.evaluation.formats import Table, one_line
from smart_solver.evaluation.intervals import Estimate
from smart_solver.report.plots import BLUE, GREY
from smart_solver.runtime.files import require_writable, write_atomically

MARK = "smart-solver figure"
"""In a figure's metadata, so that no other file is replaced by one."""
METADATA: dict[str, dict[str, str | None]] = {
    ".pdf": {"Creator": MARK, "CreationDate": None},
    ".svg": {"Creator": MARK, "Date": None},
    ".png": {"Software": MARK},
}
MARKS = {
    "Measured": ("o", BLUE, BLUE),
    "Better than the first": ("^", "black", "black"),
    "Worse than the first": ("v", "black", "black"),
    "Baseline": ("s", GREY, "white"),
    "Quoted": ("x", "black", "black"),
}
"""By its label in the legend: each one's shape, line and filling."""
LABELS = {
    "better": "Better than the first",
    "worse": "Worse than the first",
    "baseline": "Baseline",
    "quoted": "Quoted",
}
"""By a score's verdict, or its row's kind."""
STYLE = matplotlib.RcParams(
    {"font.size": 8, "axes.edgecolor": "0.6", "text.parse_math": False, "pdf.fonttype": 42, "svg.hashsalt": ""}
)
WIDTH = 6.5
ROW = 0.15
"""Both are in inches."""
MOST_ACROSS = 3
MOST_PANELS = 120
NAME_WIDTH = 28


def require_figure_place(path: Path) -> None:
    """Refuses an unknown format, and a file that is not one of our figures."""
    if path.suffix.lower() not in METADATA:
        raise InputError(f"--figure {path}: name a file that ends in {', '.join(METADATA)}")
    require_writable(path)
    if path.exists() and path.stat().st_size and MARK.encode() not in path.read_bytes():
        raise InputError(f"{path}: exists and is not one of our figures, so it is left alone; choose another --figure")


@matplotlib.rc_context(STYLE)
def write_figure(table: Table, path: Path) -> None:
    """In the format that the file's suffix names."""
    suffix = path.suffix.lower()
    content = io.BytesIO()
    draw(table).savefig(content, format=suffix[1:], dpi=200, metadata=METADATA[suffix])
    write_atomically(path, content.getvalue())


def draw(table: Table) -> Figure:
    """A panel for each column of scores. In it, each row has a mark, and a line for its interval."""
    scores = [column for column, cell in enumerate(table.rows[0]) if isinstance(cell, Estimate)]
    if len(scores) > MOST_PANELS:
        raise InputError(f"--figure has room for {MOST_PANELS} panels, and this table has {len(scores):,} columns")
    names = [_wrapped(str(row[0])) for row, kind in zip(table.rows, table.kinds, strict=True) if kind != "count"]
    edges = list(accumulate((1 + name.count("\n") for name in names), initial=0))
    across = min(MOST_ACROSS, len(scores))
    down = math.ceil(len(scores) / across)
    footer = textwrap.wrap(one_line(" ".join(["Per cent right.", *table.notes])), 135)
    height = down * (ROW * edges[-1] + 0.6) + 0.3 + 0.1 * len(footer)
    figure = Figure((WIDTH, height), layout="constrained")
    panels = figure.subplots(down, across, sharex=True, sharey=True, squeeze=False).ravel()
    for axes, column in zip(panels, scores, strict=False):
        _draw_panel(axes, table, edges, column)
    for axes in panels[len(scores) :]:
        axes.remove()
    panels[0].set_yticks([(top + bottom) / 2 for top, bottom in pairwise(edges)], names)
    panels[0].set_ylim(edges[-1] + 0.1, -0.1)
    end = min(100, max(panels[0].get_xlim()[1], 5))
    panels[0].set_xticks([tick for tick in MaxNLocator(4, steps=[1, 2, 2.5, 5]).tick_values(0, end) if tick <= end])
    panels[0].set_xlim(-0.04 * end, 1.35 * end)  # With room for the figures.
    marks = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    keys = [marks[label] for label in MARKS if label in marks]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    figure.supxlabel("\n".join(footer), x=0.01, ha="left", fontsize=6)
    return figure


def _draw_panel(axes: Axes, table: Table, edges: list[int], column: int) -> None:
    """Each row lies between two of the `edges`."""
    best = table.best()
    for row, (top, bottom) in enumerate(pairwise(edges)):
        y = (top + bottom) / 2
        if table.starts_block(row):
            axes.axhline(top, color="0.8", linewidth=0.5)
        cell = table.rows[row][column]
        if not isinstance(cell, Estimate | float):
            continue
        value, interval = cell if isinstance(cell, Estimate) else (cell, None)
        label = LABELS.get(table.verdicts.get((row, column), table.kinds[row]), "Measured")
        shape, colour, filling = MARKS[label]
        if interval:
            axes.plot(interval, (y, y), color=colour, linewidth=1)
        axes.plot(value, y, shape, markersize=4.5, color=colour, markerfacecolor=filling, label=label, clip_on=False)
        weight = "bold" if (row, column) in best else "normal"
        axes.annotate(
            f"{value:.1f}",
            (1, y),
            (-2, 0),
            ("axes fraction", "data"),
            "offset points",
            ha="right",
            va="center",
            size=7,
            weight=weight,
        )
    counts = [row for row, kind in zip(table.rows, table.kinds, strict=True) if kind == "count" and row[column]]
    sizes = ", ".join(f"{row[0]}: {row[column]:,}".lower() for row in counts)
    axes.set_title(f"{_wrapped(table.header[column])}\n{sizes}".strip(), size=7.5, loc="left")
    axes.tick_params(length=2, left=False, labelbottom=True)
    axes.grid(axis="x", color="0.92", linewidth=0.5)


def _wrapped(name: str) -> str:
    """The runs of a sweep may differ anywhere in their names, so none is shortened."""
    return textwrap.fill(one_line(name), NAME_WIDTH)
