"""The commands that run models."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import psutil
from typer import Argument, Option

from smart_solver import pipeline
from smart_solver.cli.common import (
    PATH_HELP,
    AsJson,
    Config,
    NewFolder,
    NewRun,
    Out,
    Overrides,
    RunFolder,
    default_run,
    stage,
)
from smart_solver.cli.display import figure, say, show_table
from smart_solver.cli.results import show_score
from smart_solver.errors import InputError, StageError
from smart_solver.evaluation.scores import Control
from smart_solver.pipeline import Outcome, Rehearsal
from smart_solver.pipeline.rehearsal.forecast import Usage
from smart_solver.pipeline.submission import Submission
from smart_solver.presets import load_settings
from smart_solver.puzzle import LETTERS, Prediction
from smart_solver.runtime.disk import size_text
from smart_solver.runtime.processes import is_lead

DATASET = Path("/dataset")
SETTING = re.compile(r"[^/=]+=")


@stage()
def run(config: Config, overrides: Overrides = None, out: NewRun = None) -> None:
    """Run every stage in order, skipping what is already done."""
    show_outcome(pipeline.run(load_settings(config, overrides or ()), out or default_run(config), "all_gpus"))


@stage()
def caption(
    config: Config,
    overrides: Overrides = None,
    only: Annotated[Literal["captions", "sam"] | None, Option(help="Compute just one of the two.")] = None,
) -> None:
    """Fill the cache with captions and SAM tokens."""
    folders = pipeline.caption(load_settings(config, overrides or ()), only, "all_gpus")
    say("\n".join(f"Cached in {folder}" for folder in folders) or "The settings leave nothing to compute.")


@stage()
def train(config: Config, overrides: Overrides = None, out: NewRun = None) -> None:
    """Train the models that the run lacks."""
    command = shlex.join(["smart-solver", "caption", config, *(overrides or ())])
    settings = load_settings(config, overrides or ())
    folder = pipeline.train(settings, out or default_run(config), command, "all_gpus").folder
    say(f"Trained {folder}" if settings.solver.weights() else f"The settings are in {folder}")


@stage()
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
    error = InputError if result.refused else StageError
    if not result.is_written:
        cause = result.failure or "some puzzles got no answer, as requests failed or the --budget ran out"
        raise error(f"{cause}\n{out} keeps its earlier answers, which guesses would have replaced.")
    show_submission(result, out)
    if result.failure:
        raise error(f"{result.failure}\n{out} is complete, with the answers counted above.")


@stage()
def export(
    run: RunFolder,
    out: NewFolder,
    overrides: Overrides = None,
    merged: Annotated[bool, Option("--merged", help="Add the chat model's adapter into its weights.")] = False,
    adapter_only: Annotated[bool, Option("--adapter-only", help="Copy just the adapter, as PEFT's folder.")] = False,
) -> None:
    """Copy a run with its base models, for a machine with no network."""
    if merged and adapter_only:
        raise InputError("choose --merged or --adapter-only, not both")
    if adapter_only:
        say(f"Exported the adapter to {pipeline.export_adapter(run, out, overrides or ())}")
    else:
        say(f"Exported to {pipeline.export(run, out, overrides or (), merged).folder}")


@stage()
def rehearse(
    config: Config,
    overrides: Overrides = None,
    out: NewRun = None,
    prices: Annotated[
        tuple[float, float] | None,
        Option(metavar="PROMPT COMPLETION", help="What a million tokens of each kind cost, to forecast the bill."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the machine, try a few batches of every stage, and forecast `run`."""
    settings = load_settings(config, overrides or ())
    result = pipeline.rehearse(settings, out or default_run(config), "all_gpus", psutil.Process().create_time(), prices)
    if not as_json:
        show_rehearsal(result)
    elif is_lead():
        print(json.dumps(asdict(result), indent=2))


@stage()
def solve(
    run: RunFolder,
    arguments: Annotated[
        list[str], Argument(metavar="PICTURE|KEY=VALUE", help="Each puzzle's picture, and any settings.")
    ],
    question: Annotated[str, Option(help="The puzzle's question. A reasoner can read it from the picture.")] = "",
    option: Annotated[
        list[str] | None, Option(help="One option. Give 2 to 26, in order; or none, to a reasoner.")
    ] = None,
) -> None:
    """Answer each picture's puzzle, and show why."""
    overrides = [each for each in arguments if SETTING.match(each) and not os.path.lexists(each)]
    pictures = [each for each in arguments if each not in overrides]
    predictions = pipeline.solve_each(run, pictures, question, option or (), overrides)
    failures = []
    for number, (picture, prediction) in enumerate(zip(pictures, predictions, strict=True), 1):
        if len(pictures) > 1:
            say(f"\n--- {number} of {len(pictures)}: {picture}\n")
        try:
            show_solution(prediction, option or ())
        except StageError as error:
            failures.append(f"{picture}: {error}")
    if failures:
        raise StageError("\n".join(failures))


PASSES = {
    "caption": "The models in full, up to captions and reasoning",
    "sam": "The models, with SAM tokens but no caption",
    "picture": "The models alone",
    "guess": "A guess from the options, by no model",
}


def show_outcome(outcome: Outcome) -> None:
    run = outcome.run
    settings = outcome.settings
    if outcome.control:
        _show_control(outcome.control)
    if outcome.score:
        say("Test score:")
        show_score(outcome.score, roots=False)
    elif run.report.exists():
        say("The data lacks right answers, so there is no score. The report shows each puzzle with the model's answer.")
    else:
        say(f"The {settings.data.scheme} scheme leaves no test puzzles, so there is no score.")
    for note in settings.solver.notes(run.folder):
        say(note)
    if settings.captions.enabled and settings.captions.limit:
        say(f"Not every picture was captioned: captions.limit is {settings.captions.limit} for each split.")
    say(f"\nPuzzles      {settings.data.path}\nCache        {settings.cache.dir}\nRun          {run.folder}")
    results = {"Predictions": run.predictions, "Score": run.score, "Submission": run.submission, "Report": run.report}
    for title, path in results.items():
        if path.exists():
            say(f"{title:<12} {path}")


def show_submission(result: Submission, out: Path) -> None:
    for fault in result.faults:
        say(fault)
    show_table(["Answered by", "Puzzles"], [[title, f"{result.counts[name]:,}"] for name, title in PASSES.items()])
    if result.trained_on:
        say(f"The run was TRAINED ON {result.trained_on:,} of these puzzles.")
    if result.pictureless:
        say(f"{result.pictureless:,} puzzles have no picture, so SAM and captions add nothing to them.")
    if not (result.finished or result.failure):
        say("The time ran out before the last pass ended; --budget gives more.")
    say(f"Wrote {len(result.predictions):,} answers to {out}")


def _show_control(control: Mapping[str, Control]) -> None:
    say("The shuffle control, on the test puzzles that each model answered:")
    rows = [[name, f"{c.puzzles:,}", figure(c.accuracy), figure(c.shuffled_accuracy)] for name, c in control.items()]
    show_table(["Model", "Puzzles", "O_acc", "With pictures shuffled"], rows)
    if failed := sum(each.failed for each in control.values()):
        say(f"{failed:,} more are left out, since a request FAILED. The same command asks again.")


def show_rehearsal(result: Rehearsal) -> None:
    for check in result.checks:
        say(f"{'ok' if check.ok else 'WARNING':<8} {check.name}: {check.found}")
    if captions := result.captions:
        for example in captions.examples:
            say(f"\nQuestions and answers: {example['pairs']}\nCaption: {example['caption']}")
        say(
            f"\nOf {captions.count} captions, {captions.cut:.0%} stop at the token limit, "
            f"and {captions.three_pairs:.0%} follow three questions with their answers."
        )
    rows = [
        [
            each.name,
            f"{each.items:,}",
            f"{each.rate:,.2f}" if each.rate else "-",
            _duration(each.seconds) if each.seconds else "not measured",
            *(size_text(size) if size else "-" for size in (each.peak_bytes, each.disk_bytes)),
        ]
        for each in result.stages
    ]
    show_table(["Stage", "Items left", "A second", "Time", "Peak memory", "Disk"], rows)
    if result.spent.requests:
        _show_usage(result)
    say(f"`run` should take about {_duration(result.seconds)}. This rehearsal took {_duration(result.took)}.")


def _show_usage(result: Rehearsal) -> None:
    def row(name: str, usage: Usage) -> list[str]:
        counts = (f"{count:,}" for count in (usage.requests, usage.prompt_tokens, usage.completion_tokens))
        if usage.cost is None:
            return [name, *counts, "-"]
        return [name, *counts, f"{usage.cost:,.2f}" if usage.cost >= 1 else f"{usage.cost:.4f}"]

    rows = [row(each.name, each.usage) for each in result.stages if each.usage.requests]
    rows += [row("All that `run` has left", result.usage), row("Spent by this rehearsal", result.spent)]
    show_table(["Of servers", "Requests", "Prompt tokens", "Reply tokens", "Cost"], rows)
    if not result.spent.prompt_tokens:
        say("The server counts no tokens, so the cost is not known.")
    elif result.spent.cost is None:
        say("--prices PROMPT COMPLETION, each for a million tokens, gives the cost.")


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def show_solution(prediction: Prediction, options: Sequence[str]) -> None:
    """Raises StageError if there is no answer because a request failed."""
    trace = prediction.trace
    if "changes" in trace:
        say(f"The model was shown {', '.join(trace['changes'])}, as data.show says.\n")
    if "caption" in trace:
        say(f"Caption{' (stopped at the token limit)' if trace['caption_cut'] else ''}: {trace['caption']}\n")
    for call in trace.get("calls", ()):
        say(f"Sample {call['sample']} ran:\n{call['code']}\nOutput: {call['output'] or 'none'}\n")
    for key in ("rationale", "reasoning"):
        if trace.get(key):
            say(f"{key.title()}{' (stopped at the token limit)' if trace[f'{key}_cut'] else ''}: {trace[key]}\n")
    if "route" in trace:
        reason = f", because the router took the skill for {trace['routed_skill']}" if "routed_skill" in trace else ""
        say(f"Model: {trace['route']}{reason}")
    if trace.get("failures") and prediction.choice is None and prediction.generated is None:
        raise StageError(f"no answer: {trace['failures'][0]}")
    if not options:
        say(f"Answer: {prediction.generated}" if prediction.generated else "No answer: the model gave none.")
        return
    if prediction.generated is not None:
        say(f"Generated value: {prediction.generated}")
    if prediction.choice is None:
        say("No answer: the model named none of the options.")
        return
    rows = zip(LETTERS, options, prediction.probabilities, strict=False)
    show_table(["Option", "Probability"], [[f"{letter}  {text}", f"{chance:.1%}"] for letter, text, chance in rows])
    rule = {"nearest": "nearest to the value", "vote": "the most votes"}.get(trace["rule"], "the likeliest")
    say(f"Answer: {LETTERS[prediction.choice]}  {options[prediction.choice]}  ({rule})")
