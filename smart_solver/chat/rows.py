"""One conversation as it is decoded. When a reply ends, the row is fed the next question, token by token."""

import random
from collections import deque
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor


class Row:
    """One conversation. `limits` holds each reply's most tokens, and `bridge` gives those between it and the next.

    `interject` is shown the reply so far after each token, and gives any tokens that must come next.
    """

    def __init__(
        self,
        bridge: Callable[[int, list[int]], Sequence[int]],
        limits: Sequence[int],
        stops: Collection[int],
        seed: int = 0,
        labels: Sequence[int] = (),
        interject: Callable[[list[int]], Sequence[int]] = lambda _: (),
    ) -> None:
        self._bridge = bridge
        self._limits = limits
        self._stops = stops
        self._labels = list(labels)
        self._interject = interject
        self._interjected: deque[int] = deque()
        self._forced: deque[int] = deque()
        self._writing: list[int] = []
        self.rng = random.Random(seed)
        """Its own, so that what it samples does not depend on its batch."""
        self.steps = 0
        self.replies: list[tuple[list[int], bool]] = []
        """The tokens of each finished reply, and whether the limit cut it."""
        self.last_logits = torch.empty(0)
        """[labels]: the model's own, for the last token of all."""
        self.label_logits: dict[int, Tensor] = {}
        """[labels], for each place where the first reply wrote one of them."""

    @property
    def done(self) -> bool:
        return len(self.replies) == len(self._limits)

    def advance(self, best: int, logits: Tensor) -> int:
        """The row's next token, given the model's choice and its logits [vocabulary]."""
        self.steps += 1
        if self._forced:
            return self._forced.popleft()
        if self.done:
            return best
        best = self._interjected.popleft() if self._interjected else best
        if best in self._labels and not self.replies:
            self.label_logits[len(self._writing)] = logits[self._labels]
        if best in self._stops:
            self._end_reply(logits, cut=False)
            return self._forced.popleft() if self._forced else best
        self._writing.append(best)
        if len(self._writing) == self._limits[len(self.replies)]:
            self._end_reply(logits, cut=True)
        else:
            self._interjected.extend(self._interject(self._writing))
        return best

    def _end_reply(self, logits: Tensor, cut: bool) -> None:
        self.replies.append((self._writing, cut))
        self._writing = []
        self._interjected.clear()
        if self.done:
            self.last_logits = logits[self._labels]
        else:
            self._forced.extend(self._bridge(len(self.replies) - 1, self.replies[-1][0]))
