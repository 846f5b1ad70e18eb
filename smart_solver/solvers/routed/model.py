"""The paper's model: InstructBLIP, with SAM's tokens beside the ViT's and LoRA on T5.

    picture ─▶ ViT (frozen) ───────────────┐
    picture ─▶ SAM (frozen) ─▶ projection ─┴▶ Q-Former ─▶ projection ─┐
    question ─────────────────────────────────────┘                   │
    instruction, caption, question, options ──────────────────────────┴▶ T5 (frozen) + LoRA

The ViT and SAM never change, so their tokens are computed once, in `features`, and come here as inputs. The key and
the value model share the frozen T5. Each owns a Connector and a LoRA adapter. A model that is shown no picture has
only the last line.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from smart_solver.errors import InputError
from smart_solver.features.sam import Sam
from smart_solver.runtime.hub import import_bitsandbytes
from smart_solver.solvers.routed.numbers import NumberLayers
from smart_solver.solvers.routed.parts import Parts
from smart_solver.solvers.routed.settings import HEAD_OPTIONS, RoutedSettings
from smart_solver.solvers.t5.ranking import Encoded

GPU_LENGTHS = 32
"""On a GPU, T5 reads a multiple of this many tokens. Its attention would copy a mask of another length."""


@dataclass(frozen=True)
class Inputs:
    """A batch, padded on the right. Each mask is [batch, tokens], with 1 where there is something to read."""

    vit_tokens: Tensor | None
    """[batch, tokens, ViT width]"""
    sam: Sam | None
    question_ids: Tensor
    """[batch, tokens], for the Q-Former"""
    question_mask: Tensor
    prompt_ids: Tensor
    """[batch, tokens], for T5"""
    prompt_mask: Tensor


class Connector(nn.Module):
    """One model's trained layers around T5. They are fp32, because small updates vanish in bf16."""

    def __init__(self, parts: Parts, config: RoutedSettings, sam_width: int | None) -> None:
        super().__init__()
        if vision := parts.vision:
            vit_width, self.gain = vision.qformer.config.encoder_hidden_size, vision.gain
            self.query_tokens = copy.deepcopy(vision.query_tokens)
            self.qformer = copy.deepcopy(vision.qformer)
            self.sam_projection = nn.Linear(sam_width, vit_width) if sam_width else None
            self.language_projection = copy.deepcopy(vision.language_projection)
        if config.head == "mlp":  # The paper's baseline classifies the option's position, and writes nothing.
            width = parts.t5.config.d_model
            layers = (nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, HEAD_OPTIONS))
            self.head = nn.Sequential(*layers)
        self.numbers = None if parts.numbers is None else NumberLayers(parts.t5, parts.numbers)
        self.float()


class FusedInstructBlip(nn.Module):
    """Holds the models that `config.weights()` names. `use` says which one `forward` is."""

    def __init__(self, parts: Parts, config: RoutedSettings, sam_width: int | None) -> None:
        super().__init__()
        names = config.weights()
        self.connectors = nn.ModuleDict({name: Connector(parts, config, sam_width) for name in names})
        self.has_lora = config.tune == "lora"
        self.t5 = _with_lora(parts.t5, config) if self.has_lora else _with_trained_blocks(parts.t5)
        self.expert = names[0]
        self.eval()

    def forward(self, inputs: Inputs) -> Encoded:
        """T5's reading of picture and prompt, from which its decoder ranks or writes the answer."""
        connector: Any = self.connectors[self.expert]
        table = self.t5.get_input_embeddings()
        mask = inputs.prompt_mask
        words = connector.numbers.embed(inputs.prompt_ids, table) if connector.numbers else table(inputs.prompt_ids)
        if inputs.vit_tokens is None:
            return self._read(words, mask)

        # SAM's tokens are projected to the ViT's width, and follow the ViT's: [batch, ViT + SAM tokens, ViT width].
        tokens, token_mask = inputs.vit_tokens, None
        if inputs.sam and connector.sam_projection:
            sam = connector.sam_projection(inputs.sam.tokens.float()).to(tokens.dtype)
            token_mask = prefix_mask(tokens, inputs.sam.mask)
            tokens = torch.cat([tokens, sam], dim=1)

        # The Q-Former's queries read those tokens, guided by the question: [batch, queries, Q-Former width].
        queries = connector.query_tokens.expand(len(tokens), -1, -1)
        queries = connector.qformer(
            input_ids=inputs.question_ids,
            attention_mask=prefix_mask(queries, inputs.question_mask),
            query_embeds=queries,
            encoder_hidden_states=tokens,
            encoder_attention_mask=token_mask,
        ).last_hidden_state[:, : queries.shape[1]]

        # Projected to T5's width, they go before the prompt's words: [batch, queries + words, T5 width].
        picture = connector.gain * connector.language_projection(queries)
        return self._read(torch.cat([picture.to(words.dtype), words], dim=1), prefix_mask(picture, mask))

    def _read(self, embeddings: Tensor, mask: Tensor) -> Encoded:
        if mask.is_cuda:
            spare = -mask.shape[1] % GPU_LENGTHS
            embeddings = functional.pad(embeddings, (0, 0, 0, spare))
            mask = functional.pad(mask, (0, spare))
        return Encoded(self.t5.get_encoder()(inputs_embeds=embeddings, attention_mask=mask).last_hidden_state, mask)

    def apply_head(self, name: str, encoded: Encoded) -> Tensor:
        """[batch, outputs]: the connector's `head` or `numbers` on T5's first decoder state, in fp32."""
        start = encoded.mask.new_full((len(encoded.mask), 1), self.t5.config.decoder_start_token_id)
        reading = {"encoder_hidden_states": encoded.states, "encoder_attention_mask": encoded.mask}
        state = self.t5.get_decoder()(start, **reading, use_cache=False).last_hidden_state[:, 0]
        with torch.autocast(state.device.type, enabled=False):
            outputs: Tensor = self.connectors[self.expert].get_submodule(name)(state.float())
        return outputs

    def classify(self, encoded: Encoded, options: Sequence[int]) -> Tensor:
        """[batch, 9]: the MLP's log-probabilities. `options` counts each puzzle's."""
        logits = self.apply_head("head", encoded)
        absent = torch.arange(logits.shape[1], device=logits.device) >= encoded.mask.new_tensor(options)[:, None]
        return logits.masked_fill(absent, -torch.inf).log_softmax(1)

    @property
    def plain_t5(self) -> Any:
        """transformers' own class, with any LoRA layers inside it."""
        return self.t5.get_base_model() if self.has_lora else self.t5

    def use(self, expert: str) -> None:
        """Switches model. This freezes the other's LoRA, so never call it between a forward and a backward pass."""
        if expert != self.expert:
            self.t5.set_adapter(expert)
            self.expert = expert

    def trained(self, expert: str) -> dict[str, nn.Parameter]:
        """All that one model owns. Its names in T5 start with `t5.`, the others with `connector.`"""
        tensors = dict(self.plain_t5.named_parameters("t5"))
        if self.has_lora:
            own = f".{expert}."
            tensors = {
                name.replace(own, "."): each for name, each in tensors.items() if ".lora_" in name and own in name
            }
        else:
            tensors = {name: each for name, each in tensors.items() if each.requires_grad}
        return dict(self.connectors[expert].named_parameters("connector")) | tensors


def prefix_mask(prefix: Tensor, mask: Tensor) -> Tensor:
    """Extends `mask` [batch, tokens] to the left, over `prefix` [batch, more tokens, width]."""
    return torch.cat([mask.new_ones(prefix.shape[:2]), mask], dim=1)


def _with_trained_blocks(t5: Any) -> Any:
    """The embeddings, the output head and the position biases stay frozen."""
    for name, tensor in t5.named_parameters():
        tensor.requires_grad_((".block." in name or "final_layer_norm" in name) and "attention_bias" not in name)
    return t5


def _with_lora(t5: Any, config: RoutedSettings) -> Any:
    import_bitsandbytes()
    from peft import LoraConfig, get_peft_model
    from peft.tuners.lora import LoraLayer

    lora = config.lora
    first, *others = config.weights()
    linears = [f".{name}" for name, layer in t5.named_modules() if isinstance(layer, nn.Linear) and ".block." in name]
    for target in lora.targets:  # peft is content if any one target matches.
        if not any(name.endswith(f".{target}") for name in linears):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linears))
            raise InputError(f"solver.lora.targets: T5 has no layer called {target!r}; choose from {known}")
    options: dict[str, Any] = {"r": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout}
    adapted = get_peft_model(t5, LoraConfig(target_modules=lora.targets, **options), first)
    for name in others:
        adapted.add_adapter(name, LoraConfig(target_modules=lora.targets, **options))
    for layer in adapted.modules():
        if isinstance(layer, LoraLayer):
            layer.lora_A.float()
            layer.lora_B.float()
            layer.cast_input_dtype_enabled = False  # Autocast would only cast the input back.
    return adapted
