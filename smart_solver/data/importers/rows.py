"""Rows from the hub, from its Parquet files, and from the authors' own files."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from smart_solver.data.importers.items import DataSet, Row, is_inline_picture
from smart_solver.data.tables import Record, hub_library, object_record, plain_id, read_records
from smart_solver.errors import InputError
from smart_solver.runtime.files import user_path

NO_SPLIT = "unsplit"
SPLIT_IN_NAME = re.compile(
    r"(?<![a-z])(testmini_text_only|testmini|train|validation|valid|val|dev|test)(?:ing)?(?![a-z])"
)


def read_rows(data_set: DataSet, source: str, picture_folder: Path | None = None) -> Iterator[Row]:
    """From a file, a folder or a hub id. Pictures' paths start from `picture_folder`, if one is given."""
    path = user_path(source)
    parquet_files = sorted(path.rglob("*.parquet"))
    if not path.exists():
        rows = _hub_rows(source, data_set.passed_over)
    elif parquet_files or (path.is_file() and path.suffix.lower() == ".parquet"):
        rows = _parquet_rows(path, parquet_files or [path], data_set.passed_over)
    else:
        rows = data_set.read(path)
    return (replace(row, folder=picture_folder or row.folder) for row in rows)


def find_files(path: Path, *patterns: str) -> list[Path]:
    """The file that was named, or else the files of the first pattern that matches any under the folder."""
    if path.is_file():
        return [path]
    for pattern in patterns:
        if files := sorted(path.rglob(pattern)):
            return files
    raise InputError(f"{path}: holds no Parquet file, and none called {' or '.join(patterns)}")


def file_rows(
    path: Path, marker: str = "", split: str = NO_SPLIT, header: str = "question", **options: str
) -> Iterator[Row]:
    """Pictures are looked for beside the file, or one folder up if `marker` lies there.

    `split` is for rows whose split neither they nor the file's name give. A spreadsheet's header is the row that has
    the column `header`. `options` are for `read_records`.
    """
    folder = path.absolute().parent
    if marker and not any(folder.glob(marker)) and any(folder.parent.glob(marker)):
        folder = folder.parent
    split = split_in(path.stem, otherwise=split)
    for record in read_records(path, [header], **options):
        yield Row(record.place, _values(record), str(record.values.get("split") or split), folder, path.stem)


def with_shared_pictures(read: Callable[[], Iterator[Row]], is_wanted: Callable[[Row], bool] = bool) -> Iterator[Row]:
    """In VLMEvalKit's tables, an `image` cell may be the index of the row that holds the picture."""
    held: dict[str, str] | None = None
    for row in read():
        reference = _reference(row)
        if reference and held is None:  # Only the pictures that are referred to stay in memory.
            wanted = {_reference(each) for each in read() if is_wanted(each)}
            holders = (each for each in read() if each.id in wanted and is_inline_picture(each.text("image")))
            held = {each.id: each.text("image") for each in holders}
        yield row.with_field("image", held[reference]) if held and reference in held else row


def _reference(row: Row) -> str:
    value = row.fields.get("image")
    text = plain_id(value) if isinstance(value, int | float) or (isinstance(value, str) and len(value) < 20) else ""
    return text if text.isdecimal() else ""


def split_in(*names: str, otherwise: str = NO_SPLIT) -> str:
    """The first split that names such as `new_train` mention."""
    found = SPLIT_IN_NAME.search("/".join(names).lower())
    return found[1] if found else otherwise


def split_of(file: Path, source: Path) -> str:
    """The split that the file's name mentions, or else the nearest of its folders inside `source`."""
    return split_in(file.stem, *reversed(file.relative_to(source).parent.parts))


def part_of(file: Path, source: Path) -> str:
    """The file's path inside `source`, without its suffix."""
    return file.stem if file == source else file.relative_to(source).with_suffix("").as_posix()


def _parquet_rows(source: Path, files: Sequence[Path], passed_over: Sequence[str]) -> Iterator[Row]:
    kept = [file for file in files if not set(_config_and_split(file, source)) & set(passed_over)]
    counts = Counter[tuple[str, str]]()
    for file in kept or files:
        config, split = _config_and_split(file, source)
        part = part_of(file, source)
        for record in read_records(file):
            yield Row(record.place, _values(record), split, file.parent, config, counts[config, split], part)
            counts[config, split] += 1


def _values(record: Record) -> dict[str, Any]:
    """A record that cannot be read at all stops the import, since its file is probably cut off or of another kind."""
    if record.fault:
        raise InputError(f"{record.place}: {record.fault}")
    return record.values


def _config_and_split(file: Path, source: Path) -> tuple[str, str]:
    """The hub has CONFIG/SPLIT-00000-of-00001.parquet, and CONFIG/SPLIT/0000.parquet for the sets that it converted."""
    folder = file.absolute().parent
    split = split_in(folder.name)
    if file.stem.isdecimal() and split != NO_SPLIT:
        return folder.parent.name, split
    return folder.name, split_of(file, source)


def _hub_rows(source: str, passed_over: Sequence[str]) -> Iterator[Row]:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\S+)?", source) or Path(source).parent.is_dir():
        raise InputError(f"{source}: no such file or folder, and not a hub id")
    datasets = hub_library("datasets")
    name, _, revision = source.partition("@")
    try:
        for config in datasets.get_dataset_config_names(name, revision=revision or None):
            if config in passed_over:
                continue
            for split, stream in datasets.load_dataset(name, config, revision=revision or None, streaming=True).items():
                for number, record in enumerate(() if split in passed_over else stream.decode(False)):
                    place = f"{source}, {config}, {split}, row {number + 1}"
                    yield Row(place, object_record(place, record).values, str(split), None, config, number, config)
    except Exception as error:  # `datasets` lets through whatever its HTTP client and its readers raise.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{source}: not a file or folder, and the hub did not serve it ({reason})") from error
