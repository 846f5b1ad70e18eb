"""What answering without looking would score."""

from collections import Counter
from collections.abc import Sequence

from smart_solver.evaluation.intervals import Estimate, share
from smart_solver.puzzle import LETTERS, Prediction, Puzzle


def baselines(puzzles: Sequence[Puzzle], guesses: Sequence[Prediction]) -> dict[str, dict[str, Estimate | None]]:
    """`accuracy` and `wosa` by baseline. The best letter is picked with hindsight, and the guess is not."""
    if not (puzzles := [puzzle for puzzle in puzzles if puzzle.answer is not None]):
        return {}
    [(letter, _)] = Counter(puzzle.answer or 0 for puzzle in puzzles).most_common(1)
    values = {
        "Chance": [1 / len(puzzle.options) for puzzle in puzzles],
        f"Best single letter ({LETTERS[letter]})": [float(puzzle.answer == letter) for puzzle in puzzles],
    }
    if choices := {guess.id: guess.choice for guess in guesses}:
        values["Guess from the options"] = [float(choices[puzzle.id] == puzzle.answer) for puzzle in puzzles]
    found = {
        name: {
            "accuracy": share((p.group, 1, value) for p, value in zip(puzzles, marks, strict=True)),
            "wosa": share((p.group, p.weight, value) for p, value in zip(puzzles, marks, strict=True)),
        }
        for name, marks in values.items()
    }
    found["Chance"] = {name: each and Estimate(each.value, None) for name, each in found["Chance"].items()}
    return found
