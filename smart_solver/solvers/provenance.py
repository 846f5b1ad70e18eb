"""The fingerprint of a set of answers, and whether stored answers are current. It needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from smart_solver import migrations
from smart_solver.changes import answering_hash, short_hash
from smart_solver.chat.recipe import served_weights
from smart_solver.config import CaptionSettings, Settings, chats_of, model_settings
from smart_solver.errors import InputError
from smart_solver.evaluation.answers import read_answers
from smart_solver.puzzle import Prediction, Puzzle
from smart_solver.runs import Run, members_of, open_run, require_same_members, settings_with_members
from smart_solver.runtime import hub
from smart_solver.runtime.fingerprints import facts_of
from smart_solver.runtime.picture_index import PictureKeys

Fingerprint = dict[str, str]
"""A hash each of the `settings`, `weights`, `served weights` and `puzzles`, and the `precision`."""


def model_hashes(settings: Settings, asks_servers: bool = True) -> dict[str, str]:
    """By role, each model that a job uses and does not train. A server that does not tell its weights is left out."""
    found = {}
    for role, model in model_settings(settings).items():
        found[f"{role} model"] = hub.fingerprint(model.get(), settings.cache.dir, hub.LOADED)
    for chat in chats_of(settings):
        weights = asks_servers and chat.server.url and served_weights(chat, settings.cache.dir)
        if weights:
            found[f"server of {chat.section}"] = weights
    for number, (run, own) in enumerate(members_of(settings), 1):
        found |= _parts_of(f"member {number}", model_fingerprint(run, own, asks_servers))
    return found


def training_hashes(settings: Settings) -> dict[str, str]:
    """What a solver's weights are bound to: the `model_hashes`, and its teacher, which answering does not need."""
    found = model_hashes(settings) if settings.solver.weights() else {}
    if teacher := settings.solver.teacher_run():
        found |= _parts_of("the teacher", model_fingerprint(*open_run(teacher, [f"cache.dir={settings.cache.dir}"])))
    return found


def _parts_of(owner: str, parts: Fingerprint) -> dict[str, str]:
    return {f"{part.replace('served weights', 'server')} of {owner}": value for part, value in parts.items()}


def model_fingerprint(run: Run, settings: Settings, asks_servers: bool = True) -> Fingerprint:
    """All that answers depend on but their puzzles. Raises InputError if the run's weights have lost their base."""
    require_same_base(run, settings, asks_servers)
    models = model_hashes(settings, asks_servers)
    served = {role: models.pop(role) for role in list(models) if role.startswith("server")}
    trained = hub.files_hash(run.trained_files(settings.solver), settings.cache.dir, {})
    found = {"settings": answering_hash(settings), "weights": short_hash([models, trained])}
    if served:
        found["served weights"] = short_hash(served)
    if precision := run.precision(settings):
        found["precision"] = precision
    return found


def fingerprint(run: Run, settings: Settings, puzzles: Sequence[Puzzle], keys: PictureKeys) -> Fingerprint:
    """Of the answers that these settings would now give to these puzzles."""
    found = model_fingerprint(run, settings)
    if "precision" not in found:
        from smart_solver.runtime.machine import precision_for

        found["precision"] = precision_for(settings)
    return found | {"puzzles": short_hash([facts_of(puzzle, keys) for puzzle in puzzles])}


def require_same_base(run: Run, settings: Settings, asks_servers: bool = True) -> None:
    """Trained weights suit only the models and members that they were fitted on. The captioner may be another."""
    record = run.record() if run.is_begun else {}
    if record.get("members"):
        settings = run.settings([f"cache.dir={settings.cache.dir}"])  # It may now show them less.
        require_same_members(run, settings)
    if record.get("models"):
        now = model_hashes(replace(settings, captions=CaptionSettings(enabled=False)), asks_servers)
        if changed := run.changed_models(now):
            raise InputError(f"{run.folder}: {changed[0]}; put it back, or train again with a new --out")


def changed_parts(answers: Sequence[Prediction], now: Mapping[str, str]) -> list[str]:
    """The parts of `now` that one of these answers was not given with."""
    made_by = [answer.made_by for answer in answers if answer.made_by]
    return [part for part, value in now.items() if any(each.get(part) != value for each in made_by)]


def current_answers(
    file: Path, run: Run, settings: Settings, puzzles: Sequence[Puzzle], keys: PictureKeys
) -> list[Prediction]:
    """The file's, if they are what answering these puzzles again would give, with no request failed. Or else none."""
    answers = read_answers(file) if file.exists() else []
    if [each.id for each in answers] != [each.id for each in puzzles] or any(each.has_failed for each in answers):
        return []
    if not all(answer.made_by for answer in answers):
        return answers if migrations.predate_answers(settings_with_members(settings), file) else []
    return [] if changed_parts(answers, fingerprint(run, settings, puzzles, keys)) else answers
