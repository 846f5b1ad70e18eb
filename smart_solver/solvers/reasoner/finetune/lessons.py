"""A training puzzle as a conversation: what is asked, and the reply to learn."""

import random
import re
from dataclasses import dataclass, replace

from smart_solver.chat.conversation import Message, opening_messages
from smart_solver.evaluation.choices import labels_of
from smart_solver.features.store import FeatureStore
from smart_solver.puzzle import Puzzle
from smart_solver.solvers.reasoner.settings import ReasonerSettings

BY_POSITION = re.compile(
    r"\b(?:options?|choices?|(?:first|second|third|fourth|fifth|last) (?:one|answer))\b|(?<!\w)[a-z]\)", re.IGNORECASE
)


@dataclass(frozen=True)
class Lesson:
    """`messages` come before the reply, which is the `rationale`, if any, and then `Answer: ` and the `answer`."""

    messages: tuple[Message, ...]
    rationale: str
    answer: str


def lesson(puzzle: Puzzle, caption: str, reasons: bool, config: ReasonerSettings, features: FeatureStore) -> Lesson:
    """The puzzle as the reasoner asks it, with or without the instruction to reason."""
    asked = features.shown(config.prompt(puzzle, caption, reasons), puzzle, config.picture_size)
    answer = puzzle.answer_text if puzzle.answer is None else labels_of(puzzle)[puzzle.answer]
    return Lesson((*opening_messages(config), asked), puzzle.rationale if reasons else "", answer or "")


def shuffled(puzzle: Puzzle, rng: random.Random) -> Puzzle:
    """With its options in a random order, unless that changes the puzzle or its rationale may speak of their order."""
    if puzzle.answer is None or not puzzle.can_rotate or BY_POSITION.search(puzzle.rationale):
        return puzzle
    if set(re.findall(r"\b[A-Z]\b", puzzle.rationale)) & set(labels_of(puzzle)):
        return puzzle
    options = tuple(rng.sample(puzzle.options, len(puzzle.options)))
    return replace(puzzle, options=options, answer=options.index(puzzle.options[puzzle.answer]))
