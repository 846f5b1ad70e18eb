"""SAM's picture encoder, pooled to a grid of tokens."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers  # Its classes load on first use, which a full cache never comes to.
from torch import Tensor
from torch.nn import functional

from smart_solver import hub
from smart_solver.config import Settings
from smart_solver.errors import InputError
from smart_solver.machine import Machine
from smart_solver.perception.pixels import normalise, pixel_batches

COMPILE_FROM = 4000
"""With fewer pictures, compiling takes longer than it saves."""


def sam_recipe(settings: Settings, machine: Machine) -> dict[str, Any]:
    sam = settings.sam
    return {
        "model": hub.fingerprint(sam.model, settings.cache.dir),
        "precision": machine.precision,
        "picture_size": sam.picture_size,
        "grid": sam.grid,
        "crop": settings.data.crop,
    }


def sam_width(model: str) -> int:
    config = hub.load(transformers.AutoConfig, model)
    if config.model_type != "sam":
        raise InputError(f"sam.model={model}: this is a {config.model_type} model, not SAM")
    return int(config.vision_config.output_channels)


class SamEncoder:
    def __init__(self, settings: Settings, machine: Machine) -> None:
        self._sam, self._crop, self._machine = settings.sam, settings.data.crop, machine
        self._processor = hub.load(transformers.AutoImageProcessor, self._sam.model)
        encoder = hub.load_weights(transformers.SamModel, self._sam.model, dtype=machine.dtype).vision_encoder
        self.encoder = _resized(encoder, self._sam.picture_size).to(machine.device, machine.dtype).eval()

    def compile(self) -> None:
        """Layer by layer, so that only two graphs are built: a windowed and a global one."""
        for layer in self.encoder.layers:
            layer.compile(dynamic=False)

    def encode(self, pictures: Sequence[Path]) -> Iterator[Tensor]:
        """fp16 [grid * grid, width] for each picture, in order."""
        if self._machine.can_compile and len(pictures) >= COMPILE_FROM:
            self.compile()
        # A CPU gains nothing from a batch at this size, and its attention maps would only crowd the memory.
        batch_size = self._sam.batch_size if self._machine.is_gpu or self._sam.picture_size < 512 else 1
        with self._machine.reusing_memory():
            for pixels in pixel_batches(pictures, self._sam.picture_size, self._crop, batch_size):
                yield from self.tokens(pixels)

    @torch.inference_mode()
    def tokens(self, pixels: Tensor) -> Tensor:
        """uint8 [batch, size, size, 3] to fp16 [batch, grid * grid, width], on the CPU."""
        values = normalise(pixels.to(self._machine.device), self._processor).to(self._machine.dtype)
        maps = self.encoder(values).last_hidden_state
        return functional.adaptive_avg_pool2d(maps.float(), self._sam.grid).flatten(2).transpose(1, 2).half().cpu()


def _resized(encoder: Any, size: int) -> Any:
    """The encoder for pictures of another size: the same weights, with the position tables resampled."""
    if size == encoder.config.image_size:
        return encoder
    config = copy.deepcopy(encoder.config)
    config.image_size = size
    with torch.device("meta"):
        resized = transformers.SamVisionModel(config).vision_encoder
    weights = encoder.state_dict()
    for name, wanted in resized.state_dict().items():
        if weights[name].shape != wanted.shape:
            weights[name] = _resample(weights[name].float(), wanted.shape)
    resized.load_state_dict(weights, assign=True)
    return resized


def _resample(table: Tensor, shape: torch.Size) -> Tensor:
    """`pos_embed` is [1, side, side, width]; a global layer's `rel_pos` is [2 * side - 1, head width]."""
    if table.ndim == 4:
        grid = functional.interpolate(table.permute(0, 3, 1, 2), shape[1:3], mode="bicubic", antialias=True)
        return grid.permute(0, 2, 3, 1).contiguous()
    return functional.interpolate(table.T[None], shape[0], mode="linear")[0].T.contiguous()
