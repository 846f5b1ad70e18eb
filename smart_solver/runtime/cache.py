"""A content-keyed store of bytes.

Shards are written once and renamed into place, so jobs can share a cache over NFS without locks.
"""

import hashlib
import json
import logging
import time
import uuid
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from smart_solver.errors import StageError
from smart_solver.runtime.files import remove_temporary_files, user_path, write_atomically

log = logging.getLogger(__name__)

FORMAT = 1
KEY_BYTES = 32
SHARD_BYTES = 128 * 2**20
SHARD_SECONDS = 30
TEMPORARY_SECONDS = 24 * 3600
"""A younger temporary file may be another job's."""


_failures: list[str] | None = None


@contextmanager
def best_effort() -> Iterator[list[str]]:
    """Inside it, a store keeps in memory what it cannot write. Yields the list that the causes are added to."""
    global _failures
    _failures = []
    try:
        yield _failures
    finally:
        _failures = None


def digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def store_folder(cache_dir: str | Path, kind: str, recipe: Mapping[str, Any]) -> Path:
    text = json.dumps(recipe, sort_keys=True, indent=2)
    return user_path(cache_dir) / f"v{FORMAT}" / f"{kind}-{digest(text.encode()).hex()[:20]}"


class Store:
    """The values of one `kind` that one `recipe` gives. The recipe holds everything that changes them."""

    def __init__(self, cache_dir: str | Path, kind: str, recipe: Mapping[str, Any]) -> None:
        self._recipe = json.dumps(recipe, sort_keys=True, indent=2)
        self.folder = store_folder(cache_dir, kind, recipe)
        # An entry's number indexes the three columns, which take half the memory of a tuple for each.
        self._numbers: dict[bytes, int] = {}
        self._shards: list[Path] = []
        self._starts = array("q")
        self._ends = array("q")
        self._seen: set[Path] = set()
        self._unwritten: dict[bytes, bytes] = {}
        remove_temporary_files(self.folder, older_than=TEMPORARY_SECONDS)
        self.refresh()

    def refresh(self) -> None:
        """Takes in the shards that other processes have written since, and the logs of those that were killed."""
        for log_file in self.folder.glob("*.log"):
            self._unwritten |= _read_log(log_file)
        for shard in sorted(set(self.folder.glob("*.safetensors")) - self._seen):
            try:
                self._index(shard)
            except (SafetensorError, OSError):
                log.warning("%s cannot be read; what it held will be computed again", shard)

    def __contains__(self, key: bytes) -> bool:
        return key in self._numbers or key in self._unwritten

    def read(self, keys: Sequence[bytes]) -> list[bytes]:
        """The values in the order of `keys`, opening each shard once."""
        by_shard = defaultdict(list)
        values = {}
        for key in keys:
            if key in self._unwritten:
                values[key] = self._unwritten[key]
            else:
                by_shard[self._shards[self._numbers[key]]].append(key)
        for shard, wanted in by_shard.items():
            try:
                with safe_open(shard, framework="numpy") as file:
                    data = file.get_slice("data")
                    for key in wanted:
                        number = self._numbers[key]
                        values[key] = data[self._starts[number] : self._ends[number]].tobytes()
            except (SafetensorError, FileNotFoundError) as error:
                raise StageError(f"{shard} was damaged or deleted during the job; run the command again") from error
        return [values[key] for key in keys]

    @contextmanager
    def writer(self, at_once: bool = False) -> Iterator[Callable[[Mapping[bytes, bytes]], None]]:
        """Yields a function that adds entries. They reach the disk every half minute, and on leaving for any reason.

        With `at_once`, they can be read when the call returns, and a log holds them meanwhile, so a kill loses none.
        """
        held: dict[bytes, bytes] = {}
        held_bytes = 0
        since = time.monotonic()
        log_file = self.folder / f"{uuid.uuid4().hex}.log"

        def save() -> None:
            nonlocal held_bytes, since
            try:
                self._write_shard(held)
            except (StageError, OSError) as error:
                if _failures is None:
                    raise
                _failures.append(str(error))
                self._unwritten |= held
            else:
                with suppress(OSError):
                    log_file.unlink()
            held.clear()
            held_bytes = 0
            since = time.monotonic()

        def add(entries: Mapping[bytes, bytes]) -> None:
            nonlocal held_bytes
            held.update(entries)
            held_bytes += sum(map(len, entries.values()))
            if at_once:
                self._unwritten |= entries
                _append(log_file, entries)
            if held_bytes >= SHARD_BYTES or time.monotonic() - since >= SHARD_SECONDS:
                save()

        try:
            yield add
        finally:
            save()

    def _write_shard(self, entries: Mapping[bytes, bytes]) -> None:
        if not entries:
            return
        if not (self.folder / "recipe.json").exists():
            write_atomically(self.folder / "recipe.json", self._recipe)
        shard = self.folder / f"{uuid.uuid4().hex}.safetensors"
        tensors: dict[str, np.ndarray] = {
            "keys": np.frombuffer(b"".join(entries), np.uint8).reshape(len(entries), KEY_BYTES),
            "ends": np.cumsum([len(value) for value in entries.values()], dtype=np.int64),
            "data": np.frombuffer(b"".join(entries.values()), np.uint8),
        }
        write_atomically(shard, save(tensors))
        self._index(shard)
        for key in entries:
            self._unwritten.pop(key, None)

    def _index(self, shard: Path) -> None:
        self._seen.add(shard)
        with safe_open(shard, framework="numpy") as file:
            keys = file.get_tensor("keys").tobytes()
            ends = file.get_tensor("ends").tolist()
        first = len(self._shards)
        self._shards += [shard] * len(ends)
        self._starts.extend([0, *ends[:-1]])
        self._ends.extend(ends)
        for row in range(len(ends)):
            self._numbers.setdefault(keys[row * KEY_BYTES : (row + 1) * KEY_BYTES], first + row)


def _append(log_file: Path, entries: Mapping[bytes, bytes]) -> None:
    with suppress(OSError):  # The shard that follows will name the cause.
        log_file.parent.mkdir(parents=True, exist_ok=True)
        with log_file.open("a") as file:
            file.writelines(f"{key.hex()} {value.hex()}\n" for key, value in entries.items())


def _read_log(log_file: Path) -> dict[bytes, bytes]:
    """Up to the line that a kill cut short."""
    entries = {}
    with suppress(OSError, ValueError):
        for line in log_file.read_text().split("\n")[:-1]:
            key, value = map(bytes.fromhex, line.split(" "))
            entries[key] = value
    return entries
