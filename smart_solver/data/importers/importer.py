"""Streams a data set into a puzzle folder, and accounts for every row."""

import io
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from PIL import Image

from smart_solver.data import folder
from smart_solver.data.importers.compose import compose
from smart_solver.data.importers.items import DataSet, Item, LeftOutError, Picture, Row
from smart_solver.data.importers.rows import read_rows
from smart_solver.data.importers.sets import SETS
from smart_solver.data.importers.table import TableImport
from smart_solver.data.keys import AnswerForm
from smart_solver.errors import InputError
from smart_solver.runtime.cache import digest
from smart_solver.runtime.files import atomic_folder, is_file, require_new_folder, user_path, write_atomically
from smart_solver.runtime.pictures import open_picture
from smart_solver.runtime.prefetch import prefetch_map
from smart_solver.runtime.progress import progress_bar

NAMES = ("table", *SETS)
SHOWN_FAULTS = 20
REPEATED = "its id is repeated; of a table, --field id=A,B joins two columns, and --field id= numbers the rows"

Kept = dict[tuple[str, str, str], Item]
"""By a table's file, the split, and the id that the source gives."""


@dataclass
class Account:
    """`rows` counts `kept` and each reason for leaving one out; `splits` counts the kept ones."""

    source: str
    licence: str
    pictures: bool
    rows: Counter[str] = field(default_factory=Counter)
    splits: Counter[str] = field(default_factory=Counter)
    open_questions: int = 0
    without_answer: int = 0
    faults: list[str] = field(default_factory=list)
    """The first few. The folder lists all."""
    numbered_beside: list[str] = field(default_factory=list)
    """A table's unused columns, if it has no ids and its rows were numbered."""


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
) -> Account:
    """Turns a known data set, or any `table`, into a new puzzle folder. With no `source`, it comes from the hub.

    `fields` names a table's columns, as `{"question": "prompt"}` or `["question=prompt"]`.
    """
    known = {key.replace("-", ""): key for key in NAMES}
    key = known.get(name.lower().replace("-", "").replace("_", ""))
    if not key:
        raise InputError(f"no data set is called {name!r}; choose from {', '.join(NAMES)}")
    data_set = SETS.get(key)
    if data_set and (fields or answer_form):
        raise InputError(f"--field and --answer-form are for `import table`; the columns of {key} are known")
    source = str(source or (data_set and data_set.hub) or "")
    if not source:
        raise InputError(f"name the SOURCE to import {key} from")
    require_new_folder(user_path(out))
    table = None
    if not data_set:
        table = TableImport(source, fields, answer_form)
        data_set = table.data_set
    account = Account(key, data_set.licence, pictures)
    rows = data_set.prepare(read_rows(data_set, source, user_path(picture_folder) if picture_folder else None))
    with atomic_folder(user_path(out)) as temporary:
        results = prefetch_map(partial(_convert, data_set, pictures, open_questions), rows)
        kept = _sort_out(results, temporary, account, source)
        lines = (folder.to_line(item, id=own) for item, own in zip(kept.values(), _own_ids(kept), strict=True))
        write_atomically(temporary / folder.PUZZLES, "".join(lines))
        if table:
            account.numbered_beside = table.finish()
        account.splits.update(item.split for item in kept.values())
        account.open_questions = sum(not item.options for item in kept.values())
        account.without_answer = sum(item.answer_text is None for item in kept.values())
        about = {"format": folder.FORMAT} | vars(account)
        write_atomically(temporary / folder.ABOUT, json.dumps(about, indent=2) + "\n")
    return account


def _sort_out(
    results: Iterable[tuple[Row, Item | LeftOutError, bytes]], out: Path, account: Account, source: str
) -> Kept:
    """Writes the kept rows' pictures and the list of the others. Refuses a source that would lose too much."""
    kept: Kept = {}
    rows_by_file = Counter[str]()
    faults_by_file = defaultdict(list)
    (out / folder.PICTURES).mkdir()
    with (
        (out / folder.LEFT_OUT).open("w") as left_out,
        progress_bar(f"Importing {account.source}", None, "rows") as bar,
    ):
        for row, result, picture in results:
            bar.update()
            file = "" if account.source in SETS else row.part
            rows_by_file[file] += 1
            if isinstance(result, Item):
                if kept.setdefault((file, row.split, result.id), result) is result:
                    account.rows["kept"] += 1
                    if result.picture:
                        (out / folder.PICTURES / result.picture).write_bytes(picture)
                    continue
                result = LeftOutError("faulty", REPEATED)
            account.rows[result.verdict] += 1
            entry = {"place": row.place, "id": row.id, "verdict": result.verdict, "reason": str(result)}
            left_out.write(json.dumps(entry) + "\n")
            if result.verdict == "faulty":
                faults_by_file[file].append(f"{row.place}: {result}")
    account.faults = [fault for faults in faults_by_file.values() for fault in faults][:SHOWN_FAULTS]
    if not kept:
        counts = ", ".join(f"{count:,} {verdict}" for verdict, count in account.rows.items()) or "no rows"
        raise InputError(f"{source}: no row is a puzzle of {account.source} ({counts})", *account.faults)
    for file, faults in faults_by_file.items():
        if len(faults) >= max(2, rows_by_file[file] / 2):
            counts = f"{len(faults):,} of the {rows_by_file[file]:,} rows of {file or source}"
            raise InputError(f"{counts} are faulty, so nothing is imported", *faults[:SHOWN_FAULTS])
    return kept


def _own_ids(kept: Kept) -> list[str]:
    """Where two splits share an id, the later one's starts with `SPLIT/`.

    Where two files of one split do, every id starts with `FILE/`, or else answers by one file's numbers would be
    scored against another's puzzles.
    """
    files_clash = len({(split, name) for _, split, name in kept}) < len(kept)
    ids: dict[str, None] = {}
    for file, split, name in kept:
        prefix = f"{file}/" if files_clash else ""
        while prefix + name in ids:
            prefix += f"{split}/"
        ids[prefix + name] = None
    return list(ids)


def _convert(
    data_set: DataSet, pictures: bool, open_questions: bool, row: Row
) -> tuple[Row, Item | LeftOutError, bytes]:
    """The row, what becomes of it, and its picture's file."""
    try:
        item = data_set.convert(row)
        if not (item.options or open_questions):
            raise LeftOutError("not multiple choice")
        content = b""
        if pictures and not item.text_only:
            content, suffix = _picture_file(item, row)
            item.picture = f"{digest(content).hex()[:24]}.{suffix}"
        item.split = row.split
        item.pictures = item.option_pictures = {}  # Only the text stays in memory.
        return row, item, content
    except LeftOutError as error:
        return row, error, b""
    except KeyError as error:
        return row, LeftOutError("faulty", f"it has no field {error}"), b""
    except (AttributeError, OverflowError, RecursionError, TypeError, ValueError) as error:
        return row, LeftOutError("faulty", str(error)), b""


def _picture_file(item: Item, row: Row) -> tuple[bytes, str]:
    """Its content and suffix. A lone picture keeps its bytes."""
    pictures = {label: _open(picture, row) for label, picture in item.pictures.items()}
    options = {label: _open(picture, row) for label, picture in item.option_pictures.items()}
    lone = next(iter(item.pictures.values()), None)
    if len(pictures) == 1 and not options and isinstance(lone, Path | bytes):
        content = lone.read_bytes() if isinstance(lone, Path) else lone
        return content, str(Image.open(io.BytesIO(content)).format).lower()
    png = io.BytesIO()
    compose(pictures, options, item.matrix).save(png, "PNG", compress_level=3)
    return png.getvalue(), "png"


def _open(picture: Picture, row: Row) -> Image.Image:
    if isinstance(picture, Image.Image):
        return picture.convert("RGB")
    if picture is None or (isinstance(picture, Path) and not is_file(picture)):
        absent = f"the picture {picture} is missing" if picture else "it lacks a picture"
        raise InputError(f"{row.place}: {absent}; --skip-pictures imports the text alone, or see --picture-folder")
    try:
        return open_picture(picture if isinstance(picture, Path) else io.BytesIO(picture))
    except InputError as error:
        raise ValueError(f"its picture cannot be used: {str(error).rpartition(': ')[2]}") from error
