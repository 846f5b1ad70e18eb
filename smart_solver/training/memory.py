"""Trying the longest batch before training starts, so that the batch size is settled in the first minute."""

import math
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

import torch

from smart_solver.puzzle import Detail, Puzzle
from smart_solver.runtime.machine import Machine
from smart_solver.runtime.prefetch import chunks, prefetch_map
from smart_solver.runtime.progress import progress_bar
from smart_solver.runtime.timing import timed
from smart_solver.training.batches import Steps
from smart_solver.training.learner import Learner
from smart_solver.training.stages import MEASURING

RESERVED_COPIES = 3
"""Of the trained tensors: AdamW's two moments, and the gradients of a step's earlier batches."""
CARD_MARGIN = 2**30
"""For NCCL's buffers, and for blocks that other lengths leave unusable."""


def fit_batch_size(learner: Learner[Any, Any], puzzles: Sequence[Puzzle], steps: Steps, machine: Machine) -> None:
    """Lowers the size in `steps.batches` until a forward and backward pass fits on the longest of the puzzles."""
    longest = _longest(learner, puzzles, machine)
    most = min(len(puzzles), learner.group_size or math.ceil(steps.size / machine.ranks.size))
    copies = RESERVED_COPIES
    if machine.ranks.size > 1:
        copies += 1  # DDP's buckets.
    reserve = copies * sum(tensor.nbytes for tensor in learner.trained.values())
    if machine.is_gpu:
        reserve += CARD_MARGIN

    def attempt(size: int) -> None:
        held = torch.empty(reserve, dtype=torch.uint8, device=machine.device)
        try:
            [group] = steps.load(list(islice(cycle(longest), most if learner.group_size else size)), size)
            learner.joint_losses(group).sum().backward()
        finally:
            learner.model.zero_grad()
            del held

    with timed("Trying the longest batch"):
        steps.batches.retry(attempt, most)


def _longest(learner: Learner[Any, Any], puzzles: Sequence[Puzzle], machine: Machine) -> list[Any]:
    """For each of an example's lengths, the example in which it is greatest. A batch of these pads to them all."""

    def extremes(examples: Sequence[Any]) -> list[Any]:
        columns = zip(*map(learner.lengths, examples), strict=True)
        return [examples[column.index(max(column))] for column in columns]

    own = machine.ranks.shard(puzzles)
    found = list[Any]()
    batches = chunks(own, 1024)
    with progress_bar(MEASURING, len(own), "puzzles") as bar:
        for examples in prefetch_map(
            lambda some: learner.examples(some, [Detail.CAPTION] * len(some)), batches, threads=2
        ):
            found = extremes([*found, *examples])
            bar.update(len(examples))
    return extremes([example for each in machine.ranks.all_gather(found) for example in each])
