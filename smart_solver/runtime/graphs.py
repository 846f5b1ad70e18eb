"""Replaying a step on a GPU as one CUDA graph, so that the host does not launch each of its small kernels."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor


class Replayed:
    """Calls a `step` whose inputs keep their shapes. What is no tensor, such as a cache, must stay the same object.

    A graph cannot hold a step that waits for the card, as 8-bit layers do. So the step runs as it is until it has once
    run without waiting. The result is overwritten by the next call.
    """

    def __init__(self, step: Callable[..., Tensor]) -> None:
        self._step, self._can_capture = step, False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, **inputs: Any) -> Tensor:
        if not self._can_capture:
            return self._try(inputs)
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            self._inputs = inputs
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._output = self._step(**inputs)
        else:
            for captured, new in zip(_tensors(self._inputs), _tensors(inputs), strict=True):
                captured.copy_(new)
        self._graph.replay()
        return self._output

    def _try(self, inputs: Mapping[str, Any]) -> Tensor:
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = self._step(**inputs)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        self._can_capture = not any("called a synchronizing" in str(warning.message) for warning in caught)
        return output


def _tensors(inputs: Mapping[str, Any]) -> Iterator[Tensor]:
    for value in inputs.values():
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, dict):
            yield from _tensors(value)
