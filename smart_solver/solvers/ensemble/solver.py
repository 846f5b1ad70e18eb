"""Other runs' probabilities, mixed by weights that were fitted on validation puzzles."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from smart_solver.errors import InputError
from smart_solver.evaluation.metrics import REPLY_COUNTS
from smart_solver.evaluation.values import same_value
from smart_solver.puzzle import Detail, Prediction, Puzzle
from smart_solver.solvers.base import Answers, Solver
from smart_solver.solvers.ensemble.settings import EnsembleSettings

log = logging.getLogger(__name__)

ROUNDS = 500
DOUBT = 0.02
"""Mixed into every member's probabilities while fitting, so that one sure mistake does not rule it out."""
OPEN_CHANCE = 0.1
"""Stands for chance where the options are withheld."""


class Ensemble(Solver[EnsembleSettings]):
    def train(self, train: Sequence[Puzzle], val: Sequence[Puzzle]) -> None:
        """`train` holds the data's validation puzzles."""
        names = self.config.runs
        members = [[self.features.member_answers[puzzle][number] for puzzle in train] for number in range(len(names))]
        for name, own in zip(names, members, strict=True):
            if seen := sum(bool(answer.trace.get("trained_on")) for answer in own):
                raise InputError(
                    f"{name} was trained on {seen} of the validation puzzles, so its weight would be too high"
                )
        weights = fit_weights(train, members)
        log.info("Weights: %s.", ", ".join(f"{w:.2f} for {name}" for name, w in zip(names, weights, strict=True)))
        if failed := sum(answer.has_failed for own in members for answer in own):
            log.warning("%d validation answers failed. The same command asks again, and fits the weights anew.", failed)
        if self.machine.ranks.is_lead:
            self.run.provisional.touch()
            self.run.save_weights("ensemble", {"weights": torch.tensor(weights)})
            if not failed:
                self.run.provisional.unlink()
        self.machine.ranks.barrier()

    def load(self) -> None:
        self._weights: list[float] = self.run.load_weights("ensemble")["weights"].tolist()

    def predict(self, puzzles: Sequence[Puzzle], detail: Detail) -> Answers:
        return enumerate(combine(self.features.member_answers[puzzle], self._weights) for puzzle in puzzles)


def fit_weights(puzzles: Sequence[Puzzle], members: Sequence[Sequence[Prediction]]) -> list[float]:
    """The mixture under which the right answers are likeliest, by EM. Every root counts alike."""
    right = np.array([list(map(_likelihood, puzzles, own)) for own in members])  # [members, puzzles]
    sizes = Counter(puzzle.group for puzzle in puzzles)
    importance = [1 / sizes[puzzle.group] for puzzle in puzzles]
    weights = np.ones(len(members))
    for _ in range(ROUNDS):
        credit = weights[:, None] * right
        weights = np.average(credit / credit.sum(0), 1, importance)
    return list(weights.tolist())


def _likelihood(puzzle: Puzzle, answer: Prediction) -> float:
    """What a member gives the right answer. One that has no answer gives it chance."""
    given = chance = 1 / len(puzzle.options) if puzzle.options else OPEN_CHANCE
    if answer.probabilities:
        given = answer.probabilities[puzzle.answer or 0]
    elif answer.generated is not None:
        given = float(same_value(answer.generated, puzzle.answer_text or ""))
    return (1 - DOUBT) * given + DOUBT * chance


def combine(answers: Mapping[int, Prediction], weights: Sequence[float]) -> Prediction:
    """From each member's answer, by its number. One that has none gives up its weight to the others."""
    traces = [answer.trace for answer in answers.values()]
    choices = [answers[number].choice if number in answers else None for number in range(len(weights))]
    trace: dict[str, Any] = {"rule": "ensemble", "members": choices}
    if any(each.get("trained_on") for each in traces):
        trace["trained_on"] = True
    if any("failures" in each for each in traces):  # A member has asked a chat model.
        for name in (*REPLY_COUNTS, "requests", "prompt_tokens", "completion_tokens"):
            trace[name] = sum(each.get(name, 0) for each in traces)
        for name in ("failures", "unread"):
            trace[name] = [cause for each in traces for cause in each.get(name, ())]
    blank = replace(next(iter(answers.values())), choice=None, probabilities=(), generated=None, trace=trace)
    if known := {number: answer.probabilities for number, answer in answers.items() if answer.probabilities}:
        mixed = np.average(list(known.values()), 0, [weights[number] + 1e-12 for number in known])
        return replace(blank, choice=int(mixed.argmax()), probabilities=tuple(mixed.tolist()))
    # Without options, it takes the written value that has the most weight behind it.
    written = [(answer.generated, weights[number]) for number, answer in answers.items() if answer.generated]
    totals = {value: sum(weight for other, weight in written if same_value(value, other)) for value, _ in written}
    return replace(blank, generated=max(totals, key=totals.__getitem__, default=None))
