"""Answering with a run: a file's puzzles on all of a job's ranks, or a program's with the models kept in memory."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from PIL import Image, ImageOps

from smart_solver.changes import SELECTION
from smart_solver.config import Devices, Scheme, Settings, chats_of, model_settings
from smart_solver.data.converter import check_text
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
from smart_solver.puzzle import IN_PICTURE, Prediction, Puzzle
from smart_solver.runs import Run, open_run, settings_with_members
from smart_solver.runtime.files import user_path
from smart_solver.runtime.picture_index import check_pictures
from smart_solver.solvers.provenance import current_answers
from smart_solver.unused import refuse_unused_on

if TYPE_CHECKING:
    from smart_solver.solvers.runner import Runner

PREDICT_TAKES = (*SELECTION, "data.redraw", "data.path", "devices")
Picture = str | Path | Image.Image | None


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


class LoadedRun:
    """Each model loads when it is first needed, on one device, and stays until `close`."""

    def __init__(self, run: str | Path, overrides: Sequence[str] = (), keeps_models: bool = True) -> None:
        if not isinstance(run, str | os.PathLike) or isinstance(overrides, str):
            raise InputError("expected a run's folder or a preset, and a list of key=value overrides")
        self.run, self.settings = open_run(run, overrides)
        every = settings_with_members(self.settings)
        models = [model for own in every for model in model_settings(own).values() if model.field != "adapter"]
        # An engine fills the GPUs, so it cannot stay beside another model.
        self._takes_turns = len(models) > 1 and any(chat.starts_engine for own in every for chat in chats_of(own))
        self._keeps_models = keeps_models

    def solve(self, picture: Picture, question: str = "", options: Sequence[str] = ()) -> Prediction:
        """Answers one puzzle. `choice` in the result indexes `options`."""
        return self.answer([_puzzle(picture, question, options)])[0]

    def answer(self, puzzles: Iterable[Puzzle]) -> list[Prediction]:
        """One prediction for each puzzle, in order. A puzzle's `picture` may be a path or a PIL image."""
        if isinstance(puzzles, str) or not isinstance(puzzles, Iterable):
            raise InputError("expected a list of Puzzle objects; `read_puzzles` reads them from a file")
        with tempfile.TemporaryDirectory() as folder:
            reads = self.settings.solver.answers_open
            checked = [_checked(puzzle, Path(folder, f"{number}.png"), reads) for number, puzzle in enumerate(puzzles)]
            check_answerable(checked, self.settings)
            if not self._keeps_models:  # Or else a later call may have a use for a setting.
                refuse_unused_on(self.settings, checked)
            require_device(self.settings)
            # Not through the cache's index, which would grow by a file at every call.
            keys = check_pictures(checked) if self.settings.data.opens_pictures else {}
            with closing(self) if self._takes_turns else nullcontext():
                self._runner.features.use(keys, checked)
                self._runner.check(checked)
                self._runner.features.fill()
                return with_record(self._runner.answer(checked), checked, None, keys)

    def close(self) -> None:
        """Frees the models. They load again if it is asked again."""
        if "_runner" in vars(self):
            self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _runner(self) -> "Runner":
        from smart_solver.solvers.runner import Runner

        return Runner(self.run, self.settings, keeps_models=self._keeps_models and not self._takes_turns)


def load(run: str | Path, overrides: Sequence[str] = ()) -> LoadedRun:
    """A run's folder, or a preset that needs no training, as an object that keeps its models between calls."""
    return LoadedRun(run, overrides)


def answer(run: str | Path, puzzles: Sequence[Puzzle], overrides: Sequence[str] = ()) -> list[Prediction]:
    """`load(run).answer(puzzles)`, with one model in memory at a time and none afterwards."""
    with LoadedRun(run, overrides, keeps_models=False) as loaded:
        return loaded.answer(puzzles)


def solve(
    run: str | Path, picture: Picture, question: str = "", options: Sequence[str] = (), overrides: Sequence[str] = ()
) -> Prediction:
    """`load(run).solve(…)`, with one model in memory at a time and none afterwards."""
    return solve_each(run, [picture], question, options, overrides)[0]


def solve_each(
    run: str | Path,
    pictures: Sequence[Picture],
    question: str = "",
    options: Sequence[str] = (),
    overrides: Sequence[str] = (),
) -> list[Prediction]:
    """`solve` for several pictures, each a puzzle of its own with the same question and options."""
    if isinstance(pictures, str) or not isinstance(pictures, Sequence) or not pictures:
        raise InputError("expected one or more pictures")
    puzzles = [_puzzle(picture, question, options, str(number)) for number, picture in enumerate(pictures, 1)]
    return answer(run, puzzles, overrides)


def _puzzle(picture: Any, question: str, options: Sequence[str], name: str = "1") -> Puzzle:
    if isinstance(options, str) or not isinstance(options, Iterable):
        raise InputError(f"the options must be a list, as in ['3', '4'], and not {options!r:.50}")
    return Puzzle(source="solve", id=name, group=name, question=question, options=tuple(options), picture=picture)


def _checked(puzzle: Puzzle, spare: Path, reads_pictures: bool) -> Puzzle:
    """With its options as text and its picture as a path. An image in memory is saved to `spare`.

    A solver that `reads_pictures` needs no question beside one.
    """
    if not isinstance(puzzle, Puzzle):
        raise InputError(f"expected a Puzzle, and not {puzzle!r:.50}")
    picture: Any = puzzle.picture
    question = puzzle.question
    options = tuple(map(str, puzzle.options))
    try:
        if not isinstance(question, str):
            raise ValueError("the question must be text")
        if reads_pictures and picture is not None and not question.strip():
            question = IN_PICTURE
        check_text(question.strip(), options, may_be_open=True)
        if isinstance(picture, Image.Image):
            upright = ImageOps.exif_transpose(picture)
            (upright if upright.mode.startswith("I;16") else upright.convert("RGBA")).save(spare, compress_level=1)
            picture = spare
        elif not isinstance(picture, str | os.PathLike | None):
            raise ValueError(f"the picture must be a path or a PIL image, and not a {type(picture).__name__}")
    except (OSError, ValueError) as error:
        raise InputError(f"puzzle {puzzle.id}: {error}") from error
    return replace(puzzle, question=question, options=options, picture=picture and user_path(picture))
