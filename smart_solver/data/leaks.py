"""Finding reworded near-duplicates of held-out puzzles, by the words and word pairs that two questions share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, CountVectorizer

from smart_solver.puzzle import Puzzle
from smart_solver.runtime.prefetch import chunks

THRESHOLD, PADDING, STEM = 0.26, 5, 5
"""docs/results.md says how these were set, and what they find."""
CELLS_AT_ONCE = 20_000_000
COMMAND = re.compile(r"\\[a-z]+")
WORD = re.compile(r"[^\W\d_]+")

Words = frozenset[str]


@dataclass(frozen=True)
class Leak:
    """A puzzle, and in `twin` the id of the held-out one that it nearly duplicates."""

    source: str
    id: str
    twin: str
    similarity: float


def find_leaks(candidates: Sequence[Puzzle], held_out: Sequence[Puzzle]) -> list[Leak]:
    """Each candidate that has a near-duplicate, with its closest. No pair's similarity depends on other puzzles."""
    by_words = {_words(puzzle): puzzle for puzzle in reversed(held_out)}
    copies = {_whole(puzzle): puzzle for puzzle in reversed(held_out)}
    words = list(map(_words, candidates))
    closest = _closest(list(set(words)), [each for each in by_words if each])
    leaks = []
    for puzzle, own in zip(candidates, words, strict=True):
        if copy := copies.get(_whole(puzzle)):
            leaks.append(Leak(puzzle.source, puzzle.id, copy.id, 1.0))
        elif own in closest:
            twin, similarity = closest[own]
            leaks.append(Leak(puzzle.source, puzzle.id, by_words[twin].id, round(similarity, 4)))
    return leaks


def _closest(candidates: Sequence[Words], held_out: Sequence[Words]) -> dict[Words, tuple[Words, float]]:
    """By a cosine of word sets, each counted PADDING larger so that short questions match less easily."""
    if not held_out:
        return {}
    counter = CountVectorizer(analyzer=list, dtype=np.float32)
    known = counter.fit_transform(held_out).T.tocsr()
    found = {}
    known_sizes = np.sqrt(np.array([len(words) + PADDING for words in held_out], np.float32))
    for batch in chunks(candidates, max(1, CELLS_AT_ONCE // len(held_out))):
        scores = (counter.transform(batch) @ known).toarray() / known_sizes
        for words, row in zip(batch, scores, strict=True):
            similarity = float(row.max()) / (len(words) + PADDING) ** 0.5
            if similarity >= THRESHOLD:
                found[words] = (held_out[row.argmax()], similarity)
    return found


def _words(puzzle: Puzzle) -> Words:
    """The stems of its content words, and each pair of neighbours that holds one. Every instance has other numbers."""
    words = WORD.findall(COMMAND.sub(" ", puzzle.question.lower()))
    stems = [(word[:STEM].removesuffix("s"), word not in ENGLISH_STOP_WORDS) for word in words]
    singles = (stem for word, (stem, counts) in zip(words, stems, strict=True) if counts and len(word) > 2)
    return frozenset([*singles, *(f"{one[0]} {other[0]}" for one, other in pairwise(stems) if one[1] or other[1])])


def _whole(puzzle: Puzzle) -> str:
    return " ".join(" ".join((puzzle.context, puzzle.question, *puzzle.options)).lower().split())
