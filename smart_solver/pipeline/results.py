"""Scores, comparisons and their tables. They come from predictions, and need no model."""

import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, SupportsIndex, get_args

from smart_solver.config import Scheme
from smart_solver.data.sources import collector_paused
from smart_solver.errors import InputError
from smart_solver.evaluation import tables, texts
from smart_solver.evaluation.changed import LABELS
from smart_solver.evaluation.estimator import baselines
from smart_solver.evaluation.formats import Table
from smart_solver.evaluation.pairing import pair, require_keys
from smart_solver.evaluation.published import published_for
from smart_solver.evaluation.replies import Rule
from smart_solver.evaluation.scope import Scope, scope_of
from smart_solver.evaluation.scores import Score, Standing, standings
from smart_solver.pipeline.answer_sets import (
    AnswerSource,
    Contenders,
    Data,
    Fields,
    load_answers,
    read_data,
    require_choice,
    selection_for,
)
from smart_solver.puzzle import Prediction, Puzzle
from smart_solver.runtime.files import user_path
from smart_solver.runtime.progress import progress_bar

By = Literal["skill", "tag", "root", "puzzle"]


@collector_paused()
def score(
    answers: AnswerSource,
    data: Data | None = None,
    split: str | None = None,
    scheme: Scheme | None = None,
    fields: Fields = (),
    rule: Rule = "strict",
    subset: bool = False,
) -> Score:
    """Scores a run, a file of answers, or Prediction objects. `data` is a path or Puzzle objects.

    `fields` names another's columns, as in `{"id": "im", "reply": "output"}`, and `rule` is how raw replies are read.
    With `subset`, only the puzzles that have an answer's line count.
    """
    scope, [own] = load_answers([answers], data, split, scheme, fields, rule, subset)
    return scope.score(own.predictions)


def score_texts(
    answers: AnswerSource,
    data: Data | None = None,
    split: str | None = None,
    scheme: Scheme | None = None,
    **reading: Any,
) -> texts.TextScores:
    """BLEU, ROUGE-L and embedding similarity of rationales and open answers. This one loads an embedding model."""
    scope, [own] = load_answers([answers], data, split, scheme, **reading)
    require_keys(scope.puzzles)
    return texts.text_scores(pair(scope.puzzles, own.predictions), scope.fixed_roots)


def compare(
    runs: Contenders,
    data: Data | None = None,
    split: str | None = None,
    scheme: Scheme | None = None,
    **reading: Any,
) -> list[Standing]:
    """Each set of answers against the first, paired by puzzle. The arguments are those of `score`.

    `runs` may give each a name, and a field such as `NAME:reply` is for that one alone.
    """
    scope, answers = _named_answers(runs, data, split, scheme, **reading)
    return standings(scope.tallies(answers))


@collector_paused()
def table(
    runs: Contenders,
    data: Data | None = None,
    split: str | None = None,
    scheme: Scheme | None = None,
    by: By | None = None,
    published: bool = False,
    figure: str | Path | None = None,
    **reading: Any,
) -> Table:
    """The score of one set of answers, or the comparison of several, as a table. The arguments are those of `compare`.

    `published` adds the figures that others have published on the split. `figure` is a file to draw the table in.
    """
    require_choice("by", by or "skill", get_args(By))
    if by == "puzzle" and (published or figure):
        raise InputError("--by puzzle lists answers, so it does not go with --published or --figure")
    draw = figure_writer(figure)
    scope, answers = _named_answers(runs, data, split, scheme, **reading)
    if by == "puzzle":
        return tables.puzzle_table(scope.puzzles, answers, scope.subset)
    name = next(iter(answers))
    if len(answers) == 1 and not (published or figure):
        result = scope.score(answers[name])
        return tables.breakdown_table(result, by) if by else tables.score_table(result, name)
    tallies = scope.tallies(answers)
    rows = standings(tallies)
    are_changed = any(LABELS.keys() & row.changes for row in rows)
    quoted, notes = published_for(scope, are_changed) if published else ([], [])
    first = tallies[name].estimator
    found = tables.comparison_table(rows, by, baselines(first, scope.guesses(first.puzzles)), quoted)
    found.notes.extend(notes)
    draw(found)
    return found


def figure_writer(figure: str | Path | None) -> Callable[[Table], None]:
    """Checks the figure's place now, and gives the function that draws a table there, if there is a place."""
    if not figure:
        return lambda _: None

    from smart_solver.report.figure import require_figure_place, write_figure

    path = user_path(figure)
    require_figure_place(path)
    return partial(write_figure, path=path)


def evaluate(
    function: Callable[[Puzzle], SupportsIndex | str | None],
    data: Data,
    split: str | None = None,
    scheme: Scheme | None = None,
) -> Score:
    """Scores a function from a puzzle to an option's index, an open question's text, or None for no answer.

    The puzzle that it is given has no answer and no rationale.
    """
    if not callable(function):
        raise InputError("evaluate(function, data): the first argument must be a function of a Puzzle")
    require_choice("scheme", scheme or "puzzle", get_args(Scheme))
    data = list(data) if isinstance(data, Iterator) else data
    puzzles, path = read_data(data)
    as_given = {puzzle.id: puzzle for puzzle in (puzzles if isinstance(data, str | Path) else data)}
    selection = selection_for(None, split, scheme, path)
    chosen = selection.choose(puzzles, path)
    scope = scope_of(chosen, puzzles, path, selection.named(chosen, puzzles))
    require_keys(scope.puzzles)  # Before the function's time is spent.
    predictions = []
    with progress_bar("Answering", len(scope.puzzles), "puzzles") as bar:
        for puzzle in scope.puzzles:
            given = function(replace(as_given[puzzle.id], answer=None, answer_text=None, rationale=""))
            predictions.append(_prediction(puzzle, given))
            bar.update()
    return scope.score(predictions)


def _prediction(puzzle: Puzzle, given: Any) -> Prediction:
    answer = partial(Prediction, source=puzzle.source, id=puzzle.id)
    if given is None or (isinstance(given, str) and not puzzle.options):
        return answer(choice=None, generated=given)
    with suppress(TypeError):  # NumPy's and torch's whole numbers are indexes too.
        choice = operator.index(given)
        if not isinstance(given, bool) and choice in range(len(puzzle.options)):
            return answer(choice=choice)
    expected = f"an index from 0 to {len(puzzle.options) - 1}" if puzzle.options else "text, as this question is open"
    raise InputError(f"puzzle {puzzle.id}: the function returned {given!r:.80}; expected None or {expected}")


def _named_answers(runs: Contenders, *arguments: Any, **reading: Any) -> tuple[Scope, dict[str, list[Prediction]]]:
    if isinstance(runs, str | Path) or not runs:
        raise InputError("expected a list of runs, files of answers, or lists of predictions")
    scope, sets = load_answers(runs, *arguments, **reading)
    answers = {each.name: each.predictions for each in sets}
    if len(answers) == 1 < len(sets):
        raise InputError("name different runs to compare")
    return scope, answers
