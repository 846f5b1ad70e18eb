"""Answering a file's puzzles with a run, on all of a job's ranks."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from smart_solver.changes import SELECTION
from smart_solver.config import Devices, Scheme, Settings
from smart_solver.data.mix import redraw_splits
from smart_solver.data.sources import read_puzzles
from smart_solver.errors import InputError
from smart_solver.evaluation.answers import require_replaceable, write_predictions
from smart_solver.evaluation.asked import Selection, with_record
from smart_solver.pipeline.answer_sets import note_data, runs_selection
from smart_solver.pipeline.job import (
    answerable,
    check_answerable,
    fill_features,
    hash_pictures,
    require_device,
    start_runner,
)
from smart_solver.presets import flatten
from smart_solver.puzzle import Prediction, Puzzle
from smart_solver.runs import Run, open_run
from smart_solver.runtime.files import user_path
from smart_solver.solvers.provenance import current_answers
from smart_solver.unused import refuse_unused_on

if TYPE_CHECKING:
    from smart_solver.solvers.runner import Runner

PREDICT_TAKES = (*SELECTION, "data.redraw", "data.path", "devices")


def predict(
    run: str | Path,
    data: str | Path,
    out: str | Path,
    split: str | None = None,
    scheme: Scheme | None = None,
    overrides: Sequence[str] = (),
    devices: Devices = "configured",
) -> list[Prediction]:
    """Writes one line of JSON for each puzzle of the split. The scheme is by default the run's, on its own data."""
    out = user_path(out)
    require_replaceable(out, "predictions")
    if scheme:
        overrides = [f"data.scheme={scheme}", *overrides]
    source, settings = open_run(run, overrides, also=PREDICT_TAKES)
    if scheme and scheme != settings.data.scheme:
        raise InputError(f"data.scheme={settings.data.scheme} and --scheme {scheme} disagree")
    puzzles, selection = _choose(source, settings, data, split)
    refuse_unused_on(settings, puzzles)
    source, settings = open_run(run, overrides, source.is_test(puzzles), PREDICT_TAKES)
    return answer_with(source, settings, puzzles, out, devices, selection, data)


def _choose(run: Run, settings: Settings, data: str | Path, split: str | None) -> tuple[list[Puzzle], Selection]:
    """The puzzles to answer, and how they were chosen. A solver that needs options gets those that have some.

    A run splits its own data as in training. Overrides hold for any data, and so does a `CONFIG` that names none.
    """
    named = settings.data.path
    is_named = not named or user_path(named).resolve() == user_path(data).resolve()
    if "data.path" in settings.overridden and not is_named:
        raise InputError(f"data.path={named} would have no effect: --data names the puzzles")
    puzzles = read_puzzles(data)
    names = [name for name in settings.overridden if name.startswith(SELECTION)]
    given = {name.removeprefix("data."): flatten(settings)[name] for name in names}
    selection = Selection.of(settings.data, settings.seed) if is_named else None
    if run.is_begun:
        selection = runs_selection(run, puzzles, data)
    if not selection or given.get("scheme", selection.scheme) != selection.scheme:
        selection = Selection(shots=settings.data.shots, seed=settings.seed)
    selection = selection.but(split=split, **given)
    chosen = selection.choose(puzzles, data)
    selection = selection.named(chosen, puzzles)
    name = selection.split if selection.split in ("train", "val") else "test"
    if name != "train" or isinstance(settings.data.redraw, list):  # By default they are redrawn only to learn from.
        redrawing = replace(selection.data, redraw=settings.data.redraw)
        chosen = redraw_splits({name: chosen}, puzzles, redrawing, selection.seed)[name]
    return answerable(settings, chosen)[0], selection


def answer_with(
    source: Run,
    settings: Settings,
    puzzles: Sequence[Puzzle],
    out: Path | None,
    devices: Devices,
    selection: Selection | None = None,
    data: str | Path | None = None,
    reuse: bool = False,
) -> list[Prediction]:
    """A run's predictions, computing whatever captions and SAM tokens they lack. They go to `out`, if given.

    With `reuse`, the answers that are in `out` are taken if they are current.
    """
    check_answerable(puzzles, settings)
    if not reuse:
        require_device(settings)
    keys = hash_pictures(puzzles, settings, devices)
    stored = current_answers(out, source, settings, puzzles, keys) if reuse and out else []
    if stored:
        return stored
    with start_runner(source, settings, devices, keys, puzzles) as runner:
        fill_features(runner.features, settings.cache.dir)
        return write_answers(runner, puzzles, out, selection, data) if out else runner.answer(puzzles)


def write_answers(
    runner: "Runner",
    puzzles: Sequence[Puzzle],
    out: Path,
    selection: Selection | None = None,
    data: str | Path | None = None,
) -> list[Prediction]:
    """Answers the puzzles that `selection` chose from `data`, and writes the predictions with that record.

    The answers so far are kept in a hidden folder beside `out`, until none is lacking or has failed.
    """
    run = runner.run
    journal = out.with_name(f".{out.name}.partial")
    predictions = with_record(runner.answer(puzzles, journal), puzzles, selection, runner.features.keys)
    if runner.ranks.is_lead:
        if out.resolve() == run.predictions.resolve():
            run.forget_results()
        elif out == run.control_answers("shuffled") and out.exists():
            run.control.unlink(missing_ok=True)
        write_predictions(out, predictions)
        note_data(out, data, run)
        if not any(prediction.has_failed for prediction in predictions):
            shutil.rmtree(journal, ignore_errors=True)
    runner.ranks.barrier()
    return predictions
