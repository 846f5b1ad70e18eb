"""The LightningModule that trains one of the two models."""

import math
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from transformers import get_cosine_schedule_with_warmup

from smart_solver.errors import StageError
from smart_solver.models.connector import Inputs
from smart_solver.puzzle import Expert
from smart_solver.solvers.experts import Experts
from smart_solver.training.batches import Batch


class ExpertModule(LightningModule):
    def __init__(self, experts: Experts, name: Expert, steps: int) -> None:
        super().__init__()
        self.model = experts.model
        self._experts, self._name, self._steps, self._train = experts, name, steps, experts.settings.train
        self.model.use(name)
        self.trained = self.model.trained(name)

    def on_train_start(self) -> None:
        # Pretrained modules arrive in eval mode, and Lightning leaves modes as it finds them.
        self.model.train(self._train.dropout)

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch  # `Experts` moves each tensor as it builds the inputs.

    def training_step(self, batch: Batch, index: int) -> Tensor:
        targets = [[example.answers[example.puzzle.answer or 0]] for example in batch.examples]
        losses: Tensor = self.model(self._inputs(batch), self._experts.pack(targets))
        self.log("loss", losses.mean(), batch_size=len(losses))
        return losses.sum() / self._train.batch_size  # An epoch's short last batch weighs no more than its puzzles.

    def on_after_backward(self) -> None:
        # Checked here, not in the step, so that a GPU is not left waiting for the backward pass to be queued.
        if not math.isfinite(self.trainer.callback_metrics["loss"].item()):
            raise StageError(
                f"the {self._name} model's loss is not a number at step {self.global_step + 1}, so training stopped. "
                "The last good checkpoint, if there was one, is kept. Try lower rates, with a new --out."
            )

    def validation_step(self, batch: Batch, index: int) -> None:
        examples = batch.examples
        answers = self._experts.pack([example.answers for example in examples])
        scores = self.model.rank(self.model.encode(self._inputs(batch)), answers).cpu()
        right = torch.tensor([example.puzzle.answer for example in examples])
        lengths = torch.tensor([len(example.answers[example.puzzle.answer or 0]) for example in examples])
        self.log("val_loss", (-scores.gather(1, right[:, None])[:, 0] / lengths).mean(), batch_size=len(examples))
        self.log("val_accuracy", 100 * (scores.argmax(1) == right).float().mean(), batch_size=len(examples))

    def configure_optimizers(self) -> Any:
        lora = [tensor for name, tensor in self.trained.items() if name.startswith("t5.")]
        connector = [tensor for name, tensor in self.trained.items() if not name.startswith("t5.")]
        groups = [
            {"name": "rate", "params": connector, "lr": self._train.rate},
            {"name": "lora_rate", "params": lora, "lr": self._train.lora_rate},
        ]
        optimizer = torch.optim.AdamW(groups, weight_decay=self._train.weight_decay, fused=True)
        schedule = get_cosine_schedule_with_warmup(optimizer, int(self._train.warmup * self._steps), self._steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        torch.nn.utils.clip_grad_norm_(self.trained.values(), 1.0)
        self.log_dict({group["name"]: group["lr"] for group in optimizer.param_groups})

    def _inputs(self, batch: Batch) -> Inputs:
        return self._experts.inputs(batch.examples, self._experts.vit_tokens.finish(batch.pictures), batch.sam)
