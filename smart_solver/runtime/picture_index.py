"""Checks that pictures open, and remembers their hashes so that a second run reads none of them."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from smart_solver.errors import InputError
from smart_solver.puzzle import Puzzle
from smart_solver.runtime.cache import Store, digest
from smart_solver.runtime.pictures import check_picture, is_blank, open_picture
from smart_solver.runtime.prefetch import prefetch_map
from smart_solver.runtime.progress import progress_bar

if TYPE_CHECKING:
    from smart_solver.runtime.ranks import Ranks

BLANK = b"blank"
CHECKING = "Checking pictures"
AHEAD = 64
"""So that the other threads go on while one has a large picture."""

PictureKeys = dict[Path, bytes]
"""The content hash of each picture that is not blank."""
Faults = dict[Path, str]


def require_sound_pictures(puzzles: Iterable[Puzzle]) -> None:
    """Names each picture that would not open."""
    list(_examine_all(check_picture, _owners(puzzles)))


def check_pictures(puzzles: Iterable[Puzzle]) -> PictureKeys:
    """Opens every picture, remembering nothing, and names each that fails."""
    return _without_blanks(dict(_examine_all(_key, _owners(puzzles))))


def index_pictures(
    puzzles: Iterable[Puzzle], cache_dir: str | Path, faults: Faults | None = None, ranks: "Ranks | None" = None
) -> PictureKeys:
    """Like `check_pictures`, but opens only those whose path, size or modification time is new.

    Given `faults`, a picture that fails is noted there and counts as blank. Given `ranks`, each opens its shard.
    """
    owners = _owners(puzzles)
    own = ranks.shard(list(owners)) if ranks else list(owners)
    index = Store(cache_dir, "pictures", {})
    stamps = {path: file_stamp(path) for path in own}
    new = {path: owners[path] for path in own if stamps[path] not in index}
    with index.writer() as add:
        for path, key in _examine_all(_key, new, faults):
            add({stamps[path]: key})
    keys = _look_up(index, stamps)
    if ranks:
        keys = {path: key for shard in ranks.all_gather(keys) for path, key in shard.items()}
    return _without_blanks(keys)


def peek_index(puzzles: Iterable[Puzzle], cache_dir: str | Path) -> tuple[PictureKeys, PictureKeys]:
    """Opens no picture. The keys that the index has, and a stand-in key for each picture that it lacks."""
    owners = _owners(puzzles)
    stamps = {path: file_stamp(path) for path in owners}
    absent = {path: owners[path] for path in owners if not stamps[path]}
    list(_examine_all(_key, absent))  # This raises, with the cause for each.
    known = _look_up(Store(cache_dir, "pictures", {}), stamps)
    new = {path: stamp for path, stamp in stamps.items() if path not in known}
    return _without_blanks(known), new


def indexed_keys(puzzles: Iterable[Puzzle], cache_dir: str | Path) -> PictureKeys:
    """Those that the index has. No picture is opened, and none need exist."""
    stamps = {puzzle.picture: file_stamp(puzzle.picture) for puzzle in puzzles if puzzle.picture}
    return _without_blanks(_look_up(Store(cache_dir, "pictures", {}), stamps)) if any(stamps.values()) else {}


def _without_blanks(keys: PictureKeys) -> PictureKeys:
    return {path: key for path, key in keys.items() if key != BLANK}


def _look_up(index: Store, stamps: dict[Path, bytes]) -> dict[Path, bytes]:
    known = {path: stamp for path, stamp in stamps.items() if stamp in index}
    return dict(zip(known, index.read(list(known.values())), strict=True))


def file_stamp(path: Path) -> bytes:
    """Changes when the file does. A file that cannot be reached gets a stamp that is never stored."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return b""
    return digest(b"%b\0%d\0%d" % (os.fsencode(path.absolute()), status.st_size, status.st_mtime_ns))


def file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _owners(puzzles: Iterable[Puzzle]) -> dict[Path, str]:
    """A text-only puzzle's picture need not exist."""
    return {p.picture: p.id for p in puzzles if p.picture and (not p.text_only or file_stamp(p.picture))}


def _examine_all[Result](
    examine: Callable[[Path], Result], owners: Mapping[Path, str], faults: Faults | None = None
) -> Iterator[tuple[Path, Result]]:
    """Passes over the pictures that fail. It notes them in `faults`, or else raises for all of them at the end."""
    if not owners:
        return

    def attempt(path: Path) -> Result | InputError:
        try:
            return examine(path)
        except InputError as error:
            return InputError(str(error))  # Its traceback would keep the picture in memory.

    problems = {} if faults is None else faults
    with progress_bar(CHECKING, len(owners), "pictures") as bar:
        for path, result in zip(owners, prefetch_map(attempt, owners, depth=AHEAD), strict=True):
            if isinstance(result, InputError):
                problems[path] = f"puzzle {owners[path]}: {result}"
            else:
                yield path, result
            bar.update()
    if problems and faults is None:
        raise InputError(*problems.values())


def _key(path: Path) -> bytes:
    return BLANK if is_blank(open_picture(path)) else file_digest(path)
