"""The shapes that every stage shares."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum, StrEnum
from functools import lru_cache
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Literal

LETTERS = tuple(ascii_uppercase)
LETTERED = re.compile(r"\(A\).*\(B\)", re.DOTALL)
CITES_OPTIONS = re.compile(
    r"\b(?:options?|choices?|(?:first|second|third|fourth|fifth|last) (?:one|answer))\b|(?<!\w)[a-z]\)", re.IGNORECASE
)
IN_PICTURE = (
    "The picture holds a question. If it lists options, your answer is the letter of one, or its text if it has none."
)
"""Stands for a question that nobody typed."""

Expert = Literal["key", "value"]
"""The key model answers with an option's letter, the value model with its text."""


@lru_cache(maxsize=2**10)
def letter_index(text: str) -> int | None:
    """The place of a letter that is written as `B`, `b.`, `(B)` or `Option B`."""
    letter = text.upper().removeprefix("OPTION ").strip("().: ")
    return LETTERS.index(letter) if letter in LETTERS else None


def likely_labels(options: int) -> tuple[str, ...]:
    """The letters that probably mean an option: A to I, or as many as there are options. A lone X or N is text."""
    return LETTERS[: max(9, options)]


class Detail(IntEnum):
    """How much a model is given of a picture. Each level adds to the one before."""

    PICTURE = 0
    SAM = 1
    CAPTION = 2


class Skill(StrEnum):
    """SMART-101's eight documented skills, and `order`, which its labels also use."""

    COUNTING = "counting"
    LOGIC = "logic"
    SPATIAL = "spatial"
    PATH = "path"
    PATTERN = "pattern"
    MATH = "math"
    MEASURE = "measure"
    ALGEBRA = "algebra"
    ORDER = "order"

    @property
    def expert(self) -> Expert:
        return "value" if self in (Skill.MATH, Skill.MEASURE, Skill.ALGEBRA) else "key"


# Never changed once made, but not `frozen`, which would make SMART-101's 202,000 three times as slow to build.
@dataclass(unsafe_hash=True, slots=True, kw_only=True)
class Puzzle:
    """One question. `group` is its root puzzle, or its own id if it has none; `answer` indexes `options`.

    An open-ended one has no options, and only an `answer_text`. An imported one has its source's `split`, and its
    `group` holds the versions of one problem. `group_is_root` marks a group that the data names as a kind of puzzle,
    such as a PuzzleVQA type or a CSV's `Group`. `picture_name` is what an imported picture's file was called.

    An experiment's puzzle lists its `changes`, and keeps the `original`. `described` is the picture to caption where
    only the caption is shown, and `answer_pool` holds the answers that redrawn options come from.
    """

    source: str
    id: str
    group: str
    question: str
    options: tuple[str, ...]
    picture: Path | None = None
    text_only: bool = False
    context: str = ""
    answer: int | None = None
    answer_text: str | None = None
    skill: Skill | None = None
    weight: float = 1.0
    rationale: str = ""
    tags: tuple[str, ...] = ()
    split: str = ""
    group_is_root: bool = False
    picture_name: str = ""
    changes: tuple[str, ...] = ()
    original: "Puzzle | None" = field(default=None, compare=False, repr=False)
    described: Path | None = None
    answer_pool: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @property
    def as_given(self) -> "Puzzle":
        """As the data has it."""
        return self.original or self

    def changed(self, *changes: str, **fields: Any) -> "Puzzle":
        """An experiment's version of it, with these fields replaced."""
        names = tuple(dict.fromkeys(self.changes + changes))
        return replace(self, changes=names, original=self.as_given, **fields)

    @property
    def root(self) -> str | None:
        """The root puzzle that this is an instance of."""
        if self.group_is_root:
            return self.group
        return None if self.split or self.group == self.id else self.group

    @property
    def has_key(self) -> bool:
        """Whether its right answer is known."""
        return self.answer is not None or self.answer_text is not None

    @property
    def has_label_options(self) -> bool:
        """Whether the options are distinct capital letters, which name things in the picture."""
        return len(set(self.options).intersection(LETTERS)) == len(self.options) > 0

    @property
    def has_free_options(self) -> bool:
        """Whether each option stands by itself: none is a label, refers to the others, or is listed in the question."""
        if len(self.options) < 2 or LETTERED.search(self.question):
            return False
        return not any(_refers_to_a_place(option, len(self.options)) for option in self.options)

    @property
    def can_rotate(self) -> bool:
        """Whether another order of the options leaves it the same puzzle."""
        return len(set(self.options)) == len(self.options) and self.has_free_options

    @property
    def rationale_cites_options(self) -> bool:
        """Whether the rationale may speak of the options or their letters, and so holds only for them as they are."""
        letters = set(re.findall(r"\b[A-Z]\b", self.rationale))
        return bool(CITES_OPTIONS.search(self.rationale) or letters.intersection(LETTERS[: len(self.options)]))

    def rotated(self, places: int) -> "Puzzle":
        """With the first `places` options moved to the end."""
        answer = None if self.answer is None else (self.answer - places) % len(self.options)
        return replace(self, options=self.options[places:] + self.options[:places], answer=answer)


@lru_cache(maxsize=2**14)
def _refers_to_a_place(option: str, options: int) -> bool:
    """Whether it is like `B`, `A and C` or `none of the above`."""
    label = f"[A-{likely_labels(options)[-1]}]"
    pattern = rf"^\W*(?i:{label})\W*$|\b{label}\)? (?:and|or) \(?{label}\b|(?i:\b(?:the|listed) (?:above|below)\W*$)"
    return bool(re.search(pattern, option))


@dataclass(frozen=True, slots=True, kw_only=True)
class Prediction:
    """A solver's answer. `choice` indexes the options, and `trace` says how it was reached."""

    source: str | None
    id: str
    choice: int | None
    probabilities: tuple[float, ...] = ()
    generated: str | None = None
    trace: Mapping[str, Any] = field(default_factory=dict)
    fingerprint: str = field(default="", compare=False, repr=False)
    """A hash of the puzzle as it was asked."""
    asked: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    """How many puzzles were asked with it, and how they were chosen."""
    made_by: Mapping[str, str] | None = field(default=None, compare=False, repr=False)
    """The fingerprint of the set of answers that it belongs to: hashes of the settings, weights and puzzles."""

    @property
    def has_failed(self) -> bool:
        """Whether a request for it failed, so that the same command should ask again."""
        return bool(self.trace.get("replies_failed"))
