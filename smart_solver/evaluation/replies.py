"""Reading raw replies and written answers, once their puzzles are known."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from smart_solver.errors import InputError
from smart_solver.evaluation.choices import read_choice, read_open_answer
from smart_solver.evaluation.naming import Unread
from smart_solver.evaluation.pairing import name_of, some
from smart_solver.evaluation.values import matching_options, nearest_option
from smart_solver.puzzle import LETTERS, Prediction, Puzzle

Rule = Literal["strict", "nearest"]
"""Under `nearest`, a reply whose answer is a number that no option has counts as the nearest option."""


def interpret(found: Sequence[tuple[Puzzle | None, Prediction]], rule: Rule) -> list[Prediction]:
    """Each prediction under its puzzle's own id, with its choice read. One with no puzzle stays as it is."""
    predictions = []
    unread = []
    for puzzle, prediction in found:
        if puzzle and prediction.id != puzzle.id:
            prediction = replace(prediction, id=puzzle.id)
        if puzzle and not prediction.fingerprint:
            text = prediction.trace.get("answer")
            if prediction.choice is None and isinstance(prediction.trace.get("reply"), str):
                prediction = _from_reply(puzzle, prediction, rule)
            elif isinstance(text, str):
                prediction = _from_answer(puzzle, prediction, text.strip())
                if puzzle.options and text.strip() and prediction.choice is None:
                    unread.append(f"{text[:40]!r} for {name_of(prediction)}")
        predictions.append(prediction)
    if unread:
        advice = "to read them as a model's raw text, use --field reply=COLUMN"
        raise InputError(f"an answer must be an option's letter or text, unlike {some(unread)}; {advice}")
    return predictions


def _from_reply(puzzle: Puzzle, prediction: Prediction, rule: Rule) -> Prediction:
    """An empty reply has failed. One that was cut is not read, since its last statement may be missing."""
    trace = dict(prediction.trace)
    reply = trace.pop("reply")
    choice = value = cause = None
    if not reply.strip():
        trace["replies_failed"] = 1
    elif not trace.get("replies_cut"):
        choice, value, cause = _read(reply, puzzle, rule)
    if cause:
        trace |= {"replies_unread": 1, "unread": [cause.value]}
    return replace(prediction, choice=choice, generated=value, trace=trace | {"reasoning": reply, "reading": rule})


def _read(reply: str, puzzle: Puzzle, rule: Rule) -> tuple[int | None, str | None, Unread | None]:
    """The choice, the value that was written in its place, and why there is neither."""
    if not puzzle.options:
        return None, *read_open_answer(reply)
    choice = read_choice(reply, puzzle, labels=LETTERS)  # Other people's prompts label the options by position.
    if not isinstance(choice, Unread):
        return choice, None, None
    if choice is Unread.NO_OPTION and rule == "nearest":
        value, _ = read_open_answer(reply)
        nearest = nearest_option(value, puzzle.options) if value else None
        if nearest is not None:
            return nearest, value, None
    return None, None, choice


def _from_answer(puzzle: Puzzle, prediction: Prediction, text: str) -> Prediction:
    """A letter counts by position, as in a submission."""
    if not puzzle.options:
        return replace(prediction, choice=None, generated=text or None)
    if not text or (prediction.choice is not None and prediction.choice < len(puzzle.options)):
        return prediction
    matches = matching_options(text, puzzle.options)
    return replace(prediction, choice=matches[0] if len(matches) == 1 else None)
