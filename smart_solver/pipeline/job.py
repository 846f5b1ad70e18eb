"""What the stages do first: read the puzzles, check the run and the machine, and make the solver."""

import copy
import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from smart_solver import migrations
from smart_solver.changes import PLACEMENT, answering_hash, copy_settings, differences
from smart_solver.chat.recipe import chat_recipe, chat_store
from smart_solver.config import ChatSettings, Devices, Settings, chats_of, served_chats
from smart_solver.data.mix import mix
from smart_solver.data.practice.folder import practice_folder
from smart_solver.data.splits import Splits
from smart_solver.errors import InputError
from smart_solver.evaluation.answers import read_answers, write_predictions
from smart_solver.puzzle import Puzzle
from smart_solver.runs import Run, settings_with_members
from smart_solver.runtime.disk import require_room, size_text
from smart_solver.runtime.files import user_path
from smart_solver.runtime.fingerprints import split_hashes
from smart_solver.runtime.hub import pin_models
from smart_solver.runtime.picture_index import PictureKeys, index_pictures
from smart_solver.runtime.processes import is_launched, is_lead
from smart_solver.solvers.provenance import require_same_base, training_hashes
from smart_solver.unused import refuse_unused_on

if TYPE_CHECKING:
    from smart_solver.features.store import FeatureStore
    from smart_solver.solvers.runner import Runner

log = logging.getLogger(__name__)

NAMED_WITH_ANSWERS = ("captions.server.url", "solver.server.url", "shuffle_control")


@dataclass
class Job:
    """`splits` are what the solver learns from and answers, and `own` are the data's. `keys` are the pictures' hashes.

    `settings` is a copy with full paths. `leaks` are the extra puzzles that were removed.
    """

    settings: Settings
    splits: Splits
    own: Splits
    leaks: list[dict[str, Any]]
    keys: PictureKeys = field(default_factory=dict)

    @property
    def puzzles(self) -> list[Puzzle]:
        return [puzzle for part in self.splits for puzzle in part]

    @cached_property
    def data_hashes(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for name, puzzles in zip(("training", "validation", "test"), self.splits, strict=True):
            found |= split_hashes(name, puzzles, self.keys)
        return found

    def mismatches(self, run: Run) -> list[str]:
        """How it differs from the job that began the run."""
        if not run.is_begun:
            return []
        saved = run.settings()
        free = (*PLACEMENT, "data.path", "data.extra", "shuffle_control")
        found = differences(saved, self.settings, free, saved.solver.fixed_in_training())
        if served_chats(saved) != served_chats(self.settings):
            found.append("one takes its replies from a server, and the other does not")
        recorded = run.record()["data"]
        found += [f"the {part} differ" for part, value in self.data_hashes.items() if recorded.get(part) != value]
        return found or run.changed_models(training_hashes(self.settings))


def read_job(settings: Settings, run: Run | None = None) -> Job:
    """The puzzles, with no picture opened yet. A `run` that is begun keeps the defaults that it was begun with."""
    settings = copy.deepcopy(settings)
    data = settings.data
    solver = settings.solver
    if run and run.is_begun:
        migrations.keep_earlier_defaults(settings, run.record())
        settings.train.global_batch_size = settings.train.global_batch_size or run.settings().train.global_batch_size
    if data.path is None and data.practice:
        data.path = str(practice_folder(user_path(settings.cache.dir), data.practice, settings.seed, data.roots))
    if data.path is None:
        raise InputError("name the puzzles with data.path=PATH")
    splits, extra, leaks = mix(data, settings.seed, solver.answers_open)
    data.path = str(user_path(data.path).resolve())
    own = Splits(*answerable(settings, *splits))
    splits = Splits(*solver.learns_from(own.train + extra, own.val, settings.seed), own.test)
    members = solver.member_runs()
    members[:] = (str(user_path(name).resolve()) if user_path(name).exists() else name for name in members)
    log.info("Puzzles: %d to train on, %d for validation, %d for the test.", *map(len, splits))
    return Job(settings, splits, own, leaks)


def check_job(job: Job, will_answer: bool) -> None:
    """Refuses a job that cannot be trained, or answered, before anything heavy loads."""
    settings = job.settings
    train, val, test = job.splits
    if not will_answer:
        test = []
    if settings.train.logger != "csv" and not find_spec(settings.train.logger):
        raise InputError(f"train.logger={settings.train.logger} needs its package: pip install {settings.train.logger}")
    if not train and settings.solver.weights():
        raise InputError(
            f"{settings.data.path}: the {settings.data.scheme} scheme leaves no puzzles to train on; "
            "for puzzles of your own, set data.scheme=instance or data.scheme=all"
        )
    for puzzle in train + val:
        if puzzle.answer_text is None:
            raise InputError(f"{settings.data.path}: training needs answers, and puzzle {puzzle.id} has none")
    if settings.shuffle_control and not all(puzzle.has_key for puzzle in test):
        raise InputError(f"{settings.data.path}: shuffle_control compares scores, and these puzzles lack their answers")
    _require_options(train + val, settings)
    settings.solver.check_training(train, val)
    check_answerable(test, settings)
    refuse_unused_on(settings, test, val)


def check_answerable(puzzles: Sequence[Puzzle], settings: Settings) -> None:
    """Refuses puzzles that the solver, or one of its members, cannot answer."""
    for own in settings_with_members(settings):
        check_puzzles(puzzles, own)


def check_puzzles(puzzles: Sequence[Puzzle], settings: Settings) -> None:
    """Refuses puzzles that this one solver cannot answer."""
    _require_options(puzzles, settings)
    settings.solver.check_puzzles(puzzles)


def require_device(settings: Settings) -> None:
    """A missing GPU is named now, and not after the pictures are checked and the models downloaded."""
    if settings.device == "cuda":
        from smart_solver.runtime.machine import uses_gpu

        uses_gpu(settings)


def check_engines(settings: Settings, sections: Collection[str] = ("captions", "solver")) -> list[str]:
    """Refuses a job whose engine could not start here, before its model is downloaded. Says how each is laid out."""
    found = []
    for own in settings_with_members(settings):
        for chat in chats_of(own):
            if chat.starts_engine and chat.section in sections:
                from smart_solver.chat.engines import layout_for

                found.append(f"{chat.server.engine} for {chat.model}: {layout_for(chat, own)}")
    return found


def hash_pictures(puzzles: Sequence[Puzzle], settings: Settings, devices: Devices) -> PictureKeys:
    """Ranks that a launcher has started deal the pictures out. Others start later, and find them all in the index."""
    if not settings.data.opens_pictures:
        return {}
    if devices == "single" or not is_launched():
        return index_pictures(puzzles, settings.cache.dir)

    from smart_solver.runtime.machine import choose_machine

    return index_pictures(puzzles, settings.cache.dir, ranks=choose_machine(settings, devices).ranks)


def load_and_check_job(settings: Settings, run: Run | None, devices: Devices, will_answer: bool) -> Job:
    """A checked job, with its pictures hashed and its models pinned."""
    job = read_job(settings, run)
    check_job(job, will_answer)
    if not (run and run.is_trained(settings.solver)):
        require_device(settings)
    job.keys = hash_pictures(job.puzzles, job.settings, devices)
    pin_models(job.settings)
    return job


@contextmanager
def lock_run(settings: Settings, run: Run, devices: Devices, will_answer: bool) -> Iterator[Job]:
    """The job, if the folder is new or its own. No other job can work in the folder meanwhile."""
    run.check_free()
    job = load_and_check_job(settings, run, devices, will_answer)
    with run.locked() if is_lead() else nullcontext():
        if found := job.mismatches(run):
            raise InputError(f"{run.folder} holds another run; choose a new folder with --out", *found)
        require_same_base(run, job.settings)
        if run.is_begun and is_lead():
            _adopt(run, job.settings)
        yield job


def _adopt(run: Run, settings: Settings) -> None:
    """Saves a change in how its model is served, so that the run names what will have answered."""
    saved = run.settings([f"cache.dir={settings.cache.dir}"])
    before = answering_hash(saved)
    if before != answering_hash(settings):
        # What an earlier release stored does not say how it was served, so it is claimed for the saved settings.
        if isinstance(saved.solver, ChatSettings) and saved.solver.is_served:
            chat_store("replies", chat_recipe(saved.solver, saved, ""), saved.solver, settings.cache.dir)
        for file in run.answer_files():
            write_predictions(file, migrations.with_fingerprint(read_answers(file), {"settings": before}))
        run.forget_results()
        run.write_settings(settings)


def note_answered(run: Run, settings: Settings) -> None:
    """Saves which servers gave its answers, and whether it has the control."""
    saved = run.settings()
    if is_lead() and differences(saved, settings, free=("",), fixed=NAMED_WITH_ANSWERS):
        copy_settings(settings, saved, NAMED_WITH_ANSWERS)
        run.write_settings(saved)


@contextmanager
def start_runner(
    run: Run, settings: Settings, devices: Devices, keys: PictureKeys, *splits: Sequence[Puzzle]
) -> Iterator["Runner"]:
    """Starts or joins the ranks, and makes the runner for these puzzles. No weights are loaded yet."""
    from smart_solver.solvers.runner import Runner
    from smart_solver.training.batches import global_batch_size

    with closing(Runner(run, settings, devices)) as runner:
        log.info("Working on %s.", runner.machine)
        settings.train.global_batch_size = global_batch_size(settings, runner.ranks)
        runner.features.use(keys, *splits)
        runner.check([puzzle for split in splits for puzzle in split])
        runner.ranks.barrier()  # Every rank has looked at the run's folder before the lead writes in it.
        yield runner


def fill_features(features: "FeatureStore", cache_dir: str) -> None:
    """Logs what the cache holds, and computes what it lacks. A job that cannot fit on the disk is refused."""
    needed = 0
    for feature in features:
        missing = len(feature.missing)
        total = len(feature.wanted)
        size = missing * feature.bytes_each() if missing else 0
        rest = f"; the other {missing:,} need about {size_text(size)}" if missing else ""
        log.info(f"{feature.title}: {total - missing:,} of {total:,} pictures cached{rest}.")
        needed += size
    if features.captions:
        if advice := features.captions.precision_advice():
            log.warning(advice)
        if others := len(features.pictures) - len(features.captions.wanted):
            log.info(f"The other {others:,} pictures get no caption (captions.limit).")
    if needed:
        log.info("%s.", require_room("The cache", user_path(cache_dir), needed))
    features.fill()


def answerable(settings: Settings, *splits: list[Puzzle]) -> list[list[Puzzle]]:
    """Of a set that mixes open questions with others, a solver that needs options gets those that have some."""
    kept = [[puzzle for puzzle in split if puzzle.options] for split in splits]
    left_out = sum(map(len, splits)) - sum(map(len, kept))
    if settings.solver.answers_open or not (left_out and any(kept)):
        return list(splits)
    log.warning("%d open questions are left out: solver.kind=%s needs options.", left_out, settings.solver.kind)
    return kept


def _require_options(puzzles: Sequence[Puzzle], settings: Settings) -> None:
    solver = settings.solver
    for puzzle in puzzles:
        if not (puzzle.options or solver.answers_open):
            raise InputError(
                f"puzzle {puzzle.id} of {puzzle.source} has no options, and solver.kind={solver.kind} needs some"
            )
