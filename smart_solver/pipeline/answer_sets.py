"""From runs, files or objects to the puzzles that they answer. Every score, comparison and report starts here."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import get_args

from smart_solver import migrations
from smart_solver.changes import answering_hash
from smart_solver.config import CacheSettings, Scheme
from smart_solver.data.folder import is_puzzle_folder, left_out_ids, passed_over_ids
from smart_solver.data.sources import collector_paused, read_puzzles
from smart_solver.data.splits import SMART_ROOTS
from smart_solver.data.tables import MissingColumnError, parse_fields, plain_id
from smart_solver.errors import InputError
from smart_solver.evaluation import asked
from smart_solver.evaluation.answers import FIELDS, KINDS, read_answers
from smart_solver.evaluation.asked import Selection
from smart_solver.evaluation.changed import LABELS, changes_of
from smart_solver.evaluation.pairing import locate, pair, some
from smart_solver.evaluation.replies import Rule, interpret
from smart_solver.evaluation.scope import Scope, scope_of
from smart_solver.puzzle import Prediction, Puzzle
from smart_solver.runs import Run
from smart_solver.runtime.files import read_text, user_path, write_atomically
from smart_solver.runtime.fingerprints import split_hashes
from smart_solver.runtime.picture_index import Faults, index_pictures

log = logging.getLogger(__name__)

AnswerSource = str | Path | Iterable[Prediction]
"""A run's folder, a file of answers, or predictions."""
Contenders = Sequence[AnswerSource] | Mapping[str, AnswerSource]
"""Several of them, perhaps by name."""
Data = str | Path | Iterable[Puzzle]
Fields = Iterable[str] | Mapping[str, str]
OWN_FIELD = re.compile(rf"(?:(.+?):)??\s*((?:{'|'.join(FIELDS)})\s*=.*)", re.IGNORECASE | re.DOTALL)
"""`OURS=THEIRS`, perhaps after one file's name and a colon."""


@dataclass
class AnswerSet:
    """`run` is the run that gave the answers, if that is known."""

    name: str
    predictions: list[Prediction]
    file: Path | None = None
    run: Run | None = None
    is_folder: bool = False
    id_column: str = "id"

    @property
    def is_runs_own(self) -> bool:
        """Whether these are the run's test predictions."""
        return self.run is not None and self.file == self.run.predictions


@collector_paused()
def load_answers(
    answers: Contenders,
    data: Data | None = None,
    split: str | None = None,
    scheme: Scheme | None = None,
    fields: Fields = (),
    rule: Rule = "strict",
    subset: bool = False,
    maker: Run | None = None,
) -> tuple[Scope, list[AnswerSet]]:
    """The puzzles to score on, and each set's predictions for them.

    Answers that know their puzzles decide which those are, and `split` and `scheme` can only narrow them. With
    `subset`, they are narrowed to those that every set has a line for. `maker` is the run that gave the first set.
    """
    require_choice("rule", rule, get_args(Rule))
    require_choice("scheme", scheme or "puzzle", get_args(Scheme))
    sets = _open_all(answers, fields)
    first = sets[0]
    first.run = maker or first.run
    if any(each.is_folder for each in sets) and (split or "test").lower() != "test":
        raise InputError(f"--split {split}: a run's folder holds only its test answers; `predict` writes the others")
    puzzles, path = read_data(_usual_data(sets) if data is None else data)

    known = []
    limits = []  # Each holds the ids that may be scored.
    for each in sets:
        if path and is_puzzle_folder(user_path(path)):
            _fit_to_import(each, puzzles, user_path(path))
        if record := _known_puzzles(each, puzzles, path):
            known.append(record)
            # A control leaves out the puzzles that it cannot change, and the others are compared with it on the rest.
            if all(LABELS.keys() & changes_of(prediction) for prediction in each.predictions):
                limits.append(_ids(record[0]))
    if not subset and len({_ids(own).intersection(*limits) for own, _ in known}) > 1:
        sizes = " and ".join(f"{len(own):,}" for own, _ in known)
        raise InputError(f"these were tested on different puzzles ({sizes}); --subset compares those that they share")

    scored, recorded = known[0] if known else ([], None)
    usual = runs_selection(maker, puzzles, path) if maker and not recorded else recorded
    selection = selection_for(usual, split, scheme, path)
    if not known:
        if not (puzzles[0].source == "smart101" and puzzles[0].root in SMART_ROOTS):  # Its splits never changed.
            selection = migrations.selection_that_fits(
                selection, puzzles, path, lambda own: locate(own, first.predictions)
            )
        scored = selection.choose(puzzles, path)
        selection = selection.named(scored, puzzles)
    elif selection != recorded and (recorded or split or scheme):
        limits.append(_ids(selection.choose(puzzles, path)))
    if subset:
        limits += [_ids(puzzle for puzzle, _ in _find(scored, each.predictions) if puzzle) for each in sets]
    scored = [puzzle for puzzle in scored if all(puzzle.id in ids for ids in limits)]
    if not scored:
        raise InputError(f"none of the answers is to a puzzle of this split ({selection.describe()}) in {path}")
    scope = scope_of(scored, puzzles, path, selection.but(split=selection.split or "test"), _cache_dir(first))
    for each in sets:
        _interpret(each, scope, bool(limits), rule)
    return scope, sets


def read_data(data: Data) -> tuple[list[Puzzle], str | Path]:
    """The puzzles, and their path, which is empty for objects."""
    if isinstance(data, str | PathLike):
        return read_puzzles(data), data
    puzzles = list(data) if isinstance(data, Iterable) else []
    if not puzzles or not all(isinstance(puzzle, Puzzle) for puzzle in puzzles):
        raise InputError("the data must be a path, or one or more Puzzle objects")
    if len(_ids(puzzles)) < len(puzzles):
        raise InputError("the puzzles' ids must differ")
    return list(map(_plain, puzzles)), ""


def runs_selection(run: Run, puzzles: list[Puzzle], path: str | Path) -> Selection | None:
    """How the run splits these puzzles, if they are its own data, wherever that now lies. No root is cut short."""
    settings = run.settings()
    own = Selection.of(settings.data, settings.seed, "train" if settings.data.scheme == "all" else "test")
    is_own = bool(path) and settings.data.path == str(user_path(path).resolve())
    if not is_own and run.is_begun:
        with suppress(InputError):  # Other data may have no such split.
            chosen = own.choose(puzzles, path)
            is_own = run.is_test(chosen) or run.is_test(_with_options(chosen)) or run.is_test(chosen, "training")
    return own.but(split=None, per_root=None) if is_own else None


def selection_for(recorded: Selection | None, split: str | None, scheme: Scheme | None, path: str | Path) -> Selection:
    """What the flags choose, where the record fills in what they leave open. Puzzles given as objects all count."""
    selection = recorded or Selection()
    if scheme and scheme != selection.scheme:
        selection = Selection(split=selection.split, scheme=scheme)
    if split:
        return selection.but(split=split.lower())
    return selection if path or selection.split else selection.but(split="all")


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    """For Python callers, whom the command line does not check."""
    if value not in choices:
        raise InputError(f"{name}={value!r}: choose from {', '.join(choices)}")


def note_data(file: Path, data: str | Path | None, run: Run) -> None:
    """Notes beside a file of predictions where their data was, as the default of `--data`. No score depends on it."""
    place = user_path(data).resolve() if data else None
    if place is None or (file == run.predictions and str(place) == run.settings().data.path):
        _data_note(file).unlink(missing_ok=True)
    else:
        write_atomically(_data_note(file), bytes(place))


def _plain(puzzle: Puzzle) -> Puzzle:
    """A puzzle that was made in Python, as a reader would have made it. A picture in memory has no file to check."""
    if puzzle.answer is not None and puzzle.answer not in range(len(puzzle.options)):
        raise InputError(f"puzzle {puzzle.id}: its answer {puzzle.answer!r} is not an index from 0 into its options")
    picture = user_path(puzzle.picture) if isinstance(puzzle.picture, str | PathLike) else None
    options = tuple(map(str, puzzle.options))
    answer_text = puzzle.answer_text if puzzle.answer is None else options[puzzle.answer]
    return replace(puzzle, picture=picture, options=options, answer_text=answer_text)


def _fit_to_import(answers: AnswerSet, puzzles: Sequence[Puzzle], folder: Path) -> None:
    """Others' answers go by the source's ids, and may be to rows that the import did not keep."""
    column = answers.id_column
    if column != "id" and column in passed_over_ids(folder):
        raise InputError(f"{folder}: its ids are row numbers, not its {column!r}; import it with --field id={column}")
    kept_ids = _ids(puzzles)
    names = [plain_id(each.id) for each in answers.predictions if each.id not in kept_ids]
    reasons = left_out_ids(folder) if names else {}
    dropped = [name for name in names if name in reasons and name not in kept_ids]
    if 0 < len(dropped) < len(answers.predictions):
        examples = some([f"id {name!r} ({reasons[name]})" for name in dropped])
        log.warning(
            f"{answers.name}: the import left out {len(dropped)} of its rows, which are not scored: {examples}."
        )
        left_out = set(dropped)
        answers.predictions = [each for each in answers.predictions if plain_id(each.id) not in left_out]


def _cache_dir(answers: AnswerSet) -> str:
    saved = answers.run.saved_settings() if answers.run else {}
    return str(saved.get("cache", {}).get("dir", CacheSettings.dir))


def _with_options(puzzles: Sequence[Puzzle]) -> list[Puzzle]:
    return [puzzle for puzzle in puzzles if puzzle.options]


def _data_note(file: Path) -> Path:
    return file.with_name(f".{file.name}.data")


def _open_all(answers: Contenders, fields: Fields) -> list[AnswerSet]:
    """A field that names no file is for those that have its columns."""
    if isinstance(answers, Mapping):
        named = list(answers.items())
    else:
        named = [
            (str(each) if isinstance(each, str | PathLike) else f"predictions {number}", each)
            for number, each in enumerate(answers, 1)
        ]
    files = [name for name, each in named if not isinstance(each, str | PathLike) or not user_path(each).is_dir()]
    typed = _fields_by_file(fields, files)
    shared = parse_fields(typed[Path()], FIELDS)
    sets = []
    lacking = []
    for name, each in named:
        own = parse_fields(typed[Path(name)], FIELDS)
        # Its own kind of answer replaces the others' kind.
        inherited = {ours: theirs for ours, theirs in shared.items() if not (ours in KINDS and own.keys() & KINDS)}
        try:
            sets.append(_open(name, each, inherited | own))
        except MissingColumnError as error:
            lacking.append(error)
            if own:
                raise
            if len(lacking) == len(files):
                raise lacking[0] from None
            try:
                sets.append(_open(name, each, {}))
            except InputError:
                raise error from None
    return sets


def _fields_by_file(fields: Fields, files: Sequence[str]) -> dict[Path, list[str]]:
    """Each `OURS=THEIRS` under the file that it names, or else under the empty path."""
    if isinstance(fields, Mapping):
        fields = map("=".join, fields.items())
    typed = defaultdict(list)
    for text in [fields] if isinstance(fields, str) else fields:
        match = OWN_FIELD.fullmatch(text)
        name, field = match.groups("") if match else ("", text)
        if name and Path(name) not in map(Path, files):
            raise InputError(f"--field {text}: {name} is none of the files of answers ({', '.join(files) or 'none'})")
        typed[Path(name)].append(field)
    return typed


def _open(name: str, answers: AnswerSource, fields: Mapping[str, str]) -> AnswerSet:
    if not isinstance(answers, str | PathLike):
        predictions = list(answers) if isinstance(answers, Iterable) else []
        if not predictions or not all(isinstance(prediction, Prediction) for prediction in predictions):
            raise InputError("the answers must be a run's folder, a file, or one or more Prediction objects")
        return AnswerSet(name, [replace(each, id=str(each.id)) for each in predictions])
    path = user_path(answers)
    if not path.exists():
        raise InputError(f"{answers}: no such file or folder")
    if not path.is_dir():
        run = Run(path.parent)
        own = run if path in (run.predictions, run.submission) and run.is_begun else None
        return AnswerSet(name, read_answers(path, fields), path, own, id_column=fields.get("id", "id"))
    run = Run(path)
    run.record()  # It refuses a folder that holds no run.
    if not run.predictions.exists():
        raise InputError(f"{path}: it has no test predictions; `smart-solver run` or `predict` writes them")
    predictions = read_answers(run.predictions)
    made_by = predictions[0].made_by
    if made_by and run.has_solver and made_by.get("settings") != answering_hash(run.settings()):
        raise InputError(
            f"{path}: its test answers were given with other settings than it has now. Its `run` command answers "
            f"again, and `score {run.predictions}` takes them as they are."
        )
    return AnswerSet(name, predictions, run.predictions, run, is_folder=True)


def _usual_data(sets: Sequence[AnswerSet]) -> str:
    """Where the data was when the answers were given."""
    absent = []
    for each in sets:
        place = each.run and each.run.saved_settings().get("data", {}).get("path")
        if each.file and each.predictions[0].fingerprint and _data_note(each.file).is_file():
            place = read_text(_data_note(each.file), "surrogateescape")
        if place and user_path(place).exists():
            return str(place)
        if place:
            absent.append(f"{each.name}: its puzzles are not at {place}; name them with --data")
    raise InputError(absent[0] if absent else "these answers need --data PATH, to say where their puzzles are")


def _known_puzzles(
    answers: AnswerSet, puzzles: list[Puzzle], path: str | Path
) -> tuple[list[Puzzle], Selection | None] | None:
    """The puzzles that were asked and how they were chosen, if the answers' record or their run says."""
    if not any(prediction.fingerprint for prediction in answers.predictions):
        return _runs_puzzles(answers, answers.run, puzzles, path) if answers.run else None
    found = _find(puzzles, answers.predictions)
    with _named(answers):
        asked.require_unchanged(found, path, _cache_dir(answers))
        return asked.asked_puzzles(found, puzzles, path), asked.selection_of(answers.predictions)


@contextmanager
def _named(answers: AnswerSet) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{answers.name}: {error.problems[0]}", *error.problems[1:]) from error


def _runs_puzzles(
    answers: AnswerSet, run: Run, puzzles: list[Puzzle], path: str | Path
) -> tuple[list[Puzzle], Selection] | None:
    """For predictions without a record, and a submission: the run's own hashes vouch for its test puzzles."""
    if not (run.is_begun and run.has_solver):
        return None
    settings = run.settings()
    test = []
    selection = Selection.of(settings.data, settings.seed)
    with suppress(InputError):  # Other data may have no such split.
        test = selection.choose(puzzles, path)
    test = test if settings.solver.answers_open else _with_options(test)
    if not answers.is_folder and _ids(test) != _ids(answers.predictions):
        return None  # `predict` or `submit` put answers to other puzzles there.
    if not run.is_test(test):
        raise InputError(f"{run.folder}: its test puzzles are not these; they have changed since it was run")
    faults: Faults = {}
    keys = index_pictures(test if settings.data.opens_pictures else [], settings.cache.dir, faults)
    if faults:
        asked.warn_of_absent_pictures(len(faults), path)
    elif not split_hashes("test", test, keys).items() <= run.record()["data"].items():
        raise InputError(f"{run.folder}: its test pictures are not those in {path}; they have changed since it was run")
    return test, selection


def _interpret(answers: AnswerSet, scope: Scope, is_narrowed: bool, rule: Rule) -> None:
    """Reads its raw replies. If the scope was narrowed, it loses its answers to the data's other puzzles."""
    found = _find(scope.puzzles, answers.predictions)
    if is_narrowed:
        elsewhere = locate(scope.everything, answers.predictions)
        found = [both for both, position in zip(found, elsewhere, strict=True) if both[0] or position is None]
    if not all(puzzle for puzzle, _ in found):
        with _named(answers):  # Here, where it is known which of several files is at fault.
            pair(scope.puzzles, [prediction for _, prediction in found])
    absent = len(scope.puzzles) - len(found)
    if absent > 0:
        log.warning("%s has no line for %d of these puzzles; --subset leaves those out.", answers.name, absent)
    answers.predictions = interpret(found, rule)


def _find(puzzles: Sequence[Puzzle], predictions: Sequence[Prediction]) -> list[tuple[Puzzle | None, Prediction]]:
    positions = locate(puzzles, predictions)
    return [(None if at is None else puzzles[at], each) for at, each in zip(positions, predictions, strict=True)]


def _ids(items: Iterable[Puzzle | Prediction]) -> frozenset[str]:
    return frozenset(each.id for each in items)
