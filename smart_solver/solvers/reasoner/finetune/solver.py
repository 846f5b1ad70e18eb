"""Trains the reasoner's adapter, and answers as the reasoner does with it."""

import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec

from transformers import AutoConfig

from smart_solver.chat.conversation import Message
from smart_solver.chat.local import LocalChat
from smart_solver.errors import InputError
from smart_solver.puzzle import Puzzle
from smart_solver.runtime import hub
from smart_solver.runtime.files import write_atomically
from smart_solver.runtime.memory import if_out_of_memory
from smart_solver.runtime.timing import LOADING, timed
from smart_solver.solvers.reasoner.finetune.card import save_adapter
from smart_solver.solvers.reasoner.finetune.learner import ChatLearner
from smart_solver.solvers.reasoner.finetune.lessons import lesson
from smart_solver.solvers.reasoner.finetune.rationales import find_rationales
from smart_solver.solvers.reasoner.finetune.settings import (
    ADAPTER,
    RATIONALES,
    WEIGHTS,
    FinetuneSettings,
    read_rationales,
)
from smart_solver.solvers.reasoner.finetune.vision import PictureTokens, tile_tokens
from smart_solver.solvers.reasoner.settings import reply_with
from smart_solver.solvers.reasoner.solver import Reasoner

log = logging.getLogger(__name__)


class Finetuned(Reasoner[FinetuneSettings]):
    def load(self) -> None:
        super().load()
        self.chat.on_load = self._share_picture_tokens

    def _share_picture_tokens(self, chat: LocalChat) -> None:
        """The adapter leaves the vision tower alone, so answering shares its stored tokens with training."""
        if tokens := PictureTokens.of(chat, self.config, self.settings, self.machine):
            chat.cached_inputs = tokens.inputs

    def check(self, puzzles: Sequence[Puzzle]) -> None:
        tile_tokens(hub.load(AutoConfig, self.config.model), self.config.picture_size)

    def train(self, train: Sequence[Puzzle], val: Sequence[Puzzle]) -> None:
        from smart_solver.training.fit import fit  # Lightning takes seconds to import, and answering does not need it.

        run = self.run
        config = self.config
        ranks = self.machine.ranks
        is_untrained = bool(run.untrained(config))
        # Sampled again, a request that failed the first time would change the data of a training that has begun.
        is_begun = run.checkpoint(WEIGHTS).exists() or run.weights(WEIGHTS).exists()
        train = self._with_rationales(train, reuse=is_begun and (run.folder / RATIONALES).exists())
        ranks.barrier()
        if ranks.is_lead:
            shutil.rmtree(run.folder / ADAPTER, ignore_errors=True)
            if config.mode == "reason":
                lines = (json.dumps({"source": p.source, "id": p.id, "rationale": p.rationale}) + "\n" for p in train)
                write_atomically(run.folder / RATIONALES, "".join(lines))
        with timed(LOADING), if_out_of_memory(config.memory_advice):
            learner = ChatLearner(config, self.settings, self.machine, self.features, val)
        if is_untrained:
            layers = getattr(learner.chat.model.config.get_text_config(), "layer_types", None) or ()
            if "linear_attention" in layers and self.machine.is_gpu and not find_spec("fla"):
                log.warning("This model trains faster after: pip install 'smart-solver[linear-attention]'")
            fit(learner, train, val, run, self.settings, self.machine)
        if ranks.is_lead:
            learner.restore(run.load_weights(WEIGHTS, config.uses_best_weights()))
            save_adapter(learner, self, train)
        ranks.barrier()

    def conversations(self, puzzles: Sequence[Puzzle], is_training: bool) -> list[list[Message]]:
        """Held-out puzzles are asked as in answering, and their reply is the answer alone."""
        if is_training:
            puzzles = self._with_rationales(puzzles, reuse=False)
        found = []
        for puzzle, caption in zip(puzzles, self.features.read_captions(puzzles), strict=True):
            reasons = bool(puzzle.rationale) if is_training else self.config.mode == "reason"
            asked = lesson(puzzle, caption.text if caption else "", reasons, self.config, self.features)
            messages = list(asked.messages)
            if asked.answer:
                messages.append(Message("assistant", reply_with(asked.rationale if is_training else "", asked.answer)))
            found.append(messages)
        return found

    def _with_rationales(self, train: Sequence[Puzzle], reuse: bool) -> list[Puzzle]:
        """Each with the rationale to learn, or with none. To `reuse` is to read them from the run."""
        rationales = [""] * len(train)
        if self.config.mode == "reason":
            path = self.run.folder / RATIONALES
            rationales = read_rationales(path) if reuse else find_rationales(train, self)
            if len(rationales) != len(train):
                raise InputError(f"{path}: it lacks lines; delete it, and it is written again")
            log.info(self.config.describe_kept(rationales))
        return [replace(puzzle, rationale=rationale) for puzzle, rationale in zip(train, rationales, strict=True)]
