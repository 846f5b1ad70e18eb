"""Models with random weights, saved in the hub's format with no download: tiny for tests, full-size for timing."""

import json
import re
import string
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import ByteLevelBPETokenizer

from smart_solver.solvers.routed import router
from smart_solver.solvers.routed.experts import INSTRUCTIONS

Config = dict[str, Any]

QWEN_CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
QWEN_CONTROLS += ["<|image_pad|>", "<|video_pad|>"]
QWEN_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINKING_TEMPLATE = QWEN_TEMPLATE + (
    "{% if add_generation_prompt %}"
    "{{ '<think>\\n' + ('\\n</think>\\n\\n' if enable_thinking is false else '') }}{% endif %}"
)
"""It opens the thoughts, and closes them again if thinking is off."""
T5_CHARACTERS = sorted(set(string.ascii_letters + string.digits + string.punctuation) - set("<{}\\^~`"))
"""As Flan-T5's vocabulary has them."""


def t5_tokenizer(texts: Iterable[str]) -> Any:
    """One token for each word of `texts` and of the prompts, which is near what Flan-T5 spends on plain English."""
    prompts = [*INSTRUCTIONS.values(), router.INSTRUCTION, *router.SKILLS.values(), "Picture Question Options"]
    words = [f"▁{word}" for word in _words([*texts, *prompts])]
    pieces = dict.fromkeys(["<pad>", "</s>", "<unk>", "▁", *T5_CHARACTERS, *(f"▁{c}" for c in T5_CHARACTERS), *words])
    vocabulary = [(piece, -1.0) for piece in [*pieces, "<extra_id_1>", "<extra_id_0>"]]
    return hf.T5Tokenizer(vocab=vocabulary, extra_ids=2)


def save_instructblip(
    folder: Path, texts: Iterable[str], vision: Config, qformer: Config, t5: Config, queries: int, dtype: torch.dtype
) -> None:
    texts = list(texts)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *_words(map(str.lower, texts))]
    bert = hf.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    size = vision.get("image_size", 224)
    pictures = hf.BlipImageProcessor(size={"height": size, "width": size})
    processor = hf.InstructBlipProcessor(pictures, t5_tokenizer(texts), bert, num_query_tokens=queries)
    config = hf.InstructBlipConfig(
        vision_config=vision | {"initializer_range": 0.02},  # The default of 1e-10 makes the model blind.
        qformer_config={"vocab_size": len(words)} | qformer,
        text_config=t5_config(len(processor.tokenizer), t5),
        num_query_tokens=queries,
        image_token_index=processor.tokenizer.convert_tokens_to_ids("<image>"),
    )
    model = hf.InstructBlipForConditionalGeneration._from_config(config, dtype=dtype)
    torch.nn.init.normal_(model.query_tokens, std=0.5)
    _untie(model.language_model)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def t5_config(vocabulary: int, sizes: Config) -> Config:
    flan = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "decoder_start_token_id": 0}
    return {"model_type": "t5", "vocab_size": vocabulary} | flan | sizes


def save_sam(folder: Path, vision: Config, dtype: torch.dtype) -> None:
    width, size = vision.get("output_channels", 256), vision.get("image_size", 1024)
    config = hf.SamConfig(
        vision_config=vision | {"initializer_range": 0.02, "num_pos_feats": width // 2},
        prompt_encoder_config={"hidden_size": width, "image_size": size},
        mask_decoder_config={"hidden_size": width},
        initializer_range=0.02 if width == 256 else 0.2,  # So that a narrow decoder still depends on its prompt.
    )
    model = hf.SamModel._from_config(config, dtype=dtype)
    for name, table in model.vision_encoder.named_parameters():
        if "pos" in name:  # They start at zero, which would hide a fault in their use.
            torch.nn.init.normal_(table, std=0.1)
    model.save_pretrained(folder)
    hf.SamImageProcessor().save_pretrained(folder)


def save_qwen(
    folder: Path, texts: Iterable[str], family: str, vision: Config, text: Config, dtype: torch.dtype
) -> None:
    """`family` is `Qwen2_5_VL`, `Qwen3VL` or `Qwen3_5`. Every token id decodes to text, as in the real vocabulary."""
    tokenizer = _qwen_tokenizer(texts, text["vocab_size"])
    ids = dict(zip(QWEN_CONTROLS, tokenizer.convert_tokens_to_ids(QWEN_CONTROLS), strict=True))
    stops = {"eos_token_id": ids["<|im_end|>"], "pad_token_id": ids["<|endoftext|>"], "bos_token_id": None}
    config = getattr(hf, f"{family}Config")(
        vision_config=vision,
        text_config=text | stops,
        image_token_id=ids["<|image_pad|>"],
        video_token_id=ids["<|video_pad|>"],
        vision_start_token_id=ids["<|vision_start|>"],
        vision_end_token_id=ids["<|vision_end|>"],
    )
    model = getattr(hf, f"{family}ForConditionalGeneration")._from_config(config, dtype=dtype)
    # Stock `generate` cannot take a second turn after a reply that names a picture slot.
    model.lm_head.weight.data[[config.image_token_id, config.video_token_id]] = 0
    model.generation_config = hf.GenerationConfig(repetition_penalty=1.05, **stops)
    model.save_pretrained(folder)
    pictures = hf.Qwen2VLImageProcessor(patch_size=config.vision_config.patch_size)
    videos = hf.Qwen2VLVideoProcessor() if family == "Qwen2_5_VL" else hf.Qwen3VLVideoProcessor()
    processor = hf.Qwen2_5_VLProcessor if family == "Qwen2_5_VL" else hf.Qwen3VLProcessor
    template = THINKING_TEMPLATE if family == "Qwen3_5" else QWEN_TEMPLATE
    processor(pictures, tokenizer, videos, chat_template=template).save_pretrained(folder)


def _qwen_tokenizer(texts: Iterable[str], size: int) -> Any:
    learner = ByteLevelBPETokenizer()
    learner.train_from_iterator(list(texts), size, 1, show_progress=False, special_tokens=QWEN_CONTROLS)
    learned = json.loads(learner.to_str())["model"]
    vocabulary = learned["vocab"] | {f"Ġ{index}_": index for index in range(len(learned["vocab"]), size)}
    merges: Any = [tuple(pair) for pair in learned["merges"]]
    return hf.Qwen2Tokenizer(vocabulary, merges, eos_token="<|im_end|>", extra_special_tokens=QWEN_CONTROLS)


def _untie(t5: Any) -> None:
    """Flan-T5's output head is not its embedding table."""
    head = torch.randn_like(t5.lm_head.weight) * t5.config.d_model**-0.5
    t5.lm_head.weight = torch.nn.Parameter(head)


def _words(texts: Iterable[str]) -> list[str]:
    return sorted({word for text in texts for word in re.findall(r"[A-Za-z]+|\b\d{1,2}\b", text)})
