"""Results as a person reads them in a terminal."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from rich import box
from rich.console import Console
from rich.table import Table

from smart_solver.data.folder import LEFT_OUT
from smart_solver.evaluation.comparison import Standing
from smart_solver.evaluation.controls import TITLES, Change, Effect
from smart_solver.evaluation.intervals import Estimate
from smart_solver.evaluation.scores import Control, Figures, Score
from smart_solver.evaluation.texts import TextScores
from smart_solver.importing.importer import Account
from smart_solver.importing.items import Verdict
from smart_solver.pipeline import Ablation, Outcome
from smart_solver.processes import is_lead
from smart_solver.puzzle import LETTERS, Prediction
from smart_solver.submission import Submission

if TYPE_CHECKING:
    from smart_solver.data.leaks import Leak

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
MOST_PROBLEMS = 50
FIGURES = {
    "accuracy": "O_acc",
    "s_acc": "S_acc",
    "wosa": "WOSA",
    "text_wosa": "Text-WOSA",
    "vl_wosa": "VL-WOSA",
    "router_accuracy": "Router",
    "router_skill_accuracy": "Router's skill",
}
PASSES = {
    "caption": "The models in full, up to captions and reasoning",
    "sam": "The models, with SAM tokens but no caption",
    "picture": "The models alone",
    "guess": "A guess from the options, by no model",
}


def say(text: str, stderr: bool = False) -> None:
    _console(stderr).print(_plain(text), soft_wrap=True)


def show_problems(problems: Sequence[str], every: bool) -> None:
    shown = problems if every else problems[:MOST_PROBLEMS]
    say("Error: " + "\n".join(shown), stderr=True)
    if len(shown) < len(problems):
        say(f"... and {len(problems) - len(shown):,} more. `smart-solver check` names all in the data.", stderr=True)


def show_score(score: Score, roots: bool = True) -> None:
    for title, groups in {"Skill": score.by_skill, "Tag": score.by_tag, "Root": score.by_root if roots else {}}.items():
        if groups:
            _show_table(
                [title, "Puzzles", "O_acc", "S_acc", "WOSA", "Router"], [_row(*item) for item in groups.items()]
            )
    say(f"{score.puzzles:,} puzzles, {score.unanswered:,} unanswered (counted as wrong)")
    if score.trained_on:
        say(f"TRAINED ON {score.trained_on:,} of these puzzles, so this is no measure of unseen ones.")
    rows = [
        [title, _estimate(_own(score, name))] for name, title in FIGURES.items() if getattr(score, name) is not None
    ]
    rows += [["Mean of the eight categories", _figure(score.category_mean)]] * (score.category_mean is not None)
    rows += [[f"Baseline: {name}", _estimate(found["accuracy"])] for name, found in score.baselines.items()]
    _show_table(["", "Score (95% interval)"], rows)
    if any(score.tokens.values()):
        say("Tokens: {prompt:,} of prompts and {completion:,} of replies.".format(**score.tokens))


def show_texts(texts: TextScores) -> None:
    if texts:
        rows = [[name, *map(_estimate, found.values())] for name, found in texts.items()]
        _show_table(["", "BLEU-1", "BLEU-4", "ROUGE-L", "Similarity"], rows)


def show_comparison(standings: Sequence[Standing], baselines: Mapping[str, Mapping[str, Estimate | None]]) -> None:
    """Columns that are empty, or that only repeat WOSA, are left out."""
    columns: dict[str, list[str]] = {"": [row.name for row in standings]}
    for name in ("accuracy", "text_wosa", "vl_wosa", "router_accuracy"):
        if any(getattr(row, name) not in (None, row.wosa) for row in standings):
            columns[FIGURES[name]] = [
                _figure(found.value if (found := getattr(row, name)) else None) for row in standings
            ]
    columns["WOSA"] = [_estimate(row.wosa) for row in standings]
    columns["Gain on the first"] = [
        f"{_estimate(row.wosa_gain, '+')} {row.verdict}" if row.verdict else "" for row in standings
    ]
    _show_table(list(columns), list(zip(*columns.values(), strict=True)))
    for name, found in baselines.items():
        say(f"{name}: {_estimate(found['wosa'])}")
    for row in standings:
        if row.unanswered:
            say(f"{row.name} leaves {row.unanswered:,} of these puzzles UNANSWERED, and they count as wrong.")
        if row.trained_on:
            say(f"{row.name} was TRAINED ON {row.trained_on:,} of these puzzles.")
    say("Ranges are 95% intervals that resample roots. A gain whose interval holds zero is noise.")


def show_ablation(result: Ablation, out: Path) -> None:
    kind = f"held out in {result.folds} folds" if result.folds else "of the test split"
    say(f"{result.puzzles:,} puzzles of {result.roots} roots, {kind}; seeds: {result.seeds}.")
    show_comparison(result.rows, result.baselines)
    say(f"The runs and table.json are in {out}")


def show_report(path: Path, effects: Mapping[Change, Effect]) -> None:
    for change, effect in effects.items():
        before, after = (_estimate(each.accuracy) for each in (effect.before, effect.after))
        say(f"{TITLES[change]}, {effect.puzzles:,} puzzles: O_acc from {before} to {after}: {effect.after.verdict}.")
    say(f"Wrote {path}")


def show_outcome(outcome: Outcome) -> None:
    run, settings = outcome.run, outcome.settings
    if outcome.control:
        _show_control(outcome.control)
    if outcome.score:
        say(
            f"Test score with {settings.solver.routing} routing:" if settings.solver.kind == "routed" else "Test score:"
        )
        show_score(outcome.score, roots=False)
    else:
        say(f"The {settings.data.scheme} scheme leaves no test puzzles, so there is no score.")
    if (support := run.support_rate()) is not None:
        say(f"It trained on model-written rationales, whose support rate is {support:.1f}%.")
    if settings.captions.enabled and settings.captions.limit:
        say(f"Only {settings.captions.limit} pictures of each split were captioned (captions.limit).")
    say(f"\nPuzzles      {settings.data.path}\nCache        {settings.cache.dir}\nRun          {run.folder}")
    if outcome.score:
        say(f"Predictions  {run.predictions}\nScore        {run.score}\nSubmission   {run.submission}")
        say(f"Report       {run.report}")


def show_submission(result: Submission, out: Path) -> None:
    for fault in result.faults:
        say(f"Answered without its picture: {fault}")
    _show_table(["Answered by", "Puzzles"], [[title, f"{result.counts[name]:,}"] for name, title in PASSES.items()])
    if result.trained_on:
        say(f"The run was TRAINED ON {result.trained_on:,} of these puzzles.")
    if result.pictureless:
        say(f"{result.pictureless:,} puzzles have no picture, so SAM and captions add nothing to them.")
    if not (result.finished or result.failure):
        say("The time ran out before the last pass ended; --budget gives more.")
    say(f"Wrote {len(result.predictions):,} answers to {out}")


def show_import(account: Account, out: Path) -> None:
    say(f"Licence of {account.source}: {account.licence}")
    verdicts = ["kept", *get_args(Verdict)]
    _show_table(["Rows", f"{account.rows.total():,}"], [[name, f"{account.rows[name]:,}"] for name in verdicts])
    for fault in account.faults:
        say(f"Faulty: {fault}")
    splits = ", ".join(f"{count:,} {name}" for name, count in account.splits.items())
    say(f"Wrote {out}{'' if account.pictures else ', without pictures'}: {splits}. {LEFT_OUT} there lists the rest.")


def show_leaks(leaks: Sequence["Leak"]) -> None:
    if leaks:
        _show_table(["Puzzle", "Twin of", "Similarity"], [[x.id, x.twin, _figure(x.similarity)] for x in leaks])
    say(f"{len(leaks):,} twins of validation or test puzzles.")


def show_solution(prediction: Prediction, options: Sequence[str]) -> None:
    trace = prediction.trace
    if "caption" in trace:
        say(f"Caption{' (stopped at the token limit)' if trace['caption_cut'] else ''}: {trace['caption']}\n")
    for key in ("rationale", "reasoning"):
        if trace.get(key):
            say(f"{key.title()}{' (stopped at the token limit)' if trace[f'{key}_cut'] else ''}: {trace[key]}\n")
    if "route" in trace:
        reason = f", because the router took the skill for {trace['routed_skill']}" if "routed_skill" in trace else ""
        say(f"Model: {trace['route']}{reason}")
    if prediction.generated is not None:
        say(f"Generated value: {prediction.generated}")
    if prediction.choice is None:
        say("No answer: the model named none of the options.")
        return
    shares = zip(LETTERS, options, prediction.probabilities, strict=False)
    _show_table(["Option", "Probability"], [[f"{letter}  {text}", f"{share:.1%}"] for letter, text, share in shares])
    rule = {"nearest": "nearest to the value", "vote": "the most votes"}.get(trace["rule"], "the likeliest")
    say(f"Answer: {LETTERS[prediction.choice]}  {options[prediction.choice]}  ({rule})")


def _show_control(control: Mapping[str, Control]) -> None:
    say("Each model on unseen puzzles of its own skills:")
    rows = [[name, f"{c.puzzles:,}", _figure(c.accuracy), _figure(c.shuffled_accuracy)] for name, c in control.items()]
    _show_table(["Model", "Puzzles", "O_acc", "With pictures shuffled"], rows)


def _row(name: str, figures: Figures) -> list[str]:
    others = (figures.s_acc, figures.wosa, figures.router_accuracy)
    return [name, f"{figures.puzzles:,}", _estimate(_own(figures, "accuracy")), *map(_figure, others)]


def _own(figures: Figures, name: str) -> Estimate:
    return Estimate(getattr(figures, name), figures.intervals.get(name))


def _estimate(found: Estimate | None, sign: str = "") -> str:
    if found is None:
        return "-"
    interval = f" ({found.interval[0]:{sign}.1f} to {found.interval[1]:{sign}.1f})" if found.interval else ""
    return f"{found.value:{sign}.2f}{interval}"


def _show_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for position, title in enumerate(header):
        table.add_column(title, justify="right" if position else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_plain, row))
    _console().print(table)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _console(stderr: bool = False) -> Console:
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 200  # A file needs no folded cells.
    return Console(
        stderr=stderr, width=width, quiet=not (stderr or is_lead()), markup=False, emoji=False, highlight=False
    )


def _plain(text: str) -> str:
    """Keeps text from a file or a model from driving the terminal."""
    return CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text)
