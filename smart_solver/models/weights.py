"""Putting saved tensors back."""

from collections.abc import Mapping

import torch
from torch import Tensor

from smart_solver.errors import InputError


@torch.no_grad()
def load_strictly(model: str, own: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    for name in sorted(own.keys() | weights.keys()):
        if name not in own or name not in weights or own[name].shape != weights[name].shape:
            state = "missing" if name not in weights else "not of this model"
            raise InputError(f"the {model} model's weights do not fit its settings: {name} is {state}")
    for name, tensor in own.items():
        tensor.copy_(weights[name])
