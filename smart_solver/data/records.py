"""Puzzles from records in SMART-101's columns: a CSV or xlsx file's rows, or the challenge's items."""

import difflib
import logging
import os
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from smart_solver.data import columns
from smart_solver.data.cells import Options
from smart_solver.data.columns import OPTION_COLUMNS
from smart_solver.data.converter import convert, is_unicode, parsed
from smart_solver.data.tables import Record, is_blank_beyond, sheet_records
from smart_solver.errors import InputError
from smart_solver.puzzle import Puzzle, Skill, likely_labels

log = logging.getLogger(__name__)

REQUIRED_COLUMNS = ("id", "question", "a", "b")
OPTIONAL_COLUMNS = ("image", "answer", "skill", "weight", "modality", "rationale")


class Root(NamedTuple):
    """What the instances of a root puzzle have in common."""

    name: str
    skill: Skill | None
    text_only: bool


class PictureFolder:
    """Finds pictures in `subfolder` of a data file's folder, or else in the folder itself, and never outside it."""

    def __init__(self, folder: Path, subfolder: str) -> None:
        self._folder = folder.resolve()
        self._usual = self._folder / subfolder
        self._beside = {path.name for path in self._folder.iterdir()}
        self._usual_is_absent = not os.path.lexists(self._usual)
        self._plain_files = set()  # One listing spares a link check on each of thousands of pictures.
        if self._usual.is_dir() and not self._usual.is_symlink():
            self._plain_files = {each.name for each in os.scandir(self._usual) if each.is_file(follow_symlinks=False)}

    def locate(self, name: str) -> Path:
        """Where the picture should be. Raises ValueError for a name that no file in the folder can have."""
        if name in self._plain_files:
            return self._usual / name
        if "\0" in name or not is_unicode(name):
            raise ValueError(f"the picture {name!r} has a character that no file name holds")
        is_bare = "/" not in name and "\\" not in name and name != ".."
        if is_bare and self._usual_is_absent and name not in self._beside:
            return self._usual / name
        name = name.replace("\\", "/")
        beside = name.removeprefix("./").partition("/")[0] in self._beside or name.startswith("../")
        path = Path(os.path.realpath((self._folder if beside else self._usual) / name))
        if not path.is_relative_to(self._folder):
            raise ValueError(f"the picture {name!r} is outside the data folder {self._folder}")
        return path


def read_puzzle_csv(path: Path, problems: list[str], root: Root | None = None, forgiving: bool = False) -> list[Puzzle]:
    """With `forgiving`, bytes that are not UTF-8 are their row's problem, and not the file's."""
    errors = "surrogateescape" if forgiving else "strict"
    # The release has rows that run past the header, with the named cells in place.
    may_overflow = (lambda *_: True) if root else _only_the_note_overflows
    records = list(sheet_records(path, REQUIRED_COLUMNS, may_overflow, check_quotes=not root, errors=errors))
    if not records:
        raise InputError(f"{path}: there are no puzzles under the header")
    return to_puzzles(path, records, "smart101" if root else "csv", problems, root)


def to_puzzles(
    path: Path, records: Sequence[Record], source: str, problems: list[str], root: Root | None = None
) -> list[Puzzle]:
    """A puzzle for every record, in order. Adds to `problems` a message for each that had to be repaired."""
    pictures = PictureFolder(path.parent, "test-images" if source == "challenge" else "img")
    rows = [record.values for record in records]
    theirs = {"image": "image"} if root else _choose_columns(path, rows, source, problems)
    wanted = [column for column in ("answer", "weight") if any(row.get(column) for row in rows)]
    places: dict[str, str] = {}
    spellings: dict[str, str] = {}
    puzzles = []
    for place, cells, unread in records:
        name = cells.get("id")
        found = {ours: cells.get(column, "") for ours, column in theirs.items()}
        image = found.get("image")
        faults = [] if name else ["the id is empty"]
        content = convert(cells, _options(cells, faults), faults, keeps_last_blank=source != "csv")
        puzzle_id = name or place.rpartition(", ")[2]
        group = columns.first_spelling(found.get("group", ""), spellings)
        if root:
            content["skill"] = content["skill"] or root.skill
            puzzle_id = f"{root.name}/{name}" if name else puzzle_id
            if not image:
                faults.append("the image cell is empty")
        puzzles.append(
            Puzzle(
                source=source,
                id=puzzle_id,
                group=root.name if root else group or puzzle_id,
                group_is_root=bool(group),
                picture=parsed(pictures.locate, image, None, faults),
                text_only=parsed(_is_text_only, cells.get("modality"), root.text_only if root else not image, faults),
                tags=columns.split_tags(found["tags"]) if "tags" in found else (),
                **content,
            )
        )
        if name and places.setdefault(name, place) != place:
            faults.append(f"the id {name!r} is repeated from {places[name]}")
        faults += [f"the {each} is empty, though other puzzles have one" for each in wanted if not cells.get(each)]
        if unread or faults:  # Where the cells are out of place, their faults only follow from that.
            named = f" (id {puzzle_id[:80]!r})" if name else ""
            problems.append(f"{place}: {unread or '; '.join(faults)}{named}")
    return puzzles


def _choose_columns(path: Path, rows: Sequence[Mapping[str, str]], source: str, problems: list[str]) -> dict[str, str]:
    """What this file calls the image, group and tags, of those that it has."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    known = {"id", "question", *OPTIONAL_COLUMNS, *takewhile(names.__contains__, OPTION_COLUMNS)}
    filled = {name: [row[name] for row in rows if row.get(name)] for name in names if name not in known}
    others = [name for name in filled if filled[name]]
    with_pictures = [name for name in others if fmean(map(columns.looks_like_a_picture, filled[name])) >= 0.5]
    theirs = {"image": "image"}
    if with_pictures and not any(row.get("image") for row in rows):
        # Only a name such as `picture` is trusted: `solution` would give the answer away.
        trusted = list(filter(columns.PICTURE_COLUMN.fullmatch, with_pictures))
        if len(trusted) == 1:
            theirs["image"] = trusted[0]
        else:
            fault = f"the column {with_pictures[0]!r} looks like pictures, and would be ignored"
            problems.append(f"{path}: {fault}; call it 'image', or remove it")
    for name in columns.GROUP_COLUMNS:
        if len({row.get(name, "") for row in rows}) > 1:  # A `Type` that is always "multiple choice" groups nothing.
            theirs.setdefault("group", name)
    for name in columns.TAG_COLUMNS:
        if name in others:
            theirs.setdefault("tags", name)
    if source == "csv":
        for name in OPTIONAL_COLUMNS:
            alike = difflib.get_close_matches(name, names, cutoff=0.8) + [other for other in names if name in other]
            if alike and name not in names and not (name == "image" and with_pictures):
                advice = f"call it {name!r}, or something unlike it"
                problems.append(f"{path}: the column {alike[0]!r} would be ignored; {advice}")
        if "split" in others:
            log.warning("%s: its `split` column is not read, so its splits are mixed; `import table` keeps them.", path)
    columns.report_unused(path, [name for name in others if name not in theirs.values()], with_pictures)
    return theirs


def _options(cells: Mapping[str, str], faults: list[str]) -> Options:
    """From A to the last. Further on, a column such as N or X is no option."""
    count = len(list(takewhile(cells.__contains__, OPTION_COLUMNS)))
    nearby = OPTION_COLUMNS[count : 10 if count < 10 else count + 2]
    if strays := [name for name in nearby if name in cells]:
        faults.append("the option columns must run from A with no letter left out")
        count = OPTION_COLUMNS.index(strays[-1]) + 1
    return Options([cells.get(name, "") for name in OPTION_COLUMNS[:count]])


def _only_the_note_overflows(names: list[str], cells: list[str]) -> bool:
    if names[-1] != "note":
        return is_blank_beyond(names, cells)
    # A lone letter out there is probably the answer, pushed along by an unquoted separator.
    labels = likely_labels(sum(len(name) == 1 for name in names))
    return not any(cell.upper() in labels for cell in cells[len(names) - 1 :])


def _is_text_only(modality: str) -> bool:
    code = modality.upper().replace(" ", "")
    if code not in ("L", "V+L"):
        raise ValueError(f"the modality {modality!r} is neither L nor V+L")
    return code == "L"
