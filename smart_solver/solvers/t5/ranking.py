"""The likelihood of several answers in one pass of T5's decoder.

A puzzle's answers lie end to end under a block-diagonal mask. T5's positions are relative, so each answer scores
exactly as it would alone, and the prompt's keys and values are computed once for all of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

NO_ANSWER = -1


@dataclass(frozen=True)
class Encoded:
    """T5's reading of picture and prompt: `states` [batch, tokens, width], `mask` [batch, tokens]."""

    states: Tensor
    mask: Tensor


@dataclass(frozen=True)
class Packed:
    """`tokens` and `owners` are [batch, tokens]. A token's owner is its answer's index, or NO_ANSWER for padding."""

    tokens: Tensor
    owners: Tensor
    most: int


def pack(answers: Sequence[Sequence[Sequence[int]]], device: torch.device) -> Packed:
    """From the token ids of each answer of each puzzle."""
    tokens = [torch.tensor([token for answer in row for token in answer]) for row in answers]
    owners = [torch.tensor([index for index, answer in enumerate(row) for _ in answer]) for row in answers]
    padded = pad_sequence(tokens, True).to(device), pad_sequence(owners, True, NO_ANSWER).to(device)
    return Packed(*padded, max(map(len, answers)))


def pad(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Token ids and their mask, [batch, tokens], padded on the right."""
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-1).to(device)
    return ids.clamp(min=0), (ids >= 0).long()


def write_greedily(t5: Any, encoded: Encoded, max_tokens: int) -> Tensor:
    """[batch, tokens], without the start token."""
    reading = {"encoder_outputs": BaseModelOutput(encoded.states), "attention_mask": encoded.mask}
    tokens: Tensor = t5.generate(**reading, max_new_tokens=max_tokens, do_sample=False, num_beams=1)
    return tokens[:, 1:]


def packed_logits(t5: Any, encoded: Encoded, answers: Packed) -> Tensor:
    """[batch, tokens, vocabulary]"""
    owners = answers.owners
    starts = owners != functional.pad(owners[:, :-1], (1, 0), value=NO_ANSWER)
    previous = answers.tokens.roll(1, dims=1).masked_fill(starts, t5.config.decoder_start_token_id)
    hidden = ~(owners[:, :, None] == owners[:, None, :]).tril()
    dtype = encoded.states.dtype
    bias = torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, torch.finfo(dtype).min / 2)
    logits: Tensor = t5(
        encoder_outputs=(encoded.states,),
        attention_mask=encoded.mask,
        decoder_input_ids=previous,
        decoder_attention_mask=bias[:, None],
        use_cache=False,
    ).logits
    return logits


def log_likelihoods(logits: Tensor, answers: Packed) -> Tensor:
    """[batch, most answers]: each answer's summed log-probability, and -inf past a puzzle's last answer."""
    losses = functional.cross_entropy(logits.flatten(0, 1).float(), answers.tokens.flatten(), reduction="none")
    owned = _owned(answers)
    sums = -(losses.view_as(answers.tokens)[:, None, :] * owned).sum(-1)
    return sums.masked_fill(~owned.any(-1), -torch.inf)


def is_greedy(logits: Tensor, answers: Packed) -> Tensor:
    """[batch, most answers]: whether each of its tokens is the likeliest, so that `generate` would write it."""
    owned = _owned(answers)
    strays = logits.argmax(-1) != answers.tokens
    return owned.any(-1) & ~(owned & strays[:, None, :]).any(-1)


def _owned(answers: Packed) -> Tensor:
    """[batch, most answers, tokens]"""
    return answers.owners[:, None, :] == torch.arange(answers.most, device=answers.owners.device)[:, None]
