"""`solver.head=number`: a value model that reads each number by its size, and writes a whole number.

To T5, 17 and 18 are two unrelated words. From a few thousand examples it learns sums far better if they are close.
"""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from smart_solver.evaluation.numerals import BELOW_100
from smart_solver.solvers.t5.prompts import Ids, Prompter

ZERO = 2**24
"""A number's token is this plus its value, which is past any vocabulary."""
DIGITS = re.compile(r"([0-9]{1,9})")
WORDS = re.compile(rf"\b(?:{'|'.join(reversed(BELOW_100))})\b", re.IGNORECASE | re.ASCII)
TYPICAL = 16
"""The size of a number in a puzzle for children. Inputs and outputs are centred on it."""
SIZE_GAIN = 1.2
"""How strongly a number's size is added to its embedding."""


class NumberPrompter(Prompter):
    """Each whole number is one token, whether it is in digits or, below 100, in words."""

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        in_digits = (WORDS.sub(lambda word: str(BELOW_100.index(word[0].lower())), text) for text in texts)
        pieces = [DIGITS.split(text) for text in in_digits]  # Words and numbers in turn.
        words = iter(super().encode([piece.strip() for own in pieces for piece in own[::2]]))
        return [
            list(chain.from_iterable([ZERO + int(piece)] if at % 2 else next(words) for at, piece in enumerate(own)))
            for own in pieces
        ]


def number_tokens(tokenizer: Any, largest: int) -> list[Ids]:
    """T5's own tokens of each number from 0 to `largest`, without the bare space that some start with."""
    space = tokenizer.convert_tokens_to_ids("▁")
    found = tokenizer([str(number) for number in range(largest + 1)], add_special_tokens=False).input_ids
    return [[token for token in ids if token != space] or ids for ids in found]


class NumberLayers(nn.Module):
    """Adds a sense of size to what T5 knows of each number, whose `tokens` it is given."""

    embeddings: Tensor
    outputs: Tensor

    def __init__(self, t5: Any, tokens: Sequence[Ids]) -> None:
        super().__init__()
        for name, layer in (("embeddings", t5.get_input_embeddings()), ("outputs", t5.get_output_embeddings())):
            rows = torch.stack([layer.weight.detach()[ids].float().mean(0) for ids in tokens])  # [numbers, width]
            self.register_buffer(name, rows, persistent=False)
        width = t5.config.d_model
        self.gain = SIZE_GAIN * self.embeddings.std().item()
        if t5.config.scale_decoder_outputs:
            self.outputs *= width**-0.5
        self.reader = nn.Linear(2, width, bias=False)
        self.writer = nn.Linear(width, 2 + len(tokens))
        nn.init.normal_(self.reader.weight, std=0.5)
        nn.init.zeros_(self.writer.weight)
        nn.init.zeros_(self.writer.bias)

    def embed(self, ids: Tensor, table: nn.Module) -> Tensor:
        """[batch, tokens] to [batch, tokens, width]. A word's embedding comes from T5's `table`."""
        is_number = ids >= ZERO
        words = table(ids.masked_fill(is_number, 0))
        values = (ids - ZERO).clamp(min=0)
        known = self.embeddings[values.clamp(max=len(self.embeddings) - 1)]
        # The second feature spreads out the small numbers, which the first hardly tells apart.
        sizes = torch.stack([values / TYPICAL - 1, 3 * (2 * values / TYPICAL).tanh() - 2], dim=-1)
        with torch.autocast(ids.device.type, enabled=False):
            numbers = known + self.gain * self.reader(sizes)
        return torch.where(is_number[..., None], numbers.to(words.dtype), words)

    def forward(self, state: Tensor) -> Tensor:
        """T5's first decoder state [batch, width] to log-probabilities [batch, numbers].

        They are a score for each number, which starts as T5's own, times a peak around an estimate, which learns sums.
        """
        learned = self.writer(functional.layer_norm(state, state.shape[1:]))
        estimate = TYPICAL + 3 * learned[:, :1]
        spread = (1.5 + 0.3 * learned[:, 1:2]).clamp(-2, 4).exp()
        scores = state @ self.outputs.T + 0.3 * learned[:, 2:]
        distances = (torch.arange(scores.shape[1], device=state.device) - estimate) / spread
        log_probabilities: Tensor = (scores - (1 + distances**2).sqrt()).log_softmax(1)
        return log_probabilities
