"""The figures that others have published on SMART-101's test splits. They are quoted, and never measured here."""

from collections import defaultdict
from typing import NamedTuple

from smart_solver.data.splits import SMART_ROOTS
from smart_solver.errors import InputError
from smart_solver.evaluation.scope import Scope

POSTER = "the CVPR 2023 poster of SMART-101's authors"
SOLUTION = "arXiv 2406.05963"


class Quoted(NamedTuple):
    """`accuracy` is O_acc. The keys are those of a baseline."""

    name: str
    source: str
    accuracy: float
    s_acc: float | None = None
    by_skill: dict[str, float] | None = None
    by_root: dict[str, float] | None = None


class Published(NamedTuple):
    """The figures on one split, which has so many `puzzles`. `caution` is what a reader must know of them."""

    split: str
    puzzles: int | None
    rows: list[Quoted]
    caution: str = ""


SECOND_GRADERS = {"counting": 72.8, "math": 81.3, "logic": 82.2, "path": 81.1}
SECOND_GRADERS |= {"algebra": 64.5, "measure": 90.4, "spatial": 74.8, "pattern": 88.6}
TEXT_SUBSET = {"7": 98.0, "9": 14.0, "30": 100.0, "38": 64.6, "47": 93.7, "71": 56.7}
TEXT_SUBSET |= {"88": 21.3, "89": 55.7, "90": 51.3, "91": 26.3, "93": 34.0}
SHOTS = 10

PUBLISHED = {
    "puzzle": Published(
        "the puzzle split",
        6300,
        [
            Quoted("ResNet-50 + BERT", POSTER, 18.9, 11.7),
            Quoted("CLIP", POSTER, 24.1, 11.9),
            Quoted("Challenge solution", SOLUTION, 29.5),
            Quoted("Second graders", POSTER, 77.1, by_skill=SECOND_GRADERS),
        ],
        "The second graders are a human reference, whose puzzles may be others.",
    ),
    "instance": Published(
        "the instance split",
        30_300,
        [
            Quoted("ResNet-50 + BERT", POSTER, 50.2, 42.8),
            Quoted("CLIP", POSTER, 36.4, 27.3),
            Quoted("FLAVA", POSTER, 40.2, 32.3),
        ],
    ),
    "text": Published(
        "the instance split's text subset",
        3300,
        [
            Quoted("The authors' model", POSTER, 55.9, by_root=TEXT_SUBSET),
            Quoted("ChatGPT-3.5", POSTER, 36.4),
        ],
        "The poster does not say if these are O_acc or S_acc. ChatGPT-3.5 was asked ten puzzles of each root.",
    ),
    "few-shot": Published(
        f"the few-shot split with {SHOTS} shots", 6300, [Quoted("ResNet-50 + BERT", POSTER, 25.3, 15.2)]
    ),
    "answer": Published(
        "the answer split",
        None,
        [Quoted("ResNet-50 + BERT", POSTER, 10.2, 0.19), Quoted("With a regression head", POSTER, 23.4, 16.3)],
    ),
}


def published_for(scope: Scope, are_changed: bool) -> tuple[list[Quoted], list[str]]:
    """The figures on the scope's split, and the notes that must stand beside them.

    `are_changed` says that some answers were given to other options or pictures than the data's.
    """
    selection = scope.selection
    roots = {puzzle.root for puzzle in scope.puzzles}
    if not (roots <= SMART_ROOTS and all(puzzle.source == "smart101" for puzzle in scope.puzzles)):
        raise InputError("--published: figures are known only for SMART-101, and these are other puzzles")
    if selection.split != "test" or selection.folds or selection.scheme not in PUBLISHED:
        raise InputError(f"--published: no figure is known for this split ({selection.describe()})")
    is_text = selection.scheme == "instance" and roots == TEXT_SUBSET.keys()
    found = PUBLISHED["text" if is_text else selection.scheme]
    sources = defaultdict(list)
    for row in found.rows:
        sources[row.source].append(row.name)
    quoted = "; ".join(f"{', '.join(names)} from {source}" for source, names in sources.items())
    notes = [f"Quoted for {found.split}, and not measured here: {quoted}. {found.caution}".strip()]
    if found.puzzles is None:
        notes.append("NOT THE SAME PUZZLES, perhaps: the authors' code cuts this split otherwise than their README.")
    elif len(scope.puzzles) != found.puzzles:
        notes.append(
            f"NOT THE SAME PUZZLES: the quoted rows are on {found.puzzles:,}, the rest on {len(scope.puzzles):,}."
        )
    if are_changed:
        notes.append("NOT THE SAME PUZZLES: the quoted rows are on unchanged ones.")
    if selection.scheme == "few-shot" and selection.shots != SHOTS:
        notes.append(f"NOT THE SAME TRAINING: the quoted row had {SHOTS} shots, and this split has {selection.shots}.")
    return found.rows, notes
