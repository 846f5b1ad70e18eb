"""Captioning, training, and all the stages in one."""

import logging
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from smart_solver import migrations
from smart_solver.config import Devices, Settings
from smart_solver.data.experiments import shuffled
from smart_solver.errors import InputError
from smart_solver.evaluation.answers import read_answers
from smart_solver.evaluation.asked import Selection
from smart_solver.evaluation.guess import shared_weights
from smart_solver.evaluation.scores import Control, Score
from smart_solver.pipeline.answering import write_answers
from smart_solver.pipeline.job import (
    Job,
    check_engines,
    fill_features,
    hash_pictures,
    lock_run,
    note_answered,
    read_job,
    require_device,
    start_runner,
)
from smart_solver.pipeline.reporting import read_control, write_results
from smart_solver.puzzle import Puzzle
from smart_solver.runs import Run, member_ids
from smart_solver.runtime.processes import is_lead
from smart_solver.solvers.provenance import current_answers, training_hashes

if TYPE_CHECKING:
    from smart_solver.solvers.runner import Runner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """`score` is None without test puzzles, or without their keys. `control` is by model, if it was asked for."""

    run: Run
    settings: Settings
    score: Score | None
    control: dict[str, Control]


def run(settings: Settings, out: str | Path, devices: Devices = "configured") -> Outcome:
    """Every stage, skipping what is already done: features, training, answers, and then the score and report."""
    target = Run(out)
    with lock_run(settings, target, devices, will_answer=True) as job:
        settings = job.settings
        is_trained = target.is_trained(settings.solver)
        lacking = lacking_answers(target, job)
        if lacking:  # The captions' engine starts first of all, and checks then.
            check_engines(settings, ["solver"])
        if lacking or not is_trained:
            splits = [job.splits.test] if is_trained else job.splits
            with start_runner(target, settings, devices, job.keys, *splits) as runner:
                fill_features(runner.features, settings.cache.dir)
                if not is_trained:
                    train_run(runner, job)
                for file, puzzles in lacking.items():
                    write_answers(runner, puzzles, file, Selection.of(settings.data, settings.seed), settings.data.path)
        note_answered(target, settings)
        score = write_results(target, settings.data.path) if job.splits.test else None
        return Outcome(target, settings, score, read_control(target) if settings.shuffle_control else {})


def caption(
    settings: Settings, only: Literal["captions", "sam"] | None = None, devices: Devices = "configured"
) -> list[Path]:
    """Fills the cache for every split, and returns the folders that hold the results."""
    job = read_job(settings)
    settings = job.settings
    settings.captions.enabled &= only != "sam"
    settings.sam.enabled &= only != "captions"
    if settings.device == "cuda" and settings.captions.server.url and not settings.sam.enabled:
        settings.device = "auto"  # No model runs in this process.
    require_device(settings)
    keys = hash_pictures(job.puzzles, settings, devices)

    from smart_solver.features.store import FeatureStore
    from smart_solver.runtime.machine import choose_machine

    machine = choose_machine(settings, devices)
    log.info("Working on %s.", machine)
    features = FeatureStore(settings, machine)
    features.use(keys, *job.splits)
    fill_features(features, settings.cache.dir)
    return [feature.cache.folder for feature in features]


def train(
    settings: Settings,
    out: str | Path,
    caption_command: str | None = "smart-solver caption",
    devices: Devices = "configured",
) -> Run:
    """Trains the models that `out` lacks. A missing caption is an error that names `caption_command`, if given."""
    target = Run(out)
    with lock_run(settings, target, devices, will_answer=False) as job:
        if not settings.solver.weights():
            log.warning(
                "Nothing to train: solver.kind=%s has no weights to learn. "
                "The presets finetune-small and finetune train a chat model.",
                settings.solver.kind,
            )
        if not target.is_trained(job.settings.solver):
            with start_runner(target, job.settings, devices, job.keys, job.splits.train, job.splits.val) as runner:
                if caption_command:
                    runner.features.require_captions(caption_command)
                fill_features(runner.features, settings.cache.dir)
                train_run(runner, job)
    return target


def lacking_answers(run: Run, job: Job) -> dict[Path, list[Puzzle]]:
    """The files of answers that `run` has yet to write, each with its puzzles."""
    settings = job.settings
    test = job.splits.test
    if run.predictions.exists() and not {each.id for each in read_answers(run.predictions)} <= {p.id for p in test}:
        raise InputError(f"{run.predictions}: these answer other puzzles than the run's test; move the file away")
    wanted = {run.predictions: test}
    control = run.control_answers("shuffled")
    if settings.shuffle_control and settings.data.opens_pictures:
        wanted[control] = shuffled(test, settings.seed)
    is_trained = run.is_trained(settings.solver)
    lacking = {
        file: puzzles
        for file, puzzles in wanted.items()
        if puzzles and not (is_trained and current_answers(file, run, settings, puzzles, job.keys))
    }
    return {} if list(lacking) == [control] and migrations.has_control_figures(run.control, control) else lacking


def train_run(runner: "Runner", job: Job) -> None:
    """Binds the run's folder to the job, and trains."""
    run = runner.run
    settings = job.settings
    if untrained := run.untrained(settings.solver):
        log.info("To train: %s, at a global batch of %d.", " and ".join(untrained), settings.train.global_batch_size)
    journal = run.folder / ".validation.partial"
    with ExitStack() as stack:
        if is_lead():
            facts = {
                "leaks": job.leaks,
                "members": member_ids(settings),
                "precision": runner.machine.precision,
                "option_weights": shared_weights([puzzle.as_given for puzzle in job.own.train]),
                "models": training_hashes(settings),
            }
            stack.enter_context(run.training(settings, job.data_hashes, facts))
            run.note_trained_on(job.splits.train, job.keys)
        runner.train(job.splits.train, job.splits.val, journal)
    if is_lead() and not run.provisional.exists():
        shutil.rmtree(journal, ignore_errors=True)
    runner.ranks.barrier()
