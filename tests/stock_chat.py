"""Two-turn conversations with stock `generate`: the baseline for captions, and the tests' reference."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image

from smart_solver.chat.conversation import Turn, message

Tokens = tuple[int, ...]


@torch.inference_mode()
def stock_conversations(
    model: Any, processor: Any, pictures: Sequence[Image.Image], turns: Sequence[Turn]
) -> list[list[Tokens]]:
    """One `generate` call a turn, each from pixels, with the history carried as token ids so that replies compare."""
    stops = model.generation_config.eos_token_id
    stops = set(stops) if isinstance(stops, list) else {stops}
    history = [message("user", turns[0].prompt, {"type": "image"})]
    opening = processor.apply_chat_template(history, add_generation_prompt=True)
    inputs = processor(
        text=[opening] * len(pictures), images=[[p] for p in pictures], padding=True, return_tensors="pt"
    ).to(model.device, model.dtype)
    rows = [ids[mask.bool()].tolist() for ids, mask in zip(inputs.input_ids, inputs.attention_mask, strict=True)]
    kinds = inputs.pop("mm_token_type_ids", None)
    if kinds is not None:
        kinds = [row[mask.bool()].tolist() for row, mask in zip(kinds, inputs.attention_mask, strict=True)]
    replies: list[list[Tokens]] = [[] for _ in pictures]
    for number, turn in enumerate(turns):
        if number:
            history += [message("assistant", "REPLY"), message("user", turn.prompt)]
            suffix = processor.apply_chat_template(history, add_generation_prompt=True).rpartition("REPLY")[2]
            bridge = processor.tokenizer.encode(suffix, add_special_tokens=False)
            rows = [[*row, *said[-1], *bridge] for row, said in zip(rows, replies, strict=True)]
        inputs["input_ids"] = _pad_left(rows, processor.tokenizer.pad_token_id, model.device)
        inputs["attention_mask"] = _pad_left([[1] * len(row) for row in rows], 0, model.device)
        if kinds is not None:
            longer = [kind + [0] * (len(row) - len(kind)) for kind, row in zip(kinds, rows, strict=True)]
            inputs["mm_token_type_ids"] = _pad_left(longer, 0, model.device)
        output = model.generate(**inputs, max_new_tokens=turn.max_tokens, do_sample=False)
        for said, new in zip(replies, output[:, inputs.input_ids.shape[1] :].tolist(), strict=True):
            said.append(tuple(new[: next((at for at, token in enumerate(new) if token in stops), len(new))]))
    return replies


def _pad_left(rows: Sequence[list[int]], value: int, device: torch.device) -> torch.Tensor:
    width = max(map(len, rows))
    return torch.tensor([[value] * (width - len(row)) + row for row in rows], device=device)
