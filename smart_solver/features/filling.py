"""Computing the values that a cache lacks, alone or with the job's other ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import ClassVar

from smart_solver.puzzle import Detail
from smart_solver.runtime.cache import Store
from smart_solver.runtime.progress import progress_bar
from smart_solver.runtime.ranks import Ranks

Entries = Iterable[Mapping[bytes, bytes]]
"""Values by their keys, a finished batch at a time, in any order."""


class Feature(ABC):
    """What one frozen model makes of a picture. `wanted` holds the job's pictures, by their content's hash."""

    title: ClassVar[str]
    detail: ClassVar[Detail]

    def __init__(self, cache: Store, ranks: Ranks) -> None:
        self.cache, self.ranks = cache, ranks
        self.wanted: dict[bytes, Path] = {}
        self.job_size = 0
        """The pictures that a rank has to do in the whole job, if that is more than it is given."""

    @property
    def missing(self) -> dict[bytes, Path]:
        return {key: path for key, path in self.wanted.items() if key not in self.cache}

    def failure(self, key: bytes) -> str | None:
        """Why the picture has no value, if its last try failed."""
        return None

    @property
    @abstractmethod
    def batch_size(self) -> int:
        """The pictures that keep its model busy."""

    @abstractmethod
    def bytes_each(self) -> int:
        """About what one picture takes in the cache."""

    @abstractmethod
    def compute(self, pictures: Mapping[bytes, Path]) -> Entries:
        """Loads the model, unless that is loaded, and returns the pictures' values as they come."""

    @abstractmethod
    def unload(self) -> None:
        """Frees the model."""


def fill[Subject](
    cache: Store, wanted: Mapping[bytes, Subject], title: str, compute: Callable[[Mapping[bytes, Subject]], Entries]
) -> None:
    """With nothing lacking, `compute` is not called."""
    missing = {key: subject for key, subject in wanted.items() if key not in cache}
    if not missing:
        return
    batches = compute(missing)
    with cache.writer() as add, progress_bar(title, len(missing), "items", in_batches=True) as bar:
        for batch in batches:
            add(batch)
            bar.update(len(batch), sum(map(len, batch.values())))


def fill_together[Subject](
    ranks: Ranks,
    cache: Store,
    wanted: Mapping[bytes, Subject],
    title: str,
    compute: Callable[[Mapping[bytes, Subject]], Entries],
    has_failed: Callable[[bytes], object] = lambda _: False,
) -> None:
    """Each rank computes a shard. What one then cannot see, as when nodes do not share the cache, it computes too."""
    if ranks.size > 1:
        lacking = set().union(*ranks.all_gather({key for key in wanted if key not in cache}))
        fill(cache, dict(ranks.shard([item for item in wanted.items() if item[0] in lacking])), title, compute)
        ranks.barrier()
        cache.refresh()
        failed = set().union(*ranks.all_gather({key for key in lacking if has_failed(key)}))
        wanted = {key: subject for key, subject in wanted.items() if key not in failed}
        if ranks.step > 1:  # One rank a node computes, and the others read its work.
            fill(cache, {} if ranks.rank % ranks.step else wanted, title, compute)
            ranks.barrier()
            cache.refresh()
            wanted = {}
    fill(cache, wanted, title, compute)
    ranks.barrier()


def in_batches(keys: Iterable[bytes], values: Iterable[bytes], size: int) -> Iterator[dict[bytes, bytes]]:
    """A batch's values arrive at once. Taken singly, the first would be timed, and saved, without the others."""
    entries = zip(keys, values, strict=True)
    while batch := dict(islice(entries, size)):
        yield batch
