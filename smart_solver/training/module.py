"""The LightningModule that trains one model."""

import math
import random
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.strategies import ParallelStrategy
from torch import nn
from transformers import get_cosine_schedule_with_warmup

from smart_solver.config import Settings
from smart_solver.errors import StageError
from smart_solver.runtime.ranks import Ranks
from smart_solver.runtime.timing import timed
from smart_solver.training.batches import Step, Steps
from smart_solver.training.learner import Learner
from smart_solver.training.stages import validating


class Training(LightningModule):
    """It registers only the trained tensors, so DDP and checkpoints never see a frozen one.

    It accumulates by hand, so that one of Lightning's batches is one optimiser step on any number of devices.
    """

    def __init__(self, learner: Learner[Any, Any], steps: Steps, settings: Settings, ranks: Ranks) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.learner, self._steps, self._settings, self._ranks = learner, steps, settings, ranks
        self.tensors = nn.ParameterDict({name.replace(".", "/"): tensor for name, tensor in learner.trained.items()})
        self.latest: dict[str, float] = {}
        self._sums = torch.zeros(3, dtype=torch.float64)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._steps.start = checkpoint["global_step"]

    def on_train_start(self) -> None:
        self.learner.set_training(self._settings.train.dropout)

    def transfer_batch_to_device(self, batch: Step, device: torch.device, dataloader_idx: int) -> Step:
        return batch  # The learner moves each tensor as it builds the inputs.

    def training_step(self, step: Step, index: int) -> None:
        own = self._steps.batches.retry(partial(self._accumulate, step, index), len(step.examples))
        loss = sum(self._ranks.all_gather(own)) / step.puzzles
        if not math.isfinite(loss):
            raise StageError(
                f"the {self.learner.name} model's loss is NaN or infinite at step {index + 1}, so training stopped. "
                "The last good checkpoint, if there was one, is kept. Try lower rates, with a new --out."
            )
        if self._ranks.size > 1:  # A backward pass that adds nothing has DDP average the gradients.
            self.manual_backward(0 * torch.stack([tensor.sum() for tensor in self.parameters()]).sum())
        optimizer: Any = self.optimizers()
        schedule: Any = self.lr_schedulers()
        rates = {group["name"]: group["lr"] for group in optimizer.param_groups}
        torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        self._record({"loss": loss} | rates)

    def _accumulate(self, step: Step, index: int, batch_size: int) -> float:
        """This rank's gradients and summed loss. No rank hears of it, so it can start again if memory runs out."""
        # Seeded by the step, so that a resumed run drops out what an unbroken one would.
        torch.manual_seed(random.Random(f"{self._settings.seed}/{index}/{self._ranks.rank}").getrandbits(63))
        self.zero_grad()
        strategy = self.trainer.strategy
        total = torch.zeros((), device=self.device)
        with strategy.block_backward_sync() if isinstance(strategy, ParallelStrategy) else nullcontext():
            for group in self._steps.groups_of(step, batch_size):
                loss = self.learner.joint_losses(group).sum()
                # DDP averages over the ranks. An epoch's short last step weighs no more than its puzzles.
                self.manual_backward(loss * self._ranks.size / self._steps.size)
                total += loss.detach()
        return total.item()

    def on_validation_start(self) -> None:
        self.learner.model.eval()
        self._sums.zero_()

    def validation_step(self, step: Step, index: int) -> None:
        def validate(batch_size: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
            groups = self._steps.groups_of(step, batch_size)
            return [self.learner.validation_step(batch) for group in groups for batch in group]

        with timed(validating(self.learner.name)) as count:
            for losses, right in self._steps.batches.retry(validate, len(step.examples)):
                self._sums += torch.tensor([losses.sum().item(), right.sum().item(), len(right)])
                count(len(right))

    def on_validation_epoch_end(self) -> None:
        loss, right, count = torch.stack(self._ranks.all_gather(self._sums)).sum(0).tolist()
        self._record({"val_loss": loss / count, "val_accuracy": 100 * right / count})
        self.log("val_loss", loss / count, logger=False)  # For early stopping.
        self.on_train_start()

    def configure_optimizers(self) -> Any:
        train = self._settings.train
        trained = self.learner.trained
        steps = len(self._steps)
        groups = []
        for rate, is_lora in (("rate", False), ("lora_rate", True)):
            if tensors := [tensor for name, tensor in trained.items() if (".lora_" in name) == is_lora]:
                groups.append({"name": rate, "lr": getattr(train, rate), "params": tensors})
        optimizer = torch.optim.AdamW(groups, weight_decay=train.weight_decay, fused=True)
        return [optimizer], [get_cosine_schedule_with_warmup(optimizer, int(train.warmup * steps), steps)]

    def _record(self, figures: dict[str, float]) -> None:
        self.latest |= figures
        for logger in self.loggers:
            logger.log_metrics(figures, step=self.global_step)
