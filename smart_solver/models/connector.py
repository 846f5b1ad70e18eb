"""One model's trained bridge from the picture to T5."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from smart_solver.models.parts import Parts
from smart_solver.puzzle import LETTERS


@dataclass(frozen=True)
class Inputs:
    """A batch, padded on the right. Each mask is [batch, tokens], with 1 where there is something to read."""

    vit_tokens: Tensor
    """[batch, tokens, ViT width]"""
    sam_tokens: Tensor | None
    """[batch, tokens, SAM width]"""
    sam_mask: Tensor | None
    question_ids: Tensor
    """[batch, tokens], for the Q-Former"""
    question_mask: Tensor
    prompt_ids: Tensor
    """[batch, tokens], for T5"""
    prompt_mask: Tensor


class Connector(nn.Module):
    """Its tensors are fp32 whatever the backbone's type, because small updates vanish in bf16."""

    def __init__(self, parts: Parts, sam_width: int | None, classifies: bool = False) -> None:
        super().__init__()
        self.query_tokens = copy.deepcopy(parts.query_tokens)
        self.qformer = copy.deepcopy(parts.qformer)
        self.sam_projection = nn.Linear(sam_width, parts.vit.config.hidden_size) if sam_width else None
        self.language_projection = copy.deepcopy(parts.language_projection)
        self.gain = parts.gain
        if classifies:
            width = parts.t5.config.d_model
            self.head = nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, len(LETTERS))
            )
        self.float()

    def forward(self, inputs: Inputs) -> Tensor:
        """The picture as T5 reads it: [batch, queries, T5 width]."""
        tokens, mask = self.join(inputs)
        queries = self.query_tokens.expand(len(tokens), -1, -1)
        states = self.qformer(
            input_ids=inputs.question_ids,
            attention_mask=prefix_mask(queries, inputs.question_mask),
            query_embeds=queries,
            encoder_hidden_states=tokens,
            encoder_attention_mask=mask,
        ).last_hidden_state
        projected: Tensor = self.language_projection(states[:, : queries.shape[1]])
        return self.gain * projected

    def join(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """The ViT's tokens and then SAM's, [batch, tokens, ViT width], with their mask."""
        vit = inputs.vit_tokens
        if self.sam_projection is None or inputs.sam_tokens is None or inputs.sam_mask is None:
            return vit, None
        sam = self.sam_projection(inputs.sam_tokens.float())
        return torch.cat([vit, sam.to(vit.dtype)], dim=1), prefix_mask(vit, inputs.sam_mask)


def prefix_mask(prefix: Tensor, mask: Tensor) -> Tensor:
    """Extends `mask` [batch, tokens] to the left, over `prefix` [batch, more tokens, width]."""
    return torch.cat([mask.new_ones(prefix.shape[:2]), mask], dim=1)
