"""The stages. This is the Python API, and each command calls one function here.

Modules that load torch are imported late: bad input is refused before that wait, and `score` and `check` never pay it.
"""

from smart_solver.pipeline.ablation import Ablation, ablate
from smart_solver.pipeline.answering import answer, export, predict, solve, submit
from smart_solver.pipeline.puzzles import check, import_set, leaks, practice
from smart_solver.pipeline.results import compare, report, score, score_texts
from smart_solver.pipeline.running import Outcome, caption, run, train

__all__ = [
    "Ablation",
    "Outcome",
    "ablate",
    "answer",
    "caption",
    "check",
    "compare",
    "export",
    "import_set",
    "leaks",
    "practice",
    "predict",
    "report",
    "run",
    "score",
    "score_texts",
    "solve",
    "submit",
    "train",
]
