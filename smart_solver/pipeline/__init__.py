"""The stages. This is the Python API, and each command calls one function here.

Modules that load torch are imported late: bad input is refused before that wait, and `score` and `check` never pay it.
"""

from smart_solver.data.importers.importer import import_set
from smart_solver.pipeline.ablation import Ablation, ablate
from smart_solver.pipeline.answering import LoadedRun, answer, load, predict, solve, solve_each
from smart_solver.pipeline.exporting import export, export_adapter, export_messages
from smart_solver.pipeline.puzzles import check, check_options, leaks, practice, read_puzzles
from smart_solver.pipeline.rehearsal import rehearse
from smart_solver.pipeline.rehearsal.forecast import Rehearsal
from smart_solver.pipeline.reporting import report
from smart_solver.pipeline.results import compare, evaluate, score, score_texts, table
from smart_solver.pipeline.running import Outcome, caption, run, train
from smart_solver.pipeline.sharing import export_captions, import_captions
from smart_solver.pipeline.submission import submit

__all__ = [
    "Ablation",
    "LoadedRun",
    "Outcome",
    "Rehearsal",
    "ablate",
    "answer",
    "caption",
    "check",
    "check_options",
    "compare",
    "evaluate",
    "export",
    "export_adapter",
    "export_captions",
    "export_messages",
    "import_captions",
    "import_set",
    "leaks",
    "load",
    "practice",
    "predict",
    "read_puzzles",
    "rehearse",
    "report",
    "run",
    "score",
    "score_texts",
    "solve",
    "solve_each",
    "submit",
    "table",
    "train",
]
