"""What a data set's converter is given, and what it gives back."""

import base64
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from smart_solver.data.cells import as_text
from smart_solver.data.folder import Line
from smart_solver.data.tables import plain_id
from smart_solver.puzzle import LETTERS
from smart_solver.runtime.files import is_file

Picture = Path | bytes | Image.Image | None
"""None is a picture that the item should have, and lacks."""
Verdict = Literal["not multiple choice", "no answer", "circular copy", "faulty"]

PLACEHOLDER = re.compile(r"<image[ _]?(\d*)>")
QUESTION_IN_PICTURE = "Answer the question in the picture."
ID_COLUMNS = ("id", "index", "idx", "pid", "qid", "uid", "uuid", "question_id", "problem_id", "sample_id", "item_id")
LONGEST_PATH = 1024
PICTURE_FOLDERS = ("", "img", "images", "pictures")
PICTURE_SUFFIXES = ("", ".png", ".jpg", ".jpeg")


class LeftOutError(Exception):
    def __init__(self, verdict: Verdict, reason: str = "") -> None:
        super().__init__(reason)
        self.verdict = verdict


@dataclass(frozen=True)
class Row:
    """One record, by lower-case column name. Its pictures' paths start from `folder`, and never leave it.

    `part` names its file, or the hub's configuration. `name` is its id, where that is not simply one of ID_COLUMNS,
    and `group` its kind of puzzle.
    """

    place: str
    fields: Mapping[str, Any]
    split: str
    folder: Path | None = None
    config: str = ""
    number: int = 0
    part: str = ""
    name: str = ""
    group: str = ""

    @property
    def id(self) -> str:
        """The source's own. Empty if it has none."""
        return self.name or next((plain_id(self.text(key)) for key in ID_COLUMNS if key in self.fields), "")

    def text(self, name: str) -> str:
        """Empty for a field that is absent."""
        return as_text(self.fields.get(name))

    def with_field(self, name: str, value: Any) -> "Row":
        return replace(self, fields={**self.fields, name: value})

    def picture(self, cell: Any) -> Picture:
        """From bytes, base64, the hub's `{bytes, path}`, or a path, which may leave out `images/` or `.png`."""
        if isinstance(cell, bytes):
            return cell
        if isinstance(cell, Mapping):
            return cell.get("bytes") or self._find(as_text(cell.get("path")))
        name = as_text(cell)
        if is_inline_picture(name):
            return base64.b64decode(name.rpartition(",")[2])
        if "://" in name:
            raise ValueError(f"its picture {name!r} is an address, and none is fetched; download it, and give its path")
        return self._find(name.replace("\\", "/"))

    def _find(self, name: str) -> Path | None:
        if not name or self.folder is None:
            return None
        folder = self.folder.resolve()
        named = (folder / name).resolve()
        places = (Path(folder, sub, name + suffix) for suffix in PICTURE_SUFFIXES for sub in PICTURE_FOLDERS)
        found = next(filter(is_file, places), named).resolve()
        if not (named.is_relative_to(folder) and found.is_relative_to(folder)):
            raise ValueError(f"the picture {name!r} is outside the data folder {self.folder}; see --picture-folder")
        return found


class Item(Line, kw_only=True):
    """A line whose picture is yet to be made, of `pictures` and `option_pictures` by the label to draw beside each.

    A `matrix` is a 3 × 3 with a gap.
    """

    split: str = ""
    options: Sequence[str] = ()
    pictures: dict[str, Picture] = {}  # noqa: RUF012, as a Struct copies it
    option_pictures: dict[str, Picture] = {}  # noqa: RUF012
    matrix: bool = False

    def __post_init__(self) -> None:
        if not self.id:
            raise ValueError("its id is empty")
        self.question = self.question.strip()
        self.rationale = self.rationale.strip()
        self.options = [str(option).strip() for option in self.options]
        self.tags = list(dict.fromkeys(filter(None, self.tags)))
        self.text_only = not (self.pictures or self.option_pictures)
        first, *others = list(self.pictures.values()) or [None]
        if isinstance(first, Path) and not others:
            self.picture_name = first.name
        super().__post_init__()


@dataclass(frozen=True)
class DataSet:
    convert: Callable[[Row], Item]
    """Raises LeftOutError, or ValueError if the row is faulty."""
    read: Callable[[Path], Iterator[Row]]
    """The authors' own form, from a file or a folder."""
    licence: str
    hub: str | None = None
    passed_over: Sequence[str] = ()
    """The hub's configurations and splits that only repeat others."""
    prepare: Callable[[Iterator[Row]], Iterator[Row]] = iter
    """What must see the rows in order, before threads convert them."""


def is_inline_picture(text: str) -> bool:
    """Whether it is a picture in base64, and no path."""
    return text.startswith(("data:", "iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")) or len(text) > LONGEST_PATH


def worded(text: str, pictures: int) -> str:
    """With words in place of its `<image N>` marks. Those without a number count in order."""
    if pictures <= 1:  # A mark that stands in a sentence becomes words; one that stands alone goes.
        text = re.sub(rf"(?:^|(?<=[.?!:)\n]))\s*(?:{PLACEHOLDER.pattern}\s*)+(?=[A-Z\n]|$)", "\n", text)
        return PLACEHOLDER.sub("the picture", text).strip()
    numbers = count(1)
    return PLACEHOLDER.sub(lambda mark: f" picture {mark[1] or next(numbers)} ", text).replace("  ", " ")


def worded_question(text: str, pictures: int) -> str:
    """The same, for a question, which may be nothing but its picture."""
    is_only_marks = PLACEHOLDER.search(text) and not PLACEHOLDER.sub("", text).strip()
    return QUESTION_IN_PICTURE if is_only_marks else worded(text, pictures)


def split_marked(text: str, mark: str) -> tuple[str, list[str]] | None:
    """The stem and its options, where `mark` is a pattern with `{}` for a letter. The letters must run from A."""
    starts = list(re.finditer(mark.format("A"), text))
    if not starts:
        return None
    stem = text[: starts[-1].start()]
    rest = text[starts[-1].end() :]
    options = []
    for letter in LETTERS[1:]:
        found = re.search(mark.format(letter), rest)
        if not found:
            break
        options.append(rest[: found.start()])
        rest = rest[found.end() :]
    return re.sub(r"\s*(Choices?|Options):\s*$", "", stem), [option.strip() for option in (*options, rest)]
