"""One configuration in several variations, over seeds and folds, in one table."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product, zip_longest
from pathlib import Path
from typing import Literal, get_args

from smart_solver import migrations
from smart_solver.changes import PLACEMENT, copy_settings, short_hash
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
from smart_solver.runtime.files import read_text, user_path, write_atomically, write_json
from smart_solver.runtime.processes import is_lead
from smart_solver.unused import refusals

log = logging.getLogger(__name__)


Split = Literal["test", "val"]
STEMS: dict[Split, str] = {"test": "table", "val": "table-val"}
"""How the names of its tables start."""
SAME_IN_ALL_ROWS = ("seed=", "data.path=", "data.scheme=", "data.fold", "data.practice=", "data.group_duplicates=")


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
    out = user_path(out)
    _require_own_tables(out, STEMS[split])
    if folds:
        overrides = [*overrides, f"data.folds={folds}"]
    earlier = migrations.earlier_runs(map(Run, sorted(out.glob("run-*"))))

    def settings_with(*more: str) -> Settings:
        """A row may turn off what the overrides configure."""
        settings, _ = resolve_settings(config, [*overrides, *more])
        for run in earlier:  # New rows and seeds must compare with them.
            migrations.keep_earlier_defaults(settings, run.record())
        return settings

    base = settings_with()
    rows = _rows(base, variations)
    folds = base.data.folds
    if folds and split == "val":
        raise InputError("--split val: folds hold out puzzles of their own, and leave no validation split; give one")
    _refuse_idle(config, overrides, rows, bool(variations))
    # Every seed trains on the same practice puzzles, so that their answers can be paired.
    jobs = [read_job(settings_with(f"data.fold={fold}")) for fold in range(folds or 1)]
    puzzles = [puzzle for job in jobs for puzzle in getattr(job.own, split)]
    if not puzzles:
        raise InputError(f"the {base.data.scheme} scheme leaves no {split} puzzles to compare on")
    require_keys(puzzles)
    _refuse_idle(config, overrides, rows, bool(variations), (jobs[0].own.val, puzzles))

    runs = defaultdict(list)
    answers: dict[str, list[Sequence[Prediction]]] = defaultdict(list)
    served: dict[str, set[str | None]] = defaultdict(set)
    for seed, (name, row) in product(range(base.seed, base.seed + seeds), rows.items()):
        answering = list(filter(base.solver.keeps_weights, row))
        training = [part for part in row if part not in answering]
        found = []
        for fold, job in enumerate(jobs):
            log.info("\n%s, seed %d%s", name, seed, f", fold {fold + 1} of {folds}" if folds else "")
            settings = settings_with(
                *training, f"seed={seed}", f"data.fold={fold}", f"data.path={job.settings.data.path}"
            )
            run = train(settings, _folder_for(settings, out, earlier, devices), None, devices)
            runs[name].append(run.folder.name)
            found += _answers(run, settings, answering, job, split, devices)
            models = str([(chat.section, chat.model) for chat in chats_of(settings) if chat.server.url])
            served[models] |= {each.made_by.get("served weights") for each in found[-1:] if each.made_by}
        answers[name].append(found)
    if any(len(weights - {None}) > 1 for weights in served.values()):
        raise StageError("a server's weights changed between the rows; the same command asks the earlier ones again")
    standings, beside = _compared(jobs, split, puzzles, answers)
    roots = len({puzzle.group for puzzle in puzzles})
    result = Ablation(len(puzzles), roots, seeds, folds, split, standings, beside, rows, dict(runs))
    if is_lead():
        _write_tables(result, out)
    return result


def _refuse_idle(
    config: str | Path,
    overrides: Sequence[str],
    rows: dict[str, list[str]],
    are_typed: bool,
    splits: tuple[list[Puzzle], list[Puzzle]] | None = None,
) -> None:
    """Before any row is trained. An override must take effect in some row, and what a row varies in that row.

    `splits` are the validation puzzles and those to answer, once they are read.
    """
    of_rows = []
    for row in rows.values():
        settings, problems = checked_settings(config, [*overrides, *row])
        unused = {"data.fold": "--folds takes them all"}
        if settings.shuffle_control or "shuffle_control=false" in row:
            unused["shuffle_control"] = "`report RUN --shuffle` gives a row's control"
        problems |= refusals(settings, settings.overridden, unused)
        if splits:
            problems |= refusals(settings, settings.given, settings.solver.unused_on(settings, *splits))
        of_rows.append(problems)
        varied = names_of(row) if are_typed else set()
        if not settings.solver.weights():
            unused = dict.fromkeys(("data.roots", "data.per_root"), "every row is scored on the same puzzles")
            problems = problems | refusals(settings, varied, unused)
        if idle := sorted(varied & problems.keys()):
            raise InputError(*(f"--vary: {problems[name]}" for name in idle))
    if lines := [line for name, line in of_rows[0].items() if all(name in problems for problems in of_rows)]:
        raise InputError(*lines)


def _compared(
    jobs: Sequence[Job], split: Split, puzzles: list[Puzzle], answers: dict[str, list[Sequence[Prediction]]]
) -> tuple[list[Standing], Baselines]:
    """On the held-out `puzzles` of all the folds together, each of which has a guessing baseline of its own."""
    settings = jobs[0].settings
    path = settings.data.path or ""
    everything = read_puzzles(path)
    scopes = []
    guesses = []
    for job in jobs:
        if own := getattr(job.own, split):
            selection = Selection.of(job.settings.data, settings.seed, split)
            scopes.append(scope_of(own, everything, path, selection, settings.cache.dir))
            guesses += scopes[-1].guesses(own)
    fixed_roots = scopes[0].fixed_roots
    subset = scopes[0].subset
    if settings.data.folds and any(scope.subset for scope in scopes):
        subset = f"{len(puzzles):,} of the data's {len(everything):,} puzzles"
    standings = compare([puzzle.as_given for puzzle in puzzles], answers, fixed_roots, subset)
    return standings, baselines(Estimator(puzzles, fixed_roots), guesses if len(guesses) == len(puzzles) else ())


def _require_own_tables(out: Path, stem: str) -> None:
    """Ours come with a table.json that has their rows."""
    record = out / f"{stem}.json"
    if record.is_file() and all(f'\n  "{key}": ' in read_text(record, "replace") for key in ("rows", "seeds")):
        return
    for by, suffix in product(("", "-by-skill", "-by-tag"), (".json", *SUFFIXES.values())):
        path = out / f"{stem}{by}{suffix}"
        if path.exists():
            raise InputError(f"{path}: exists and is not from `ablate`, so it is left alone; choose another --out")


def _write_tables(result: Ablation, out: Path) -> None:
    stem = STEMS[result.split]
    write_json(out / f"{stem}.json", asdict(result))
    tables = {stem: result.table()}
    tables |= {f"{stem}-by-{by}": result.table(by) for by in ("skill", "tag") if getattr(result.rows[0], f"by_{by}")}
    for name, table in tables.items():
        for format, suffix in SUFFIXES.items():
            write_atomically(out / f"{name}{suffix}", table.text(format))


def _rows(base: Settings, variations: Sequence[str]) -> dict[str, list[str]]:
    """Each row's overrides, by its name."""
    solver = base.solver
    if not variations:
        table = solver.ablation_rows(bool(base.data.extra))
        if not table:
            raise InputError(f"solver.kind={solver.kind} has no table of its own; name its variations with --vary")
        for name in solver.ablation_rows(True).keys() - table.keys():
            log.warning("data.extra names no folder, so the row %r is left out, and no other has any.", name)
        return {name: list(row) for name, row in table.items()}
    rows: dict[str, list[str]] = {"as configured": []}
    for variation in variations:
        try:
            rows[variation] = shlex.split(variation)
        except ValueError as error:
            raise InputError(f"--vary {variation}: {error}") from error
        for part in rows[variation]:
            if part.startswith(SAME_IN_ALL_ROWS):
                raise InputError(f"--vary {part}: every row is scored on the same puzzles and seeds")
            if part.startswith("data.redraw=") and "test" in part:
                raise InputError(f"--vary {part}: every row is scored on the same options; give it outside --vary")
            if part.startswith(PLACEMENT) and not part.startswith(solver.fixed_in_training()):
                raise InputError(
                    f"--vary {part}: rows share where and how fast they work. A step's size is "
                    "train.global_batch_size, and another server needs another --out."
                )
    return rows


def _answers(
    run: Run, settings: Settings, answering: Sequence[str], job: Job, split: Split, devices: Devices
) -> list[Prediction]:
    """Runs and answers are named by their settings, so that rows, and later calls, share them."""
    name = sorted(answering) if split == "test" else [split, *sorted(answering)]
    file = run.variation(short_hash(name, 10)) if name else run.predictions
    source, own = open_run(run.folder, answering, own_test=True)
    copy_settings(settings, own, PLACEMENT)
    data = job.settings.data
    selection = Selection.of(data, settings.seed, split)
    answers = answer_with(source, own, getattr(job.own, split), file, devices, selection, data.path, reuse=True)
    note_answered(run, own)
    return answers


def _folder_for(settings: Settings, out: Path, earlier: Sequence[Run], devices: Devices) -> Path:
    """One that is named by the settings, unless one of the `earlier` runs has them."""
    fixed = settings.solver.fixed_in_training()
    own = {name: value for name, value in flatten(settings).items() if name in fixed or not name.startswith(PLACEMENT)}
    named = out / f"run-{short_hash(own, 10)}"
    for run in earlier:
        is_candidate = not named.exists() and run.settings().seed == settings.seed
        if is_candidate and not load_and_check_job(settings, run, devices, will_answer=False).mismatches(run):
            return run.folder
    return named
