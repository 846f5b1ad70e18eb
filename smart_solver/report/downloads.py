"""The report's tables as files to download, each in a data address."""

import base64
import gzip
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from smart_solver.evaluation import tables
from smart_solver.evaluation.formats import SUFFIXES, Format, Table
from smart_solver.evaluation.metrics import GROUPS_OF
from smart_solver.evaluation.scores import Score
from smart_solver.puzzle import Prediction, Puzzle
from smart_solver.report.facts import OtherRun

FORMAT_NAMES: dict[Format, str] = {"csv": "CSV", "markdown": "Markdown", "latex": "LaTeX"}
LARGEST_PLAIN = 2_500_000
LARGEST_GZIPPED = 4_000_000
"""In bytes, for all of a table's files together."""


class Download(NamedTuple):
    label: str
    name: str
    address: str


def downloads(
    title: str,
    puzzles: Sequence[Puzzle],
    predictions: Sequence[Prediction],
    score: Score | None,
    other: OtherRun | None,
) -> dict[str, list[Download]]:
    """Each table's files, by its title. A table that is too large for the page has none."""
    breakdowns = [by for by in GROUPS_OF if score and getattr(score, f"by_{by}")]
    found = {}
    if score:
        found["Scores and baselines"] = _files("scores", tables.score_table(score, title))
        found |= {f"By {by}": _files(f"by-{by}", tables.breakdown_table(score, by)) for by in breakdowns}
    contenders = {title: predictions}
    if other:
        contenders[other.name] = other.predictions
        found["The two runs"] = _files("comparison", tables.comparison_table(other.standings))
        for by in breakdowns:
            if by != "root":
                table = tables.comparison_table(other.standings, by)
                found[f"The two runs, by {by}"] = _files(f"comparison-by-{by}", table)
    return found | {"One row a puzzle": _files("puzzles", tables.puzzle_table(puzzles, contenders), {"csv": "CSV"})}


def _files(stem: str, table: Table, formats: Mapping[Format, str] = FORMAT_NAMES) -> list[Download]:
    files = {(label, stem + SUFFIXES[format]): table.text(format).encode() for format, label in formats.items()}
    if sum(map(len, files.values())) > LARGEST_PLAIN:
        files = {
            (f"{label}, gzipped", f"{name}.gz"): gzip.compress(content, compresslevel=6, mtime=0)
            for (label, name), content in files.items()
        }
    if sum(map(len, files.values())) > LARGEST_GZIPPED:
        return []
    return [
        Download(label, name, f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}")
        for (label, name), content in files.items()
    ]
