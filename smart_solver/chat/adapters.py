"""LoRA adapters of chat models, as PEFT's folders."""

from typing import Any

from smart_solver.runtime import hub


def load_adapter(model: Any, adapter: str) -> Any:
    """Puts the adapter's layers into `model`, and returns the PeftModel around it."""
    hub.import_bitsandbytes()
    from peft import PeftModel

    return PeftModel.from_pretrained(model, adapter)
