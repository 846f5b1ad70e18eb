"""The puzzles that a score is over, and what their place in the data means for it."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from smart_solver.config import CacheSettings
from smart_solver.data.splits import split
from smart_solver.errors import InputError
from smart_solver.evaluation.asked import Selection
from smart_solver.evaluation.guess import cached_guesser, guess
from smart_solver.evaluation.scores import Score, Tally, score
from smart_solver.puzzle import Prediction, Puzzle


@dataclass(frozen=True)
class Scope:
    """`selection` chose the `puzzles` among `everything` in the path `data`. `train` has none of them."""

    puzzles: list[Puzzle]
    everything: list[Puzzle]
    train: list[Puzzle]
    selection: Selection
    fixed_roots: bool
    subset: str | None
    data: str
    cache_dir: str

    @property
    def has_keys(self) -> bool:
        """Whether every right answer is known, as a score needs."""
        return all(puzzle.has_key for puzzle in self.puzzles)

    def score(self, predictions: Sequence[Prediction]) -> Score:
        """The score of one set of answers."""
        asked = {puzzle.question for puzzle in self.puzzles}
        known = {(puzzle.context, puzzle.question) for puzzle in self.train if puzzle.question in asked}
        return score(self.puzzles, predictions, self.guesses, self.fixed_roots, self.subset, known)

    def guesses(self, asked: Sequence[Puzzle]) -> list[int | None]:
        """By a model of the training split's options, which are redrawn if the `asked` are. Empty if it has none."""
        guesser = cached_guesser(self.train, self.cache_dir, any("redrawn" in puzzle.changes for puzzle in asked))
        return [each.choice for each in guess(guesser, asked)] if guesser else []

    def tallies(self, answers: Mapping[str, Sequence[Prediction]]) -> dict[str, Tally]:
        """Of each set of answers, to compare."""
        return {name: Tally(self.puzzles, [own], self.fixed_roots, self.subset) for name, own in answers.items()}


def scope_of(
    scored: list[Puzzle],
    puzzles: list[Puzzle],
    path: str | Path,
    selection: Selection,
    cache_dir: str = CacheSettings.dir,
) -> Scope:
    """The scope of the `scored` ones among all the `puzzles` of `path`, which `selection` was to choose."""
    train, val, test = split(puzzles, selection.data, selection.seed)
    ids = {puzzle.id for puzzle in scored}
    held_out = {puzzle.id: puzzle for puzzle in val + test if puzzle.id in ids}
    if selection.split != "all":  # A split's own copy of a puzzle has the group that its scheme goes by.
        scored = [held_out.get(puzzle.id, puzzle) for puzzle in scored]
    is_cut_down = selection.per_root or selection.roots
    is_whole_test = selection.split == "test" and not is_cut_down and ids == {puzzle.id for puzzle in test}
    return Scope(
        puzzles=scored,
        everything=puzzles,
        train=[puzzle for puzzle in train if puzzle.id not in ids],
        selection=selection,
        fixed_roots=_are_roots_fixed(held_out.values(), train),
        subset=None if is_whole_test else _subset_label(scored, puzzles, path, selection),
        data=str(path),
        cache_dir=cache_dir,
    )


def _are_roots_fixed(held_out: Iterable[Puzzle], train: Sequence[Puzzle]) -> bool:
    """Whether the split asks about more instances of these roots, and not about roots that training never saw.

    Most of the held-out roots decide. A benchmark that has no training split asks about its own groups.
    """
    if not train:
        return any(puzzle.group_is_root for puzzle in held_out)
    roots = {puzzle.root for puzzle in held_out} - {None}
    return 2 * len(roots & {puzzle.root for puzzle in train}) > len(roots)


def _subset_label(
    scored: Sequence[Puzzle], puzzles: list[Puzzle], path: str | Path, selection: Selection
) -> str | None:
    """None if the scored puzzles are the whole split, before `data.roots` and `data.per_root` cut it down."""
    whole: list[Puzzle] = []
    with suppress(InputError):  # The roots that were left out may not allow this scheme.
        whole = selection.but(per_root=None, roots=selection.roots if selection.folds else None).choose(puzzles, path)
    name = f"the {selection.split} split's"
    if selection.split == "all" or not {puzzle.id for puzzle in scored} <= {puzzle.id for puzzle in whole}:
        whole = puzzles
        name = "the data's"
    if len(scored) == len(whole):
        return None
    left_out = len(whole) - len(scored)
    are_choices = all(puzzle.options for puzzle in scored) and left_out == sum(not puzzle.options for puzzle in whole)
    label = f"{len(scored):,} of {name} {len(whole):,} puzzles"
    return f"{label}, the multiple-choice ones" if are_choices else label
