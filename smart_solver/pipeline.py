"""The stages, in order. This is the Python API, and each command calls one function here.

Modules that load torch are imported late: bad input is refused before that wait, and `score` and `check` never pay it.
"""

import copy
import json
import logging
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from smart_solver.config import DataSettings, Devices, Scheme, Settings
from smart_solver.data.mix import mix
from smart_solver.data.practice import practice_folder
from smart_solver.data.records import check_text
from smart_solver.data.sources import read_puzzles, read_split
from smart_solver.data.splits import Splits, split
from smart_solver.errors import InputError
from smart_solver.evaluation import scores
from smart_solver.evaluation.answers import read_answers, require_replaceable, write_submission
from smart_solver.evaluation.scores import Control, Score
from smart_solver.files import read_text, require_new_folder, write_whole
from smart_solver.importing import importer
from smart_solver.picture_index import PictureKeys, check_pictures, index_pictures
from smart_solver.processes import is_lead
from smart_solver.puzzle import Prediction, Puzzle
from smart_solver.runs import Run, data_fingerprint
from smart_solver.solvers.routing import check_routable, check_trainable, experts_for
from smart_solver.submission import Submission, submit_by

if TYPE_CHECKING:
    from smart_solver.data.leaks import Leak
    from smart_solver.perception.percepts import Percepts

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """`score` is None if the scheme leaves no test puzzles; `control` is by model, and empty unless asked for."""

    run: Run
    settings: Settings
    score: Score | None
    control: dict[str, Control]


def check(path: str | Path, scheme: Scheme = "puzzle", pictures: bool = True) -> tuple[list[Puzzle], Splits]:
    """Reads the data, and raises an InputError that names every problem."""
    puzzles = read_puzzles(path)
    if pictures:
        check_pictures(puzzles)
    return puzzles, split(puzzles, DataSettings(scheme=scheme))


def import_set(name: str, source: str | Path | None, out: str | Path, pictures: bool = True) -> importer.Account:
    """Turns a data set into a new puzzle folder. With no `source`, it comes from the hub."""
    return importer.import_set(name, str(source) if source else None, Path(out).expanduser(), pictures)


def leaks(path: str | Path, against: str | Path, scheme: Scheme = "puzzle") -> list["Leak"]:
    """The puzzles under `path` that are twins of the validation or test puzzles under `against`."""
    from smart_solver.data.leaks import find_leaks

    candidates, held = read_puzzles(path), split(read_puzzles(against), DataSettings(scheme=scheme))
    if not held.val + held.test:
        raise InputError(f"{against}: the {scheme} scheme leaves no validation or test puzzles; see --scheme")
    return find_leaks(candidates, held.val + held.test)


def caption(
    settings: Settings, only: Literal["captions", "sam"] | None = None, devices: Devices = "asked"
) -> list[Path]:
    """Fills the cache for every split, and returns the folders that hold the results."""
    settings, splits, _ = _read(settings)
    settings.captions.enabled &= only != "sam"
    settings.sam.enabled &= only != "captions"
    percepts = _perceive(settings, devices, _index(settings, *splits), *splits)
    _fill(percepts)
    return [shelf.store.folder for shelf in percepts.shelves]


def train(
    settings: Settings, out: str | Path, caption_command: str = "smart-solver caption", devices: Devices = "asked"
) -> Run:
    """Trains the models that `out` lacks. A missing caption is an error; missing SAM tokens are computed."""
    target, settings, splits, keys, twins = _begin(settings, out)
    if untrained := _untrained(target, settings):
        percepts = _perceive(settings, devices, keys, splits.train, splits.val)
        percepts.require_captions(caption_command)
        _fill(percepts, target, untrained)

        from smart_solver.stages import work

        work.train(target, percepts, splits, twins)
    return target


def run(settings: Settings, out: str | Path, devices: Devices = "asked") -> Outcome:
    """Every stage, skipping what is already done."""
    target, settings, splits, keys, twins = _begin(settings, out, will_answer=True)
    untrained = _untrained(target, settings)
    needs_answers = splits.test and (untrained or not target.predictions.exists())
    needs_control = splits.test and settings.shuffle_control and (untrained or not target.control.exists())
    if untrained or needs_answers or needs_control:
        percepts = _perceive(settings, devices, keys, *splits)
        _fill(percepts, target, untrained)

        from smart_solver.stages import work

        if untrained:
            work.train(target, percepts, splits, twins)
        if needs_answers:
            work.answer(target, percepts, splits.test, target.predictions)
        if needs_control:
            work.control(target, percepts, splits.test)
    if not splits.test:
        return Outcome(target, settings, None, {})
    predictions = read_answers(target.predictions)
    result = scores.score(splits.test, predictions)
    if is_lead():
        write_submission(target.submission, predictions)
        write_whole(target.score, json.dumps(asdict(result), indent=2) + "\n")
    control = json.loads(read_text(target.control)) if settings.shuffle_control else {}
    return Outcome(target, settings, result, {name: Control(**figures) for name, figures in control.items()})


def answer(run: str | Path, puzzles: Sequence[Puzzle], overrides: Sequence[str] = ()) -> list[Prediction]:
    """A trained run's predictions on one device, computing whatever captions and SAM tokens they lack."""
    return _answer(*_open(run, overrides), puzzles, None, "one")


def predict(
    run: str | Path,
    data: str | Path,
    out: str | Path,
    split: str | None = None,
    scheme: Scheme | None = None,
    overrides: Sequence[str] = (),
    devices: Devices = "asked",
) -> list[Prediction]:
    """Writes one line of JSON for each puzzle of the split. The scheme is by default the run's, on its own data."""
    require_replaceable(out := Path(out).expanduser())
    source, settings = _open(run, overrides)
    is_own = settings.data.path == str(Path(data).expanduser().resolve())
    scheme = scheme or (settings.data.scheme if is_own else "puzzle")
    puzzles = read_split(data, split, DataSettings(scheme=scheme, shots=settings.data.shots), settings.seed)
    return _answer(source, settings, puzzles, out, devices)


def submit(
    run: str | Path,
    data: str | Path,
    out: str | Path,
    overrides: Sequence[str] = (),
    budget: float = 300,
    started: float | None = None,
) -> Submission:
    """Writes the challenge's answer file within `budget` seconds of `started`, by `time.time`, or else of now."""
    if not budget > 0:
        raise InputError(f"--budget {budget}: must be a number of seconds above 0")
    deadline = (started or time.time()) + budget
    require_replaceable(out := Path(out).expanduser())
    source, settings = _open(run, overrides)
    puzzles = read_split(data, None, DataSettings())
    check_routable(puzzles, settings.solver.routing)
    return submit_by(deadline, source, Path(data), puzzles, out, overrides)


def export(run: str | Path, out: str | Path, overrides: Sequence[str] = ()) -> Run:
    """Copies a run, with its base models, to a new folder that needs no network."""
    source, settings = _open(run, overrides)
    require_new_folder(out := Path(out).expanduser())
    if settings.captions.enabled and settings.captions.server.url:
        raise InputError("an exported run can reach no server; add captions.server.url=null or captions.enabled=false")

    from smart_solver.stages import export

    export.export(source, settings, experts_for(settings.solver.routing), out)
    return Run(out)


def solve(
    run: str | Path, picture: str | Path, question: str, options: Sequence[str], overrides: Sequence[str] = ()
) -> Prediction:
    try:
        check_text(question.strip(), options)
    except ValueError as error:
        raise InputError(str(error)) from error
    path = Path(picture).expanduser()
    puzzle = Puzzle(source="solve", id="1", group="1", question=question, options=tuple(options), picture=path)
    return answer(run, [puzzle], overrides)[0]


def score(answers: str | Path, data: str | Path, split: str | None = None, scheme: Scheme = "puzzle") -> Score:
    """Scores a file of predictions or a submission."""
    return scores.score(read_split(data, split, DataSettings(scheme=scheme)), read_answers(Path(answers).expanduser()))


def _read(settings: Settings) -> tuple[Settings, Splits, list[dict[str, Any]]]:
    """A copy of the settings with the data's full path, and the data's splits."""
    settings = copy.deepcopy(settings)
    data = settings.data
    if data.path is None and data.practice:
        data.path = str(practice_folder(Path(settings.cache.dir).expanduser(), data.practice, settings.seed))
    if data.path is None:
        raise InputError("name the puzzles with data.path=PATH")
    splits, twins = mix(data, settings.seed)
    data.path = str(Path(data.path).expanduser().resolve())
    log.info("Puzzles: %d to train on, %d for validation, %d for the test.", *map(len, splits))
    return settings, splits, twins


def _index(settings: Settings, *splits: Sequence[Puzzle]) -> PictureKeys:
    return index_pictures((puzzle for puzzles in splits for puzzle in puzzles), settings.cache.dir)


def _begin(
    settings: Settings, out: str | Path, will_answer: bool = False
) -> tuple[Run, Settings, Splits, PictureKeys, list[dict[str, Any]]]:
    target = Run(out)
    target.check_free()
    if settings.train.logger != "csv" and not find_spec(settings.train.logger):
        raise InputError(f"train.logger={settings.train.logger} needs its package: pip install {settings.train.logger}")
    settings, splits, twins = _read(settings)
    keys = _index(settings, *splits)
    check_trainable(splits, settings)
    check_routable(splits.test if will_answer else (), settings.solver.routing)

    from smart_solver.hub import pin_models

    pin_models(settings)
    if target.is_begun:  # It keeps its global batch on any devices.
        settings.train.global_batch_size = settings.train.global_batch_size or target.settings().train.global_batch_size
    target.check_same(settings, data_fingerprint(splits, keys))
    return target, settings, splits, keys, twins


def _untrained(target: Run, settings: Settings) -> list[str]:
    return [name for name in experts_for(settings.solver.routing) if not target.weights(name).exists()]


def _open(run: str | Path, overrides: Sequence[str]) -> tuple[Run, Settings]:
    source = Run(run)
    settings = source.settings(overrides)
    source.require_weights(experts_for(settings.solver.routing), best=settings.solver.checkpoint == "best")
    return source, settings


def _answer(
    source: Run, settings: Settings, puzzles: Sequence[Puzzle], out: Path | None, devices: Devices
) -> list[Prediction]:
    check_routable(puzzles, settings.solver.routing)
    percepts = _perceive(settings, devices, _index(settings, puzzles), puzzles)
    _fill(percepts)

    from smart_solver.stages import work

    return work.answer(source, percepts, puzzles, out)


def _perceive(settings: Settings, devices: Devices, keys: PictureKeys, *splits: Sequence[Puzzle]) -> "Percepts":
    from smart_solver.machine import choose_machine
    from smart_solver.perception.percepts import Percepts

    machine, train = choose_machine(settings, devices), settings.train
    train.global_batch_size = train.global_batch_size or train.batch_size * machine.ranks.size
    return Percepts(settings, machine, keys, *splits)


def _fill(percepts: "Percepts", target: Run | None = None, untrained: Sequence[str] = ()) -> None:
    from smart_solver.stages.plan import announce

    announce(percepts, target, untrained)
    percepts.fill()
