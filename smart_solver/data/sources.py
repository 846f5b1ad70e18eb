"""Any supported path to puzzles."""

import gc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from smart_solver.config import DataSettings
from smart_solver.data import smart101
from smart_solver.data.challenge import read_challenge
from smart_solver.data.converter import is_unicode
from smart_solver.data.folder import is_puzzle_folder, read_folder
from smart_solver.data.records import read_puzzle_csv
from smart_solver.data.sheets import SHEET_SUFFIXES, TABLE_SUFFIXES
from smart_solver.data.splits import Splits, split
from smart_solver.errors import InputError
from smart_solver.puzzle import IN_PICTURE, Puzzle
from smart_solver.runtime.files import user_path

EXPECTED = "a SMART-101 folder, a challenge JSON file, a CSV or xlsx file, an imported folder, or a folder of photos"
PHOTO_NAME = re.compile(r".*\.(?:png|jpe?g|jfif|webp|bmp|gif|tiff?|avif|hei[cf])", re.IGNORECASE | re.DOTALL)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Puzzles form no cycles, and searching the growing heap for some takes a fifth of the reading time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def read_puzzles(path: str | Path) -> list[Puzzle]:
    """Every puzzle under `path`, in file order, or an InputError that names every problem. No picture is opened."""
    problems: list[str] = []
    puzzles = _read(user_path(path), problems, forgiving=False)
    if problems:
        raise InputError(*problems)
    return puzzles


def read_to_submit(path: str | Path) -> tuple[list[Puzzle], list[str]]:
    """A puzzle for every record, in order, whatever is wrong with it; and a message for each that was repaired.

    Ids may repeat and a question may be empty. Of a folder that has splits, these are the test puzzles.
    """
    problems: list[str] = []
    puzzles = _read(user_path(path), problems, forgiving=True)
    return select_split(puzzles, path, None, DataSettings()), problems


@collector_paused()
def _read(path: Path, problems: list[str], forgiving: bool) -> list[Puzzle]:
    if not os.path.exists(path):  # noqa: PTH110, as Path.exists raises for a name that is too long
        raise InputError(f"{path}: no such file or folder")
    if path.is_dir():
        if is_puzzle_folder(path):
            return read_folder(path)
        roots = smart101.find_roots(path)
        if not any(file for root in roots for file in root.glob("puzzle_*.csv")):
            files = list(path.glob("VLAR-*.json"))
            if len(files) == 1:
                return read_challenge(files[0], problems, forgiving)
            if photos := _read_photos(path, problems):
                return photos
        if roots:
            return smart101.read_release(roots, problems)
        raise InputError(f"{path}: holds neither SMART-101's numbered folders nor one VLAR-*.json; give {EXPECTED}")
    if path.suffix.lower() == ".json":
        return read_challenge(path, problems, forgiving)
    if path.suffix.lower() not in SHEET_SUFFIXES:
        raise InputError(f"{path}: expected {EXPECTED}; `smart-solver import table` reads JSON lines and Parquet")
    if smart101.is_root_file(path):
        return smart101.read_root_file(path, problems)
    return read_puzzle_csv(path, problems, forgiving=forgiving)


def _read_photos(folder: Path, problems: list[str]) -> list[Puzzle]:
    """A puzzle for each picture that lies directly in the folder, with its question in the picture and no key."""
    files = sorted(path for path in folder.resolve().glob("[!.]*") if path.is_file())
    photos = [path for path in files if PHOTO_NAME.fullmatch(path.name)]
    tables = [path for path in files if path.suffix.lower() in TABLE_SUFFIXES or path.match("VLAR-*.json")]
    if photos and tables:  # Its questions would be passed over, and the model asked without them.
        raise InputError(f"{folder}: holds both pictures and {tables[0].name}; name that file, or move it away")
    problems += [f"{str(path)!a}: rename it in UTF-8" for path in photos if not is_unicode(path.name)]
    return [
        Puzzle(source="photos", id=path.name, group=path.name, question=IN_PICTURE, options=(), picture=path)
        for path in photos
    ]


def select_split(
    puzzles: list[Puzzle], path: str | Path, name: str | None, data: DataSettings, seed: int = 0
) -> list[Puzzle]:
    """`train`, `val`, `test`, `all`, or an imported set's own name for a split.

    With no name: a folder's test split, and all of a single file or of an imported set that has none.
    """
    name = name and name.lower()
    if name == "all" or (name is None and data.scheme in ("puzzle", "all") and user_path(path).is_file()):
        return puzzles
    if name and name not in Splits._fields:
        if chosen := [puzzle for puzzle in puzzles if puzzle.split.lower() == name]:
            return chosen
        names = dict.fromkeys([*Splits._fields, "all", *(puzzle.split for puzzle in puzzles if puzzle.split)])
        raise InputError(f"{path}: no split is called {name!r}; choose from {', '.join(names)}")
    if chosen := getattr(split(puzzles, data, seed), name or "test"):
        return list(chosen)
    if puzzles[0].split and not name:
        return puzzles
    raise InputError(f"{path}: the {data.scheme} scheme leaves no {name or 'test'} puzzles; see --scheme and --split")
