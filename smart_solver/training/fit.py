"""Trains one of the two models, and saves it in the run."""

import logging
import math
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from smart_solver.errors import InputError, StageError
from smart_solver.progress import progress_bar
from smart_solver.puzzle import Expert, Puzzle
from smart_solver.runs import Run
from smart_solver.solvers.experts import Experts
from smart_solver.training.batches import Batch, Batches
from smart_solver.training.module import ExpertModule

log = logging.getLogger(__name__)


def fit(
    experts: Experts,
    name: Expert,
    train: Sequence[Puzzle],
    val: Sequence[Puzzle],
    run: Run,
    callbacks: Sequence[Callback] = (),
) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("training uses one device; start it without torchrun or `fabric run`")
    settings = experts.settings.train
    experts.vit_tokens.keep([*train, *val])
    batches = Batches(experts, name, train, settings.epochs)
    accumulate = (settings.global_batch_size or settings.batch_size) // settings.batch_size
    module = ExpertModule(experts, name, steps=math.ceil(len(batches) / accumulate))
    machine = experts.percepts.machine
    torch.manual_seed(experts.settings.seed)
    for chatty in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    with machine.reusing_memory(), warnings.catch_warnings(), _Progress(name, len(batches)) as progress:
        # Lightning's advice on loaders, modes and unused devices does not apply to these batches.
        warnings.filterwarnings("ignore", module="lightning")
        Trainer(
            accelerator=experts.device.type,
            devices=1,
            plugins=[LightningEnvironment()],  # Looks for no cluster launcher.
            max_epochs=1,
            accumulate_grad_batches=accumulate,
            val_check_interval=batches.per_epoch,
            limit_val_batches=1.0 if val else 0,
            num_sanity_val_steps=0,
            inference_mode=False,
            logger=CSVLogger(run.logs, name),
            log_every_n_steps=1,
            callbacks=[progress, _Checkpoints(run, name, settings.save_every), *callbacks],
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        ).fit(module, batches, Batches(experts, name, val) if val else None)
    if progress.captions_cut:
        log.info("%d times, a caption was shortened to fit solver.prompt_tokens.", progress.captions_cut)
    experts.model.zero_grad()
    experts.model.eval().to(experts.device)  # Lightning moves the model to the CPU when it ends.


class _Checkpoints(Callback):
    def __init__(self, run: Run, name: Expert, every: int) -> None:
        self._run, self._name, self._every, self._saved_step = run, name, every, 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        if trainer.global_step >= self._saved_step + self._every:
            self._save(pl_module, finished=False)
            self._saved_step = trainer.global_step

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._save(pl_module, finished=True)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException):  # Lightning would exit with 0, as if all were done.
            raise StageError(f"the {self._name} model's training was stopped at step {trainer.global_step}")

    def _save(self, module: ExpertModule, finished: bool) -> None:
        if not all(tensor.isfinite().all() for tensor in module.trained.values()):
            raise StageError(f"the {self._name} model's weights are not numbers, so they were not saved")
        self._run.save_weights(self._name, module.trained, finished)


class _Progress(Callback):
    def __init__(self, name: Expert, batches: int) -> None:
        self._bar = progress_bar(f"Training the {name} model", batches, "batches")
        self.captions_cut = 0

    def __enter__(self) -> "_Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Batch, batch_idx: int) -> None:
        self.captions_cut += sum(example.caption_tokens_cut > 0 for example in batch.examples)
        self._show(trainer)
        self._bar.update()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._show(trainer)

    def _show(self, trainer: Trainer) -> None:
        shown = {name: trainer.callback_metrics.get(name) for name in ("loss", "val_accuracy")}
        self._bar.set_postfix({name: float(value) for name, value in shown.items() if value is not None}, refresh=False)
