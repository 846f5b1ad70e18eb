"""What a chat model's frozen vision tower makes of a picture: computed once, and kept as far as `cache.vit_gb` goes."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor
from transformers import BatchFeature

from smart_solver.chat.conversation import Message, Request, Turn
from smart_solver.chat.local import LocalChat, encode
from smart_solver.config import ChatSettings, Settings
from smart_solver.errors import InputError
from smart_solver.features.vit import Pictures, VitTokens
from smart_solver.runtime.cache import digest
from smart_solver.runtime.machine import Machine
from smart_solver.runtime.prefetch import prefetch_map


class PictureTokens:
    """Stands in for the pixels in a model's inputs. All pictures have one size, so a blank one gives the rest.

    `form` is the tower's output for that one.
    """

    def __init__(self, chat: LocalChat, form: Any, config: ChatSettings, settings: Settings, machine: Machine) -> None:
        self._chat, self._form, self._quantize = chat, form, config.quantize
        self.blank = _blank(config.picture_size)
        self._tokens = VitTokens(self._encode, config.model, config.picture_size, config.batch_size, settings, machine)

    @classmethod
    def of(cls, chat: LocalChat, config: ChatSettings, settings: Settings, machine: Machine) -> Self | None:
        """None for a model that cannot be given encoded pictures in transformers' usual form."""
        if "mm_encoder_outputs" not in inspect.signature(chat.model.forward).parameters:
            return None
        form = _run_tower(chat, [_blank(config.picture_size)])
        if not all(len(level) == 1 and isinstance(level[0], Tensor) and level[0].ndim == 2 for level in _levels(form)):
            return None
        return cls(chat, form, config, settings, machine)

    def keep(self, shown: Sequence[Message]) -> None:
        """Stores these pictures' tokens as far as there is room, each rank a shard."""
        self._tokens.keep_together(self._by_key(shown))

    def load(self, shown: Message) -> Tensor:
        """For `attach`. Safe in a thread."""
        [(key, picture)] = self._by_key([shown]).items()
        return self._tokens.load(key, picture)

    def attach(self, inputs: Mapping[str, Any], loaded: Sequence[Tensor]) -> dict[str, Any]:
        """The inputs, with these pictures in place of the blank ones."""
        if not loaded:
            return dict(inputs)
        first, *deeper = self._tokens.stack(loaded).chunk(len(_levels(self._form)), dim=1)
        output = copy.copy(self._form)
        output.pooler_output = first if isinstance(output.pooler_output, Tensor) else list(first)
        if deeper:
            output.deepstack_features = [list(level) for level in deeper]
        others = {name: value for name, value in inputs.items() if not name.startswith("pixel_")}
        return others | {"mm_encoder_outputs": {"image": output}}

    def inputs(self, openings: list[str], requests: Sequence[Request]) -> BatchFeature:
        """For `LocalChat.cached_inputs`. New pictures are stored too, for votes, controls and later runs."""
        shown = [message for request in requests for message in request.messages if message.picture]
        self._tokens.keep_quietly(self._by_key(shown))
        inputs = encode(self._chat.processor, openings, [[self.blank] * len(request.pictures) for request in requests])
        return BatchFeature(self.attach(inputs, list(prefetch_map(self.load, shown))))

    def _by_key(self, shown: Sequence[Message]) -> Pictures:
        return {digest(f"{each.picture_key} {self._quantize}".encode()): each.picture for each in shown if each.picture}

    def _encode(self, pixels: Tensor) -> Tensor:
        """uint8 [batch, size, size, 3] to [batch, levels * tokens, width]."""
        output = _run_tower(self._chat, [Image.fromarray(each.numpy()) for each in pixels])
        return torch.cat([torch.stack(list(level)) for level in _levels(output)], dim=1)


def _blank(size: int) -> Image.Image:
    return Image.new("RGB", (size, size), "white")


@torch.no_grad()
def _run_tower(chat: LocalChat, pictures: Sequence[Image.Image]) -> Any:
    opening, _ = chat.script([Turn("", 0)])
    inputs = encode(chat.processor, [opening] * len(pictures), [[picture] for picture in pictures])
    inputs = inputs.to(chat.model.device, chat.model.dtype)
    tower = chat.model.base_model.get_image_features
    used = inspect.signature(tower).parameters
    return tower(**{name: value for name, value in inputs.items() if name in used}, return_dict=True)


def _levels(output: Any) -> list[Any]:
    """Each holds [tokens, width] for each picture. Qwen3-VL has several, since it feeds several layers."""
    return [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]


def tile_tokens(config: Any, picture_size: int) -> int | None:
    """The tokens of a picture that is smaller than SmolVLM's tile. None for a larger one, or another model."""
    if config.model_type not in ("idefics3", "smolvlm") or picture_size >= config.vision_config.image_size:
        return None
    step = config.vision_config.patch_size * config.scale_factor
    side, rest = divmod(picture_size, step)
    if rest:
        raise InputError(f"solver.picture_size={picture_size}: this model needs a multiple of {step}")
    return int(side**2)


def fit_tile(processor: Any, config: Any, picture_size: int) -> None:
    """SmolVLM's processor would enlarge a small picture to a whole tile, and spend as much on it as on a large one."""
    if tokens := tile_tokens(config, picture_size):
        processor.image_seq_len = tokens
        processor.image_processor.max_image_size = {"longest_edge": picture_size}
