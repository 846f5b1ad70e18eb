"""What the choice reader makes of published replies, beside a reference.

The reference is a rule, not a person's labels. It shares no code with the reader, and goes by position where the reader
goes by phrases: it takes the replies whose last words are one option's letter, or whose last box begins with one.
"""

import json
import lzma
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from smart_solver.evaluation.choices import read_choice
from smart_solver.evaluation.naming import Unread
from smart_solver.puzzle import LETTERS, Puzzle

SET_OFF = r"\( ?{0} ?[)\\]|\{{ ?{0}\b|(?:[:*]|\bis) ?{0}\b|^{0}\b"
LAST_BOX = re.compile(r"\\boxed\{(?:\\\w+|[{ ])*\(([A-Z])\)((?:(?!boxed|\([A-Z]\)).)*)\}[\s$.\\\]]*$")


def words(text: str) -> list[str]:
    return re.findall(r"[A-Za-z]+|\d+", re.sub(r"\\[A-Za-z]+", " ", text))


def closing_letter(reply: str, options: Sequence[str]) -> str | None:
    """A letter alone or with its option's text; or, in a box, with any text but another option's."""
    said, labels = words(reply), LETTERS[: len(options)]
    for letter, option in zip(labels, options, strict=False):
        for ending in ([letter, *words(option)], [letter]):
            if said[-len(ending) :] == ending and not set(said[: -len(ending)][-2:]) & (set(labels) - {letter}):
                line = [line for line in reply.splitlines() if letter in words(line)][-1]
                if re.search(SET_OFF.format(letter), line):
                    return letter
    box = LAST_BOX.search(reply)
    return box[1] if box and box[1] in labels and words(box[2]) not in map(words, options) else None


def outcomes(file: Path) -> Iterator[tuple[str, str]]:
    """Each reply, as `read`, `unread` or `misread` if it closes with a letter, and otherwise as `other`."""
    with lzma.open(file, "rt") as lines:
        for row in map(json.loads, lines):
            options = tuple(map(str, row["options"]))
            choice = read_choice(
                row["reply"], Puzzle(source="", id="", group="", question="", options=options), labels=LETTERS
            )
            if not (letter := closing_letter(row["reply"], options)):
                yield "other", row["reply"]
            else:
                yield (
                    "unread" if isinstance(choice, Unread) else "read" if LETTERS[choice] == letter else "misread",
                    row["reply"],
                )
