"""Enigma-COT: a T5 whose reading of the question looks at the picture K times. (N) is the paper's equation N."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from smart_solver.config import EnigmaSettings
from smart_solver.models.ranking import Encoded, Packed, log_likelihoods, packed_logits, write_greedily

NO_PICTURE = -1


@dataclass(frozen=True)
class Seen:
    """Each source's `tokens` [batch, tokens, its width], and one `mask` [batch, all tokens] over them in order.

    `pictures` [batch] is equal for puzzles with the same picture, and NO_PICTURE for those with none.
    """

    tokens: list[Tensor]
    mask: Tensor
    pictures: Tensor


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

    def __init__(self, t5: Any, widths: list[int], settings: EnigmaSettings, dtype: torch.dtype) -> None:
        super().__init__()
        self.t5, self._settings, self._dtype, width = t5, settings, dtype, t5.config.d_model
        self.projections = nn.ModuleList(nn.Linear(source, width) for source in widths)
        self.hops = nn.ModuleList(Hop(width, settings.heads) for _ in range(settings.hops if widths else 0))
        self.eval()

    def encode(self, ids: Tensor, mask: Tensor, seen: Seen | None) -> Encoded:
        """From the prompt's `ids` and `mask`, [batch, words]. A puzzle with no picture keeps T5's own reading."""
        with self._autocast():
            text = fused = self.t5.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
            if seen is None:
                return Encoded(text, mask)
            picture, has_picture = self._project(seen), seen.mask.any(1, keepdim=True)
            for hop in self.hops:
                fused = hop(fused, picture, seen.mask | ~has_picture)  # Attention to nothing is not a number.
            return Encoded(torch.where(has_picture[:, :, None], fused, text), mask)

    def forward(self, ids: Tensor, mask: Tensor, seen: Seen | None, targets: Packed) -> Tensor:
        """[batch]: each puzzle's loss (5), for its one target."""
        encoded, is_word = self.encode(ids, mask, seen), targets.owners == 0
        with self._autocast():
            labels = targets.tokens.masked_fill(~is_word, -100)
            starts = self.t5.prepare_decoder_input_ids_from_labels(labels)
            reading = {"encoder_outputs": (encoded.states,), "attention_mask": encoded.mask, "use_cache": False}
            output = self.t5(**reading, decoder_input_ids=starts, output_hidden_states=True)
        losses = -log_likelihoods(output.logits, targets)[:, 0] / is_word.sum(1)
        if seen is None or not self._settings.contrastive:
            return losses
        pictures, texts = _mean(self._project(seen), seen.mask), _mean(output.decoder_hidden_states[-1], is_word)
        return losses + self._settings.contrastive * contrastive(
            pictures, texts, seen.pictures, self._settings.temperature
        )

    def rank(self, encoded: Encoded, answers: Packed) -> Tensor:
        """[batch, most answers]: log-likelihoods."""
        return log_likelihoods(self.logits(encoded, answers), answers)

    def logits(self, encoded: Encoded, answers: Packed) -> Tensor:
        with self._autocast():
            return packed_logits(self.t5, encoded, answers)

    def generate(self, encoded: Encoded, max_tokens: int) -> Tensor:
        with self._autocast():
            return write_greedily(self.t5, encoded, max_tokens)

    def _project(self, seen: Seen) -> Tensor:
        return torch.cat(
            [project(each.float()) for project, each in zip(self.projections, seen.tokens, strict=True)], 1
        )

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.t5.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16)


def contrastive(pictures: Tensor, texts: Tensor, identities: Tensor, temperature: float) -> Tensor:
    """[batch]: how badly each picture [batch, width] picks its own text [batch, width] among the batch's (3, 4).

    A text of the same picture, or of none, is no negative. A puzzle with no picture has no loss.
    """
    similarity = functional.normalize(pictures.float()) @ functional.normalize(texts.float()).T / temperature
    has_picture = identities != NO_PICTURE
    negatives = (identities[:, None] != identities) & has_picture[:, None] & has_picture
    own = torch.eye(len(identities), dtype=torch.bool, device=identities.device)
    return -similarity.masked_fill(~(own | negatives), -torch.inf).log_softmax(1).diagonal()


def _mean(states: Tensor, mask: Tensor) -> Tensor:
    return (states * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
