"""What each solver needs of its puzzles. This loads no torch, so a bad plan is refused at once."""

import random
from collections.abc import Sequence

from smart_solver.config import EnigmaSettings, EnsembleSettings, ReasonerSettings, RoutedSettings, Settings
from smart_solver.data.splits import Splits
from smart_solver.errors import InputError
from smart_solver.puzzle import Puzzle
from smart_solver.solvers.opening import members_of, trained_models, wants_best
from smart_solver.solvers.routing import experts_for, share_of


def narrowed(splits: Splits, settings: Settings) -> Splits:
    """With `train` as what the solver learns from: a reasoner's examples, or an ensemble's validation puzzles."""
    if isinstance(settings.solver, EnsembleSettings):
        return Splits(splits.val, [], splits.test)
    if not isinstance(settings.solver, ReasonerSettings):
        return splits
    usable = [puzzle for puzzle in splits.train if puzzle.answer is not None]
    shuffled = random.Random(settings.seed).sample(usable, len(usable))
    of_each_root = {puzzle.group: puzzle for puzzle in shuffled}.values()
    examples = sorted(of_each_root, key=lambda puzzle: not puzzle.rationale)[: settings.solver.examples]
    if len(examples) < settings.solver.examples:
        raise InputError(f"solver.examples={settings.solver.examples}: there are only {len(examples)} training roots")
    return Splits(examples, [], splits.test)


def check_trainable(splits: Splits, settings: Settings) -> None:
    place, solver = settings.data.path, settings.solver
    if not splits.train and trained_models(settings):
        purpose = (
            "to fit an ensemble on, which takes validation puzzles" if solver.kind == "ensemble" else "to train on"
        )
        raise InputError(
            f"{place}: the {settings.data.scheme} scheme leaves no puzzles {purpose}; "
            "for puzzles of your own, set data.scheme=instance or data.scheme=all"
        )
    if unanswered := next((puzzle for puzzle in splits.train + splits.val if puzzle.answer_text is None), None):
        raise InputError(f"{place}: training needs answers, and puzzle {unanswered.id} has none")
    _require_options(splits.train + splits.val, settings)
    members_of(settings)
    if (
        isinstance(solver, EnigmaSettings)
        and solver.rationales
        and not solver.write_rationales
        and not any(p.rationale for p in splits.train)
    ):
        raise InputError(
            f"{place}: no puzzle has a rationale; set solver.write_rationales=true or solver.rationales=false"
        )
    for expert in experts_for(solver.routing) if isinstance(solver, RoutedSettings) else ():
        if not share_of(expert, splits.train, solver):
            other = "key" if expert == "value" else "value"
            raise InputError(f"{place}: no training puzzle suits the {expert} model; set solver.routing={other}")
        if wants_best(settings) and not share_of(expert, splits.val, solver):
            raise InputError(f"solver.checkpoint=best: {place} has no validation puzzle for the {expert} model")


def check_answerable(puzzles: Sequence[Puzzle], settings: Settings) -> None:
    _require_options(puzzles, settings)
    for _, own in members_of(settings):
        check_answerable(puzzles, own)
    by_skill = isinstance(settings.solver, RoutedSettings) and settings.solver.routing == "true-skill"
    if by_skill and (unknown := next((puzzle for puzzle in puzzles if not puzzle.skill), None)):
        raise InputError(f"solver.routing=true-skill needs every puzzle's skill, and puzzle {unknown.id} has none")


def _require_options(puzzles: Sequence[Puzzle], settings: Settings) -> None:
    if settings.solver.kind != "enigma" and (bare := next((puzzle for puzzle in puzzles if not puzzle.options), None)):
        raise InputError(f"puzzle {bare.id} of {bare.source} has no options; only solver.kind=enigma answers those")
