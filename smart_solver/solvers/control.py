"""Shows whether a model reads the picture: its accuracy beside its accuracy with the pictures shuffled."""

import random
from collections.abc import Sequence
from dataclasses import replace

from smart_solver.evaluation.scores import Control, score
from smart_solver.puzzle import Expert, Puzzle
from smart_solver.solvers.experts import Experts
from smart_solver.solvers.routed import RoutedSolver


def shuffle_control(experts: Experts, name: Expert, puzzles: Sequence[Puzzle]) -> Control:
    """Captions and SAM tokens belong to the picture, so they move with it."""
    order = random.Random(experts.settings.seed).sample(list(puzzles), len(puzzles))
    swapped = [replace(puzzle, picture=order[index - 1].picture) for index, puzzle in enumerate(order)]
    own = RoutedSolver(experts, name, f"The {name} model, own pictures").solve(puzzles)
    shuffled = RoutedSolver(experts, name, f"The {name} model, shuffled pictures").solve(swapped)
    return Control(len(puzzles), score(puzzles, own).accuracy, score(puzzles, shuffled).accuracy)
