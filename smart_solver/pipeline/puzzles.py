"""The stages that only read or write puzzles."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from smart_solver.config import CacheSettings, DataSettings, Scheme
from smart_solver.data import sources
from smart_solver.data.importers import importer
from smart_solver.data.keys import AnswerForm
from smart_solver.data.practice.folder import write_practice
from smart_solver.data.splits import Splits, split
from smart_solver.errors import InputError
from smart_solver.evaluation.option_leak import OptionLeak, find_option_leak
from smart_solver.puzzle import Puzzle
from smart_solver.runtime.files import require_new_folder, user_path
from smart_solver.runtime.picture_index import require_sound_pictures

if TYPE_CHECKING:
    from smart_solver.data.leaks import Leak


def read_puzzles(path: str | Path, split: str | None = None, scheme: Scheme = "puzzle") -> list[Puzzle]:
    """Every puzzle under `path`, or those of one split: `train`, `val`, `test`, or an imported set's own."""
    if not isinstance(split, str | None):
        raise InputError(f"split={split!r}: expected a name, such as 'test'")
    return sources.read_split(path, split or "all", _settings(scheme))


def check(path: str | Path, scheme: Scheme = "puzzle", pictures: bool = True) -> tuple[list[Puzzle], Splits]:
    """Reads the data, and raises an InputError that names every problem."""
    puzzles = read_puzzles(path)
    if pictures:
        require_sound_pictures(puzzles)
    return puzzles, split(puzzles, _settings(scheme))


def check_options(puzzles: Sequence[Puzzle], cache_dir: str | Path = CacheSettings.dir) -> OptionLeak | None:
    """What a guess from the options alone gets, if that is well above chance overall or in some roots."""
    return find_option_leak(puzzles, cache_dir)


def import_set(
    name: str,
    source: str | Path | None,
    out: str | Path,
    pictures: bool = True,
    *,
    fields: Sequence[str] | Mapping[str, str] = (),
    answer_form: AnswerForm | None = None,
    picture_folder: str | Path | None = None,
    open_questions: bool = True,
) -> importer.Account:
    """Turns a known data set, or any `table`, into a new puzzle folder. With no `source`, it comes from the hub.

    `fields` names a table's columns, as `{"question": "prompt"}` or `["question=prompt"]`.
    """
    choices = importer.Choices(
        pictures=pictures,
        open_questions=open_questions,
        picture_folder=user_path(picture_folder) if picture_folder else None,
        fields=fields,
        answer_form=answer_form,
    )
    return importer.import_set(name, str(source) if source else None, user_path(out), choices)


def leaks(path: str | Path, against: str | Path, scheme: Scheme = "puzzle") -> list["Leak"]:
    """The puzzles under `path` that are near-duplicates of the validation or test puzzles under `against`."""
    from smart_solver.data.leaks import find_leaks

    candidates, held = read_puzzles(path), split(read_puzzles(against), _settings(scheme))
    if not held.val + held.test:
        raise InputError(f"{against}: the {scheme} scheme leaves no validation or test puzzles; see --scheme")
    return find_leaks(candidates, held.val + held.test)


def practice(out: str | Path, instances: int, seed: int) -> None:
    """Draws this many puzzles of each skill into a new folder."""
    require_new_folder(out := user_path(out))
    write_practice(out, instances, seed)


def _settings(scheme: Scheme) -> DataSettings:
    if scheme not in get_args(Scheme):
        raise InputError(f"the scheme {scheme!r} is none of {', '.join(get_args(Scheme))}")
    return DataSettings(scheme=scheme)
