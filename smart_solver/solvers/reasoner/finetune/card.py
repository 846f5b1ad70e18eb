"""The trained adapter as a folder that PEFT loads, with its processor and a model card."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import ModelCardData

from smart_solver.chat.adapters import make_readable
from smart_solver.puzzle import Puzzle
from smart_solver.runtime.files import atomic_folder, write_atomically
from smart_solver.solvers.base import Solver
from smart_solver.solvers.reasoner.finetune.learner import ChatLearner
from smart_solver.solvers.reasoner.finetune.settings import ADAPTER, FinetuneSettings

CARD = """\
---
{metadata}
---

# A LoRA adapter for picture puzzles

It was trained by smart-solver on `{base}`, whose licence applies, as do those of the puzzles.

{facts}

## Use

```python
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

processor = AutoProcessor.from_pretrained(ADAPTER)  # this folder
base = AutoModelForImageTextToText.from_pretrained({arguments})
model = PeftModel.from_pretrained(base, ADAPTER)
```

The picture comes first in the user's message. It is {cropped}scaled into a white square of {size} pixels. Then comes:

{prompt}

The reply is {target}.{thinking}{system}
"""
SAMPLE = Puzzle(source="", id="", group="", question="How many stars?", options=("3", "4", "5"))


def save_adapter(learner: ChatLearner, solver: Solver[FinetuneSettings], train: Sequence[Puzzle]) -> None:
    base, _, revision = solver.config.model.partition("@")
    if Path(base).is_absolute():  # A folder's path means nothing on another machine.
        base = Path(solver.config.model).name
        revision = ""
    lora = learner.peft.peft_config["default"]
    lora.base_model_name_or_path = base
    lora.revision = revision or None
    with atomic_folder(solver.run.folder / ADAPTER) as temporary:
        learner.peft.save_pretrained(temporary, save_embedding_layers=False)
        learner.chat.processor.save_pretrained(temporary)
        write_atomically(temporary / "README.md", _card(base, revision, solver, train))
        solver.run.copy_trained_on(temporary)
        make_readable(temporary)


def _card(base: str, revision: str, solver: Solver[FinetuneSettings], train: Sequence[Puzzle]) -> str:
    config = solver.config
    settings = solver.settings
    plan = settings.train
    reasons = config.mode == "reason"
    sources = ", ".join(f"{count:,} of {name}" for name, count in Counter(p.source for p in train).items())
    layers = f"last {config.lora_layers} layers" if config.lora_layers else "layers"
    first = "the right option's text" if config.rationales == "option" else "a rationale"
    facts = [
        f"Training puzzles: {sources}; split by the `{settings.data.scheme}` scheme.",
        f"LoRA of rank {config.lora_rank} and alpha {config.lora_alpha:g} on the language model's {layers}.",
        f"Up to {plan.epochs} epochs at a rate of {plan.lora_rate:g} and a batch of {plan.global_batch_size}, with "
        f"seed {settings.seed}. These are the {config.checkpoint} weights.",
    ]
    if config.quantize != "none":
        facts.append(f"The base model was in {config.quantize} for training.")
    target = "a line such as `Answer: B`"
    if reasons:
        facts.append(config.describe_kept([puzzle.rationale for puzzle in train]))
        target = f"{first}, and then {target}"
    about = {"library_name": "peft", "pipeline_tag": "image-text-to-text", "tags": ["lora", "smart-solver"]}
    return CARD.format(
        metadata=ModelCardData(base_model=base if revision else None, **about).to_yaml(),  # type: ignore[arg-type]
        base=base,
        facts="\n".join(f"- {fact}" for fact in facts),
        arguments=f"{base!r}, revision={revision!r}" if revision else repr(base),
        cropped="cropped to its content and " if settings.data.crop else "",
        size=config.picture_size,
        prompt=_quoted(config.prompt(SAMPLE, "CAPTION" if settings.captions.enabled else "", reasons)),
        target=target,
        thinking="" if config.thinking is None else f" The chat template gets `enable_thinking={config.thinking}`.",
        system=f" The system prompt is:\n\n{_quoted(config.system_prompt)}" if config.system_prompt else "",
    )


def _quoted(text: str) -> str:
    """An indented block, which no text can end."""
    return "\n".join(f"    {line}" for line in text.splitlines())
