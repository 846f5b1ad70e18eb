"""A table as LaTeX that fits a plain article's page. It needs only booktabs.

A table that is too wide gets each interval under its figure, and is then cut into panels. Widths are in points.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import median

from smart_solver.evaluation.formats import Cell, Gain, Judged, Table, cell_text, one_line
from smart_solver.evaluation.intervals import Estimate, verdict

PAGE_WIDTH = 345
PAGE_LINES = 50
"""Of the article class. A longer table goes on in another tabular."""
GAP = 4
NARROWEST_NAME = 60
WIDEST_TITLE = 60
WIDEST_TEXT = 130
EMS = {"il.,:;'[]|": 0.33, "fj ": 0.39, "rst()I-": 0.46, "cez": 0.51, "0123456789ago–/": 0.57, "w&": 0.88}
EMS |= {"m%#+=<>−↑↓≈≤≥≠∞": 0.95, "MW@": 1.16}
"""About how wide Computer Modern's characters are at 7 pt. Other capitals take 0.88 em, and the rest 0.64."""
BOLD = 1.16
SIGNS = {"better": "↑", "worse": "↓", "noise": "≈"}
MATHS = (
    "αalpha βbeta γgamma δdelta εvarepsilon ζzeta ηeta θtheta ιiota κkappa λlambda μmu νnu ξxi πpi "  # noqa: RUF001
    "ρrho σsigma τtau υupsilon φphi χchi ψpsi ωomega ΓGamma ΔDelta ΘTheta ΛLambda ΞXi ΠPi ΣSigma "  # noqa: RUF001
    "ΦPhi ΨPsi ΩOmega ↑uparrow ↓downarrow ≈approx ≤leq ≥geq ≠neq ∞infty"
)
"""Characters that would stop pdflatex, each before its command."""
ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {word[0]: f"$\\{word[1:]}$" for word in MATHS.split()}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # After a row's end, LaTeX would read these as its arguments.
        "*": "{*}",
        "−": "$-$",
        "–": "--",
        "`": r"\textasciigrave{}",
    }
)
UNBROKEN = re.compile(r"[^/=_]{1,6}[/=_]?|[/=_]")


def latex(table: Table) -> str:
    """The tabulars and their notes, to go in a `table` or straight in the text."""
    parts = table.parts()
    is_wide = any(sum(_Style(False).widths(part)) + 2 * GAP * len(part.header) > PAGE_WIDTH for part in parts)
    size = _Style(is_wide).size
    lines = [
        r"% Needs \usepackage{booktabs}.",
        rf"\begingroup\fontsize{{{size}}}{{{size + 1.5}}}\selectfont",
        rf"\setlength{{\tabcolsep}}{{{GAP / 2 if is_wide else GAP}pt}}",
    ]
    for part in parts:
        style = _Style(is_wide, _decimals(part))
        widths = [NARROWEST_NAME, *(width + GAP for width in style.widths(part)[1:])]
        for panel in part.panels(widths, PAGE_WIDTH) if is_wide else [part]:
            lines += _tabulars(panel, style)
    notes = _breakable(one_line(" ".join(table.notes)))
    if is_wide and any(isinstance(cell, Judged) for row in table.rows for cell in row):
        notes += _escaped(" Verdicts: " + ", ".join(f"{sign} {word}" for word, sign in SIGNS.items()) + ".")
    lines.append(rf"\fontsize{{7}}{{8}}\selectfont\raggedright\noindent {notes}\par\endgroup")
    return "\n".join(lines) + "\n"


@dataclass
class _Style:
    """If it `is_stacked`, each interval stands under its figure, with so many `decimals`."""

    is_stacked: bool
    decimals: int = 1

    @property
    def size(self) -> int:
        """Of the font."""
        return 7 if self.is_stacked else 8

    def lines(self, cell: Cell) -> list[str]:
        if isinstance(cell, str):
            return [one_line(cell)]
        lines = [cell_text(cell)]
        if self.is_stacked and isinstance(cell, Estimate) and cell.interval:
            sign, between = ("+", ", ") if isinstance(cell, Gain) else ("", "–")
            arrow = SIGNS[verdict(cell)] if isinstance(cell, Judged) else ""
            ends = (f"{end:{sign}.{self.decimals}f}" for end in cell.interval)
            lines = [f"{cell.value:{sign}.2f}{arrow}", between.join(ends)]
        return [line.replace("-", "−") for line in lines]

    def widths(self, table: Table) -> list[float]:
        """What each column needs, where long text wraps, and a title does between its words."""
        best = table.best()
        widths = []
        for column, title in enumerate(table.header):
            needed = [self.size, *(min(WIDEST_TITLE, _width(word, self.size)) for word in one_line(title).split())]
            for row, cell in enumerate(table.columns[column]):
                first, *others = (_width(line, self.size) for line in self.lines(cell))
                needed += [BOLD * first if (row, column) in best else first, *others]
            widths.append(min(WIDEST_TEXT, max(needed)))
        return widths


def _tabulars(panel: Table, style: _Style) -> Iterator[str]:
    widths = style.widths(panel)
    room_for_names = PAGE_WIDTH - sum(widths[1:]) - GAP * len(widths[1:])
    widths[0] = min(max(widths[0], _width(panel.header[0], style.size)), room_for_names)
    best = panel.best()
    is_text = panel.text_columns()

    def row_of(cells: Sequence[Cell], number: int | None) -> tuple[str, int]:
        """With its height in lines. The header has no `number`."""
        written = []
        height = 1
        for column, cell in enumerate(cells):
            lines = style.lines(cell)
            needed = math.ceil(_width(lines[0], style.size) / widths[column]) if isinstance(cell, str) and cell else 1
            height = max(height, needed, len(lines))
            if needed > 1:
                place = "b" if number is None else "t"
                side = "right" if is_text[column] else "left"
                written.append(
                    rf"\parbox[{place}]{{{widths[column]:.1f}pt}}{{\ragged{side} {_breakable(lines[0])}\strut}}"
                )
            else:
                written.append(_stack(lines, (number, column) in best))
        return " & ".join(written) + r" \\", height

    columns = "".join("l" if each else "r" for each in is_text)
    start = [
        rf"\noindent\begin{{tabular*}}{{\linewidth}}{{@{{\extracolsep{{\fill}}}}{columns}@{{}}}}",
        r"\toprule",
        row_of(panel.header, None)[0],
        r"\midrule",
    ]
    end = [r"\bottomrule", r"\end{tabular*}\par\medskip"]
    used = 0
    yield from start
    for number, cells in enumerate(panel.rows):
        row, height = row_of(cells, number)
        if used and used + height > PAGE_LINES:
            yield from end + start
            used = 0
        elif panel.starts_block(number):
            yield r"\midrule"
        yield row
        used += height
    yield from end


def _stack(lines: Sequence[str], is_best: bool) -> str:
    first, *others = map(_escaped, lines)
    if is_best:
        value, space, interval = first.partition(" ")
        first = rf"\textbf{{{value}}}{space}{interval}"
    return r"\begin{tabular}[t]{@{}r@{}}" + r"\\".join([first, *others]) + r"\end{tabular}" if others else first


def _decimals(table: Table) -> int:
    """Of stacked intervals: none where most are over ten points wide."""
    intervals = [cell.interval for row in table.rows for cell in row if isinstance(cell, Estimate) and cell.interval]
    return 0 if intervals and median(high - low for low, high in intervals) > 10 else 1


def _width(text: str, size: int) -> float:
    return size * sum(map(_ems, text))


@cache
def _ems(character: str) -> float:
    usual = 0.88 if character.isupper() else 0.64
    return next((width for characters, width in EMS.items() if character in characters), usual)


def _escaped(text: str) -> str:
    return "-{}".join(part.translate(ESCAPES) for part in re.split("-(?=-)", text))


def _breakable(text: str) -> str:
    """Where it must, a line ends inside a long word: best after a part of a path or a setting."""
    words = []
    for word in text.split():
        *pieces, last = UNBROKEN.findall(word) if _width(word, 8) > WIDEST_TITLE else [word]
        breaks = (_escaped(piece) + (r"\penalty50{}" if piece[-1] in "/=_" else r"\penalty900{}") for piece in pieces)
        words.append("".join(breaks) + _escaped(last))
    return " ".join(words)
