"""What a report is told of a run beside its answers, and how the page words that and the metrics."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from smart_solver.evaluation.scores import Score, Standing
from smart_solver.puzzle import Prediction
from smart_solver.unused import is_secret, without_passwords

MEANINGS = {
    "accuracy": "Percent of puzzles answered rightly. An unanswered one is wrong.",
    "s_acc": "Percent with the right value: as written, or else the chosen option's.",
    "wosa": "Weighted option selection accuracy: each puzzle counts by its weight.",
    "text_wosa": "On the puzzles that need no picture, each counting by its weight.",
    "vl_wosa": "On the puzzles that need their picture, each counting by its weight.",
    "router_accuracy": "Percent that the router sent to the model of their true skill.",
    "router_skill_accuracy": "Percent whose skill it named exactly, leaving out the skill “order”.",
}
BASELINES = {
    "Chance": "One over the number of options.",
    "Best single letter": "The commonest right letter, picked with hindsight.",
    "Guess from the options": "A model of the training split's options, which sees no question or picture.",
}
ROLES = {
    "instructblip": "InstructBLIP",
    "vit": "ViT",
    "t5": "T5",
    "sam": "SAM",
    "vision": "Vision model",
}


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What made a set of predictions. Whatever is not known stays empty, and is left off the page."""

    answers: str = ""
    """The run's folder, or the file of answers."""
    solver: str = ""
    models: Mapping[str, str] = field(default_factory=dict)
    """The pretrained models' names, by role."""
    data: str = ""
    split: str = ""
    """In words, such as "test, by the instance scheme"."""
    seed: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Nested, as in settings.yaml."""
    versions: Mapping[str, str] = field(default_factory=dict)
    date: str = ""
    """When the run was begun."""
    caution: str = ""
    """Why the run, as it is now, would not give these answers."""


@dataclass(frozen=True, kw_only=True)
class OtherRun:
    """A second set of answers to the same puzzles, shown beside the first."""

    name: str
    predictions: Sequence[Prediction]
    score: Score
    standings: Sequence[Standing]
    """The comparison of the two: this other run first, so that the gain is the reported run's."""
    origin: Origin


def facts(origin: Origin) -> dict[str, str]:
    """The known facts, by title."""
    found = {"Answers": origin.answers, "Solver": origin.solver}
    found |= {ROLES.get(role, role.capitalize()): name for role, name in origin.models.items()}
    found |= {"Data": origin.data, "Split": origin.split, "Seed": "" if origin.seed is None else str(origin.seed)}
    found["Begun"] = origin.date
    found["Versions"] = ", ".join(f"{name} {version}" for name, version in origin.versions.items())
    return {title: without_passwords(value) for title, value in found.items() if value}


def flat_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """By dotted name, as they are given on the command line. A report gets passed around, so it shows no key."""
    found: dict[str, str] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            found |= flat_settings(value, f"{prefix}{name}.")
        elif isinstance(value, str):
            found[prefix + name] = "..." if is_secret(str(name)) else without_passwords(value)
        else:
            found[prefix + name] = json.dumps(value, default=str)
    return found


def differences(origin: Origin, other: Origin) -> dict[str, tuple[str, str]]:
    """The facts and settings in which two runs differ. Settings are compared only if both have them."""
    first = facts(origin)
    second = facts(other)
    if origin.settings and other.settings:
        first |= flat_settings(origin.settings)
        second |= flat_settings(other.settings)
    both = {name: (first.get(name, ""), second.get(name, "")) for name in first | second}
    return {name: values for name, values in both.items() if values[0] != values[1]}
