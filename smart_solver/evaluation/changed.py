"""How an answer to a changed puzzle says what it was asked, so that it is scored beside the plain answers."""

from dataclasses import replace

from smart_solver.evaluation.values import nearest_option
from smart_solver.puzzle import Prediction, Puzzle

LABELS = {"shuffled": "pictures shuffled", "rotated": "options rotated", "redrawn": "options redrawn"}
"""A withheld part, such as `no picture`, is its own label."""


def labelled(prediction: Prediction, puzzle: Puzzle, shown: Puzzle) -> Prediction:
    """The answer to `puzzle`, of a solver that was `shown` it whole or in part, with the changes in its trace.

    A value that was written without the options chooses the nearest of them.
    """
    if not shown.changes:
        return prediction
    trace = {**prediction.trace, "changes": list(shown.changes)}
    if puzzle.options != puzzle.as_given.options:
        trace["changed_options"] = list(puzzle.options)
    if shown.options or not puzzle.options:
        return replace(prediction, trace=trace)
    is_whole = prediction.generated is not None and not trace.get("value_cut")
    choice = nearest_option(prediction.generated or "", puzzle.options) if is_whole else None
    probabilities = () if choice is None else tuple(float(at == choice) for at in range(len(puzzle.options)))
    return replace(prediction, choice=choice, probabilities=probabilities, trace=trace | {"rule": "nearest"})


def trace_list(prediction: Prediction, key: str) -> list[str]:
    """A trace may be anyone's, so only a list counts."""
    listed = prediction.trace.get(key)
    return list(map(str, listed)) if isinstance(listed, list) else []


def changes_of(prediction: Prediction) -> list[str]:
    """How its puzzle was changed."""
    return trace_list(prediction, "changes")


def is_blind(prediction: Prediction) -> bool:
    """Whether it was given with neither the picture nor its caption."""
    return {"no picture", "no caption"} <= set(changes_of(prediction))


def as_asked(puzzle: Puzzle, prediction: Prediction) -> Puzzle:
    """With the options that the prediction's `choice` indexes."""
    options = prediction.trace.get("changed_options")
    if not isinstance(options, list):
        return puzzle
    options = tuple(map(str, options))
    answer = options.index(puzzle.answer_text) if puzzle.answer_text in options else None
    return puzzle.as_given.changed(*changes_of(prediction), options=options, answer=answer)
