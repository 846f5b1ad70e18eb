"""Stops a job if most of its first items fail, since the rest would too."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain

from smart_solver.chat.replies import ReplyCache
from smart_solver.config import ChatSettings
from smart_solver.errors import StageError

FEWEST_JUDGED = 4
MOST_JUDGED = 16
"""A job of fewer items than the fewest is never stopped."""


class CircuitBreaker[Result]:
    """Judges the first items to start, not the first to end: a refusal comes back long before an answer.

    Start the items in its `order`, and add the cache key of each of an item's requests to `keys`.
    """

    def __init__(self, items: int, settings: ChatSettings, cache: ReplyCache) -> None:
        self._section = settings.section
        self._cache = cache
        self._size = size = min(items, MOST_JUDGED) if items >= FEWEST_JUDGED else 0
        self._allowed = settings.failure_limit * size
        # Spread over the job, so that one kind of puzzle cannot stop it. In process that would cost padding.
        self._in_doubt = {at * items // size if settings.is_served else at for at in range(size)}
        self._causes = Counter[str]()
        self._held: list[tuple[int, Result]] = []
        self.order = sorted(range(items), key=lambda position: position not in self._in_doubt)
        self.keys = defaultdict[int, list[bytes]](list)

    def record(self, position: int, result: Result, fault: str | None) -> Iterator[tuple[int, Result]]:
        """Yields the results that may now be used. A faulty one is held until the job can no longer be stopped."""
        # A known fault passes, since a rerun may hold nothing but the items that always fail.
        if fault and position in self._in_doubt and not self._cache.is_known_fault(self.keys[position][0]):
            self._causes[fault] += 1
        else:
            self._in_doubt.discard(position)
        if fault:
            self._held.append((position, result))
        else:
            del self.keys[position]
            yield position, result
        if self._causes.total() > self._allowed:
            causes = "".join(f"  {count}: {cause}\n" for cause, count in self._causes.most_common(3))
            raise StageError(
                f"stopped early: {self._causes.total()} of the first {self._size} got no usable reply.\n{causes}"
                f"They will be asked again. To go on regardless, set {self._section}.failure_limit=1."
            )
        while self._held and len(self._in_doubt) <= self._allowed:
            position, result = self._held.pop()
            self._cache.note_fault(self.keys.pop(position)[0])
            yield position, result

    def close(self) -> None:
        """Call it when no more replies can arrive. If it stopped the job, a repaired server must be asked again."""
        if self._causes.total() > self._allowed:
            for key in chain(*self.keys.values()):
                self._cache.forget(key)
