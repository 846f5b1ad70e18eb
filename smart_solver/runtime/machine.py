"""The device and precision that the settings come to on this machine."""

import ctypes
import logging
import os
import platform
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from smart_solver.config import Devices, Settings
from smart_solver.errors import InputError
from smart_solver.runtime.ranks import ALONE, Ranks, join_ranks

log = logging.getLogger(__name__)

INSTALL = "pip install uv && uv pip install --reinstall --torch-backend=auto torch torchvision"
CPU_BF16 = ("avx512_bf16", "amx_bf16", "sve_bf16")
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4
GLIBC_SETTLED = {M_TRIM_THRESHOLD: 64 * 2**20, M_MMAP_THRESHOLD: 32 * 2**20, M_MMAP_MAX: 65536}
"""Where glibc's self-adjusting limits end up, by mallopt(3). Setting one stops the adjusting."""


@dataclass(frozen=True)
class Machine:
    device: torch.device
    dtype: torch.dtype
    ranks: Ranks = ALONE

    @property
    def precision(self) -> str:
        return "bf16" if self.dtype == torch.bfloat16 else "fp32"

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_fast_gpu(self) -> bool:
        """Whether to take the GPU's fast paths. They have not run on a card yet, so they are asked for."""
        return self.is_gpu and os.environ.get("SMART_SOLVER_FAST_GPU") == "1"

    def __str__(self) -> str:
        kind = "GPU" if self.is_gpu else "CPU"
        count = self.ranks.size
        return f"{f'{count} {kind} ranks' if count > 1 else f'the {kind}'} in {self.precision}"

    def autocast(self) -> AbstractContextManager[Any]:
        """In bf16, runs fp32 layers' products in bf16 too."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def memory_in_use(self) -> int:
        """The bytes that this process holds on its device."""
        return torch.cuda.memory_reserved(self.device) if self.is_gpu else psutil.Process().memory_info().rss

    @property
    def can_compile(self) -> bool:
        """`torch.compile` needs a compiler and Python's headers, which slim containers lack."""
        headers = Path(sysconfig.get_path("include"), "Python.h")
        return sys.platform == "linux" and headers.exists() and bool(shutil.which("gcc" if self.is_gpu else "g++"))

    @contextmanager
    def reusing_memory(self) -> Iterator[None]:
        """Keeps freed memory for the next tensor.

        glibc hands every block over 32 MiB back to the kernel, and faulting it in again takes a fifth of SAM's time.
        """
        if self.is_gpu or platform.libc_ver()[0] != "glibc":
            yield
            return
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        try:
            yield
        finally:
            for option, value in GLIBC_SETTLED.items():
                libc.mallopt(option, value)
            libc.malloc_trim(0)


def uses_gpu(settings: Settings) -> bool:
    """Raises InputError, with the cause, if the settings need a GPU and torch sees none."""
    if settings.device == "cpu":
        return False
    if not torch.cuda.is_available():
        if settings.device == "cuda":
            raise InputError(f"these settings need a GPU (device=cuda), and {_why_no_gpu()}", "Or set device=cpu.")
        if driver_version():
            log.warning("Working on the CPU, since %s", _why_no_gpu())
    return torch.cuda.is_available()


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that NVIDIA's driver on this machine can run, or None without a driver."""
    number = ctypes.c_int()
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def why_no_card(build: str | None) -> str:
    """Why a torch that was built for this CUDA sees none."""
    driver = driver_version()
    if not driver:
        return "this machine has no NVIDIA driver; on a cluster, ask for a GPU node"
    if not build:
        return "it was built for CPUs only"
    if int(build.partition(".")[0]) > driver[0]:
        return f"it was built for CUDA {build}, and the driver runs only up to CUDA {driver[0]}.{driver[1]}"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "the driver shows none" + ("" if visible is None else f" with CUDA_VISIBLE_DEVICES={visible!r}")


def _why_no_gpu() -> str:
    advice = f"Where `nvidia-smi` shows a card, this installs the torch that suits its driver:\n  {INSTALL}"
    return f"torch sees no GPU: {why_no_card(torch.version.cuda)}.\n{advice}"


def has_bf16(gpu: bool) -> bool:
    """Whether the card, or else the CPU, multiplies bf16 in hardware. Emulating it is many times slower than fp32."""
    if gpu:
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    has_kernels = torch.backends.cpu.get_cpu_capability().startswith(("AVX512", "SVE"))
    return has_kernels and any(torch.cpu.get_capabilities().get(name) for name in CPU_BF16)


def precision_for(settings: Settings) -> str:
    """`fp32` or `bf16`, for a new run on this machine."""
    if settings.precision in ("fp32", "bf16"):
        return settings.precision
    gpu = settings.device != "cpu" and torch.cuda.is_available()
    return "bf16" if (gpu or settings.precision == "auto") and has_bf16(gpu) else "fp32"


def choose_machine(settings: Settings, devices: Devices | Ranks = "single", precision: str | None = None) -> Machine:
    """By default a GPU if there is one, and bf16 if the processor has it. `precision` is one that a run keeps."""
    gpu = uses_gpu(settings)
    found = torch.cuda.device_count() if gpu and devices == "all_gpus" else 1
    joined = devices if isinstance(devices, Ranks) else ALONE
    ranks = join_ranks(gpu, settings.devices or found) if devices in ("configured", "all_gpus") else joined
    device = torch.device("cuda", ranks.local_rank) if gpu else torch.device("cpu")
    if gpu:
        torch.cuda.set_device(device)
        # cuDNN plans its attention anew for every length, which triples the time of a decoding step.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if precision and precision != precision_for(settings):
        log.info("The run keeps %s, which it began in; this machine's is %s.", precision, precision_for(settings))
    is_bf16 = (precision or precision_for(settings)) == "bf16"
    return Machine(device, torch.bfloat16 if is_bf16 else torch.float32, ranks)
