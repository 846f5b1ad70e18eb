"""Pictures as tensors."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from smart_solver.chat.conversation import LazyPicture
from smart_solver.runtime.prefetch import THREADS, chunks, prefetch_map


def load_pixels(picture: LazyPicture) -> Tensor:
    """uint8 [size, size, 3]: a quarter of the bytes of floats on the way to a GPU."""
    return torch.from_numpy(np.array(picture()))


def pixel_batches(pictures: Sequence[LazyPicture], batch_size: int) -> Iterator[list[Tensor]]:
    """Batches of uint8 [size, size, 3], in order, decoded in threads ahead of their use."""
    pixels = prefetch_map(load_pixels, pictures, depth=max(THREADS, 4 * batch_size))
    for batch in chunks(pictures, batch_size):
        yield [next(pixels) for _ in batch]


def normalise(pixels: Tensor, image_processor: Any) -> Tensor:
    """uint8 [batch, size, size, 3] to float [batch, 3, size, size], scaled as the model was trained."""
    mean = torch.tensor(image_processor.image_mean, device=pixels.device)
    deviation = torch.tensor(image_processor.image_std, device=pixels.device)
    return ((pixels / 255 - mean) / deviation).permute(0, 3, 1, 2).contiguous()


def to_bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().contiguous().view(torch.uint8).numpy().tobytes()


def from_bytes(stored: bytes, dtype: torch.dtype, width: int) -> Tensor:
    """[tokens, width]"""
    return torch.frombuffer(bytearray(stored), dtype=dtype).view(-1, width)
