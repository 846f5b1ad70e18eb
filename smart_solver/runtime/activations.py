"""GELU's tanh formula for a CPU, where torch's tanh is several times slower than its sigmoid."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

SLOPE = 2 * math.sqrt(2 / math.pi)
VALUES_AT_ONCE = 2**18
"""The formula's four passes over them stay in the processor's cache."""


class SigmoidGelu(nn.Module):
    """The same function, since (1 + tanh(u)) / 2 is sigmoid(2u). It works in fp32 and rounds once, as torch does."""

    def forward(self, values: Tensor) -> Tensor:
        if values.requires_grad or not values.is_cpu:
            return functional.gelu(values, approximate="tanh")
        output, slope = values.new_empty(values.shape), torch.tensor(SLOPE)
        for part, out in zip(
            values.flatten().split(VALUES_AT_ONCE), output.view(-1).split(VALUES_AT_ONCE), strict=True
        ):
            x = part.float()
            torch.mul(torch.addcmul(slope, x, x, value=0.044715 * SLOPE).mul_(x).sigmoid_(), x, out=out)
        return output


def use_sigmoid_gelu(network: nn.Module) -> None:
    """Puts it in place of each such activation of a model of transformers'."""
    from transformers.activations import GELUTanh

    for name, layer in list(network.named_modules()):
        if isinstance(layer, GELUTanh):
            network.set_submodule(name, SigmoidGelu())
