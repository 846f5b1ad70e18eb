"""A puzzle folder: `puzzles.jsonl`, its pictures, and `import.json`, which says where they came from."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from smart_solver.data.converter import MAX_WEIGHT, check_text
from smart_solver.data.records import PictureFolder
from smart_solver.data.tables import numbered_lines, parse_json, read_records
from smart_solver.errors import InputError
from smart_solver.puzzle import Puzzle, Skill
from smart_solver.runtime.files import atomic_folder, read_text, write_atomically

FORMAT = 1
PUZZLES, ABOUT, LEFT_OUT, PICTURES = "puzzles.jsonl", "import.json", "left-out.jsonl", "pictures"


class Line(msgspec.Struct, kw_only=True):
    """One line of `puzzles.jsonl`. Its keys are a Puzzle's fields."""

    id: Annotated[str, msgspec.Meta(min_length=1)]
    split: Annotated[str, msgspec.Meta(min_length=1)]
    question: str
    options: Sequence[str]
    answer: int | None = None
    tags: Sequence[str] = ()
    text_only: bool | None = None
    answer_text: str | None = None
    group: str | None = None
    context: str = ""
    rationale: str = ""
    picture: str | None = None
    picture_name: str = ""
    group_is_root: bool = False
    skill: Skill | None = None
    weight: Annotated[float, msgspec.Meta(ge=0, le=MAX_WEIGHT)] = 1.0

    def __post_init__(self) -> None:
        """Raises ValueError unless it makes a puzzle."""
        self.options = tuple(self.options)
        self.tags = tuple(self.tags)
        check_text(self.question, self.options, may_be_open=True)
        if self.answer is not None:
            if not 0 <= self.answer < len(self.options):
                raise ValueError(
                    f"the answer {self.answer} is not an index from 0 into its {len(self.options)} options"
                )
            self.answer_text = self.options[self.answer]
        if self.group is None:
            self.group = self.id


RARE = {"picture_name": "", "group_is_root": False, "skill": None, "weight": 1.0}
"""Written only where they differ from this."""


def is_puzzle_folder(path: Path) -> bool:
    """Whether `path` is laid out as `import` writes it."""
    return (path / PUZZLES).is_file()


def to_line(puzzle: Puzzle | Line, **changes: Any) -> str:
    """Its line of `puzzles.jsonl`, with these fields replaced, and the picture by its bare name."""
    entry = {name: getattr(puzzle, name) for name in Line.__struct_fields__} | changes
    entry = {name: value for name, value in entry.items() if name not in RARE or value != RARE[name]}
    return json.dumps(entry, default=os.path.basename) + "\n"


def write_folder(folder: Path, source: str, puzzles: Sequence[Puzzle]) -> None:
    """With copies of their pictures. Each keeps its id, after its number."""
    with atomic_folder(folder) as temporary:
        (temporary / PICTURES).mkdir()
        lines = []
        for number, puzzle in enumerate(puzzles):
            name = None
            if puzzle.picture:
                name = f"{number}{puzzle.picture.suffix}"
                shutil.copyfile(puzzle.picture, temporary / PICTURES / name)
            lines.append(to_line(puzzle, id=f"{number}: {puzzle.id}", picture=name, split="train"))
        write_atomically(temporary / PUZZLES, "".join(lines))
        write_atomically(temporary / ABOUT, json.dumps({"format": FORMAT, "source": source}))


def read_folder(folder: Path) -> list[Puzzle]:
    """Its puzzles in order, or an InputError that names every faulty line."""
    source = _source(folder / ABOUT)
    pictures = PictureFolder(folder, PICTURES)
    puzzles: dict[str, Puzzle] = {}
    problems = []
    for place, line in numbered_lines(folder / PUZZLES, whole=True):
        try:
            puzzle = _to_puzzle(parse_json(line), source, pictures)
            if puzzle.id in puzzles:
                raise ValueError(f"the id {puzzle.id!r} is repeated")
            puzzles[puzzle.id] = puzzle
        except (ValueError, msgspec.ValidationError) as error:
            problems.append(f"{place}: {error}")
    if problems or not puzzles:
        raise InputError(*problems or [f"{folder / PUZZLES}: there are no puzzles in it"])
    return list(puzzles.values())


def left_out_ids(folder: Path) -> dict[str, str]:
    """The source's ids of the rows that the import left out, with why."""
    records = read_records(folder / LEFT_OUT) if (folder / LEFT_OUT).is_file() else ()
    return {str(row["id"]): str(row.get("reason") or row.get("verdict")) for _, row, _ in records if row.get("id")}


def passed_over_ids(folder: Path) -> list[str]:
    """If the import numbered the rows itself: its unused columns, any of which may hold the source's own ids."""
    return list(parse_json(read_text(folder / ABOUT)).get("numbered_beside", ()))


def _source(path: Path) -> str:
    try:
        about = parse_json(read_text(path))
        version = about["format"]
        source = str(about["source"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f'{path}: expected {{"format": {FORMAT}, "source": "NAME"}}') from error
    if version != FORMAT:
        raise InputError(f"{path}: format {version} needs a later smart-solver")
    return source


def _to_puzzle(entry: Any, source: str, pictures: PictureFolder) -> Puzzle:
    if isinstance(entry, dict):
        entry = {name: value for name, value in entry.items() if value is not None}
        if unknown := entry.keys() - Line.__struct_fields__:
            raise ValueError(f"the key {min(unknown)!r} is none of {', '.join(Line.__struct_fields__)}")
    fields = msgspec.structs.asdict(msgspec.convert(entry, Line))
    fields["picture"] = pictures.locate(fields["picture"]) if fields["picture"] else None
    if fields["text_only"] is None:
        fields["text_only"] = not fields["picture"]
    return Puzzle(source=source, **fields)
