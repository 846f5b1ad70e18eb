"""The HTML report of a run or a file of answers, and the results that `run` leaves."""

import json
import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from smart_solver import migrations
from smart_solver.changes import PLACEMENT, answering_hash, differences
from smart_solver.config import Scheme, Settings, model_settings, served_chats
from smart_solver.data.experiments import Change, redrawn, rotated, shuffled, training_pools
from smart_solver.errors import InputError, StageError
from smart_solver.evaluation.answers import read_answers, write_submission
from smart_solver.evaluation.changed import labelled
from smart_solver.evaluation.controls import TITLES, Effect, effect
from smart_solver.evaluation.pairing import pair
from smart_solver.evaluation.scope import Scope
from smart_solver.evaluation.scores import Control, Score, standings
from smart_solver.pipeline.answer_sets import AnswerSet, load_answers
from smart_solver.pipeline.answering import PREDICT_TAKES, answer_with
from smart_solver.presets import is_config
from smart_solver.puzzle import Puzzle
from smart_solver.report.facts import Origin, OtherRun
from smart_solver.runs import Run, open_run
from smart_solver.runtime.files import read_text, require_writable, user_path, write_atomically
from smart_solver.runtime.processes import is_lead
from smart_solver.solvers.provenance import changed_parts, model_fingerprint

log = logging.getLogger(__name__)

LONG_COMMIT = re.compile(r"(@[0-9a-f]{7})[0-9a-f]{33}$")
"""The page's list of all settings has it whole."""
NEEDS: dict[Change, str] = {
    "shuffled": "two pictures that are shown",
    "rotated": "options that differ, and are no labels",
    "redrawn": "options that are no labels, in a root or group that has as many different answers",
}


def report(
    run: str | Path,
    out: str | Path | None = None,
    answers: str | Path | None = None,
    data: str | Path | None = None,
    split: str | None = None,
    controls: Collection[Change] = (),
    overrides: Sequence[str] = (),
    against: str | Path | None = None,
    scheme: Scheme | None = None,
    **reading: Any,
) -> tuple[Path, Mapping[Change, Effect]]:
    """Writes the report of a run's test predictions, of its other `answers`, or of any file of answers.

    `against` is a second run or file, shown beside it. Each control answers the puzzles again, so it loads the models.
    The other arguments are those of `score`.
    """
    if not answers and is_config(run) and not user_path(run).is_dir():
        raise InputError(f"{run}: settings hold no answers; name a run's folder, or a file that `predict` wrote")
    maker = open_run(run, overrides, also=PREDICT_TAKES)[0] if answers else None
    named = [answers or run]
    if against:
        named.append(against)
    scope, [own, *others] = load_answers(named, data, split, scheme, maker=maker, **reading)
    if not own.run and (controls or overrides):
        raise InputError("controls and settings need the run that gave these answers: report RUN --answers FILE")
    target = user_path(out) if out else _usual_place(own)
    _require_replaceable(target)
    if own.run and overrides and not answers:
        changes = differences(own.run.settings(), own.run.settings(overrides), PLACEMENT)
        if changes:
            raise InputError(f"{own.run.folder}: its test answers were given with other settings", *changes)
    result = scope.score(own.predictions) if scope.has_keys or controls or others else None
    effects = _effects(scope, own, controls, overrides)
    _write_page(target, scope, own, result, effects, others[0] if others else None, overrides)
    return target, effects


def write_results(run: Run, data: str | None) -> Score | None:
    """Writes a run's submission and report, and if its test puzzles have keys, their score as `score RUN` gives it."""
    scope, [own] = load_answers([run.folder], data)
    result = scope.score(own.predictions) if scope.has_keys else None
    if is_lead():
        is_redrawn = any("changed_options" in each.trace for each in own.predictions)  # Its letters would mean others.
        if not is_redrawn and (result or any(puzzle.options for puzzle in scope.puzzles)):
            write_submission(run.submission, own.predictions)
        if result:
            write_atomically(run.score, json.dumps(asdict(result), indent=2) + "\n")
        effects = _effects(scope, own)
        settings = run.settings()
        if settings.shuffle_control and "shuffled" in effects and not run.control.exists():
            found = {name or settings.solver.kind: asdict(each) for name, each in effects["shuffled"].by_route.items()}
            write_atomically(run.control, json.dumps(found, indent=2) + "\n")
        _write_page(run.report, scope, own, result, effects)
    return result


def read_control(run: Run) -> dict[str, Control]:
    """Each model's accuracy with its own pictures and with shuffled ones, if the run has measured that."""
    if not run.control.exists():
        return {}
    return {name: Control(**figures) for name, figures in json.loads(read_text(run.control)).items()}


def _is_runs_test(scope: Scope, answers: AnswerSet) -> bool:
    return answers.run is not None and answers.is_runs_own and answers.run.is_test(scope.puzzles)


def _effects(
    scope: Scope, own: AnswerSet, controls: Collection[Change] = (), overrides: Sequence[str] = ()
) -> dict[Change, Effect]:
    """Of the controls asked for. Those on a run's test puzzles are kept in it, and shown ever after."""
    run = own.run
    if not run:
        return {}
    effects = {}
    is_test = _is_runs_test(scope, own)
    made_by = {part: value for part, value in (own.predictions[0].made_by or {}).items() if part != "puzzles"}
    for change in TITLES:
        kept = run.control_answers(change) if is_test else None
        if change in controls:
            source, settings = open_run(run.folder, overrides, is_test, ("data.",))
            if parts := changed_parts(own.predictions, model_fingerprint(source, settings)):
                raise InputError(
                    f"{own.name}: these answers were given with other {' and '.join(parts)} than a control would be. "
                    "Pass the overrides that they were given with, or answer again first."
                )
            altered = _changed(scope, own, change, settings)
            after = answer_with(source, settings, altered, kept, "single", scope.selection, scope.data, reuse=True)
        elif kept and kept.exists():
            after = read_answers(kept)
            if made_by and (changed_parts(after, made_by) or not after[0].made_by):
                continue
        else:
            continue
        if migrations.is_unlabelled(after):
            altered = _changed(scope, own, change, run.settings())
            after = [labelled(answer, puzzle, puzzle) for answer, puzzle in zip(after, altered, strict=True)]
        effects[change] = effect(scope.puzzles, own.predictions, after, scope.fixed_roots)
    return effects


def _changed(scope: Scope, own: AnswerSet, change: Change, settings: Settings) -> list[Puzzle]:
    """The puzzles that a control applies to, changed from how the `own` answers were asked them."""
    puzzles = [puzzle for puzzle, _ in pair(scope.puzzles, own.predictions)]
    seed = settings.seed
    if change == "shuffled":
        found = shuffled(puzzles, seed) if settings.data.opens_pictures else []
    elif change == "rotated":
        found = rotated(puzzles, seed)
    elif any("redrawn" in puzzle.changes for puzzle in puzzles):
        raise InputError("--redraw: these answers are to redrawn options already")
    else:
        pools = training_pools(scope.everything, scope.selection.data, scope.selection.seed)
        found = [puzzle for puzzle in redrawn(puzzles, pools, seed) if "redrawn" in puzzle.changes]
    if not found:
        raise InputError(f"{TITLES[change]}: none of these puzzles allows it, as it needs {NEEDS[change]}")
    return found


def _write_page(
    path: Path,
    scope: Scope,
    own: AnswerSet,
    score: Score | None,
    effects: Mapping[Change, Effect],
    other: AnswerSet | None = None,
    overrides: Sequence[str] = (),
) -> None:
    from smart_solver.report.page import write_report

    title = _place(own).name
    beside = None
    if other:
        title, name = _titles(_place(own), _place(other))
        rows = standings(scope.tallies({name: other.predictions, title: own.predictions}))
        score_beside = scope.score(other.predictions)
        beside = OtherRun(
            name=name, predictions=other.predictions, score=score_beside, standings=rows, origin=_origin(scope, other)
        )
    write_report(
        path,
        title,
        scope.puzzles,
        own.predictions,
        score,
        own.run.curves() if own.run else {},
        effects,
        origin=_origin(scope, own, overrides),
        model_scores=read_control(own.run) if own.run and _is_runs_test(scope, own) else {},
        other=beside,
    )


def _place(answers: AnswerSet) -> Path:
    return Path(answers.run.folder if answers.run and answers.is_runs_own else answers.name).resolve()


def _titles(own: Path, other: Path) -> list[str]:
    """Each one's name, with as much of its path as tells the two apart."""
    if own == other:
        raise InputError("--against: name another run or file than the one being reported")
    if own.name != other.name:
        return [own.name, other.name]
    return [os.path.relpath(path, os.path.commonpath([own.parent, other.parent])) for path in (own, other)]


def _origin(scope: Scope, answers: AnswerSet, overrides: Sequence[str] = ()) -> Origin:
    """It names no settings that the answers were not given with."""
    origin = Origin(answers=answers.name, data=scope.data, split=scope.selection.describe())
    if not answers.run:
        return origin
    record = answers.run.record()
    origin = replace(origin, date=record.get("date", ""), versions=record.get("versions", {}))
    if not answers.run.has_solver:  # Nothing can be checked, so the settings are shown as they were saved.
        saved = answers.run.saved_settings()
        solver = f"{saved['solver']['kind']} (not installed here)"
        return replace(origin, solver=solver, seed=saved.get("seed"), settings=saved)
    settings = answers.run.settings(overrides)
    if changed_parts(answers.predictions, {"settings": answering_hash(settings)}):
        settings.captions.limit = None  # As `predict` has it for other puzzles than the run's test.
    now = {"settings": answering_hash(settings)}
    if answers.predictions[0].made_by:
        with suppress(InputError, StageError):  # A report needs no model, so they may be on another machine.
            now = model_fingerprint(answers.run, settings, asks_servers=False)
    if parts := changed_parts(answers.predictions, now):
        origin = replace(origin, caution=f"These answers were given with other {' and '.join(parts)} than the run's.")
        log.warning("%s: %s", answers.name, origin.caution)
        return origin
    models = {role: LONG_COMMIT.sub(r"\1", model.get()) for role, model in model_settings(settings).items()}
    models |= {f"{section}, on a server": getattr(settings, section).model for section in served_chats(settings)}
    return replace(origin, solver=settings.solver.kind, models=models, seed=settings.seed, settings=asdict(settings))


def _usual_place(answers: AnswerSet) -> Path:
    if answers.run and answers.is_runs_own:
        return answers.run.report
    return user_path(answers.name).with_suffix(".html")


def _require_replaceable(path: Path) -> None:
    from smart_solver.report.page import MARK

    require_writable(path)
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(MARK)) not in (MARK.encode(), b""):
                raise InputError(f"{path}: exists and is not a report, so it is left alone; choose another --out")
