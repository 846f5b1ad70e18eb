"""A tiny random Qwen3.5 with Qwen3.8's chat template, whose replies have a set form. Only its letter is left open.

The first channels of its hidden state say which word came last. No layer writes to them, and the output head reads
them to forbid every word that may not follow. The letters are read from the other channels, so their likelihoods
depend on the whole prompt and the picture, as a real model's do.
"""

from importlib.metadata import distribution

import torch
import transformers

from tests import random_models

THOUGHT, CALL, END = "Let me count.", "<tool_call>", "<|im_end|>"
CODE = "r = g = 90\nif (r<=80)|(g>50):\n    print(picture.size, 'a<b>c')\nshow(picture)"
FUNCTION = f"\n<function=python>\n<parameter=code>\n{CODE}\n</parameter>\n</function>\n"
LETTERS = [f" {letter}" for letter in "ABCDE"]
USUAL = {
    "\n": [THOUGHT],
    THOUGHT: ["</think>"],
    "</think>": ["\n\n"],
    "\n\n": ["Answer:"],
    "Answer:": LETTERS,
    CALL: [FUNCTION],
    FUNCTION: ["</tool_call>"],
}
"""What follows each word. Any other is followed by the end of the turn."""
RARE = {THOUGHT: THOUGHT, "\n\n": CALL}
"""What may follow instead. A request's `logit_bias` makes it likely: by 5 about as likely as not, and by 15 certain."""

TEXT = {"vocab_size": 400, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.1}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 2**17}
TEXT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
TEXT |= {"layer_types": ["linear_attention", "full_attention"]}
TEXT |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
"""vLLM's kernels need heads of these sizes."""


@torch.no_grad()
def save(folder, texts):
    torch.manual_seed(0)
    random_models.save_qwen(folder, texts, "Qwen3_5", VISION | {"initializer_range": 0.1}, TEXT, torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.chat_template = distribution("trl").locate_file("trl/chat_templates/qwen3_8_v2.jinja").read_text()
    processor.tokenizer.add_tokens([*USUAL, *LETTERS, "<think>", "</tool_call>"])
    processor.save_pretrained(folder)
    ids = processor.tokenizer.convert_tokens_to_ids

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    embeddings, head, channels = model.get_input_embeddings().weight, model.lm_head.weight, len(USUAL) + 1
    for name, weight in model.model.language_model.named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            weight[:channels] = 0
    embeddings[:, :channels], embeddings[:, 0] = 0, 5
    head.zero_()
    head[ids(LETTERS)] = 0.2 * torch.randn(len(LETTERS), head.shape[1])
    head[:, :channels] = -10
    head[ids(END), 0] = 0
    for channel, (word, following) in enumerate(USUAL.items(), 1):
        embeddings[ids(word), 0], embeddings[ids(word), channel] = 0, 5
        head[ids(following), channel] = 0
        if word in RARE:
            head[ids(RARE[word]), channel] = -1
    model.generation_config.repetition_penalty = None
    model.to(torch.bfloat16).save_pretrained(folder)
