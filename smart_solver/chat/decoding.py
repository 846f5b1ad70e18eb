"""Decoding many conversations at once, each on one KV cache, so that its picture is encoded once.

Prompts are read a few at a time, and then join the running batch. Every row of that gains one token a step, and the
step's shapes stay fixed until the next join, which also drops the finished rows. So it can be compiled, and replayed.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from smart_solver.chat.rows import Row
from smart_solver.chat.static_cache import can_join, join_caches, prompt_cache
from smart_solver.runtime.graphs import Replayed

CPU_PROMPTS, GPU_PROMPTS = 4, 32
"""The prompts that are read together. More would only take memory."""
DROP_SHARE = 8
"""A join copies the cache, so it waits until one row in this many has finished."""
CPU_BLOCK, GPU_BLOCK = 32, 128
"""The cache grows by about this many tokens. Spare ones cost every step time, and on a GPU a join costs a capture."""
STEP_STATE = {"attention_mask", "position_ids", "cache", "use_cache"}
"""All of `generate`'s state that a step needs. The rest describes the prompt."""
FOR_ANY_ROWS = (
    RepetitionPenaltyLogitsProcessor | TemperatureLogitsWarper | TopKLogitsWarper | TopPLogitsWarper | MinPLogitsWarper
)
"""The other logits processors may know their rows or their prompt's length."""


class Prompts(NamedTuple):
    """A processor's `inputs` for some `rows`, padded on the left."""

    inputs: Mapping[str, Any]
    rows: Sequence[Row]


class Sampling(NamedTuple):
    """`options` go to `generate`. It lacks the penalties that a written token pays once, and for each time."""

    options: Mapping[str, Any]
    presence_penalty: float = 0
    frequency_penalty: float = 0


@dataclass
class Batch:
    """`ids` [rows, tokens] end with the token to read next. `state` is `generate`'s, with the cache and the mask.

    One that cannot be joined, for its model's cache or its logits processors, runs to its end by itself.
    """

    rows: Sequence[Row]
    ids: Tensor
    state: dict[str, Any]
    process_logits: Callable[[Tensor, Tensor], Tensor]
    is_joinable: bool = True

    @property
    def unfinished(self) -> list[int]:
        return [at for at, row in enumerate(self.rows) if not row.done]


class Decoder:
    """One that `captures` replays its steps as CUDA graphs."""

    def __init__(self, model: Any, captures: bool = False) -> None:
        self._model, self._captures = model, captures
        self._compiled: Callable[..., Tensor] | None = None

    def compile(self) -> None:
        self._compiled = torch.compile(self._logits, dynamic=True)

    @torch.inference_mode()
    def decode(self, groups: Iterable[Prompts], size: int, sampling: Sampling) -> Iterator[Row]:
        """Fills the rows, at most `size` at a time, and yields each as it ends."""
        running: list[Batch] = []
        for prompts in groups:
            while running and sum(len(batch.unfinished) for batch in running) + len(prompts.rows) > size:
                running = yield from self._run_block(running, sampling)
            batch, logits = self._read(prompts, sampling)
            yield from self._advance(batch, logits, sampling)
            while batch.unfinished and not batch.is_joinable:
                yield from self._advance(batch, self._logits(**self._next_inputs(batch)), sampling)
            if batch.unfinished:
                running.append(batch)
            del batch, logits
        while running:
            running = yield from self._run_block(running, sampling)

    def _read(self, prompts: Prompts, sampling: Sampling) -> tuple[Batch, Tensor]:
        """With the logits [rows, vocabulary] of the first token. `generate` makes the positions and the processors."""

        def read(model: Any, ids: Tensor, logits_processor: Any, **state: Any) -> tuple[Batch, Tensor]:
            del state["stopping_criteria"], state["generation_config"]
            if state.get("attention_mask") is None:
                state["attention_mask"] = torch.ones_like(ids)
            logits = self._logits(**model.prepare_inputs_for_generation(ids, is_first_iteration=True, **state))
            is_joinable = "position_ids" in state and can_join(state["cache"], ids.shape[1])
            is_joinable &= all(isinstance(each, FOR_ANY_ROWS) for each in logits_processor)
            # A repetition penalty must not count the padding as said. The first token takes its place, in any batch.
            mask = state["attention_mask"]
            ids = torch.where(mask.bool(), ids, ids.gather(1, mask.argmax(1, keepdim=True)))
            for each in logits_processor:
                if isinstance(each, RepetitionPenaltyLogitsProcessor):
                    each.prompt_ignore_length = None
            if is_joinable:
                state = {name: state[name] for name in state.keys() & STEP_STATE}
            return Batch(prompts.rows, ids, state, logits_processor, is_joinable), logits

        options = {"num_beams": 1, "use_cache": True, "cache_implementation": None, **sampling.options}
        cache = prompt_cache(self._model.config)
        found: tuple[Batch, Tensor] = self._model.generate(
            **prompts.inputs, custom_generate=read, cache=cache, **options
        )
        return found

    def _run_block(self, batches: Sequence[Batch], sampling: Sampling) -> Generator[Row, None, list[Batch]]:
        """Joins the batches, and steps until the cache is full or enough rows have ended. Returns what is left."""
        batch = _join(batches)
        step = self._compiled if self._compiled and len(batch.rows) > 1 else self._logits
        enough = len(batch.rows) / DROP_SHARE
        if self._captures:  # A few idle rows cost a card nothing.
            step = Replayed(step)
            enough = max(enough, min(GPU_PROMPTS, len(batch.rows)))
        size = batch.state["cache"].get_max_length()
        ended = 0
        while batch.ids.shape[1] <= size and ended < enough:
            for row in self._advance(batch, step(**self._next_inputs(batch)), sampling):
                ended += 1
                yield row
        return [batch] if batch.unfinished else []

    def _logits(self, **inputs: Any) -> Tensor:
        logits: Tensor = self._model(**inputs, return_dict=True).logits[:, -1].float()
        return logits

    def _next_inputs(self, batch: Batch) -> dict[str, Any]:
        return dict(self._model.prepare_inputs_for_generation(batch.ids, next_sequence_length=1, **batch.state))

    def _advance(self, batch: Batch, logits: Tensor, sampling: Sampling) -> list[Row]:
        """Gives each row its next token, from `logits` [rows, vocabulary]. Returns the rows that this ends."""
        scores = batch.process_logits(batch.ids, _penalised(logits, batch, sampling))
        best = _sample(scores, batch.rows) if sampling.options["do_sample"] else scores.argmax(-1)
        batch.state = self._model._update_model_kwargs_for_generation({}, batch.state)
        unfinished = [row for row in batch.rows if not row.done]
        tokens = list(map(Row.advance, batch.rows, best.tolist(), logits.unbind()))
        batch.ids = torch.cat([batch.ids, batch.ids.new_tensor(tokens)[:, None]], dim=1)
        return [row for row in unfinished if row.done]


def _join(batches: Sequence[Batch]) -> Batch:
    """Their unfinished rows as one batch, without the tokens that none of those sees, and with room for a block."""
    kept = [batch.ids.new_tensor(batch.unfinished) for batch in batches]
    masks = [batch.state["attention_mask"][rows] for batch, rows in zip(batches, kept, strict=True)]
    tokens = max(mask.shape[1] - int(mask.argmax(1).min()) for mask in masks)
    ids, positions = [], []
    for batch, rows in zip(batches, kept, strict=True):
        ids.append(batch.ids[rows][:, torch.arange(-tokens, 0).clamp(min=-batch.ids.shape[1])])
        last = batch.state["position_ids"][..., -1:]  # Qwen's are [axes, rows, 1].
        positions.append(last.expand(*last.shape[:-2], len(batch.rows), 1)[..., rows, :])
    block = GPU_BLOCK if ids[0].is_cuda else CPU_BLOCK
    size = (tokens + block + 15) // 16 * 16  # Attention would copy a mask of another length.
    caches = [batch.state["cache"] for batch in batches]
    lengths = [batch.ids.shape[1] - 1 for batch in batches]
    state = batches[0].state | {
        "attention_mask": torch.cat([functional.pad(mask, (tokens - mask.shape[1], 0)) for mask in masks]),
        "position_ids": torch.cat(positions, dim=-2),
        "cache": join_caches(caches, kept, lengths, tokens - 1, size),
    }
    unfinished = [batch.rows[at] for batch in batches for at in batch.unfinished]
    return replace(batches[0], rows=unfinished, ids=torch.cat(ids), state=state)


def _penalised(logits: Tensor, batch: Batch, sampling: Sampling) -> Tensor:
    """[rows, vocabulary]"""
    if not (sampling.presence_penalty or sampling.frequency_penalty):
        return logits
    from_end = torch.arange(batch.ids.shape[1], 0, -1, device=logits.device)
    is_written = from_end <= batch.ids.new_tensor([[row.steps] for row in batch.rows])
    counts = torch.zeros_like(logits).scatter_add_(1, batch.ids, is_written.to(logits.dtype))
    return logits - sampling.presence_penalty * (counts > 0) - sampling.frequency_penalty * counts


def _sample(scores: Tensor, rows: Sequence[Row]) -> Tensor:
    """[rows], from scores [rows, vocabulary]."""
    sums = scores.softmax(-1).cumsum(-1)
    return torch.searchsorted(sums, (1 - sums.new_tensor([[row.rng.random()] for row in rows])) * sums[:, -1:])[:, 0]
