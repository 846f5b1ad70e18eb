"""Reading a user's text file, and writing a file so that it is whole or absent."""

import os
import uuid
from pathlib import Path

from smart_solver.errors import InputError

MAX_TEXT_BYTES = 2**30


def read_text(path: Path) -> str:
    """The file's text, with every kind of line end turned into a newline."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path}: larger than the limit of 1 GiB")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8 (in a spreadsheet, 'CSV UTF-8')") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def write_whole(path: Path, content: str | bytes) -> None:
    """Write beside `path`, then rename, so that no reader meets half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def require_writable(path: Path) -> None:
    """Refuse an output file now, rather than after the work that fills it."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: the output must be a plain file")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{path}: cannot write in {folder}")
