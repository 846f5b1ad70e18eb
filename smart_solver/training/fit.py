"""Trains one model on the job's ranks, from its checkpoint if it has one, and saves it in the run."""

import logging
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_only

from smart_solver.config import Settings, TrainSettings
from smart_solver.puzzle import Puzzle
from smart_solver.runs import Run
from smart_solver.runtime.disk import require_room
from smart_solver.runtime.machine import Machine
from smart_solver.runtime.memory import AdaptiveBatchSize, free_memory, if_out_of_memory
from smart_solver.runtime.progress import progress_bar
from smart_solver.runtime.ranks import quiet_lightning
from smart_solver.training.batches import Step, Steps
from smart_solver.training.checkpoints import AtomicCheckpointIO, Checkpoints
from smart_solver.training.learner import Learner
from smart_solver.training.memory import fit_batch_size
from smart_solver.training.module import Training
from smart_solver.training.stages import FINISHED_COPIES, WORKING_COPIES, training

log = logging.getLogger(__name__)

ADVICE = "set train.gradient_checkpointing=true, or quantize the frozen model"


def fit(
    learner: Learner[Any, Any],
    train: Sequence[Puzzle],
    val: Sequence[Puzzle],
    run: Run,
    settings: Settings,
    machine: Machine,
    callbacks: Sequence[Callback] = (),
) -> None:
    """Every rank calls it. The learner ends with its last weights, in evaluation mode."""
    ranks = machine.ranks
    checkpoint = run.checkpoint(learner.name)
    is_resumed = checkpoint.exists()
    batches = AdaptiveBatchSize(settings.train.batch_size, ADVICE)
    steps = Steps(learner, train, settings, ranks, batches)
    stopping = _early_stopping(settings.train, bool(val))
    needed = (FINISHED_COPIES + WORKING_COPIES) * sum(tensor.nbytes for tensor in learner.trained.values())
    log.info("%s.", require_room("The run", run.folder, needed - (checkpoint.stat().st_size if is_resumed else 0)))
    learner.prepare([*train, *val])
    learner.set_training(settings.train.dropout)
    quiet_lightning()
    rank_zero_only.rank = ranks.rank  # type: ignore[attr-defined]  # It has read RANK, whoever set that.
    with machine.reusing_memory(), if_out_of_memory(ADVICE), ExitStack() as closing:
        fit_batch_size(learner, train, steps, machine)
        saving = Checkpoints(run, learner, ranks, settings.train.save_seconds)
        trainer = Trainer(
            **_placement(machine),
            max_epochs=1,
            val_check_interval=steps.per_epoch,
            limit_val_batches=1.0 if val else 0,
            num_sanity_val_steps=0,
            inference_mode=False,
            use_distributed_sampler=False,
            default_root_dir=run.folder,
            logger=_loggers(settings, run, learner.name, closing) if ranks.is_lead else False,
            callbacks=[_Progress(learner.name, steps, closing), saving, *stopping, *callbacks],
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        validation = Steps(learner, val, settings, ranks, batches, validates=True) if val else None
        with _keeping_ctrl_c():
            module = Training(learner, steps, settings, ranks)
            trainer.fit(module, steps, validation, ckpt_path=checkpoint if is_resumed else None)
    del trainer, module
    free_memory()  # The optimiser's state hangs in a cycle with the Trainer.
    learner.model.eval().to(machine.device)  # Lightning moves the trained tensors to the CPU when it ends.
    ranks.barrier()


@contextmanager
def _keeping_ctrl_c() -> Iterator[None]:
    """Lightning turns Ctrl-C into exit code 1, and leaves the process deaf to the next."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as error:
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, handler)
        raise KeyboardInterrupt from None


def _early_stopping(train: TrainSettings, validates: bool) -> list[Callback]:
    if not (train.patience or train.stop_loss):
        return []
    if not validates:
        log.warning("With no validation puzzles, train.patience and train.stop_loss cannot stop this model early.")
        return []
    limits: dict[str, Any] = {"patience": train.patience or train.epochs, "stopping_threshold": train.stop_loss}
    return [EarlyStopping("val_loss", check_on_train_epoch_end=False, **limits)]


def _placement(machine: Machine) -> dict[str, Any]:
    ranks = machine.ranks
    return {
        "accelerator": machine.device.type,
        "devices": ranks.per_node,
        "num_nodes": ranks.size // ranks.per_node,
        "strategy": DDPStrategy(gradient_as_bucket_view=True) if ranks.size > 1 else "auto",
        "plugins": [ranks.environment or LightningEnvironment(), AtomicCheckpointIO()],
    }


def _loggers(settings: Settings, run: Run, name: str, closing: ExitStack) -> list[Logger]:
    loggers: list[Logger] = [CSVLogger(run.logs, name)]
    if settings.train.logger == "tensorboard":
        loggers.append(TensorBoardLogger(run.logs, f"{name}-tensorboard", default_hp_metric=False))
    if settings.train.logger == "wandb":
        run.logs.mkdir(parents=True, exist_ok=True)
        wandb = WandbLogger(f"{run.folder.name}/{name}", run.logs, project="smart-solver")
        closing.callback(wandb.experiment.finish)  # Or the next model would log into the same W&B run.
        loggers.append(wandb)
    return loggers


class _Progress(Callback):
    def __init__(self, name: str, steps: Steps, closing: ExitStack) -> None:
        self._name, self._steps, self._closing = name, steps, closing

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.global_step:
            log.info("The %s model goes on from step %d.", self._name, trainer.global_step)
        total, done = map(self._steps.puzzles_before, (len(self._steps), trainer.global_step))
        bar = progress_bar(training(self._name), total, "puzzles", done, in_batches=True)
        self._bar = self._closing.enter_context(bar)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Step, batch_idx: int) -> None:
        self._bar.show({"loss": pl_module.latest["loss"]})
        self._bar.update(batch.puzzles)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        epoch = trainer.global_step // self._steps.per_epoch
        latest = pl_module.latest
        log.info("Epoch %d: validation accuracy %.1f, loss %.3f.", epoch, latest["val_accuracy"], latest["val_loss"])

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.global_step < len(self._steps):
            log.info("The %s model stops early, by its validation loss.", self._name)
