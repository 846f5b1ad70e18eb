"""Fills the report's templates."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import urlencode

import jinja2

from smart_solver.data.experiments import Change
from smart_solver.data.splits import by_root
from smart_solver.evaluation import tables
from smart_solver.evaluation.controls import TITLES, Effect
from smart_solver.evaluation.intervals import verdict
from smart_solver.evaluation.metrics import GROUPS_OF
from smart_solver.evaluation.scores import Control, Figures, Score
from smart_solver.puzzle import Prediction, Puzzle, Skill
from smart_solver.report import cards, facts, plots
from smart_solver.report.downloads import downloads
from smart_solver.runtime.files import write_atomically

MARK = "<!doctype html><!-- smart-solver report -->"
"""How a report starts, so that no other file is replaced by one."""
BUDGET = 48_000_000
"""Of the whole file, in bytes."""
MOST_ROWS = 500
DATA_SLOT = "<!-- cards -->"


def write_report(
    path: Path,
    title: str,
    puzzles: Sequence[Puzzle],
    predictions: Sequence[Prediction],
    score: Score | None,
    curves: Mapping[str, Mapping[str, Mapping[int, float]]] | None = None,
    effects: Mapping[Change, Effect] | None = None,
    *,
    origin: facts.Origin | None = None,
    model_scores: Mapping[str, Control] | None = None,
    other: facts.OtherRun | None = None,
) -> None:
    """Writes the report to `path`. With no `score`, it shows only the puzzles and their answers.

    `curves` is what training logged, by model, metric and step. `model_scores` is each model's own score,
    as in shuffle-control.json.
    """
    origin = origin or facts.Origin()
    runs = [(predictions, origin)]
    names = [title]
    if other:
        runs.append((other.predictions, other.origin))
        names.append(other.name)
    entries = cards.entries(puzzles, runs)
    routed = [entry.values for entry in entries if "route" in entry.values]
    page = _template().render(
        title=title,
        score=score,
        origin=origin,
        other=other,
        puzzles=len(puzzles),
        breakdowns=_worst_first(score) if score else {},
        root_skills=_root_skills(puzzles),
        effects={TITLES[change]: effect for change, effect in (effects or {}).items()},
        model_scores=model_scores,
        # How many puzzles each of the page's links lists.
        matches=Counter((name, value) for entry in entries for name, own in entry.values.items() for value in own),
        flagged={flag for entry in entries for flag in entry.flags[0]},
        routes=Counter((values["route"][0], values["result"][0]) for values in routed),
        confusion=Counter((values["skill"][0], values["named"][0]) for values in routed),
        calibration=score and plots.calibration(entries),
        curves={model: plots.training(logged) for model, logged in (curves or {}).items()},
        downloads=downloads(title, puzzles, predictions, score, other),
    )
    # The cards come last, since they take the room that the rest of the page leaves.
    before, after = (part.encode(errors="replace") for part in f"{MARK}\n{page}".split(DATA_SLOT))
    data = cards.card_data(entries, names, BUDGET - len(before) - len(after))
    write_atomically(path, before + data + after)


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("smart_solver.report"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"thousands": "{:,}".format, "verdict": verdict}
    environment.globals |= {
        "facts": facts,
        "listing": lambda **filters: f"#puzzles?{urlencode(filters, errors='replace')}",
        "tables": tables,
        "FILTERS": cards.FILTERS,
        "MOST_ROWS": MOST_ROWS,
        "SKILLS": sorted(Skill, key=lambda skill: skill.expert),
    }
    return environment.get_template("page.html")


def _worst_first(score: Score) -> dict[str, list[tuple[str, Figures]]]:
    """The groups of each breakdown that has any."""
    return {
        by: sorted(getattr(score, f"by_{by}").items(), key=lambda group: (group[1].accuracy, -group[1].puzzles))
        for by in GROUPS_OF
        if getattr(score, f"by_{by}")
    }


def _root_skills(puzzles: Sequence[Puzzle]) -> dict[str, Skill]:
    """The skill of each root that has only one."""
    return {
        root: own[0].skill
        for root, own in by_root(puzzles).items()
        if root and own[0].skill and len({puzzle.skill for puzzle in own}) == 1
    }
