"""SAM's map of a picture, from its encoder or its mask decoder, pooled to a grid of tokens."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from smart_solver.config import Settings
from smart_solver.features.filling import Entries, Feature, in_batches
from smart_solver.features.pixels import from_bytes, normalise, pixel_batches, to_bytes
from smart_solver.features.sam_networks import load_sam, sam_width
from smart_solver.puzzle import Detail
from smart_solver.runtime import hub
from smart_solver.runtime.cache import Store
from smart_solver.runtime.machine import Machine
from smart_solver.runtime.memory import AdaptiveBatchSize, free_memory
from smart_solver.runtime.pictures import prepare_picture

COMPILE_FROM = 4000
"""With fewer pictures, compiling takes longer than it saves."""
POINTS_AT_ONCE = 64
IMAGENET = SimpleNamespace(image_mean=(0.485, 0.456, 0.406), image_std=(0.229, 0.224, 0.225))
"""Every SAM is trained on pixels scaled by these."""


def sam_recipe(settings: Settings, machine: Machine) -> dict[str, Any]:
    sam = settings.sam
    return {
        "model": hub.fingerprint(sam.model, settings.cache.dir),
        "precision": machine.precision,
        "picture_size": sam.picture_size,
        "grid": sam.grid,
        "crop": settings.data.crop,
    } | ({"decoder_points": sam.points} if sam.tokens == "decoder" else {})


class Sam(NamedTuple):
    """fp16 `tokens` [batch, tokens, width], and their `mask` [batch, tokens]."""

    tokens: Tensor
    mask: Tensor


class SamTokens(Feature):
    title, detail = "SAM tokens", Detail.SAM

    def __init__(self, settings: Settings, machine: Machine) -> None:
        super().__init__(Store(settings.cache.dir, "sam", sam_recipe(settings, machine)), machine.ranks)
        self._settings, self._machine = settings, machine
        self._encoder: SamEncoder | None = None

    @cached_property
    def width(self) -> int:
        return sam_width(self._settings.sam.model)

    @property
    def batch_size(self) -> int:
        return self._settings.sam.batch_size

    def bytes_each(self) -> int:
        return 2 * self._settings.sam.grid**2 * self.width

    def compute(self, pictures: Mapping[bytes, Path]) -> Entries:
        self._encoder = self._encoder or SamEncoder(self._settings, self._machine)
        if self._machine.can_compile and max(self.job_size, len(pictures)) >= COMPILE_FROM:
            self._encoder.compile()
        return in_batches(pictures, map(to_bytes, self._encoder.encode(list(pictures.values()))), self.batch_size)

    def unload(self) -> None:
        if self._encoder:
            self._encoder = None
            free_memory()

    def read(self, keys: Sequence[bytes | None]) -> Sam:
        """A row with no key is masked."""
        tokens = torch.zeros(len(keys), self._settings.sam.grid**2, self.width, dtype=torch.float16)
        mask = torch.zeros(tokens.shape[:2], dtype=torch.long)
        rows = [row for row, key in enumerate(keys) if key]
        for row, stored in zip(rows, self.cache.read([key for key in keys if key]), strict=True):
            tokens[row] = from_bytes(stored, torch.float16, self.width)
            mask[row] = 1
        return Sam(tokens, mask)


class SamEncoder:
    def __init__(self, settings: Settings, machine: Machine) -> None:
        self._sam, self._crop, self._machine = settings.sam, settings.data.crop, machine
        self.network = load_sam(self._sam.model, self._sam.picture_size)
        # From 512 pixels up a CPU gains nothing from a batch, whose attention maps would only crowd the memory.
        size = self._sam.batch_size if machine.is_gpu or self._sam.picture_size < 512 else 1
        self._batches = AdaptiveBatchSize(size, "lower sam.picture_size, or choose a smaller sam.model")
        self._is_compiled = False
        # The decoder stays in fp32: it is small, and bf16 cannot tell neighbouring positions apart.
        for name, part in self.network.model.named_children():
            if name in ("vision_encoder", "image_encoder"):
                part.to(machine.dtype)
        self.network.model.to(machine.device)

    def compile(self) -> None:
        """Layer by layer, so that only two graphs are built: a windowed and a global one."""
        if not self._is_compiled:
            for layer in self.network.layers:
                layer.compile(dynamic=False)
        self._is_compiled = True

    def encode(self, pictures: Sequence[Path]) -> Iterator[Tensor]:
        """fp16 [grid * grid, width] for each picture, in order."""
        lazy = [partial(prepare_picture, path, self._sam.picture_size, self._crop) for path in pictures]
        with self._machine.reusing_memory():
            for pixels in pixel_batches(lazy, self._batches.size):
                yield from self._batches.map(lambda some: self.tokens(torch.stack(list(some))), pixels)

    @torch.inference_mode()
    def tokens(self, pixels: Tensor) -> Tensor:
        """uint8 [batch, size, size, 3] to fp16 [batch, grid * grid, width], on the CPU."""
        values = normalise(pixels.to(self._machine.device), IMAGENET).to(self._machine.dtype)
        if self._is_compiled:  # A short batch is filled up, since another shape would be compiled again.
            values = functional.pad(values, (0, 0, 0, 0, 0, 0, 0, self._batches.size - len(pixels)))
        maps = self.network.encode(values)[: len(pixels)].float()
        if self._sam.tokens == "decoder":
            maps = torch.cat([self._decoded(picture) for picture in maps.split(1)])
        return functional.adaptive_avg_pool2d(maps, self._sam.grid).flatten(2).transpose(1, 2).half().cpu()

    def _decoded(self, picture: Tensor) -> Tensor:
        """A map [1, width, side, side] after the mask decoder, averaged over a point in each cell of a grid."""
        count = self._sam.points
        centres = (torch.arange(count, device=picture.device) + 0.5) * self._sam.picture_size / count
        points = torch.cartesian_prod(centres, centres).view(-1, 2)
        sums = [self.network.decode(picture, some).sum(0) for some in points.split(POINTS_AT_ONCE)]
        return (torch.stack(sums).sum(0) / len(points)).T.reshape(picture.shape)
