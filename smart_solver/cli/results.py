"""The commands that write, score and compare predictions."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from smart_solver import pipeline
from smart_solver.cli.common import (
    PATH_HELP,
    AsJson,
    Config,
    Data,
    Out,
    Overrides,
    RunFolder,
    Split,
    default_run,
    stage,
)
from smart_solver.cli.display import say, show_figures
from smart_solver.config import Scheme
from smart_solver.data.experiments import Change
from smart_solver.errors import InputError
from smart_solver.evaluation import tables
from smart_solver.evaluation.controls import TITLES
from smart_solver.evaluation.formats import Cell, Format, Table, cell_text
from smart_solver.evaluation.metrics import GROUPS_OF
from smart_solver.evaluation.replies import Rule
from smart_solver.evaluation.scores import Score
from smart_solver.pipeline.results import By, figure_writer
from smart_solver.runtime.files import user_path
from smart_solver.runtime.processes import is_lead

OWN = "the answers' own"
RunOrFile = Annotated[Path, Argument(metavar="RUN_OR_FILE", help="A run's folder, or a file of answers.")]
OwnData = Annotated[Path | None, Option(help=PATH_HELP, show_default=OWN)]
OwnSplit = Annotated[str | None, Option(help="train, val, test, all, or a set's own.", show_default=f"{OWN}, or test")]
OwnScheme = Annotated[Scheme | None, Option(help="How the puzzles are split.", show_default=f"{OWN}, or puzzle")]
FIELD_HELP = "The file's column for id, choice, answer or reply. Repeat it."
FieldsOption = Annotated[list[str] | None, Option("--field", metavar="OURS=THEIRS", help=FIELD_HELP)]
FigureOption = Annotated[Path | None, Option(help="Also draw the table, in a .pdf, .svg or .png file.")]
RuleOption = Annotated[Rule, Option(help="How raw replies are read: `nearest` takes a number to the nearest option.")]
Subset = Annotated[bool, Option("--subset", help="Count only the puzzles that every file has a line for.")]
ByOption = Annotated[By | None, Option(help="Print this one table.")]
FormatOption = Annotated[Format | None, Option(help="Print a table as this.", show_default="for the terminal")]


@stage()
def predict(
    run: RunFolder,
    data: Data,
    out: Out,
    overrides: Overrides = None,
    split: Split = None,
    scheme: Annotated[
        Scheme | None, Option(help="How the puzzles are split.", show_default="the run's on its own data, else puzzle")
    ] = None,
) -> None:
    """Write a run's predictions as JSON lines."""
    predictions = pipeline.predict(run, data, out, split, scheme, overrides or (), "all_gpus")
    say(f"Wrote {len(predictions):,} predictions to {out}")


@stage()
def score(
    answers: RunOrFile,
    data: OwnData = None,
    split: OwnSplit = None,
    scheme: OwnScheme = None,
    fields: FieldsOption = None,
    rule: RuleOption = "strict",
    subset: Subset = False,
    text: Annotated[
        bool, Option("--text", help="Also compare rationales and open answers with the references.")
    ] = False,
    by: ByOption = None,
    format: FormatOption = None,
    as_json: AsJson = False,
) -> None:
    """Score a run, or anyone's predictions, submission or raw replies."""
    reading: dict[str, Any] = {"fields": fields or (), "rule": rule, "subset": subset}
    if by or format:
        if as_json or text:
            raise InputError("--by and --format print one table, so they do not go with --json or --text")
        _print(pipeline.table([answers], data, split, scheme, by, **reading), format)
        return
    result = pipeline.score(answers, data, split, scheme, **reading)
    texts = pipeline.score_texts(answers, data, split, scheme, **reading) if text else {}
    if as_json:
        print(json.dumps(asdict(result) | {"text": texts}, indent=2))
        return
    show_score(result)
    if texts:
        rows: list[list[Cell]] = [[name, *found.values()] for name, found in texts.items()]
        show_figures(Table(["", "BLEU-1", "BLEU-4", "ROUGE-L", "Similarity"], rows))


@stage()
def report(
    run: RunOrFile,
    overrides: Overrides = None,
    out: Annotated[Path | None, Option(help="The HTML file.", show_default="RUN/report.html, or FILE.html")] = None,
    against: Annotated[Path | None, Option(help="A second run or file, to show beside it.")] = None,
    answers: Annotated[Path | None, Option(help="Other predictions of the run's than its test split's.")] = None,
    data: OwnData = None,
    split: OwnSplit = None,
    scheme: OwnScheme = None,
    fields: FieldsOption = None,
    rule: RuleOption = "strict",
    subset: Subset = False,
    shuffle: Annotated[bool, Option("--shuffle", help="Answer again with the pictures shuffled.")] = False,
    rotate: Annotated[bool, Option("--rotate", help="Answer again with the options rotated.")] = False,
    redraw: Annotated[bool, Option("--redraw", help="Answer again with the wrong options redrawn.")] = False,
) -> None:
    """Write the scores, plots and puzzles of a run or a file as one HTML page."""
    asked: dict[Change, bool] = {"shuffled": shuffle, "rotated": rotate, "redrawn": redraw}
    controls = [change for change in asked if asked[change]]
    reading: dict[str, Any] = {"fields": fields or (), "rule": rule, "subset": subset}
    path, effects = pipeline.report(
        run, out, answers, data, split, controls, overrides or (), against, scheme, **reading
    )
    for change, effect in effects.items():
        before, after = (cell_text(each.accuracy) for each in (effect.before, effect.after))
        say(f"{TITLES[change]}, {effect.puzzles:,} puzzles: accuracy from {before} to {after}: {effect.after.verdict}.")
        if effect.failed:
            say(f"  A request FAILED for {effect.failed:,} puzzles, which are left out. The same command asks again.")
    say(f"Wrote {path}")


@stage()
def compare(
    runs: Annotated[
        list[str],
        Argument(metavar="[NAME=]RUN_OR_FILE", help="Runs, or files of answers. The first is the one to beat."),
    ],
    data: OwnData = None,
    split: OwnSplit = None,
    scheme: OwnScheme = None,
    fields: Annotated[
        list[str] | None,
        Option("--field", metavar="[NAME:]OURS=THEIRS", help=f"{FIELD_HELP} After NAME: it is for that file alone."),
    ] = None,
    rule: RuleOption = "strict",
    subset: Subset = False,
    by: ByOption = None,
    published: Annotated[bool, Option("--published", help="Quote the figures published for this split.")] = False,
    figure: FigureOption = None,
    format: FormatOption = None,
    as_json: AsJson = False,
) -> None:
    """Put runs and files in one table, and say which gains are more than noise."""
    reading: dict[str, Any] = {"fields": fields or (), "rule": rule, "subset": subset}
    if not as_json:
        _print(pipeline.table(_by_name(runs), data, split, scheme, by, published, figure, **reading), format)
        if figure:
            say(f"Wrote {figure}", stderr=bool(format))
    elif by or format or published or figure:
        raise InputError("--by, --format, --published and --figure make one table, so they do not go with --json")
    else:
        print(json.dumps(list(map(asdict, pipeline.compare(_by_name(runs), data, split, scheme, **reading))), indent=2))


@stage()
def ablate(
    config: Config,
    overrides: Overrides = None,
    out: Annotated[Path | None, Option(help="Holds the runs.", show_default="checkpoints/CONFIG-ablation")] = None,
    vary: Annotated[list[str] | None, Option(help="A row of your own: 'KEY=VALUE ...'. Repeat it for more.")] = None,
    seeds: Annotated[int, Option(min=1, max=100)] = 3,
    split: Annotated[Literal["test", "val"], Option(help="`val` ranks the rows, and answers no test puzzle.")] = "test",
    folds: Annotated[int | None, Option(help="Score by k-fold validation, and leave the test roots alone.")] = None,
    by: Annotated[Literal["skill", "tag", "root"] | None, Option(help="Give each of these a column.")] = None,
    figure: FigureOption = None,
    format: FormatOption = None,
) -> None:
    """Train and compare the rows of the paper's table, or variations of your own."""
    out = out or Path(f"{default_run(config)}-ablation")
    draw = figure_writer(figure)
    table = pipeline.ablate(config, out, overrides or (), vary or (), seeds, folds, "all_gpus", split).table(by)
    _print(table, format)
    if is_lead():
        draw(table)
    say(f"The runs and tables are in {out}", stderr=bool(format))


def show_score(score: Score, roots: bool = True) -> None:
    """The score by group, then overall beside its baselines."""
    rows: list[list[Cell]] = [[title, score.estimate(metric)] for metric, title in tables.shown_metrics(score).items()]
    if score.category_mean is not None:
        rows.append(["Mean of the eight categories", score.category_mean])
    for name, found in score.baselines.items():
        rows.append([f"Baseline: {name}", found["accuracy"], *tables.against_baseline(found["gain"], "this run")])
    shown = [by for by in GROUPS_OF if getattr(score, f"by_{by}") and (roots or by != "root")]
    for by in shown:
        show_figures(tables.breakdown_table(score, by))
    _show(Table(["", "Score", "Gain on the baseline", "Verdict"], rows, tables.notes(score, shown)))
    if usage := tables.usage_note(score):
        say(f"Tokens: {usage}.")


def _by_name(runs: Sequence[str]) -> dict[str, Path]:
    """Each is `PATH` or `NAME=PATH`. Either part may hold an equals sign, so the longest path that exists counts."""
    named: dict[str, Path] = {}
    for text in runs:
        starts = [0, *(at + 1 for at, character in enumerate(text[:-1]) if character == "=")]
        start = next((at for at in starts if os.path.lexists(user_path(text[at:]))), starts[-1])
        path = Path(text[start:])
        name = text[: max(0, start - 1)].strip() or str(path)
        if name in named:
            raise InputError(f"{name} is given twice; name different runs to compare, each as NAME=PATH if you like")
        named[name] = path
    return named


def _print(table: Table, format: Format | None) -> None:
    """CSV has no place for the notes, so they go to standard error."""
    if not format:
        _show(table)
    elif is_lead():
        sys.stdout.buffer.write(table.text(format).encode())  # UTF-8, whatever the locale.
        sys.stdout.flush()
        if format == "csv":
            say("\n".join(table.notes), stderr=True)


def _show(table: Table) -> None:
    for part in table.parts():
        show_figures(part)
    for note in table.notes:
        say(note)
