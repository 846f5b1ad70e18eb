"""Anyone's benchmark, from a table whose columns `--field` names."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from smart_solver.data import keys, tables
from smart_solver.data.cells import Options, as_list, as_text, parse_options
from smart_solver.data.columns import (
    GROUP_COLUMNS,
    OPTION_COLUMNS,
    PICTURE_COLUMN,
    TAG_COLUMNS,
    first_spelling,
    looks_like_a_picture,
    nested_picture,
    report_unused,
    split_tags,
)
from smart_solver.data.converter import SKILL_NAMES, convert
from smart_solver.data.importers.items import (
    ID_COLUMNS,
    PLACEHOLDER,
    DataSet,
    Item,
    LeftOutError,
    Row,
    split_marked,
    worded_question,
)
from smart_solver.data.importers.rows import (
    NO_SPLIT,
    file_rows,
    find_files,
    part_of,
    read_rows,
    split_of,
    with_shared_pictures,
)
from smart_solver.data.keys import AnswerForm
from smart_solver.data.sheets import TABLE_SUFFIXES
from smart_solver.errors import InputError
from smart_solver.puzzle import LETTERS
from smart_solver.runtime.files import user_path

log = logging.getLogger(__name__)

FIELDS = (
    "id",
    "question",
    "options",
    "answer",
    "image",
    "group",
    "tags",
    "rationale",
    "split",
    "context",
    "skill",
    "weight",
)
USUAL_NAMES = {
    "id": ID_COLUMNS,
    "options": ("options", "choices"),
    "group": GROUP_COLUMNS,
    "tags": TAG_COLUMNS,
}
OPTIONS_COLUMN = re.compile(r"(?:opt|option|choice)s?[ _-]?[a-z0-9]?")
OPTION_MARKS = (r"(?<!\S)\({}\)", r"(?m)^{}[.):]", r"(?<!\S){}[.):] ")
"""How options are listed inside a question."""
LETTERED_KEY = re.compile(r"(?:\([A-Za-z]\)|(?:Option )?[A-Z](?:[.):]|$))")
"""How a key starts that may name an option."""
BEFORE_OPTIONS = re.compile(r"[.?!:)。\uff1f\uff1a\n]\s*$")
PICTURE_ID_COLUMN = re.compile(r"(?:image|img|picture)[ _-]?id")
RELETTERED = (
    "The labels of %d rows skip a letter, as in %s. Their keys are read by label, and their options lettered anew "
    "from A, so letters that another tool's model wrote for them do not fit."
)
LOST_OPTIONS = (
    "there is no options column, but {0!r} looks like one; --field options={0} uses it (or a,b,c for several), "
    "and --field options= makes open questions"
)
SUFFIXES = (".parquet", *TABLE_SUFFIXES, ".json", ".jsonl", ".ndjson")
"""Of a folder, the files of the first of these kinds that it has are read."""
CLEAR_LEAD, ROWS_TO_SURVEY = 50, 1000
"""The survey stops once one form of answer fits this many more rows than another, or this many rows have no options."""


class TableRow:
    """A row by our names for its columns. `fields` are those that `--field` gives."""

    def __init__(self, row: Row, fields: Mapping[str, str]) -> None:
        self._row = row
        self._fields = fields
        lettered = (fields.get(letter, letter) for letter in OPTION_COLUMNS)
        self._lettered = list(takewhile(lambda column: column in row.fields or column in fields.values(), lettered))
        self.columns = {ours: self._find_columns(ours) for ours in FIELDS}

    def _find_columns(self, ours: str) -> list[str]:
        """Those that `--field` names, or else the one that has our name or another usual one."""
        if ours in self._fields:
            return _named(self._row, self._fields[ours])
        if ours == "image":
            return _picture_columns(self._row)
        usual = [name for name in USUAL_NAMES.get(ours, (ours,)) if name in self._row.fields]
        if ours not in ("id", "tags"):  # These two may share a column with another field.
            usual = [name for name in usual if name not in self._fields.values()]
        if ours == "options" and len(self._lettered) > 1 and ("a" in self._fields or not usual):
            return self._lettered
        return usual[:1]

    def cells(self, ours: str) -> list[Any]:
        return [tables.cell(self._row.fields, column) for column in self.columns[ours]]

    def text(self, ours: str, joiner: str = "\n") -> str:
        return joiner.join(filter(None, map(as_text, self.cells(ours))))

    def answer(self) -> str:
        values = [each for cell in self.cells("answer") for each in (cell if isinstance(cell, list) else [cell])]
        if len(values) > 1:
            raise ValueError("it has several right answers")
        return as_text(values[0]) if values else ""

    def question_and_options(self) -> tuple[str, Options]:
        """Where there are no others and the key is a letter, the options are cut from the question."""
        question = self.text("question")
        cells = self.cells("options")
        if len(cells) > 1 and self.columns["options"] == self._lettered:
            options = Options(list(map(as_text, cells)))
        else:
            options = parse_options(cells)
        if any(options.texts) or "options" in self._fields or not LETTERED_KEY.match(self.answer()):
            return question, options
        for mark in OPTION_MARKS:
            found = split_marked(question, mark)
            if found and _are_listed(question, mark, found[1]):
                stem, (*others, last) = found
                last, _, after = last.partition("\n")
                return f"{stem.strip()}\n{after}".strip(), Options([*others, last.strip()])
        return question, options

    def readings(self) -> keys.Readings | None:
        """None if it tells nothing of how the answers are written."""
        try:
            _, options = self.question_and_options()
            answer = self.answer()
        except (TypeError, ValueError):  # It is named when the row is converted.
            return None
        if not any(options.texts) and LETTERED_KEY.fullmatch(answer):  # They are drawn in the picture.
            options = Options(LETTERS[: len(options.texts)])
        return keys.readings_of(answer, options) if answer and any(options.texts) else None

    def unused(self) -> dict[str, Any]:
        """The filled cells that are not read. Refuses one that holds the picture or the options that the row lacks."""
        read = {column for columns in self.columns.values() for column in columns}
        used = read | {column.split(".")[0] for column in read}
        if "decoded_image" in used:  # Then `image` is only its path.
            used.add("image")
        unused = {name: cell for name, cell in self._row.fields.items() if name not in used and cell not in (None, "")}
        for name, cell in self._row.fields.items():
            path = None if name in read else nested_picture(name, cell)
            if name in unused or name in self.columns["id"]:  # The id is often the picture's name.
                is_named_so = PICTURE_COLUMN.fullmatch(name) or PICTURE_ID_COLUMN.fullmatch(name)
                if looks_like_a_picture(cell) or (is_named_so and cell and as_text(cell)):
                    path = name
                if self._lacks("options") and (OPTIONS_COLUMN.fullmatch(name) or _is_list(cell)):
                    raise InputError(f"{self._row.place}: {LOST_OPTIONS.format(name)}")
            if path and self._lacks("image") and (path == name or path.lower() not in read):
                advice = f"--field image={path} uses it, and --field image= goes without"
                raise InputError(f"{self._row.place}: the column {path!r} looks like pictures; {advice}")
        return unused

    def _lacks(self, ours: str) -> bool:
        return ours not in self._fields and not self.columns[ours]


class TableImport:
    """Looks at the first rows, and settles how the answers are written. Then `data_set` converts them all."""

    def __init__(self, source: str, fields: Sequence[str] | Mapping[str, str], form: AnswerForm | None) -> None:
        if form not in (None, *keys.FORMS):
            raise InputError(f"the answer form {form!r} is none of {', '.join(keys.FORMS)}")
        self._source = source
        self._fields = tables.parse_fields(fields, (*FIELDS, "records", *OPTION_COLUMNS))
        self._within = self._fields.pop("records", "")
        self._relettered: list[str] = []
        self._numbered_beside: list[str] = []
        licence = "Not known here; see the source's own terms."
        self.data_set = DataSet(self._convert, self._read, licence, prepare=self._prepare)
        _warn_of_other_formats(user_path(source))
        seen = self._survey(counts_answers=not form)
        self._form = form or self._likeliest_form(seen)

    def _survey(self, counts_answers: bool) -> Counter[keys.Readings]:
        """What the first rows' answers could mean. Raises InputError if a column is absent."""
        absent = {"question": "question"} | self._fields
        columns: dict[str, None] = {}
        seen = Counter[keys.Readings]()
        for number, row in enumerate(read_rows(self.data_set, self._source), 1):
            columns |= dict.fromkeys(row.fields)
            absent = {ours: theirs for ours, theirs in absent.items() if not _holds(row, theirs)}
            if readings := TableRow(row, self._fields).readings():
                seen[readings] += 1
            if not absent and (not counts_answers or (number % 100 == 0 and _is_settled(seen, number))):
                break
        if absent and columns:
            has = ", ".join(map(repr, columns))
            raise InputError(
                *(
                    f"{self._source}: no column is called {theirs!r}; it has {has}. Set --field {ours}=COLUMN"
                    for ours, theirs in absent.items()
                )
            )
        return seen

    def _likeliest_form(self, seen: Counter[keys.Readings]) -> AnswerForm:
        if not seen:
            return "text"
        form, rival, lead = keys.likeliest_form(seen)
        if rival and not lead:
            raise InputError(
                f"{self._source}: each answer could be an option's {form} or its {rival}; "
                f"say which, with --answer-form {form} or --answer-form {rival}"
            )
        log.info("%s: each answer is read as an option's %s.", self._source, form)
        return form

    def _read(self, path: Path) -> Iterator[Row]:
        header = self._fields.get("question", "question").partition(",")[0].strip()
        for file in find_files(path, *(f"*{suffix}" for suffix in SUFFIXES)):
            read = partial(file_rows, file, "images", split_of(file, path), header, within=self._within)
            part = part_of(file, path)
            yield from (replace(row, part=part) for row in with_shared_pictures(read))

    def _prepare(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Each with its split, id and group. At the end, it reports on the columns that went unused."""
        unused: dict[str, bool] = {}
        spellings: dict[str, str] = {}
        seen = set()
        is_numbered = False
        for number, row in enumerate(rows, 1):
            own = TableRow(row, self._fields)
            for name, cell in own.unused().items():
                unused[name] = unused.get(name) or looks_like_a_picture(cell)
            split = (own.text("split") or (NO_SPLIT if "split" in self._fields else row.split)).lower()
            ids = own.columns["id"]
            name = tables.plain_id(own.text("id", "/")) if ids else str(number)
            is_numbered |= not ids
            if ids not in ([], ["id"]) and "id" not in self._fields:
                if not name or (row.part, split, name) in seen:
                    advice = "name the ids with --field id=COLUMN, or have the rows numbered with --field id="
                    raise InputError(f"{row.place}: {ids[0]!r} looks like the id, but is empty or repeats; {advice}")
                seen.add((row.part, split, name))
            group = first_spelling(tables.plain_id(own.text("group", "/")), spellings)
            yield replace(row, split=split, name=name, group=group)
        report_unused(self._source, list(unused), [name for name, is_picture in unused.items() if is_picture])
        if is_numbered:
            self._numbered_beside = list(unused)

    def _convert(self, row: Row) -> Item:
        own = TableRow(row, self._fields)
        question, options = own.question_and_options()
        answer = own.answer()
        if own.columns["answer"] and (not answer or (answer == "?" and answer not in options.texts)):
            raise LeftOutError("no answer")
        if not options.texts and "options" not in self._fields and LETTERED_KEY.fullmatch(answer):
            raise ValueError(f"its answer is {answer[:40]}, but it has no options; see --field options=COLUMN")
        given = [each for cell in own.cells("image") for each in _several_pictures(cell)]
        pictures = {str(label): row.picture(cell) for label, cell in enumerate(given, 1)}
        cells = {ours: own.text(ours) for ours in ("rationale", "skill", "weight")} | {"answer": answer}
        cells["question"] = worded_question(question, len(pictures)) if PLACEHOLDER.search(question) else question
        tags = [tag for cell in own.cells("tags") for tag in _tags(cell)]
        if cells["skill"].lower() not in SKILL_NAMES:  # One that is not SMART-101's is kept as a tag.
            tags.append(cells.pop("skill"))
        form = self._form
        option_pictures = {}
        if options.texts and all(map(looks_like_a_picture, options.texts)):
            option_pictures = dict(zip(LETTERS, map(row.picture, options.texts), strict=False))
            cells["answer"] = answer and LETTERS[keys.parse_answer(answer, options, form)]
            options = Options(list(option_pictures))
            form = "letter"
        faults: list[str] = []
        content = convert(cells, options, faults, form, may_be_open=True)
        if faults:
            raise ValueError("; ".join(faults))
        if set(options.labels) & set(LETTERS[len(options.labels) :]):
            self._relettered.append(row.place)
        return Item(
            id=row.name,
            pictures=pictures,
            option_pictures=option_pictures,
            context=own.text("context"),
            group=row.group or None,
            group_is_root=bool(row.group),
            tags=tags,
            **content,
        )

    def finish(self) -> list[str]:
        """Once every row is converted: gives the last warning, and returns the unused columns if rows were numbered."""
        if self._relettered:
            log.warning(RELETTERED, len(self._relettered), min(self._relettered))
        return self._numbered_beside


def _are_listed(question: str, mark: str, options: Sequence[str]) -> bool:
    """Whether the marks list options. In "Which of (A), (B) or (C) fits?" they only name them."""
    start = list(re.finditer(mark.format("A"), question))[-1].start()
    has_texts = len(options) > 1 and all(option.strip(" ,;") not in ("", "or", "and") for option in options)
    return has_texts and bool(BEFORE_OPTIONS.search(question[max(0, start - 20) : start]))


def _warn_of_other_formats(folder: Path) -> None:
    """They may be copies or notes, but may as well be the test split."""
    files = sorted(file for file in folder.rglob("*") if file.suffix in SUFFIXES)
    read = min((file.suffix for file in files), key=SUFFIXES.index, default=None)
    if others := [str(file.relative_to(folder)) for file in files if file.suffix != read]:
        log.warning("%s: only its %s files are read, and not these: %.300s", folder, read, ", ".join(others))


def _picture_columns(row: Row) -> list[str]:
    """The one with a usual name, or all of `image_1`, `image_2` and so on."""
    usual = filter(PICTURE_COLUMN.fullmatch, row.fields)
    alike = [name for name in usual if looks_like_a_picture(row.fields[name])]
    if numbered := sorted(name for name in alike if name[-1].isdigit()):
        return ["image", *numbered] if "image" in alike else numbered
    # The hub's sets often have a path in `image`, and the picture itself in another column.
    held = [name for name in alike if isinstance(row.fields[name], bytes | Mapping)]
    return (held or (["image"] if as_text(row.fields.get("image")) else alike))[:1]


def _named(row: Row, theirs: str) -> list[str]:
    """The columns of `a,b,c`, unless one column has that very name."""
    return [theirs] if theirs and theirs in row.fields else [name.strip() for name in theirs.split(",") if name.strip()]


def _holds(row: Row, theirs: str) -> bool:
    return all(name in row.fields or tables.cell(row.fields, name) is not None for name in _named(row, theirs))


def _is_settled(seen: Counter[keys.Readings], rows: int) -> bool:
    return keys.likeliest_form(seen)[2] >= CLEAR_LEAD if seen else rows >= ROWS_TO_SURVEY


def _is_list(value: Any) -> bool:
    is_bracketed = isinstance(value, list) or (isinstance(value, str) and value.startswith("["))
    return is_bracketed and len(as_list(value) or ()) > 1


def _several_pictures(value: Any) -> list[Any]:
    if isinstance(value, Mapping):  # The hub's `{bytes, path}`, of which both are null where there is no picture.
        return [value] if any(value.values()) else []
    listed = as_list(value)
    cells = [value] if listed is None else listed
    return [cell for cell in cells if isinstance(cell, bytes | Mapping) or as_text(cell)]


def _tags(value: Any) -> Sequence[str]:
    listed = as_list(value)
    return split_tags(as_text(value)) if listed is None else list(map(as_text, listed))
