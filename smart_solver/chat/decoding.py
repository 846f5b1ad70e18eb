"""Decoding of a whole conversation on one KV cache.

Every row of a batch gains one token a step. A row whose reply ends is fed the next question, token by token, while the
others are still writing. So the picture is encoded once, no row waits for another, and the cache has no holes to mask.
"""

import random
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig

from smart_solver.chat.kv_cache import grow_in_blocks

DROP_SHARE = 8
"""Dropping rows copies the cache, so it waits until one row in this many has finished."""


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
        self._bridge, self._limits, self._stops, self._labels = bridge, limits, stops, list(labels)
        self._interject = interject
        self._interjected: deque[int] = deque()
        self._forced: deque[int] = deque()
        self._writing: list[int] = []
        self.rng = random.Random(seed)
        """Its own, so that what it samples does not depend on its batch."""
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


@torch.inference_mode()
def decode_rows(
    model: Any,
    input_ids: Tensor,
    logits_processor: Callable[[Tensor, Tensor], Tensor],
    stopping_criteria: Any,
    generation_config: GenerationConfig,
    rows: Sequence[Row],
    penalties: tuple[float, float] = (0, 0),
    **state: Any,
) -> Iterator[int]:
    """A `custom_generate` loop that fills `rows`, and yields the index of each as it ends.

    `input_ids` is [batch, tokens], padded on the left. `penalties` are for presence and frequency, which transformers
    lacks: a token that was written loses the first once, and the second for each time.
    """
    inputs = model.prepare_inputs_for_generation(input_ids, is_first_iteration=True, **state)
    input_ids = _without_padding(input_ids, state.get("attention_mask"))
    running = torch.arange(len(rows), device=input_ids.device)
    written: Tensor | None = None  # [batch, vocabulary]
    unfinished, is_prompt = set(range(len(rows))), True
    while True:
        outputs = model(**inputs, return_dict=True)
        state = model._update_model_kwargs_for_generation(outputs, state)
        if is_prompt and input_ids.is_cpu and model.is_backend_compatible():
            grow_in_blocks(state, input_ids)  # On a GPU its mask would rule out the fastest attention.
        is_prompt = False
        # Logits processors may keep something for each row, so they go on seeing the dropped rows, as zeros.
        logits = outputs.logits[:, -1].float()
        logits = logits.new_zeros(len(rows), logits.shape[1]).index_copy_(0, running, logits)
        penalty = 0 if written is None else penalties[0] * (written > 0) + penalties[1] * written
        scores = logits_processor(input_ids, logits - penalty)
        best = (_sample(scores, rows) if generation_config.do_sample else scores.argmax(-1)).tolist()
        tokens = [row.advance(token, own) for row, token, own in zip(rows, best, logits, strict=True)]
        input_ids = torch.cat([input_ids, input_ids.new_tensor(tokens)[:, None]], dim=1)
        if any(penalties):
            written = torch.zeros_like(logits) if written is None else written
            written.scatter_add_(1, input_ids[:, -1:], written.new_ones(len(rows), 1))
        for index in sorted(index for index in unfinished if rows[index].done):
            unfinished.remove(index)
            yield index
        if not unfinished:
            return
        live = [place for place, index in enumerate(running.tolist()) if index in unfinished]
        if (len(running) - len(live)) * DROP_SHARE >= len(running):
            kept = running.new_tensor(live)
            running, state = running[kept], {name: _keep_rows(name, value, kept) for name, value in state.items()}
        inputs = model.prepare_inputs_for_generation(input_ids[running], next_sequence_length=1, **state)


def _sample(scores: Tensor, rows: Sequence[Row]) -> Tensor:
    """[batch], from scores [batch, vocabulary]."""
    sums = scores.softmax(-1).cumsum(-1)
    return torch.searchsorted(sums, (1 - sums.new_tensor([[row.rng.random()] for row in rows])) * sums[:, -1:])[:, 0]


def _without_padding(input_ids: Tensor, mask: Tensor | None) -> Tensor:
    """Repeats each row's first token over its padding, which a repetition penalty would otherwise count as said."""
    if mask is None:
        return input_ids
    return torch.where(mask.bool(), input_ids, input_ids.gather(1, mask.argmax(1, keepdim=True)))


def _keep_rows(name: str, value: Any, kept: Tensor) -> Any:
    if isinstance(value, Cache):
        value.reorder_cache(kept)  # type: ignore[arg-type]
    elif isinstance(value, Tensor) and name.endswith(("_mask", "_ids")) and not name.startswith(("pixel", "image")):
        batch = value.ndim - 2 if name == "position_ids" else 0  # Qwen's are [axes, batch, tokens].
        return value if value.shape[batch] == 1 else value.index_select(batch, kept)
    return value
