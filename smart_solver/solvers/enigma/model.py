"""Enigma-COT: a T5 whose reading of the question looks at the picture K times. (N) is the paper's equation N."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from smart_solver.solvers.t5.ranking import Encoded, Packed, log_likelihoods

NO_PICTURE = -1


@dataclass(frozen=True)
class Visual:
    """Each source's `tokens` [batch, tokens, its width], and one `mask` [batch, all tokens] over them in order."""

    tokens: list[Tensor]
    mask: Tensor


class Hop(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.gate = nn.Linear(2 * width, width, bias=False)

    def forward(self, text: Tensor, picture: Tensor, mask: Tensor) -> Tensor:
        """`text` [batch, words, width] after attending to `picture` [batch, tokens, width] where `mask` is true."""
        attended, _ = self.attention(text, picture, picture, key_padding_mask=~mask, need_weights=False)  # (1)
        gate = torch.sigmoid(self.gate(torch.cat([text, attended], dim=-1)))
        mixed: Tensor = (1 - gate) * text + gate * attended  # (2)
        return mixed


class Enigma(nn.Module):
    """All of it is trained, in fp32. `widths` are those of the frozen sources of picture tokens."""

    def __init__(self, t5: Any, widths: list[int], hops: int, heads: int) -> None:
        super().__init__()
        self.t5 = t5
        width = t5.config.d_model
        self.projections = nn.ModuleList(nn.Linear(source, width) for source in widths)
        self.hops = nn.ModuleList(Hop(width, heads) for _ in range(hops if widths else 0))
        self.eval()

    def encode(self, ids: Tensor, mask: Tensor, visual: Visual | None) -> Encoded:
        """From the prompt's `ids` and `mask`, [batch, words]. A puzzle with no picture keeps T5's own reading."""
        text = fused = self.t5.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
        if visual is None:
            return Encoded(text, mask)
        picture = self._project(visual)
        has_picture = visual.mask.any(1, keepdim=True)
        for hop in self.hops:
            fused = hop(fused, picture, visual.mask | ~has_picture)  # Attention to nothing is NaN.
        return Encoded(torch.where(has_picture[:, :, None], fused, text), mask)

    def forward(self, ids: Tensor, mask: Tensor, visual: Visual, targets: Packed) -> tuple[Tensor, Tensor, Tensor]:
        """Each puzzle's loss on its one target [batch]; and its picture and text [batch, width], for `contrastive`."""
        states = self.encode(ids, mask, visual).states
        is_word = targets.owners == 0
        starts = self.t5.prepare_decoder_input_ids_from_labels(targets.tokens.masked_fill(~is_word, -100))
        output = self.t5(
            encoder_outputs=(states,),
            attention_mask=mask,
            decoder_input_ids=starts,
            use_cache=False,
            output_hidden_states=True,
        )
        losses = -log_likelihoods(output.logits, targets)[:, 0] / is_word.sum(1)
        return losses, _mean(self._project(visual), visual.mask), _mean(output.decoder_hidden_states[-1], is_word)

    def _project(self, visual: Visual) -> Tensor:
        return torch.cat(
            [project(each.float()) for project, each in zip(self.projections, visual.tokens, strict=True)], 1
        )


def contrastive(pictures: Tensor, texts: Tensor, identities: Tensor, temperature: float) -> Tensor:
    """[batch]: how badly each picture [batch, width] picks its own text [batch, width] among the batch's (3, 4).

    `identities` [batch] is equal for puzzles with the same picture, which are no negatives for each other. A puzzle
    with NO_PICTURE is no negative, and has no loss.
    """
    similarity = functional.normalize(pictures.float()) @ functional.normalize(texts.float()).T / temperature
    has_picture = identities != NO_PICTURE
    negatives = (identities[:, None] != identities) & has_picture[:, None] & has_picture
    own = torch.eye(len(identities), dtype=torch.bool, device=identities.device)
    return -similarity.masked_fill(~(own | negatives), -torch.inf).log_softmax(1).diagonal()


def _mean(states: Tensor, mask: Tensor) -> Tensor:
    return (states * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
