"""Reading a user's text file, and writing a file so that it is whole or absent."""

import gzip
import json
import lzma
import os
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from filelock import FileLock
from safetensors import SafetensorError

from smart_solver.errors import InputError, StageError

MAX_TEXT_BYTES = 2**30
UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open}
NO_ROOM = re.compile("No space left|quota exceeded|File too large")
NOT_UTF8 = "not UTF-8 text; save it as UTF-8 (in a spreadsheet, 'CSV UTF-8')"


def user_path(path: str | Path) -> Path:
    """A path as a user typed it, with `~` expanded."""
    try:
        if "\0" in str(path):
            raise InputError(f"{str(path)!r}: a path cannot hold a NUL character")
        return Path(path).expanduser()
    except TypeError as error:
        raise InputError(f"expected a path, and not {type(path).__name__}") from error
    except RuntimeError as error:
        raise InputError(f"{path}: it starts with the home folder of a user who does not exist") from error


def is_file(path: Path) -> bool:
    """For a name from a user's file. `Path.is_file` would raise where that is too long."""
    return os.path.isfile(path)  # noqa: PTH113


def read_text(path: Path, errors: str = "strict") -> str:
    """The file's text, with every kind of line end turned into a newline. `errors` is as in `open`."""
    with _reading(path, errors) as file:
        is_packed = path.suffix in UNPACKERS
        if (file.seek(0, os.SEEK_END) if is_packed else path.stat().st_size) > MAX_TEXT_BYTES:
            raise InputError(f"{path}: larger than the limit of 1 GiB")
        if is_packed:
            file.seek(0)
        return file.read()


def text_lines(path: Path, errors: str = "strict") -> Iterator[str]:
    """The same text a line at a time, from a file of any size."""
    with _reading(path, errors) as file:
        yield from file


@contextmanager
def _reading(path: Path, errors: str) -> Iterator[TextIO]:
    try:
        with UNPACKERS.get(path.suffix, open)(path, "rt", encoding="utf-8-sig", errors=errors) as file:
            yield file
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"{path}: cannot be unpacked ({error})") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: {NOT_UTF8}") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def write_atomically(path: Path, content: str | bytes) -> None:
    """Writes the whole file, or leaves it as it was."""
    with atomic_write(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, value: object) -> None:
    write_atomically(path, json.dumps(value, indent=2) + "\n")


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Writes beside `path`, then renames, so that no reader meets half a file."""
    temporary = temporary_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise _unwritten(path, error.strerror) from error
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields a folder to fill, which then takes the place of `folder`, if that is absent or empty.

    What a killed job left half filled is removed by the next try.
    """
    temporary = unfinished_folder(folder)
    lock = temporary.with_suffix(".lock")
    try:
        with FileLock(lock):
            try:
                if any(folder.glob("*")):  # Another job was first.
                    raise FileExistsError(f"{folder}: exists")
                shutil.rmtree(temporary, ignore_errors=True)
                temporary.mkdir(parents=True)
                yield temporary
                temporary.replace(folder)
            finally:
                shutil.rmtree(temporary, ignore_errors=True)
                with suppress(OSError):
                    lock.unlink()
    except (OSError, SafetensorError) as error:
        if NO_ROOM.search(str(error)):
            raise _unwritten(folder, str(getattr(error, "strerror", error))) from error
        raise


def unfinished_folder(folder: Path) -> Path:
    """Where `atomic_folder` fills it."""
    return folder.absolute().with_name(f".{folder.absolute().name}.tmp")


def _unwritten(path: Path, cause: str | None) -> StageError:
    advice = "; make room and run the command again" if NO_ROOM.search(cause or "") else ""
    return StageError(f"{path}: cannot be written ({cause}){advice}")


def temporary_path(path: Path) -> Path:
    """A new hidden name beside `path`."""
    return path.with_name(f".{uuid.uuid4().hex}.tmp")


def remove_temporary_files(folder: Path, older_than: float = 0) -> None:
    """Removes what a killed job was in the middle of writing, if it is this many seconds old."""
    for temporary in folder.glob(f".{'?' * 32}.tmp"):
        with suppress(OSError):
            if time.time() - temporary.stat().st_mtime >= older_than:
                temporary.unlink()


def require_new_folder(out: str | Path) -> Path:
    """The path of an output folder. One that holds anything, or that cannot be made, is refused."""
    folder = user_path(out)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: exists and is not an empty folder, so it is left alone; choose another --out")
    require_writable(folder / "file")
    return folder


def require_writable(path: Path) -> None:
    """Refuse an output file now, rather than after the work that fills it."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: the output must be a plain file")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{path}: cannot write in {folder}")
