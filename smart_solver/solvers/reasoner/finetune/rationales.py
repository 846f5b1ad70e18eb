"""The rationales that a model is trained on: the data's, or sampled ones that ended in the right answer."""

import copy
import re
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import cast

from smart_solver.chat.adapters import load_processor
from smart_solver.config import chats_of
from smart_solver.errors import StageError
from smart_solver.evaluation.values import same_value
from smart_solver.puzzle import Prediction, Puzzle
from smart_solver.runs import open_run
from smart_solver.solvers.base import Solver
from smart_solver.solvers.reasoner.finetune.settings import FinetuneSettings
from smart_solver.solvers.reasoner.settings import ReasonerSettings
from smart_solver.solvers.runner import Runner

TEMPERATURE = 0.7
"""For a model that would answer greedily, since each attempt must be another."""
ANSWER_TOKENS = 8
LAST_LINE = re.compile(r"(?:\b(?:the )?(?:final |correct )?answer)[* ]*:\s*[^\n]*\Z", re.IGNORECASE)


def find_rationales(train: Sequence[Puzzle], student: Solver[FinetuneSettings]) -> list[str]:
    """The rationale to learn for each puzzle, which may be empty. Every rank calls it."""
    config = student.config
    tokenizer = load_processor(config.model).tokenizer

    def usable(rationale: str) -> str:
        """One that the model could not finish within its limit would teach it to be cut off."""
        length = len(tokenizer.encode(rationale.encode(errors="replace").decode(), add_special_tokens=False))
        return rationale.strip() if length + ANSWER_TOKENS <= config.max_tokens else ""

    if config.samples_rationales:
        found = _sample(list(dict.fromkeys(train)), student, usable)
    else:
        found = {p: usable(p.rationale if config.rationales == "data" else p.answer_text or "") for p in train}
    if not any(found.values()):
        raise StageError(
            f"solver.rationales={config.rationales} gave no rationale that ends in the right answer within "
            f"solver.max_tokens={config.max_tokens}; raise that, or choose another source"
        )
    return [found[puzzle] for puzzle in train]


def _sample(
    puzzles: list[Puzzle], student: Solver[FinetuneSettings], usable: Callable[[str], str]
) -> dict[Puzzle, str]:
    """Each attempt asks for the puzzles that still lack one. Replies are cached, so a restart finds the same."""
    attempts = student.config.attempts
    found = dict.fromkeys(puzzles, "")
    with closing(_teacher(student)) as teacher:
        teacher.features.use(student.features.keys, puzzles)
        teacher.features.fill()
        for attempt in range(attempts):
            teacher.settings.seed = attempts * student.settings.seed + attempt
            lacking = [puzzle for puzzle in puzzles if not found[puzzle]]
            predictions = teacher.answer(lacking, title="Sampling rationales")
            for puzzle, prediction in zip(lacking, predictions, strict=True):
                if _is_right(prediction, puzzle) and not prediction.trace["reasoning_cut"]:
                    found[puzzle] = usable(LAST_LINE.sub("", prediction.trace["reasoning"]).rstrip("#* \n"))
            for chat in chats_of(teacher.settings):  # What is left may be nothing but puzzles that it always refuses.
                chat.failure_limit = 1
    student.machine.ranks.barrier()  # An engine has left the GPUs before any rank loads the model to train.
    return found


def _teacher(student: Solver[FinetuneSettings]) -> Runner:
    """It takes one sample at a time, so the options keep their order, and writes no more than the student may."""
    config = student.config
    if config.teacher:
        run, settings = open_run(config.teacher, [f"cache.dir={student.settings.cache.dir}"])
        if settings.device == "auto":
            settings.device = student.settings.device
        chat = cast(ReasonerSettings, settings.solver)
        chat.max_tokens = min(chat.max_tokens, config.max_tokens)
        chat.thinking = chat.thinking and config.thinking
        chat.thinking_budget = None
    else:
        run = student.run
        settings = copy.deepcopy(student.settings)
        settings.solver = chat = config.untrained()
    chat.samples = 1
    if chat.temperature == 0:
        chat.temperature = TEMPERATURE
    return Runner(run, settings, student.machine.ranks)


def _is_right(prediction: Prediction, puzzle: Puzzle) -> bool:
    if not puzzle.options:
        return bool(prediction.generated and same_value(prediction.generated, puzzle.answer_text or ""))
    return prediction.choice is not None and puzzle.options[prediction.choice] == puzzle.options[puzzle.answer or 0]
