"""The first items of a job are its trial: if most of them fail, the rest would too, and the job stops."""

from collections import Counter
from collections.abc import Callable
from itertools import chain

from smart_solver.chat.replies import ReplyCache
from smart_solver.config import ChatSettings
from smart_solver.errors import StageError

FEWEST, MOST = 4, 16
"""Items in a trial. A smaller job has none."""


class Trial:
    """Judges the first items to start, not the first to end: a refusal comes back long before an answer."""

    def __init__(self, items: int, settings: ChatSettings, cache: ReplyCache) -> None:
        self._settings, self._cache = settings, cache
        size = min(items, MOST) if items >= FEWEST else 0
        # Spread over the job, so that one kind of puzzle cannot fail it. In process that would cost padding.
        self._judged = {at * items // size if settings.is_served else at for at in range(size)}
        self.order = sorted(range(items), key=lambda position: position not in self._judged)
        self._passes, self._causes = 0, Counter[str]()
        self._allowed = settings.failure_limit * len(self._judged)
        self._under_way: dict[int, list[bytes]] = {}
        self._held: list[tuple[list[bytes], Callable[[], None]]] = []

    def start(self, position: int) -> list[bytes]:
        """The list that the keys of this item's requests are to be added to."""
        return self._under_way.setdefault(position, [])

    def judge(self, position: int, fault: str | None, deliver: Callable[[], None]) -> None:
        """Takes an item's outcome. A faulty one is delivered only once the trial is passed."""
        keys = self._under_way.pop(position)
        if position in self._judged:
            # A rerun may hold nothing but the items that always fail.
            if fault and not self._cache.is_known_fault(keys[0]):
                self._causes[fault] += 1
            else:
                self._passes += 1
        if fault:
            self._held.append((keys, deliver))
        else:
            deliver()
        if self._has_failed:
            raise self._stop()
        while self._held and len(self._judged) - self._passes <= self._allowed:
            keys, deliver = self._held.pop()
            self._cache.note_fault(keys[0])
            deliver()

    def end(self) -> None:
        """Call it when no more replies can arrive. After a failed trial, a repaired server must be asked again."""
        if self._has_failed:
            for key in chain(*self._under_way.values(), *(keys for keys, _ in self._held)):
                self._cache.forget(key)

    @property
    def _has_failed(self) -> bool:
        return self._causes.total() > self._allowed

    def _stop(self) -> StageError:
        causes = (f"  {count}: {cause}" for cause, count in self._causes.most_common(3))
        return StageError(
            "\n".join(
                [
                    f"stopped early: {self._causes.total()} of the first {len(self._judged)} got no usable reply.",
                    *causes,
                    f"They will be asked again. To go on regardless, set {self._settings.section}.failure_limit=1.",
                ]
            )
        )
