"""All that opens an earlier release's files as they were meant."""

import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from smart_solver.config import Settings, model_settings
from smart_solver.errors import InputError, StageError
from smart_solver.presets import flatten
from smart_solver.puzzle import Prediction, Puzzle
from smart_solver.runtime.cache import store_folder
from smart_solver.runtime.files import read_text, write_atomically

if TYPE_CHECKING:
    from smart_solver.chat.conversation import Reply, Request
    from smart_solver.evaluation.asked import Selection
    from smart_solver.runs import Run

log = logging.getLogger(__name__)

EARLIER_DEFAULTS: dict[str, Any] = {
    "data.group_duplicates": False,
    "data.extra.splits": ["all"],
    "solver.top_k": 0,
    "solver.failure_limit": 1.0,
    "solver.routing": "zero-shot",
    "precision": "bf16-on-gpu",
    "data.redraw": [],
}
"""What these settings were before they got today's default. A run's record lists those that it was begun after."""
FIRST_SPLIT_NAMES = ("train", "val", "valid", "validation")
"""Version 0.1 took any other name, such as `Train`, for a test split."""


def defaults_to_keep(record: Mapping[str, Any]) -> dict[str, Any]:
    """The earlier values of the defaults that changed after the run with this record was begun."""
    return {name: value for name, value in EARLIER_DEFAULTS.items() if name not in record.get("defaults", ())}


def keep_earlier_defaults(settings: Settings, record: Mapping[str, Any]) -> None:
    """Changes `settings` in place, so that a later default does not change the run. What the user gave stays."""
    today = flatten(Settings(solver=type(settings.solver)()))
    for name, value in defaults_to_keep(record).items():
        *path, field = name.split(".")
        if name in settings.given or (name not in today and path != ["data", "extra"]):
            continue
        section: Any = reduce(getattr, path, settings)
        for each in section if isinstance(section, list) else [section]:
            if getattr(each, field) in (today.get(name), "auto-val"):  # The latter is `paper`'s default.
                setattr(each, field, value)


def earlier_runs(runs: Iterable["Run"]) -> list["Run"]:
    """Those that an earlier release began. It had fewer settings, so in an ablation it gave a run another name."""
    return [run for run in runs if run.is_begun and defaults_to_keep(run.record())]


def selection_that_fits(
    usual: "Selection", puzzles: list[Puzzle], path: str | Path, locate: Callable[[list[Puzzle]], list[int | None]]
) -> "Selection":
    """Predictions without a record may be from before duplicates were kept together, when splits were by position.

    `locate` gives each prediction's position among some puzzles. A split that they answer whole fits best.
    """
    fitting = []
    for selection in (usual, usual.but(group_duplicates=False)):
        with suppress(InputError):
            chosen = selection.choose(puzzles, path)
            positions = locate(chosen)
            if None not in positions:
                fitting.append(selection)
                if len(positions) == len(chosen):
                    fitting = [selection]
                    break
    if not fitting or fitting[0] == usual:
        return usual
    log.warning("These answers fit the split that data.group_duplicates=false gives, so they are scored on that.")
    return fitting[0]


def option_weights(record: Mapping[str, Any]) -> dict[str, float]:
    """A run's weights for a guess from the options. Earlier records count how often each place was right."""
    from_counts = {name: math.log1p(count) for name, count in record.get("guesser", {}).items()}
    return dict(record.get("option_weights", from_counts))


def predate_answers(jobs: Iterable[Settings], answers: Path) -> bool:
    """Answers without a fingerprint are taken for current, unless a model's folder was written to after them.

    Trained weights vouch for the models under them.
    """
    models = [
        model for settings in jobs if not settings.solver.weights() for model in model_settings(settings).values()
    ]
    files = [path for model in models for path in Path(model.get()).glob("*") if path.is_file()]
    return all(path.stat().st_mtime_ns <= answers.stat().st_mtime_ns for path in files)


def with_fingerprint(answers: Iterable[Prediction], made_by: Mapping[str, str]) -> list[Prediction]:
    """Those that have none get this, before their run's settings change and no longer say what gave them."""
    return [answer if answer.made_by else replace(answer, made_by=made_by) for answer in answers]


def has_control_figures(figures: Path, answers: Path) -> bool:
    """Earlier releases kept the figures of `shuffle_control`, and not its answers."""
    return figures.exists() and not answers.exists()


def is_unlabelled(answers: list[Prediction]) -> bool:
    """Earlier releases kept a control's answers in the control's order, with no word of how each puzzle was changed."""
    return "changes" not in answers[0].trace


def served_recipe(cache_dir: str, kind: str, recipe: dict[str, Any], first_weights: str | None) -> dict[str, Any]:
    """Earlier releases left a server's parsers, its context and the first weights under a name out of a recipe.

    Such a store belongs to the first whole recipe that asks for it.
    """
    earlier = {name: value for name, value in recipe.items() if name != "serving"}
    if first_weights and earlier.get("weights") == first_weights:
        del earlier["weights"]
    folder = store_folder(cache_dir, kind, earlier)
    whole = json.dumps(recipe, sort_keys=True)
    if earlier != recipe and (not folder.exists() or store_folder(cache_dir, kind, recipe).exists()):
        return recipe
    owner = folder / "whole-recipe.json"
    if not owner.exists():
        with suppress(StageError):  # A full cache may be read-only.
            write_atomically(owner, whole)
    if owner.exists() and read_text(owner) != whole:
        return recipe if earlier != recipe else recipe | {"serving": None}  # Its usual store is another's.
    return earlier


def reply_fields(stored: dict[str, Any]) -> dict[str, Any]:
    """Of a cached reply. Earlier releases called its probabilities `shares`."""
    return {"probabilities" if name == "shares" else name: value for name, value in stored.items()}


def lost_its_probabilities(stored: Mapping[str, Any]) -> bool:
    """Earlier releases dropped vLLM's where a reply ended in its letter, as the stop token then followed that."""
    return stored.get("shares") == [] and not stored["cut"] and bool(re.search(r"\b[A-Z]\W*$", stored["text"]))


def earlier_follow_up(first: "Request", reply: "Reply", follow_up: "Request") -> "Request":
    """Version 0.1 asked again with the whole of a reply that gave no answer, and with the first request's limits."""
    *before, recalled, question = follow_up.messages
    return replace(first, messages=(*before, replace(recalled, text=reply.text or reply.thoughts or "..."), question))


def ungrouped(puzzles: list[Puzzle]) -> list[Puzzle]:
    """For `data.group_duplicates=false`, which splits as version 0.1 did: a CSV had no groups then."""
    return [replace(p, group=p.id, group_is_root=False) if p.group_is_root and not p.split else p for p in puzzles]


def first_split_names(puzzles: Iterable[Puzzle]) -> list[str]:
    """Also for `data.group_duplicates=false`: the split that version 0.1 put each puzzle in."""
    names = [puzzle.split for puzzle in puzzles]
    for name in sorted(set(names) - set(FIRST_SPLIT_NAMES)):
        if name.strip().lower() in (*FIRST_SPLIT_NAMES, "training"):
            log.warning("With data.group_duplicates=false, the split %r counts as a test split.", name)
    return [name if name in FIRST_SPLIT_NAMES else "test" for name in names]
