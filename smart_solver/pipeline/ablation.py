"""One configuration in several variations, over seeds and folds, in one table."""

import json
import logging
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Literal, get_args

from smart_solver import migrations
from smart_solver.changes import PLACEMENT, copy_settings, result_settings, short_hash
from smart_solver.config import Devices, Settings, chats_of
from smart_solver.data.sources import read_puzzles
from smart_solver.errors import InputError, StageError
from smart_solver.evaluation.asked import Selection
from smart_solver.evaluation.estimator import Baselines, Estimator, baselines
from smart_solver.evaluation.formats import SUFFIXES, Cell, Table
from smart_solver.evaluation.metrics import Breakdown
from smart_solver.evaluation.pairing import require_keys
from smart_solver.evaluation.scope import scope_of
from smart_solver.evaluation.scores import Standing, compare
from smart_solver.evaluation.tables import comparison_table
from smart_solver.pipeline.answer_sets import require_choice
from smart_solver.pipeline.answering import answer_with
from smart_solver.pipeline.job import Job, load_and_check_job, note_answered, read_job
from smart_solver.pipeline.running import train
from smart_solver.presets import checked_settings, flatten, names_of, resolve_settings
from smart_solver.puzzle import Prediction, Puzzle
from smart_solver.runs import Run, open_run
from smart_solver.runtime.files import read_text, user_path, write_atomically
from smart_solver.runtime.processes import is_lead
from smart_solver.unused import refusals, unused_settings

log = logging.getLogger(__name__)


Split = Literal["test", "val"]
STEMS: dict[Split, str] = {"test": "table", "val": "table-val"}
"""How the names of its tables start."""


@dataclass(frozen=True)
class Ablation:
    """What `ablate` found, as in its table.json. By row, `settings` has its overrides and `runs` its folders' names."""

    puzzles: int
    roots: int
    seeds: int
    folds: int | None
    split: Split
    rows: list[Standing]
    baselines: Baselines
    settings: dict[str, list[str]]
    runs: dict[str, list[str]]

    def table(self, by: Breakdown | None = None) -> Table:
        """A row for each variation and baseline. With `by`, a column for each skill, tag or root."""
        table = comparison_table(self.rows, by, self.baselines)
        scores = [round(row.wosa.value, 2) if row.wosa else 0 for row in self.rows]
        more: dict[str, list[Cell]] = {}
        if self.split == "val" or self.folds:
            more["Rank"] = [1 + sum(other > own for other in scores) for own in scores]
        more["Settings"] = [shlex.join(own) or None for own in self.settings.values()]
        more["Runs"] = [" ".join(own) for own in self.runs.values()]
        added = zip_longest(table.rows, zip(*more.values(), strict=True), fillvalue=[None] * len(more))
        kind = f"of the {'validation' if self.split == 'val' else 'test'} split"
        if self.folds:
            kind = f"held out in {self.folds} folds"
        notes = [f"Each puzzle is {kind}, and counts by its mean over {self.seeds} seed(s).", *table.notes]
        if self.seeds > 1 and any(row.requests for row in self.rows):
            notes.append("Requests and tokens are a mean over the seeds.")
        return replace(
            table,
            header=[*table.header, *more],
            rows=[[*row, *own] for row, own in added],
            notes=notes,
            headings={**table.headings, **{title: ("Row", title) for title in more if title != "Rank" or by}},
        )


def ablate(
    config: str | Path,
    out: str | Path,
    overrides: Sequence[str] = (),
    variations: Sequence[str] = (),
    seeds: int = 3,
    folds: int | None = None,
    devices: Devices = "configured",
    split: Split = "test",
) -> Ablation:
    """With no `variations`, the paper's table. With `folds`, each root that is no test root is scored, and no other.

    With the `split` val, the rows are ranked on that, and no test puzzle is answered.
    """
    require_choice("split", split, get_args(Split))
    out, overrides = user_path(out), [*overrides, *([f"data.folds={folds}"] if folds else [])]
    _require_own_tables(out, STEMS[split])
    typed = list(overrides)
    overrides += _earlier_defaults(resolve_settings(config, overrides)[0], out)

    def settings_with(*more: str) -> Settings:
        """A row may turn off what the overrides configure."""
        return resolve_settings(config, [*overrides, *more])[0]

    base = settings_with()
    rows, folds = _rows(base, variations), base.data.folds
    if folds and split == "val":
        raise InputError("--split val: folds hold out puzzles of their own, and leave no validation split; give one")
    varied = {name: [*training, *answering] for name, (training, answering) in rows.items()}
    _refuse_idle(config, typed, list(varied.values()), bool(variations))
    # Every seed trains on the same practice puzzles, so that their answers can be paired.
    jobs = [read_job(settings_with(f"data.fold={fold}")) for fold in range(folds or 1)]
    if not (puzzles := [puzzle for job in jobs for puzzle in _held_out(job, split)]):
        raise InputError(f"the {base.data.scheme} scheme leaves no {split} puzzles to compare on")
    require_keys(puzzles)
    runs: dict[str, list[str]] = defaultdict(list)
    answers: dict[str, list[Sequence[Prediction]]] = {name: [] for name in rows}
    served: dict[tuple[str, ...], set[str | None]] = defaultdict(set)
    for seed in range(base.seed, base.seed + seeds):
        for name, (training, answering) in rows.items():
            found = []
            for fold, job in enumerate(jobs):
                log.info("\n%s, seed %d%s", name, seed, f", fold {fold + 1} of {folds}" if folds else "")
                own = [*training, f"seed={seed}", f"data.fold={fold}", f"data.path={job.settings.data.path}"]
                settings = settings_with(*own)
                run = train(settings, _folder_for(settings, out, devices), None, devices)
                runs[name].append(run.folder.name)
                found += _answers(run, settings, answering, job, split, devices)
                names = tuple(f"{chat.section}: {chat.model}" for chat in chats_of(settings) if chat.server.url)
                served[names].update(each.made_by.get("served weights") for each in found[-1:] if each.made_by)
            answers[name].append(found)
    if any(len(weights - {None}) > 1 for weights in served.values()):
        raise StageError("a server's weights changed between the rows; the same command asks the earlier ones again")
    standings, beside = _compared(jobs, split, answers)
    roots = len({puzzle.group for puzzle in puzzles})
    result = Ablation(len(puzzles), roots, seeds, folds, split, standings, beside, varied, dict(runs))
    if is_lead():
        _write_tables(result, out)
    return result


def _refuse_idle(config: str | Path, overrides: Sequence[str], rows: Sequence[Sequence[str]], are_typed: bool) -> None:
    """Before any row is trained. An override must take effect in some row, and what a row varies in that row."""
    checked = [checked_settings(config, [*overrides, *row]) for row in rows]
    idle = {name: line for name, line in checked[0][1].items() if all(name in problems for _, problems in checked)}
    of_others = {"data.fold": "--folds takes them all"}
    if any(settings.shuffle_control for settings, _ in checked):
        of_others["shuffle_control"] = "`report RUN --shuffle` gives a row's control"
    idle |= refusals(checked[0][0], names_of(overrides), of_others)
    for row, (settings, problems) in zip(rows, checked, strict=True):
        varied = names_of(row) if are_typed else set()
        unused = unused_settings(settings) | of_others
        if not settings.solver.weights():
            unused |= dict.fromkeys(("data.roots", "data.per_root"), "every row is scored on the same puzzles")
        own = {name: problems[name] for name in varied & problems.keys()} | refusals(settings, varied, unused)
        idle |= {name: f"--vary: {line}" for name, line in own.items()}
    if idle:
        raise InputError(*idle.values())


def _earlier_defaults(settings: Settings, out: Path) -> list[str]:
    """As overrides. If `out` holds an earlier release's runs, new rows and seeds take their defaults, to compare."""
    today = flatten(settings)
    for run in map(Run, sorted(out.glob("run-*"))):
        if run.is_begun:
            migrations.keep_earlier_defaults(settings, run.record())
    return [
        f"{name}={value}" for name, value in flatten(settings).items() if value != today[name] and name != "data.extra"
    ]


def _held_out(job: Job, split: Split) -> list[Puzzle]:
    return list(job.own_val) if split == "val" else job.splits.test


def _compared(
    jobs: Sequence[Job], split: Split, answers: dict[str, list[Sequence[Prediction]]]
) -> tuple[list[Standing], Baselines]:
    """On the held-out puzzles of all the folds together, each of which has a guessing baseline of its own."""
    settings, puzzles = jobs[0].settings, [puzzle for job in jobs for puzzle in _held_out(job, split)]
    path, folds = settings.data.path or "", settings.data.folds
    everything = read_puzzles(path)
    scopes, guesses = [], []
    for job in jobs:
        if own := _held_out(job, split):
            selection = Selection.of(job.settings.data, settings.seed, split)
            scopes.append(scope_of(own, everything, path, selection, settings.cache.dir))
            guesses += scopes[-1].guesses(own)
    fixed_roots, subset = scopes[0].fixed_roots, scopes[0].subset
    if folds and any(scope.subset for scope in scopes):
        subset = f"{len(puzzles):,} of the data's {len(everything):,} puzzles"
    standings = compare([puzzle.as_given for puzzle in puzzles], answers, fixed_roots, subset)
    return standings, baselines(Estimator(puzzles, fixed_roots), guesses if len(guesses) == len(puzzles) else ())


def _require_own_tables(out: Path, stem: str) -> None:
    """Ours come with a table.json that has their rows."""
    names = [f"{stem}{by}{end}" for by in ("", "-by-skill", "-by-tag") for end in (".json", *SUFFIXES.values())]
    taken, record = [name for name in names if (out / name).exists()], out / f"{stem}.json"
    is_ours = record.is_file() and all(f'\n  "{key}": ' in read_text(record, "replace") for key in ("rows", "seeds"))
    if taken and not is_ours:
        raise InputError(
            f"{out / taken[0]}: exists and is not from `ablate`, so it is left alone; choose another --out"
        )


def _write_tables(result: Ablation, out: Path) -> None:
    stem = STEMS[result.split]
    write_atomically(out / f"{stem}.json", json.dumps(asdict(result), indent=2) + "\n")
    tables = {stem: result.table()}
    tables |= {f"{stem}-by-{by}": result.table(by) for by in ("skill", "tag") if getattr(result.rows[0], f"by_{by}")}
    for name, table in tables.items():
        for format, suffix in SUFFIXES.items():
            write_atomically(out / f"{name}{suffix}", table.text(format))


def _rows(base: Settings, variations: Sequence[str]) -> dict[str, tuple[Sequence[str], Sequence[str]]]:
    """By name, the overrides to train with and those to answer with."""
    if not variations:
        if not (table := base.solver.ablation_rows(bool(base.data.extra))):
            raise InputError(f"solver.kind={base.solver.kind} has no table of its own; name its variations with --vary")
        if left_out := base.solver.ablation_rows(True).keys() - table.keys():
            log.warning("data.extra names no folder, so the row %r is left out, and no other has any.", min(left_out))
        return {name: (row, ()) for name, row in table.items()}
    rows: dict[str, tuple[Sequence[str], Sequence[str]]] = {"as configured": ((), ())}
    for variation in variations:
        try:
            parts = shlex.split(variation)
        except ValueError as error:
            raise InputError(f"--vary {variation}: {error}") from error
        if fixed := [
            part
            for part in parts
            if part.startswith(
                ("seed=", "data.path=", "data.scheme=", "data.fold", "data.practice=", "data.group_duplicates=")
            )
        ]:
            raise InputError(f"--vary {fixed[0]}: every row is scored on the same puzzles and seeds")
        if redrawn := [part for part in parts if part.startswith("data.redraw=") and "test" in part]:
            raise InputError(f"--vary {redrawn[0]}: every row is scored on the same options; give it outside --vary")
        if idle := [
            part
            for part in parts
            if part.startswith(PLACEMENT) and not part.startswith(base.solver.fixed_in_training())
        ]:
            raise InputError(
                f"--vary {idle[0]}: rows share where and how fast they work. A step's size is train.global_batch_size, "
                "and another server needs another --out."
            )
        later = [part for part in parts if base.solver.keeps_weights(part)]
        rows[variation] = ([part for part in parts if part not in later], later)
    return rows


def _answers(
    run: Run, settings: Settings, answering: Sequence[str], job: Job, split: Split, devices: Devices
) -> list[Prediction]:
    """Runs and answers are named by their settings, so that rows, and later calls, share them."""
    name = sorted(answering) if split == "test" else [split, *sorted(answering)]
    file = run.variation(short_hash(name, 10)) if name else run.predictions
    source, own = open_run(run.folder, answering, own_test=True)
    copy_settings(settings, own, PLACEMENT)
    puzzles, selection = _held_out(job, split), Selection.of(job.settings.data, settings.seed, split)
    answers = answer_with(source, own, puzzles, file, devices, selection, job.settings.data.path, reuse=True)
    note_answered(run, own)
    return answers


def _folder_for(settings: Settings, out: Path, devices: Devices) -> Path:
    """A release with fewer settings gave the same run another name, so the runs that are there are compared too."""
    if not (named := out / f"run-{short_hash(result_settings(settings), 10)}").exists():
        for run in map(Run, sorted(out.glob("run-*"))):
            if run.is_begun and migrations.defaults_to_keep(run.record()) and run.settings().seed == settings.seed:
                job = load_and_check_job(settings, run, devices, will_answer=False)
                if not run.mismatches(job.settings, job.fingerprint, {}):
                    return run.folder
    return named
