"""The same modules, driven in the plain way: from pixels, in the order given, through stock T5 calls."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.activations import ACT2FN
from transformers.modeling_outputs import BaseModelOutput

from smart_solver.features.pixels import load_pixels
from smart_solver.puzzle import Detail, Puzzle
from smart_solver.runtime.prefetch import prefetch_map
from smart_solver.solvers.routed.experts import Expert
from smart_solver.solvers.t5.network import share_attention_mask
from smart_solver.solvers.t5.prompts import Example, Ids


@contextmanager
def as_stock(expert: Expert) -> Iterator[None]:
    """Gives T5 back its own attention, and the unfused activation that Flan-T5's config names."""
    assembled = "t5" in expert.settings.solver.models()
    fused = {layer: layer.act for layer in expert.t5.modules() if assembled and hasattr(layer, "wi_0")}
    for layer in fused:
        layer.act = ACT2FN["gelu_new"]
    for stack in (expert.t5.get_encoder(), expert.t5.get_decoder()):
        stack.set_attn_implementation("sdpa")
    try:
        yield
    finally:
        share_attention_mask(expert.t5)
        for layer, activation in fused.items():
            layer.act = activation


def examples_of(expert: Expert, puzzles: Sequence[Puzzle]) -> list[Example]:
    return expert.examples(puzzles, [Detail.CAPTION] * len(puzzles))


def pixels_of(expert: Expert, puzzles: Sequence[Puzzle]) -> Tensor:
    """uint8 [batch, size, size, 3], decoded in threads as a data loader's workers would."""
    assert expert.vit
    pictures = [expert.features.picture(puzzle, expert.vit.picture_size) for puzzle in puzzles]
    return torch.stack(list(prefetch_map(load_pixels, pictures)))


def t5_inputs(expert: Expert, examples: Sequence[Example], pixels: Tensor, sam: bool = True) -> dict[str, Any]:
    """What T5's decoder is handed once InstructBLIP has read the pictures, from their pixels, and the prompts."""
    assert expert.vit
    batch = expert.load(examples, list(expert.vit.encoder(pixels)))
    encoded = expert.encode(batch if sam else replace(batch, sam=None))
    return {"encoder_outputs": BaseModelOutput(encoded.states), "attention_mask": encoded.mask}


def labels_of(expert: Expert, answers: Sequence[Ids]) -> Tensor:
    return pad_sequence([torch.tensor(ids) for ids in answers], True, -100).to(expert.machine.device)
