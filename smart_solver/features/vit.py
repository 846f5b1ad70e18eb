"""A frozen vision tower's tokens: kept on disk as far as `cache.vit_gb` allows, and otherwise computed again."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from smart_solver.chat.conversation import LazyPicture
from smart_solver.config import CacheSettings, Settings
from smart_solver.features.filling import Entries, fill, in_batches
from smart_solver.features.pixels import from_bytes, load_pixels, normalise, pixel_batches, to_bytes
from smart_solver.runtime import hub
from smart_solver.runtime.cache import Store
from smart_solver.runtime.disk import nearest_existing
from smart_solver.runtime.files import user_path
from smart_solver.runtime.machine import Machine
from smart_solver.runtime.memory import AdaptiveBatchSize
from smart_solver.runtime.pictures import prepare_picture

TITLE = "ViT tokens"

Pictures = Mapping[bytes, LazyPicture]
"""By their keys in the cache."""


class VisionEncoder(nn.Module):
    """A frozen ViT or DETR, with the scaling of pixels that it was trained on. `options` go to its forward pass."""

    def __init__(self, network: Any, image_processor: Any, **options: Any) -> None:
        super().__init__()
        self.network = network.requires_grad_(False).eval()
        self._processor, self._options = image_processor, options

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        """uint8 [batch, size, size, 3] to [batch, tokens, width]: a ViT's patches, or DETR's object queries."""
        values = normalise(pixels.to(self.network.device), self._processor).to(self.network.dtype)
        tokens: Tensor = self.network(pixel_values=values, **self._options).last_hidden_state
        return tokens


class VitTokens:
    """Gives a picture's tokens from the cache, or else from `encoder`, which is the vision tower of `model`."""

    def __init__(
        self,
        encoder: Callable[[Tensor], Tensor],
        model: str,
        picture_size: int,
        batch_size: int,
        settings: Settings,
        machine: Machine,
    ) -> None:
        recipe = {
            "model": hub.fingerprint(model, settings.cache.dir),
            "precision": machine.precision,
            "picture_size": picture_size,
            "crop": settings.data.crop,
        }
        self.encoder, self.picture_size, self._settings, self._machine = encoder, picture_size, settings, machine
        self._store = Store(settings.cache.dir, "vit", recipe)
        self._batches = AdaptiveBatchSize(batch_size, "choose a smaller vision model or picture size")
        white = load_pixels(partial(prepare_picture, None, picture_size, False))
        self._blank = encoder(white[None])[0].cpu()
        self.width = self._blank.shape[1]

    def keep(self, pictures: Pictures) -> None:
        """Stores these pictures' tokens, as far as this rank's part of the room goes."""
        fill(self._store, self._fitting(pictures), TITLE, self._compute)

    def keep_quietly(self, pictures: Pictures) -> None:
        """`keep` for a few pictures in the middle of another stage."""
        with self._store.writer() as add:
            for batch in self._compute(self._fitting(pictures)):
                add(batch)

    def keep_together(self, pictures: Pictures) -> None:
        """`keep`, with each rank computing a shard for all."""
        self.keep(dict(self._machine.ranks.shard(list(pictures.items()))))
        self._machine.ranks.barrier()
        self._store.refresh()

    def load(self, key: bytes | None, picture: LazyPicture) -> Tensor:
        """Safe in a thread. Stored tokens [tokens, width], or else pixels [size, size, 3] for `finish` to encode."""
        if key is None:
            return self._blank
        if key in self._store:
            return from_bytes(self._store.read([key])[0], self._blank.dtype, self.width)
        return load_pixels(picture)

    def finish(self, loaded: Sequence[Tensor]) -> list[Tensor]:
        """From what `load` gave: [tokens, width] for each picture, on any device."""
        encoded = self._encode([pixels for pixels in loaded if pixels.ndim == 3])
        return [next(encoded) if tensor.ndim == 3 else tensor for tensor in loaded]

    def stack(self, loaded: Sequence[Tensor]) -> Tensor:
        """[batch, tokens, width] on the model's device."""
        return torch.stack([tokens.to(self._machine.device, non_blocking=True) for tokens in self.finish(loaded)])

    @cached_property
    def _room(self) -> int:
        """The pictures that this rank may still add."""
        return disk_budget(self._settings.cache)[1] // self._machine.ranks.size // self._blank.nbytes

    def _fitting(self, pictures: Pictures) -> Pictures:
        """Those that the cache lacks, as far as the room goes. They are taken to be stored next."""
        missing = [(key, picture) for key, picture in pictures.items() if key not in self._store]
        if not missing:
            return {}
        fitting = dict(missing[: self._room])
        self._room -= len(fitting)
        return fitting

    def _encode(self, pixels: Sequence[Tensor]) -> Iterator[Tensor]:
        return self._batches.map(lambda some: self.encoder(torch.stack(list(some))), pixels)

    def _compute(self, pictures: Pictures) -> Entries:
        size = self._batches.size
        batches = pixel_batches(list(pictures.values()), size)
        with self._machine.reusing_memory():
            yield from in_batches(pictures, (to_bytes(each) for batch in batches for each in self._encode(batch)), size)


def disk_budget(cache: CacheSettings) -> tuple[int, int]:
    """The bytes that all ViTs' tokens take, and those left until `cache.vit_gb`, or half the free disk, is spent."""
    folder = user_path(cache.dir)
    spent = sum(shard.stat().st_size for shard in folder.glob("v*/vit-*/*.safetensors"))
    limit = min(cache.vit_gb * 1e9, (shutil.disk_usage(nearest_existing(folder)).free + spent) / 2)
    return spent, max(0, int(limit - spent))
