"""Finding the puzzle that each answer is to."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePosixPath

from smart_solver.data.tables import plain_id
from smart_solver.errors import InputError
from smart_solver.evaluation.changed import as_asked
from smart_solver.puzzle import Prediction, Puzzle

EXAMPLES = 3

Pair = tuple[Puzzle, Prediction]
MISSING = Prediction(source=None, id="", choice=None)
"""The answer to a puzzle that has no line."""


def pair(puzzles: Sequence[Puzzle], predictions: Iterable[Prediction]) -> list[Pair]:
    """Each puzzle, with the options that it was asked with, and its prediction or MISSING.

    A prediction that fits no puzzle is an error.
    """
    predictions = list(predictions)
    found = [(puzzle, MISSING) for puzzle in puzzles]
    unknown = []
    repeated = []
    impossible = []
    for prediction, position in zip(predictions, locate(puzzles, predictions), strict=True):
        if position is None:
            unknown.append(name_of(prediction))
            continue
        puzzle = as_asked(puzzles[position], prediction)
        if found[position][1] is not MISSING:
            repeated.append(name_of(prediction))
        elif prediction.choice is not None and prediction.choice not in range(len(puzzle.options)):
            impossible.append(
                f"{name_of(prediction)} has no {prediction.choice} among its {len(puzzle.options)} options"
            )
        else:
            found[position] = puzzle, prediction
    problems = []
    if unknown:
        advice = f"whose ids look like {puzzles[0].id!r}; check --data, --split and --scheme"
        problems.append(f"unknown {some(unknown)}: not among the {len(puzzles):,} puzzles being scored, {advice}")
    if repeated:
        problems.append(f"repeated {some(repeated)}: answered more than once")
    if impossible:
        problems.append(f"a choice is an option's index from 0, but {some(impossible)}")
    if problems:
        raise InputError(*problems)
    return found


def require_keys(puzzles: Iterable[Puzzle]) -> None:
    """Refuses puzzles that cannot be scored."""
    if keyless := [puzzle.id for puzzle in puzzles if not puzzle.has_key]:
        raise InputError(f"{len(keyless)} puzzles have no answer to score against, such as {keyless[0]}")


def locate(puzzles: Sequence[Puzzle], predictions: Sequence[Prediction]) -> list[int | None]:
    """The position of each prediction's puzzle: by id, or by picture name if no id at all is a puzzle's."""
    positions = _match(puzzles, predictions, lambda puzzle: [puzzle.id], str)
    if None in positions:  # A spreadsheet turns the id 1 into 1.0, on either side.
        loose = _match(puzzles, predictions, lambda puzzle: [plain_id(puzzle.id)], plain_id)
        positions = [other if exact is None else exact for exact, other in zip(positions, loose, strict=True)]
    if predictions and all(position is None for position in positions):
        return _match(puzzles, predictions, _picture_names, lambda name: PurePosixPath(name.replace("\\", "/")).name)
    return positions


def name_of(prediction: Prediction) -> str:
    """How a message names a prediction."""
    return f"id {prediction.id!r}" + (f" of {prediction.source!r}" if prediction.source else "")


def some(names: Sequence[str]) -> str:
    """The first few, and how many more there are."""
    more = f" and {len(names) - EXAMPLES:,} more" if len(names) > EXAMPLES else ""
    return ", ".join(names[:EXAMPLES]) + more


def _match(
    puzzles: Sequence[Puzzle],
    predictions: Sequence[Prediction],
    names_of: Callable[[Puzzle], list[str]],
    normalise: Callable[[str], str],
) -> list[int | None]:
    positions = defaultdict(list)
    for position, puzzle in enumerate(puzzles):
        for name in names_of(puzzle):
            positions[name].append(position)

    def find(prediction: Prediction) -> int | None:
        named = positions.get(normalise(prediction.id), ())
        fitting = [at for at in named if prediction.source in (None, puzzles[at].source)]
        if len(fitting) > 1:
            ids = some([repr(puzzles[at].id) for at in fitting])
            raise InputError(f"{name_of(prediction)} could mean any of the puzzles {ids}; name it by its own id")
        return fitting[0] if fitting else None

    return list(map(find, predictions))


def _picture_names(puzzle: Puzzle) -> list[str]:
    """With and without the extension. A bare number is left out, since it could be another set's id."""
    picture = PurePosixPath(puzzle.picture_name) if puzzle.picture_name else puzzle.picture
    if not picture:
        return []
    return [name for name in dict.fromkeys((picture.name, picture.stem)) if not name.isdecimal()]
