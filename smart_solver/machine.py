"""The device and precision that the settings come to on this machine."""

import shutil
from dataclasses import dataclass

import torch

from smart_solver.config import Settings
from smart_solver.errors import InputError


@dataclass(frozen=True)
class Machine:
    device: torch.device
    dtype: torch.dtype

    @property
    def precision(self) -> str:
        return "bf16" if self.dtype == torch.bfloat16 else "fp32"

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def can_compile(self) -> bool:
        """Triton builds its launchers with a C compiler, which slim containers lack."""
        return self.is_gpu and shutil.which("gcc") is not None


def choose_machine(settings: Settings) -> Machine:
    """By default a GPU if there is one, in bf16 if the card has it; otherwise the CPU in fp32."""
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise InputError("device=cuda: torch finds no GPU on this machine")
    gpu = settings.device != "cpu" and torch.cuda.is_available()
    native_bf16 = gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    bf16 = settings.precision == "bf16" or (settings.precision == "auto" and native_bf16)
    return Machine(torch.device("cuda" if gpu else "cpu"), torch.bfloat16 if bf16 else torch.float32)
