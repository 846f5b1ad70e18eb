"""Running out of memory: a batch that does not fit is halved, and only a batch of one is an error."""

import gc
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from smart_solver.errors import StageError

log = logging.getLogger(__name__)


OUT_OF_MEMORY = re.compile("can't allocate memory|out of memory|ALLOC_FAILED|ALLOCATION_FAILED")
"""The CPU's allocator, CUDA, cuBLAS and cuDNN raise a plain RuntimeError."""


class AdaptiveBatchSize:
    """A batch size that halves whenever memory runs out, and stays there. `advice` is for a batch of one."""

    def __init__(self, size: int, advice: str) -> None:
        self.size, self._advice = size, advice

    def map[Item, Result](
        self, work: Callable[[Sequence[Item]], Iterable[Result]], items: Sequence[Item]
    ) -> Iterator[Result]:
        """The results of `work` on each batch of `items`, in order."""
        done = 0
        while batch := items[done : done + self.size]:
            results = None
            with self._halving(len(batch)):
                results = list(work(batch))
            if results is None:
                free_memory()  # Outside the handler, whose traceback holds the failed batch's tensors.
            else:
                done += len(batch)
                yield from results

    def stream[Item, Result](
        self, work: Callable[[Sequence[Item], int], Iterable[tuple[int, Result]]], items: Sequence[Item]
    ) -> Iterator[tuple[int, Result]]:
        """For work that is given all the items and the size, and yields each position with its result as it ends.

        After a halving it is given those that are left, so no result is made twice.
        """
        waiting = dict(enumerate(items))
        while positions := list(waiting):
            size = min(self.size, len(positions))
            with self._halving(size):
                for at, result in work(list(waiting.values()), size):
                    del waiting[positions[at]]
                    yield positions[at], result
            if waiting:
                free_memory()

    def retry[Result](self, work: Callable[[int], Result], items: int) -> Result:
        """Calls `work` with the size, and again with each half of it, until that fits. It has this many `items`."""
        while True:
            size = max(1, min(self.size, items))
            with self._halving(size):
                return work(size)
            free_memory()

    @contextmanager
    def _halving(self, size: int) -> Iterator[None]:
        """If a batch of this size runs out of memory, the block ends and the size is halved."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            if size == 1:
                raise _too_large(f"at a batch of one: {self._advice}") from error
            self.size = size // 2
            log.warning("Out of memory at a batch of %d; going on with %d.", size, self.size)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error is an allocation that failed, on any device."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(OUT_OF_MEMORY.search(str(error)))


def free_memory() -> None:
    """Call it after dropping a model, so that the next has its room."""
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def if_out_of_memory(advice: str) -> Iterator[None]:
    """For work that has no batch to halve, such as loading a model."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise _too_large(advice) from error
        raise


def _too_large(advice: str) -> StageError:
    return StageError(f"out of memory: {advice}. What was finished is kept.")
