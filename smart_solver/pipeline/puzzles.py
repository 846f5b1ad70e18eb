"""The stages that only read or write puzzles."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from smart_solver.config import CacheSettings, DataSettings, Scheme
from smart_solver.data import sources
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
    return sources.select_split(sources.read_puzzles(path), path, split or "all", _settings(scheme))


def check(path: str | Path, scheme: Scheme = "puzzle", pictures: bool = True) -> tuple[list[Puzzle], Splits]:
    """Reads the data, and raises an InputError that names every problem."""
    puzzles = read_puzzles(path)
    if pictures:
        require_sound_pictures(puzzles)
    return puzzles, split(puzzles, _settings(scheme))


def check_options(puzzles: Sequence[Puzzle], cache_dir: str | Path = CacheSettings.dir) -> OptionLeak | None:
    """What a guess from the options alone gets, if that is well above chance overall or in some roots."""
    return find_option_leak(puzzles, cache_dir)


def leaks(path: str | Path, against: str | Path, scheme: Scheme = "puzzle") -> list["Leak"]:
    """The puzzles under `path` that are near-duplicates of the validation or test puzzles under `against`."""
    from smart_solver.data.leaks import find_leaks

    candidates = read_puzzles(path)
    _, val, test = split(read_puzzles(against), _settings(scheme))
    if not val + test:
        raise InputError(f"{against}: the {scheme} scheme leaves no validation or test puzzles; see --scheme")
    return find_leaks(candidates, val + test)


def practice(out: str | Path, instances: int, seed: int) -> None:
    """Draws this many puzzles of each skill into a new folder."""
    out = user_path(out)
    require_new_folder(out)
    write_practice(out, instances, seed)


def _settings(scheme: Scheme) -> DataSettings:
    if scheme not in get_args(Scheme):
        raise InputError(f"the scheme {scheme!r} is none of {', '.join(get_args(Scheme))}")
    return DataSettings(scheme=scheme)
