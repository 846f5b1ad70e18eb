"""SAM from either of its two homes, behind one face: transformers' models, and Meta's `.pth` files."""

import copy
import pickle
from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

import torch
import transformers  # Its classes load on first use, which a full cache never comes to.
from torch import Tensor, nn
from torch.nn import functional

from smart_solver.errors import InputError
from smart_solver.runtime import hub

PATCH = 16


class SamNetwork(Protocol):
    model: nn.Module
    layers: nn.ModuleList
    """The encoder's."""

    def encode(self, values: Tensor) -> Tensor:
        """Normalised pixels [batch, 3, size, size] to maps [batch, width, side, side]."""

    def decode(self, picture: Tensor, points: Tensor) -> Tensor:
        """One map [1, width, side, side], as the mask decoder leaves it for each of the `points` [points, 2].

        The result is [points, side * side, width].
        """


def load_sam(model: str, size: int) -> SamNetwork:
    """In fp32 on the CPU, for pictures of `size` pixels."""
    return MetaSam(model, size) if hub.is_pth(model) else HubSam(model, size)


def sam_width(model: str) -> int:
    if hub.is_pth(model):
        return len(_read_pth(model)["image_encoder.neck.0.weight"])
    config = hub.load(transformers.AutoConfig, model)
    if config.model_type != "sam":
        raise InputError(f"sam.model={model}: this is a {config.model_type} model, not SAM")
    return int(config.vision_config.output_channels)


class HubSam:
    def __init__(self, name: str, size: int) -> None:
        sam = hub.load_weights(transformers.SamModel, name, dtype=torch.float32)
        if size != sam.config.vision_config.image_size:
            config = copy.deepcopy(sam.config)
            weights = sam.state_dict()
            config.vision_config.image_size = config.prompt_encoder_config.image_size = size
            config.prompt_encoder_config.image_embedding_size = size // PATCH
            with torch.device("meta"):
                sam = transformers.SamModel(config)
            _load_resampled(sam, weights)
        self.model: Any = sam.eval()
        self.layers = sam.vision_encoder.layers

    def encode(self, values: Tensor) -> Any:
        return self.model.vision_encoder(values).last_hidden_state

    def decode(self, picture: Tensor, points: Tensor) -> Any:
        sam = self.model
        labels = points.new_ones(1, len(points), 1)
        prompts, no_mask = sam.prompt_encoder(points[None, :, None], labels, None, None)
        tokens = _with_outputs(sam.mask_decoder, prompts[0])[None]
        each = (len(points), -1, -1, -1)
        places = sam.get_image_wide_positional_embeddings().expand(each)
        return sam.mask_decoder.transformer(tokens, (picture + no_mask).expand(each), places, None)[1][:, 0]


class MetaSam:
    """The sizes are read off the file's tensors, so one loader serves ViT-B, -L and -H."""

    def __init__(self, path: str, size: int) -> None:
        try:
            from segment_anything import modeling
        except ImportError as error:
            raise InputError(f"sam.model={path} needs Meta's package: pip install segment-anything") from error
        weights = _read_pth(path)
        try:
            self.model: Any = _build_meta_sam(modeling, weights, size).eval()
            _load_resampled(self.model, weights)
        except (KeyError, RuntimeError) as error:
            raise InputError(f"sam.model={path}: its tensors are not those of SAM ({error!r:.200})") from error
        self.layers = self.model.image_encoder.blocks

    def encode(self, values: Tensor) -> Any:
        return self.model.image_encoder(values)

    def decode(self, picture: Tensor, points: Tensor) -> Any:
        sam = self.model
        each = (len(points), -1, -1, -1)
        prompts, no_mask = sam.prompt_encoder((points[:, None], points.new_ones(len(points), 1)), None, None)
        places = sam.prompt_encoder.get_dense_pe().expand(each)
        return sam.mask_decoder.transformer(picture + no_mask, places, _with_outputs(sam.mask_decoder, prompts))[1]


def _with_outputs(decoder: Any, prompts: Tensor) -> Tensor:
    """The decoder's own tokens before each prompt's: [points, tokens, width]."""
    outputs = torch.cat([decoder.iou_token.weight, decoder.mask_tokens.weight])
    return torch.cat([outputs.expand(len(prompts), -1, -1), prompts.to(outputs.dtype)], dim=1)


def _read_pth(path: str) -> dict[str, Tensor]:
    try:
        weights = torch.load(hub.pin(path), map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise InputError(f"sam.model={path}: cut short, or not a file of plain tensors") from error
    if not isinstance(weights, dict) or "image_encoder.neck.0.weight" not in weights:
        raise InputError(f"sam.model={path}: not one of Meta's SAM checkpoints")
    return weights


def _build_meta_sam(modeling: Any, weights: Mapping[str, Tensor], size: int) -> Any:
    _, side, _, hidden = weights["image_encoder.pos_embed"].shape
    depth = sum(name.endswith("attn.rel_pos_h") for name in weights)
    tables = [weights[f"image_encoder.blocks.{layer}.attn.rel_pos_h"] for layer in range(depth)]
    windows = [(len(table) + 1) // 2 for table in tables]
    width = len(weights["image_encoder.neck.0.weight"])
    encoder = modeling.ImageEncoderViT(
        img_size=size,
        embed_dim=hidden,
        depth=depth,
        num_heads=hidden // tables[0].shape[1],
        mlp_ratio=len(weights["image_encoder.blocks.0.mlp.lin1.weight"]) / hidden,
        out_chans=width,
        norm_layer=partial(nn.LayerNorm, eps=1e-6),
        use_rel_pos=True,
        window_size=min(windows),
        global_attn_indexes=[layer for layer, window in enumerate(windows) if window == side],
    )
    prompts = modeling.PromptEncoder(width, (size // PATCH, size // PATCH), (size, size), mask_in_chans=16)
    transformer = modeling.TwoWayTransformer(depth=2, embedding_dim=width, num_heads=8, mlp_dim=2048)
    return modeling.Sam(encoder, prompts, modeling.MaskDecoder(transformer_dim=width, transformer=transformer))


def _load_resampled(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """The same weights serve another picture size once the position tables are resampled."""
    fitted = {name: tensor.float() for name, tensor in weights.items()}
    for name, wanted in model.state_dict().items():
        if "pos" in name and fitted[name].shape != wanted.shape:
            fitted[name] = _resample(fitted[name], wanted.shape)
    model.load_state_dict(fitted, assign=True)


def _resample(table: Tensor, shape: torch.Size) -> Tensor:
    """`pos_embed` is [1, side, side, width]; a global layer's `rel_pos` is [2 * side - 1, head width]."""
    if table.ndim == 4:
        grid = functional.interpolate(table.permute(0, 3, 1, 2), shape[1:3], mode="bicubic", antialias=True)
        return grid.permute(0, 2, 3, 1).contiguous()
    return functional.interpolate(table.T[None], shape[0], mode="linear")[0].T.contiguous()
