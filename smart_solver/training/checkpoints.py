"""What training saves: a checkpoint to resume from, the best weights by validation, and the last."""

import math
import pickle
import signal
import time
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException

from smart_solver.errors import InputError, StageError
from smart_solver.runs import Run
from smart_solver.runtime.files import atomic_write
from smart_solver.runtime.ranks import Ranks
from smart_solver.runtime.timing import timed
from smart_solver.training.learner import Learner
from smart_solver.training.stages import SAVE_SHARE, SAVING


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own save goes through the temporary folder, which is not atomic across file systems."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic_write(Path(path)) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # Its zip writer reports a failed write as an error of its own.
                raise error.__context__ or error from None

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except (EOFError, OSError, RuntimeError, pickle.UnpicklingError) as error:
            raise InputError(f"{path}: damaged; delete it, and that model will train from its start") from error


class Checkpoints(Callback):
    def __init__(self, run: Run, learner: Learner[Any, Any], ranks: Ranks, save_seconds: float) -> None:
        self._run, self._learner, self._ranks = run, learner, ranks
        self._save_seconds = self._interval = save_seconds
        self._best = (-math.inf, -math.inf)
        self._since = time.monotonic()
        self._first_step = 0

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best = state_dict["best"]

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._since = time.monotonic()
        self._first_step = trainer.global_step
        if self._ranks.size > 1:  # Lightning's handler broadcasts from wherever the signal lands, out of step.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        # Saved before a step, so that the validation after the one before is not skipped on resuming. Lightning would
        # take a checkpoint from before the very last step for a finished one.
        is_due = time.monotonic() - self._since >= self._interval
        if self._ranks.all_gather(is_due)[0] and trainer.global_step > self._first_step and not trainer.is_last_batch:
            began = time.monotonic()
            with timed(SAVING) as count:
                self._require_finite()
                for logger in trainer.loggers:
                    logger.save()
                trainer.save_checkpoint(self._run.checkpoint(self._learner.name))
                count(1)
            self._since = time.monotonic()
            if self._save_seconds:  # 0 asks for every step, whatever that costs.
                self._interval = max(self._save_seconds, (self._since - began) / SAVE_SHARE)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        standing = pl_module.latest["val_accuracy"], -pl_module.latest["val_loss"]
        if standing > self._best:
            self._best = standing
            self._save(best=True)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        for logger in trainer.loggers:
            logger.save()
        self._save(best=False)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException):  # Lightning would exit with 0, as if all were done.
            stopped = f"the {self._learner.name} model's training was stopped at step {trainer.global_step}"
            raise StageError(f"{stopped}; the same command goes on from its checkpoint")

    def _save(self, best: bool) -> None:
        with timed("Saving weights"):
            self._require_finite()
            if self._ranks.is_lead:
                self._run.save_weights(self._learner.name, self._learner.trained, best)

    def _require_finite(self) -> None:
        if not all(tensor.isfinite().all() for tensor in self._learner.trained.values()):
            raise StageError(f"the {self._learner.name} model's weights are NaN or infinite, so they were not saved")
