"""The SMART-101 release: a folder per root puzzle, and one file of skills."""

import csv
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

from smart_solver.data.converter import check_text, parse_skill
from smart_solver.data.records import PictureFolder, Root, read_puzzle_csv
from smart_solver.data.tables import plain_id, read_records
from smart_solver.errors import InputError
from smart_solver.puzzle import LETTERS, Puzzle, Skill
from smart_solver.runtime.files import text_lines

DATA_FOLDER = "SMART101-Data"
SKILLS_FILE = "puzzle_type_info.csv"
TEXT_ONLY_ROOTS = frozenset({9, 30, 38, 47, 89, 91})
FIVE = LETTERS[:5]
HEADER = ["id", "Question", "image", *FIVE, "Answer"]


def find_roots(path: Path) -> list[Path]:
    """The root folders in order, from any of the release's top levels; none if `path` is something else."""
    for folder in (path / "SMART101-release-v1" / DATA_FOLDER, path / DATA_FOLDER, path):
        if roots := list(filter(_is_root, folder.glob("*"))):
            return sorted(roots, key=lambda root: int(root.name))
    return []


def is_root_file(path: Path) -> bool:
    """Whether this is one root's CSV, in its numbered folder."""
    return bool(re.fullmatch(r"puzzle_\d+\.csv", path.name)) and _is_root(path.absolute().parent)


def read_root_file(path: Path, problems: list[str]) -> list[Puzzle]:
    """One root's instances."""
    folder = path.absolute().parent
    return read_puzzle_csv(path, problems, _root(folder, _read_skills(folder.parent)))


def read_release(roots: list[Path], problems: list[str]) -> list[Puzzle]:
    """The instances of these root folders. A root that cannot be read at all is an InputError."""
    skills = _read_skills(roots[0].parent)
    puzzles = []
    is_broken = False
    for folder in roots:
        try:
            path = _csv_of(folder)
            root = _root(folder, skills)
            puzzles += _read_as_shipped(path, root) or read_puzzle_csv(path, problems, root)
        except InputError as error:
            problems += error.problems
            is_broken = True
    if is_broken:
        raise InputError(*problems)
    return puzzles


def _read_as_shipped(path: Path, root: Root) -> list[Puzzle] | None:
    """What `read_puzzle_csv` gives for a faultless file in the release's own columns, and None for any other.

    It checks whole columns, which for 202,000 rows takes a third of the time.
    """
    with suppress(csv.Error, InputError, ValueError):
        header, *rows = csv.reader(text_lines(path), skipinitialspace=True, strict=True)
        if header not in (HEADER, [*HEADER, "Note"]):
            return None
        columns = islice(zip(*filter(None, rows), strict=False), len(HEADER))
        ids, questions, images, a, b, c, d, e, keys = (list(map(str.strip, column)) for column in columns)
        check_text(max(questions, key=len), [max(column, key=len) for column in (a, b, c, d, e)])
        all_options = [options if any(options) else FIVE for options in zip(a, b, c, d, e, strict=True)]
        if not all(ids + questions + images) or len(set(ids)) < len(ids):
            return None
        if any(options.count("") > 1 for options in all_options):
            return None
        pictures = map(PictureFolder(path.parent, "img").locate, images)
        answers = map(FIVE.index, keys)
        instances = zip(ids, questions, all_options, pictures, answers, strict=True)
        return [
            Puzzle(
                source="smart101",
                id=f"{root.name}/{name}",
                group=root.name,
                question=question,
                options=options,
                picture=picture,
                text_only=root.text_only,
                answer=answer,
                answer_text=options[answer],
                skill=root.skill,
            )
            for name, question, options, picture, answer in instances
        ]
    return None


def _is_root(folder: Path) -> bool:
    return bool(re.fullmatch(r"[1-9][0-9]*", folder.name)) and folder.is_dir()


def _root(folder: Path, skills: dict[int, Skill] | None) -> Root:
    number = int(folder.name)
    if skills is not None and number not in skills:
        raise InputError(f"{folder}: {SKILLS_FILE} gives no skill for root {number}")
    return Root(folder.name, skills[number] if skills else None, number in TEXT_ONLY_ROOTS)


def _csv_of(folder: Path) -> Path:
    """Found by pattern, because root 62's file is called puzzle_63.csv."""
    files = sorted(folder.glob("puzzle_*.csv"))
    if len(files) != 1:
        found = ", ".join(file.name for file in files) or "none"
        raise InputError(f"{folder}: expected one file called puzzle_N.csv, found {found}")
    return files[0]


def _read_skills(data_folder: Path) -> dict[int, Skill] | None:
    places = (data_folder / SKILLS_FILE, data_folder.resolve().parent / SKILLS_FILE)
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        return None
    skills: dict[int, Skill] = {}
    for place, record, _ in read_records(path, required=("puzzle_id", "type")):
        number = plain_id(record.get("puzzle_id", ""))
        try:
            if not number.isdecimal() or int(number) in skills:
                raise ValueError(f"the puzzle_id {number!r} is repeated, or not a whole number")
            skills[int(number)] = parse_skill(record.get("type", ""))
        except ValueError as error:
            raise InputError(f"{place}: {error}") from error
    return skills
