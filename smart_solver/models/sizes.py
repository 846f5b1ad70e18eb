"""What a model will put on the disk, worked out from its configuration before any weight is loaded."""

from typing import Any, NamedTuple

import torch
from transformers import InstructBlipQFormerModel, T5ForConditionalGeneration

from smart_solver.config import EnigmaSettings, RoutedSettings
from smart_solver.models.eye import eye_config
from smart_solver.models.parts import assembled_configs, fresh_qformer, t5_config, whole_config


class Sizes(NamedTuple):
    """Counts of numbers: those that one model trains, to within its small projections, and one picture's tokens."""

    trained: int
    picture: int


def routed_sizes(solver: RoutedSettings) -> Sizes:
    if solver.instructblip:
        whole = whole_config(solver.instructblip)
        t5, vit, qformer, side = whole.text_config, whole.vision_config, whole.qformer_config, None
    else:
        t5, vit = assembled_configs(solver.parts)
        qformer, side = fresh_qformer(solver.parts, t5.vocab_size, vit.hidden_size), solver.parts.picture_size
    with torch.device("meta"):
        connector, layers = InstructBlipQFormerModel(qformer), T5ForConditionalGeneration(t5).named_modules()
    targets = tuple(f".{target}" for target in solver.lora.targets)
    lora = sum(solver.lora.rank * sum(layer.weight.shape) for name, layer in layers if name.endswith(targets))
    return Sizes(connector.num_parameters() + lora, _token_numbers(vit, side or vit.image_size))


def enigma_sizes(solver: EnigmaSettings) -> Sizes:
    with torch.device("meta"):
        t5 = T5ForConditionalGeneration(config := t5_config(solver.t5))
    trained = t5.num_parameters() + config.vocab_size * config.d_model + 6 * solver.hops * config.d_model**2
    if not (solver.vision and solver.looks):
        return Sizes(trained, 0)
    eye = eye_config(solver.vision)
    return Sizes(
        trained, eye.num_queries * eye.d_model if eye.model_type == "detr" else _token_numbers(eye, solver.picture_size)
    )


def _token_numbers(vit: Any, side: int) -> int:
    return int(((side // vit.patch_size) ** 2 + 1) * vit.hidden_size)
