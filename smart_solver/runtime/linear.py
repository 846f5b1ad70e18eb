"""Linear layers for a CPU in fp32, where a decoding step multiplies a few rows by large weights."""

import torch
from torch import Tensor, nn

FEW_ROWS = 128


class WeightFirstLinear(nn.Linear):
    """MKL deals the left matrix out to its threads. With a few rows there, each thread would read all the weights."""

    def forward(self, values: Tensor) -> Tensor:
        """[..., inputs] to [..., outputs]"""
        if values.numel() > FEW_ROWS * self.in_features or not values.is_cpu:
            return super().forward(values)
        columns = values.reshape(-1, self.in_features).T
        outputs = self.weight @ columns if self.bias is None else torch.addmm(self.bias[:, None], self.weight, columns)
        return outputs.T.contiguous().view(*values.shape[:-1], self.out_features)


def put_weights_first(network: nn.Module) -> None:
    """Changes its plain fp32 linear layers in place."""
    for layer in network.modules():
        if type(layer) is nn.Linear and layer.weight.dtype == torch.float32 and torch.backends.mkl.is_available():
            layer.__class__ = WeightFirstLinear
