"""Runs a command of whichever smart-solver is on the path, and saves what it took: probe.py OUT COUNTS ARGUMENTS..."""

import atexit
import inspect
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from smart_solver import pipeline

figures = {"function": 0.0, "flops": 0.0, "peak": 0.0}


def timed(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*given: Any, **named: Any) -> Any:
        start, before = time.perf_counter(), figures["function"]
        result = function(*given, **named)
        figures["function"] = before + time.perf_counter() - start  # One function may call another.
        return result

    return call


def count(layer: Any, inputs: Any, _: Any) -> None:
    """A linear layer's product, and those of its backward pass."""
    if isinstance(layer, torch.nn.Linear):
        passes = 1 + torch.is_grad_enabled() * (inputs[0].requires_grad + layer.weight.requires_grad)
        figures["flops"] += 2 * passes * inputs[0].numel() * layer.out_features


def save(out: Path) -> None:
    figures["peak"] = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    out.write_text(json.dumps(figures))


if __name__ == "__main__":
    out, counts, *arguments = sys.argv[1:]
    for name, function in inspect.getmembers(pipeline, inspect.isfunction):
        setattr(pipeline, name, timed(function))
    if int(counts):
        began = time.perf_counter()
        import torch

        figures["function"] = time.perf_counter() - began  # The function would have imported it.
        torch.nn.modules.module.register_module_forward_hook(count)
    atexit.register(save, Path(out))

    from smart_solver.cli import app

    app(arguments)
