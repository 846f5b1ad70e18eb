"""The stages, in order. This is the Python API, and each command calls one function here.

Modules that load torch are imported late: bad input is refused before that wait, and `score` and `check` never pay it.
"""

import copy
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from smart_solver.config import DataSettings, Scheme, Settings
from smart_solver.data.practice import practice_folder
from smart_solver.data.records import check_text
from smart_solver.data.sources import read_puzzles, read_split
from smart_solver.data.splits import SplitName, Splits, split
from smart_solver.errors import InputError
from smart_solver.evaluation import scores
from smart_solver.evaluation.answers import read_answers, require_replaceable, write_predictions, write_submission
from smart_solver.evaluation.scores import Control, Score
from smart_solver.files import read_text, write_whole
from smart_solver.picture_index import PictureKeys, check_pictures, index_pictures
from smart_solver.puzzle import Prediction, Puzzle
from smart_solver.runs import Run, data_fingerprint
from smart_solver.solvers.routing import check_routable, check_trainable, experts_for, share_of

if TYPE_CHECKING:
    from smart_solver.perception.percepts import Percepts
    from smart_solver.solvers.experts import Experts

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


def caption(settings: Settings, only: Literal["captions", "sam"] | None = None) -> list[Path]:
    """Fills the cache for every split, and returns the folders that hold the results."""
    settings, splits = _read(settings)
    settings.captions.enabled &= only != "sam"
    settings.sam.enabled &= only != "captions"
    percepts = _perceive(settings, _index(settings, *splits), *splits)
    percepts.fill_captions()
    percepts.fill_sam()
    return [store.folder for store in (percepts.captions, percepts.sam) if store]


def train(settings: Settings, out: str | Path, caption_command: str = "smart-solver caption") -> Run:
    """Trains the models that `out` lacks. A missing caption is an error; missing SAM tokens are computed."""
    target, settings, splits, keys = _begin(settings, out)
    percepts = _perceive(settings, keys, splits.train, splits.val)
    percepts.require_captions(caption_command)
    percepts.fill_sam()
    _train(target, percepts, splits)
    return target


def run(settings: Settings, out: str | Path) -> Outcome:
    """Every stage, skipping what is already done."""
    target, settings, splits, keys = _begin(settings, out, will_answer=True)
    needs_control = settings.shuffle_control and not target.control.exists()
    untrained = not all(target.weights(name).exists() for name in experts_for(settings.solver.routing))
    if untrained or (splits.test and (needs_control or not target.predictions.exists())):
        percepts = _perceive(settings, keys, *splits)
        percepts.fill_captions()
        percepts.fill_sam()
        _test(target, _train(target, percepts, splits), splits.test)
    if not splits.test:
        return Outcome(target, settings, None, {})
    predictions = read_answers(target.predictions)
    result = scores.score(splits.test, predictions)
    write_submission(target.submission, predictions)
    write_whole(target.score, json.dumps(asdict(result), indent=2) + "\n")
    control = json.loads(read_text(target.control)) if settings.shuffle_control else {}
    return Outcome(target, settings, result, {name: Control(**figures) for name, figures in control.items()})


def answer(run: str | Path, puzzles: Sequence[Puzzle], overrides: Sequence[str] = ()) -> list[Prediction]:
    """A trained run's predictions, computing whatever captions and SAM tokens they lack."""
    source = Run(run)
    settings = source.settings(overrides)
    routing = settings.solver.routing
    source.require_weights(experts_for(routing))
    check_routable(puzzles, routing)
    percepts = _perceive(settings, _index(settings, puzzles), puzzles)
    percepts.fill_captions()
    percepts.fill_sam()

    from smart_solver.solvers.experts import Experts
    from smart_solver.solvers.routed import RoutedSolver

    experts = Experts(percepts, experts_for(routing))
    for name in experts_for(routing):
        experts.load(source, name)
    return RoutedSolver(experts, routing).solve(puzzles)


def predict(
    run: str | Path,
    data: str | Path,
    out: str | Path,
    split: SplitName | None = None,
    scheme: Scheme | None = None,
    overrides: Sequence[str] = (),
) -> list[Prediction]:
    """Writes one line of JSON for each puzzle of the split. The scheme is by default the run's, on its own data."""
    require_replaceable(Path(out).expanduser())
    settings = Run(run).settings(overrides)
    is_own = settings.data.path == str(Path(data).expanduser().resolve())
    scheme = scheme or (settings.data.scheme if is_own else "puzzle")
    puzzles = read_split(data, split, DataSettings(scheme=scheme, shots=settings.data.shots), settings.seed)
    predictions = answer(run, puzzles, overrides)
    write_predictions(Path(out).expanduser(), predictions)
    return predictions


def submit(run: str | Path, data: str | Path, out: str | Path, overrides: Sequence[str] = ()) -> list[Prediction]:
    """Writes the challenge's answer file."""
    require_replaceable(Path(out).expanduser())
    predictions = answer(run, read_split(data, None, DataSettings()), overrides)
    write_submission(Path(out).expanduser(), predictions)
    return predictions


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


def score(answers: str | Path, data: str | Path, split: SplitName | None = None, scheme: Scheme = "puzzle") -> Score:
    """Scores a file of predictions or a submission."""
    return scores.score(read_split(data, split, DataSettings(scheme=scheme)), read_answers(Path(answers).expanduser()))


def _read(settings: Settings) -> tuple[Settings, Splits]:
    """A copy of the settings with the data's full path, and the data's splits."""
    settings = copy.deepcopy(settings)
    data = settings.data
    if data.path is None and data.practice:
        data.path = str(practice_folder(Path(settings.cache.dir).expanduser(), data.practice, settings.seed))
    if data.path is None:
        raise InputError("name the puzzles with data.path=PATH")
    splits = split(read_puzzles(data.path), data, settings.seed)
    data.path = str(Path(data.path).expanduser().resolve())
    log.info("Puzzles: %d to train on, %d for validation, %d for the test.", *map(len, splits))
    return settings, splits


def _index(settings: Settings, *splits: Sequence[Puzzle]) -> PictureKeys:
    return index_pictures((puzzle for puzzles in splits for puzzle in puzzles), settings.cache.dir)


def _begin(settings: Settings, out: str | Path, will_answer: bool = False) -> tuple[Run, Settings, Splits, PictureKeys]:
    target = Run(out)
    target.check_free()
    settings, splits = _read(settings)
    keys = _index(settings, *splits)
    check_trainable(splits.train, settings)
    check_routable(splits.test if will_answer else (), settings.solver.routing)

    from smart_solver.hub import pin_models

    pin_models(settings)
    target.begin(settings, data_fingerprint(splits, keys))
    return target, settings, splits, keys


def _perceive(settings: Settings, keys: PictureKeys, *splits: Sequence[Puzzle]) -> "Percepts":
    from smart_solver.machine import choose_machine
    from smart_solver.perception.percepts import Percepts

    machine = choose_machine(settings)
    log.info("Working on the %s in %s.", "GPU" if machine.is_gpu else "CPU", machine.precision)
    return Percepts(settings, machine, keys, *splits)


def _train(target: Run, percepts: "Percepts", splits: Splits) -> "Experts":
    from smart_solver.solvers.experts import Experts
    from smart_solver.training.fit import fit

    routing = percepts.settings.solver.routing
    experts = Experts(percepts, experts_for(routing))
    experts.prompter.check(puzzle for puzzles in splits for puzzle in puzzles)
    for name in experts_for(routing):
        if target.weights(name).exists():
            log.info("The %s model is already trained.", name)
            experts.load(target, name)
        else:
            fit(experts, name, share_of(name, splits.train, routing), share_of(name, splits.val, routing), target)
    return experts


def _test(target: Run, experts: "Experts", puzzles: Sequence[Puzzle]) -> None:
    from smart_solver.solvers.control import shuffle_control
    from smart_solver.solvers.routed import RoutedSolver

    routing = experts.settings.solver.routing
    if puzzles and not target.predictions.exists():
        write_predictions(target.predictions, RoutedSolver(experts, routing).solve(puzzles))
    if puzzles and experts.settings.shuffle_control:
        shares = {name: share_of(name, puzzles, routing) for name in experts_for(routing)}
        control = {name: asdict(shuffle_control(experts, name, share)) for name, share in shares.items() if share}
        write_whole(target.control, json.dumps(control, indent=2) + "\n")
