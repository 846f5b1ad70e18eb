"""Runs the job on a sample, in a folder that is then removed, and counts what each stage has left to do."""

import copy
import heapq
import math
import random
import shutil
import tempfile
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from smart_solver.chat.adapters import forget_orphans
from smart_solver.chat.engines import concurrency_of
from smart_solver.config import ChatSettings, Devices, Settings
from smart_solver.data.experiments import withheld
from smart_solver.data.splits import Splits
from smart_solver.errors import StageError
from smart_solver.evaluation.scores import score
from smart_solver.features import vit
from smart_solver.pipeline.job import Job
from smart_solver.pipeline.rehearsal.checks import check_disk, check_machine
from smart_solver.pipeline.rehearsal.forecast import EXTRA, CaptionSample, Check, Prices, Rehearsal, forecast
from smart_solver.pipeline.running import lacking_answers, train_run
from smart_solver.puzzle import Detail, Puzzle
from smart_solver.report.page import write_report
from smart_solver.runs import Run
from smart_solver.runtime.disk import nearest_existing
from smart_solver.runtime.machine import choose_machine
from smart_solver.runtime.picture_index import CHECKING, PictureKeys, index_pictures
from smart_solver.runtime.processes import on_failure
from smart_solver.runtime.ranks import Ranks
from smart_solver.runtime.timing import Recorder, recording, timed
from smart_solver.solvers.runner import ANSWERING, Runner
from smart_solver.training import stages
from smart_solver.training.batches import global_batch_size

PART = 8
"""Where the job is small, the sample is about one part in this many."""
FEWEST = 8
FEWEST_STEPS, MOST_STEPS = 2, 4


class Sample(NamedTuple):
    """`longest` is the test puzzle that is answered first. `puzzles` are all of them, and some more pictures."""

    splits: Splits
    longest: list[Puzzle]
    puzzles: list[Puzzle]


class TrialRun(Run):
    """It reads each checkpoint back before the finished weights replace it."""

    loaded = 0

    def save_weights(self, model: str, tensors: Mapping[str, Tensor], best: bool = False) -> None:
        if not best and self.checkpoint(model).exists():
            from smart_solver.training.checkpoints import AtomicCheckpointIO

            with timed(EXTRA):
                saved = AtomicCheckpointIO().load_checkpoint(self.checkpoint(model))["state_dict"]
            if sorted(each.shape for each in saved.values()) != sorted(each.shape for each in tensors.values()):
                raise StageError(f"the {model} model's checkpoint did not come back from {self.folder} whole")
            self.loaded += 1
        super().save_weights(model, tensors, best)


def try_stages(
    job: Job, unopened: PictureKeys, run: Run | None, devices: Devices, started: float, prices: Prices | None
) -> Rehearsal:
    """`unopened` holds a stand-in key for each picture that has not been checked yet, as the job's `keys` do."""
    settings = job.settings
    machine = choose_machine(settings, devices, run.precision(settings) if run else None)
    ranks = machine.ranks
    settings.train.global_batch_size = global_batch_size(settings, ranks)
    with _scratch(run, ranks) as folder, recording(machine.memory_in_use) as recorder:
        trial = TrialRun(folder / "run")
        with timed(EXTRA):
            checks = check_machine(job, machine, folder, len(unopened))
            if run and job.mismatches(run):
                advice = f"{run.folder} holds another run ({job.mismatches(run)[0]}), so choose a new one"
                checks.append(Check("Folder", advice, ok=False))
                run = None
            whole = Runner(run or Run(folder / "new"), settings, ranks)
            left = _left(whole, job)
            sample = ranks.all_gather(_draw_sample(left, whole))[0]
        whole.check(job.puzzles)
        counts = {feature.title: len(feature.missing) for feature in whole.features}
        captions = _play(sample, left, job, whole, trial, recorder)

        counts |= {ANSWERING: len(left.test), stages.SAVING: 0, "Report": len(job.splits.test)}
        counts[CHECKING] = len(unopened.keys() - {puzzle.picture for puzzle in sample.puzzles})
        if _keeps_replies(whole):
            counts[ANSWERING] -= len({*sample.longest, *sample.splits.test})
        run_bytes = _count_training(counts, left, whole, trial, recorder.timings)
    if ranks.is_lead:
        forget_orphans(settings.cache.dir)  # An engine was given the trial's adapter, merged into a copy of the model.
    result = forecast(ranks.all_gather(recorder.timings), counts, run_bytes, time.time() - started, prices)
    checks += check_disk(result, sum(run_bytes.values()), settings, whole.run)
    if trial.loaded:
        checks.append(Check("Checkpoints", f"{trial.loaded} saved and loaded again"))
    return replace(result, checks=checks, captions=captions)


def _count_training(
    counts: dict[str, int], left: Splits, whole: Runner, trial: Run, tried: Container[str]
) -> dict[str, int]:
    """Adds to `counts` what each model has left to train and validate on. Returns the bytes that training saves."""
    settings = whole.settings
    run_bytes = {}
    copies = stages.FINISHED_COPIES + stages.WORKING_COPIES
    for name in settings.solver.weights():
        training = stages.training(name)
        counts[training] = counts[stages.validating(name)] = 0
        if training in tried and name in whole.run.untrained(settings.solver):
            own, held = (len(settings.solver.puzzles_of(name, split)) for split in (left.train, left.val))
            steps = math.ceil(own / (settings.train.global_batch_size or 1))
            epochs = settings.train.epochs - stages.steps_done(whole.run, name) / steps
            counts[training] = round(own * epochs)
            counts[stages.validating(name)] = held * math.ceil(epochs)
            run_bytes[training] = copies * trial.weights(name).stat().st_size
            copies = stages.FINISHED_COPIES  # The models train in turn.
    return run_bytes


def _left(runner: Runner, job: Job) -> Splits:
    """The puzzles that `run` has yet to train on, validate on and answer. The runner is told them."""
    asked = [puzzle for puzzles in lacking_answers(runner.run, job).values() for puzzle in puzzles]
    left = job.splits
    if runner.run.is_trained(job.settings.solver):
        left = Splits([], [], left.test if asked else [])
    runner.features.use(job.keys, *left)
    return left._replace(test=_without_cached_replies(runner, asked) if _keeps_replies(runner) else asked)


def _keeps_replies(runner: Runner) -> bool:
    """Whether it is a chat model that will answer as it does now."""
    solver = runner.settings.solver
    return isinstance(solver, ChatSettings) and (runner.run.is_trained(solver) or not solver.files())


def _without_cached_replies(runner: Runner, puzzles: Sequence[Puzzle]) -> list[Puzzle]:
    """The model is asked every puzzle with no tokens to spend, which leaves those that the cache cannot answer."""
    settings = copy.deepcopy(runner.settings)
    vars(settings.solver).update(token_cap=0, failure_limit=1)
    solver = type(runner.solver)(runner.run, settings, runner.machine, runner.features)
    uncaptioned = runner.features.captions.missing if runner.features.captions else {}
    ready = [puzzle for puzzle in puzzles if runner.features.caption_key(puzzle) not in uncaptioned]
    solver.load()
    cached = {ready[at] for at, _ in solver.predict(withheld(ready, settings.data.show), Detail.CAPTION)}
    return [puzzle for puzzle in puzzles if puzzle not in cached]


def _draw_sample(left: Splits, runner: Runner) -> Sample:
    """It is unseeded, so earlier rehearsals have not cached it."""
    settings = runner.settings
    solver = runner.settings.solver
    left = Splits(*(random.sample(split, len(split)) for split in left))
    step = settings.train.global_batch_size or 1
    train = [] if solver.weights() else left.train
    val = []
    for name in solver.weights() if left.train else ():
        own, held = (solver.puzzles_of(name, split) for split in (left.train, left.val))
        count = step * min(MOST_STEPS, max(FEWEST_STEPS, len(own) * settings.train.epochs // (PART * step)))
        train += [*_typical(own, count), max(own, key=_length)]
        val += _typical(held, max(2, math.ceil(len(held) * count / len(own))))

    at_once = getattr(solver, "batch_size", 16)
    if isinstance(solver, ChatSettings) and solver.is_served and left.test:
        at_once = concurrency_of(solver, settings)
    longest = heapq.nlargest(1, left.test, key=_length)
    others = [puzzle for puzzle in left.test if puzzle not in longest]  # Its replies will come from the cache.
    test = _typical(others or longest, _size(len(left.test), 2 * at_once, runner))

    puzzles = [*longest, *train, *val, *test]
    used = set(map(runner.features.caption_key, puzzles))
    for feature in runner.features:
        missing = feature.missing
        # One batch, or three where a batch is so small that warming up would be much of it.
        count = _size(len(missing), feature.batch_size * (1 if feature.batch_size > 16 else 3), runner)
        for key in sorted(missing, key=lambda key: (key not in used, random.random()))[:count]:
            puzzles.append(
                Puzzle(source="", id=str(missing[key]), group="", question="", options=(), picture=missing[key])
            )
            used.add(key)
    return Sample(Splits(list(dict.fromkeys(train)), list(dict.fromkeys(val)), test), longest, puzzles)


def _size(total: int, each_rank: int, runner: Runner) -> int:
    """A CPU's time follows the items, so a small job gets a small sample. On a GPU a part batch costs a whole one."""
    return min(each_rank * runner.ranks.size, total if runner.machine.is_gpu else max(FEWEST, total // PART))


def _typical(puzzles: Sequence[Puzzle], count: int) -> list[Puzzle]:
    """Near the mean length, so that their batch has as little padding as the job's sorted ones."""
    drawn = puzzles[: max(256, 8 * count)]
    mean = sum(map(_length, drawn)) / max(1, len(drawn))
    return heapq.nsmallest(count, drawn, key=lambda puzzle: abs(_length(puzzle) - mean))


def _length(puzzle: Puzzle) -> int:
    return sum(map(len, (puzzle.context, puzzle.question, puzzle.rationale, *puzzle.options)))


def _play(
    sample: Sample, left: Splits, job: Job, whole: Runner, trial: Run, recorder: Recorder
) -> CaptionSample | None:
    """Does to the sample what `run` would do to the puzzles that are `left`."""
    train, val, test = sample.splits
    ranks = whole.ranks
    settings = _trial_settings(job.settings, sample.splits, left)
    is_trained = whole.run.is_trained(settings.solver)
    keys = index_pictures(sample.puzzles if settings.data.opens_pictures else [], settings.cache.dir, ranks=ranks)
    with closing(Runner(whole.run if is_trained else trial, settings, ranks)) as runner:
        features = runner.features
        features.use(keys, sample.puzzles)
        features.training_size = len(left.train) * job.settings.train.epochs
        for feature, of_job in zip(features, whole.features, strict=True):
            feature.job_size = len(of_job.missing) // ranks.size
            feature.wanted = {
                key: path for key, path in features.pictures.items() if job.keys.get(path) in of_job.wanted
            }
        features.fill()
        if not is_trained:
            recorder.scale = len(left.train + left.val) / max(1, len(train + val))
            train_run(runner, Job(settings, sample.splits, sample.splits, [], keys))
        if test:
            recorder.scale = 0
            runner.answer(sample.longest * ranks.size, title=EXTRA)  # It also warms every rank up.
            recorder.scale = len(left.test) / len(test)
            predictions = runner.answer(test, trial.folder / "journal")
            if ranks.is_lead:
                # A control asks a puzzle again, and a report has it once.
                asked = list({puzzle.id: puzzle for puzzle in test}.values())
                answers = list({answer.id: answer for answer in predictions}.values())
                result = score(asked, answers) if all(puzzle.has_key for puzzle in asked) else None
                write_report(trial.report, "Rehearsal", asked, answers, result, trial.curves(), {})
        return CaptionSample.of(features.captions.read(list(features.captions.wanted))) if features.captions else None


def _trial_settings(settings: Settings, sample: Splits, left: Splits) -> Settings:
    settings = copy.deepcopy(settings)
    # A checkpoint needs three steps. The first is saved at once, and its cost keeps the next far off.
    fewest = min((len(settings.solver.puzzles_of(name, sample.train)) for name in settings.solver.weights()), default=1)
    epochs = math.ceil(3 / math.ceil(max(1, fewest) / (settings.train.global_batch_size or 1)))
    settings.train = replace(settings.train, epochs=epochs, save_seconds=1e-9, logger="csv")
    # As large a part of its ViT tokens finds no room, and is computed in every epoch, as of the job's.
    spent, free = vit.disk_budget(settings.cache)
    part = sum(map(len, sample)) / max(1, sum(map(len, left)))
    settings.cache.vit_gb = (spent + free * part) / 1e9
    return settings


@contextmanager
def _scratch(run: Run | None, ranks: Ranks) -> Iterator[Path]:
    """On the disk that the run will be on, since that sets the cost of a checkpoint."""
    beside = nearest_existing(run.folder.absolute().parent) if run else Path.cwd()
    folder = Path(ranks.all_gather(tempfile.mkdtemp(prefix=".rehearsal-", dir=beside) if ranks.is_lead else "")[0])
    remove = partial(shutil.rmtree, folder, ignore_errors=True)
    try:
        with on_failure(remove):
            yield folder
        ranks.barrier()
    finally:
        if ranks.is_lead:
            remove()
