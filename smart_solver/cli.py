"""The command line: arguments in, one stage called, its result printed."""

import json
import logging
import os
import secrets
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import psutil
import typer
from typer import Argument, Option

from smart_solver import display, pipeline
from smart_solver.config import Scheme
from smart_solver.errors import InputError, StageError
from smart_solver.evaluation.controls import Change
from smart_solver.importing.sets import SETS
from smart_solver.presets import load_settings
from smart_solver.processes import is_lead, leave_peers
from smart_solver.progress import BarSafeHandler

app = typer.Typer(
    help="Solves SMART-101 picture puzzles. Try `smart-solver run demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

DATASET = Path("/dataset")
PATH_HELP = "A SMART-101 folder, a challenge JSON file, a CSV file, or an imported folder."
Config = Annotated[str, Argument(help="A preset (demo, small, paper, enigma, reasoner and more) or a YAML file.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings, as in data.path=PATH.")]
RunFolder = Annotated[Path, Argument(help="A run's folder, or a preset that needs no training.")]
NewRun = Annotated[Path | None, Option(help="The run's folder.", show_default="checkpoints/CONFIG")]
Data = Annotated[Path, Option(help=PATH_HELP)]
Out = Annotated[Path, Option(help="The file to write.")]
Split = Annotated[str | None, Option(help="train, val, test, all, or an imported set's own.", show_default="test")]
SchemeOption = Annotated[Scheme, Option(help="How the puzzles are split.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


@contextmanager
def _stage(every_problem: bool = False) -> Iterator[None]:
    """Sends progress to standard error, and turns what a user can act on into a message and an exit code."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # It asks the user to install a CPU kernel that `hub.load_weights` turns off.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    log, handler = logging.getLogger("smart_solver"), BarSafeHandler()
    log.setLevel(logging.INFO if is_lead() else logging.WARNING)
    log.addHandler(handler)
    try:
        yield
    except InputError as error:
        display.show_problems(error.problems, every_problem)
        leave_peers(2)
        raise typer.Exit(2) from None
    except BrokenPipeError:
        raise  # Typer ends quietly, as `| head` expects.
    except (StageError, OSError) as error:
        display.show_problems([str(error)], every=True)
        leave_peers(1)
        raise typer.Exit(1) from None
    finally:
        log.removeHandler(handler)


@app.command()
@_stage()
def run(config: Config, overrides: Overrides = None, out: NewRun = None) -> None:
    """Run every stage in order, skipping what is already done."""
    display.show_outcome(pipeline.run(load_settings(config, overrides or ()), out or _default_run(config), "found"))


@app.command()
@_stage()
def caption(
    config: Config,
    overrides: Overrides = None,
    only: Annotated[Literal["captions", "sam"] | None, Option(help="Compute just one of the two.")] = None,
) -> None:
    """Fill the cache with captions and SAM tokens."""
    folders = pipeline.caption(load_settings(config, overrides or ()), only, "found")
    display.say("\n".join(f"Cached in {folder}" for folder in folders) or "The settings leave nothing to compute.")


@app.command()
@_stage()
def train(config: Config, overrides: Overrides = None, out: NewRun = None) -> None:
    """Train the models that the run lacks."""
    command = shlex.join(["smart-solver", "caption", config, *(overrides or ())])
    trained = pipeline.train(load_settings(config, overrides or ()), out or _default_run(config), command, "found")
    display.say(f"Trained {trained.folder}")


@app.command()
@_stage()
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
    predictions = pipeline.predict(run, data, out, split, scheme, overrides or (), "found")
    display.say(f"Wrote {len(predictions):,} predictions to {out}")


@app.command()
@_stage()
def submit(
    run: RunFolder,
    overrides: Overrides = None,
    data: Annotated[
        Path | None, Option(help=PATH_HELP, show_default=f"{DATASET}/VLAR-test.json, or else VLAR-val.json")
    ] = None,
    out: Out = Path("/submission/submission.json"),
    budget: Annotated[float, Option(help="Seconds from the start of this process; `inf` for no limit.")] = 300,
) -> None:
    """Write the challenge's answer file, within a time budget."""
    named = [DATASET / "VLAR-test.json", DATASET / "VLAR-val.json"]
    data = data or next(filter(Path.exists, named), named[0])
    result = pipeline.submit(run, data, out, overrides or (), budget, psutil.Process().create_time())
    display.show_submission(result, out)
    if result.failure:
        raise StageError(f"{result.failure}\n{out} is complete, with the answers counted above.")


@app.command()
@_stage()
def export(run: RunFolder, out: Annotated[Path, Option(help="A new folder.")], overrides: Overrides = None) -> None:
    """Copy a run with its base models, for a machine with no network."""
    display.say(f"Exported to {pipeline.export(run, out, overrides or ()).folder}")


@app.command()
@_stage()
def solve(
    run: RunFolder,
    picture: Annotated[Path, Argument(help="The puzzle's picture.")],
    question: Annotated[str, Option(help="The puzzle's question.")],
    option: Annotated[list[str], Option(help="One option. Give 2 to 9, in order.")],
    overrides: Overrides = None,
) -> None:
    """Answer one puzzle, and show why."""
    display.show_solution(pipeline.solve(run, picture, question, option, overrides or ()), option)


@app.command()
@_stage()
def score(
    answers: Annotated[Path, Argument(help="Predictions, or a submission file.")],
    data: Data,
    split: Split = None,
    scheme: SchemeOption = "puzzle",
    text: Annotated[
        bool, Option("--text", help="Also compare rationales and open answers with the references.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Score predictions or a submission file."""
    result = pipeline.score(answers, data, split, scheme)
    texts = pipeline.score_texts(answers, data, split, scheme) if text else {}
    if as_json:
        print(json.dumps(asdict(result) | {"text": texts}, indent=2))
    else:
        display.show_score(result)
        display.show_texts(texts)


@app.command()
@_stage(every_problem=True)
def check(
    path: Annotated[Path, Argument(help=PATH_HELP)],
    scheme: SchemeOption = "puzzle",
    skip_pictures: Annotated[bool, Option("--skip-pictures", help="Do not open the pictures.")] = False,
    as_json: AsJson = False,
    as_list: Annotated[bool, Option("--list", help="Print a line of JSON for each puzzle.")] = False,
) -> None:
    """Read the data and name every problem."""
    if as_json and as_list:
        raise InputError("choose --json or --list, not both")
    puzzles, splits = pipeline.check(path, scheme, pictures=not skip_pictures)
    counts = {"puzzles": len(puzzles)} | {name: len(part) for name, part in splits._asdict().items()}
    if as_list:
        shown = ("id", "question", "options", "answer", "skill", "weight")
        for puzzle in puzzles:
            print(json.dumps({name: getattr(puzzle, name) for name in shown}))
    elif as_json:
        print(json.dumps(counts))
    else:
        display.say(f"{len(puzzles):,} puzzles, no problems{' (pictures not opened)' if skip_pictures else ''}.")
        display.say("The {} scheme: {train:,} train, {val:,} validation, {test:,} test.".format(scheme, **counts))


@app.command("import")
@_stage()
def import_set(
    name: Annotated[str, Argument(help=f"One of {', '.join(SETS)}.")],
    out: Annotated[Path, Option(help="A new folder.")],
    source: Annotated[str | None, Argument(help="A hub id, a folder or one file.", show_default="its hub id")] = None,
    skip_pictures: Annotated[bool, Option("--skip-pictures", help="Import the text alone.")] = False,
) -> None:
    """Turn another data set into a puzzle folder."""
    display.show_import(pipeline.import_set(name, source, out, pictures=not skip_pictures), out)


@app.command()
@_stage()
def leaks(
    path: Annotated[Path, Argument(help=PATH_HELP)],
    against: Annotated[Path, Option(help="The data whose validation and test puzzles must stay unseen.")],
    scheme: SchemeOption = "puzzle",
    as_json: AsJson = False,
) -> None:
    """List the puzzles that are twins of held-out ones."""
    found = pipeline.leaks(path, against, scheme)
    if as_json:
        print(json.dumps([{"id": leak.id, "twin": leak.twin, "similarity": leak.similarity} for leak in found]))
    else:
        display.show_leaks(found)


@app.command()
@_stage()
def practice(
    out: Annotated[Path, Option(help="A new folder.")],
    instances: Annotated[int, Option(min=1, max=20_000, help="Puzzles of each skill.")] = 100,
    seed: Annotated[int | None, Option(show_default="a new one")] = None,
) -> None:
    """Draw fresh practice puzzles for the eight skills, with worked solutions."""
    pipeline.practice(out, instances, seed := secrets.randbits(31) if seed is None else seed)
    display.say(f"Wrote {instances:,} puzzles of each skill to {out}, with seed {seed}.")
    display.say("To answer them all, use --split all; to train on them, data.scheme=instance.")


@app.command()
@_stage()
def report(
    run: RunFolder,
    overrides: Overrides = None,
    out: Annotated[Path | None, Option(help="The HTML file.", show_default="RUN/report.html")] = None,
    answers: Annotated[Path | None, Option(help="Other predictions of the run's than its test split's.")] = None,
    data: Annotated[Path | None, Option(help=PATH_HELP, show_default="the run's")] = None,
    split: Split = None,
    shuffle: Annotated[bool, Option("--shuffle", help="Answer again with the pictures shuffled.")] = False,
    rotate: Annotated[bool, Option("--rotate", help="Answer again with the options rotated.")] = False,
) -> None:
    """Write a run's scores, plots and puzzles as one HTML file."""
    asked: dict[Change, bool] = {"shuffled": shuffle, "rotated": rotate}
    controls = [change for change in asked if asked[change]]
    display.show_report(*pipeline.report(run, out, answers, data, split, controls, overrides or ()))


@app.command()
@_stage()
def compare(
    runs: Annotated[list[Path], Argument(help="Runs, or files of answers. The first is the one to beat.")],
    data: Annotated[Path | None, Option(help=PATH_HELP, show_default="the first run's")] = None,
    split: Split = None,
    scheme: SchemeOption = "puzzle",
    as_json: AsJson = False,
) -> None:
    """Say whether one run's gain on another is more than noise."""
    standings = pipeline.compare(runs, data, split, scheme)
    if as_json:
        print(json.dumps(list(map(asdict, standings)), indent=2))
    else:
        display.show_comparison(standings, {})


@app.command()
@_stage()
def ablate(
    config: Config,
    overrides: Overrides = None,
    out: Annotated[Path | None, Option(help="Holds the runs.", show_default="checkpoints/CONFIG-ablation")] = None,
    vary: Annotated[list[str] | None, Option(help="A row of your own: 'KEY=VALUE ...'. Repeat it for more.")] = None,
    seeds: Annotated[int, Option(min=1, max=100)] = 3,
    folds: Annotated[int | None, Option(help="Score by k-fold validation, and leave the test roots alone.")] = None,
) -> None:
    """Train and compare the rows of the paper's table, or variations of your own."""
    out = out or Path(f"{_default_run(config)}-ablation")
    display.show_ablation(pipeline.ablate(config, out, overrides or (), vary or (), seeds, folds, "found"), out)


def _default_run(config: str) -> Path:
    return Path("checkpoints") / Path(config).stem
