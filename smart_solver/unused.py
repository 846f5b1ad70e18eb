"""The settings that a job would pass over. One that the user gives is refused, naming the one that applies."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from smart_solver.config import Settings, Unused, chats_of
from smart_solver.errors import InputError
from smart_solver.puzzle import Puzzle

SECRET = re.compile(r"(key|token)$|authorization|password|secret|credential", re.IGNORECASE)
NO_SECRET = re.compile(r"(cache_key|(bos|eos|pad|unk|stop|image|special)_token)$")
URL_SECRETS = re.compile(r"(\w+://)(?:\S*@)?([^?\s]*)\S*")
NAMED_VALUE = re.compile(r"([\w-]+)['\"]?\s*[=:]")


def unused_settings(settings: Settings) -> Unused:
    """All that do not apply, given the others."""
    found = _of_data(settings) | _of_features(settings) | settings.captions.unused_by_chat()
    if not settings.solver.weights():
        found["train."] = f"solver.kind={settings.solver.kind} has no weights to learn; `finetune` trains a chat model"
    elif settings.train.drop_rate and not (settings.captions.enabled or settings.sam.enabled):
        found["train.drop_rate"] = "it drops captions and SAM tokens, and both are off; see train.dropout"
    return found | settings.solver.unused(settings)


def why_unused(name: str, unused: Unused) -> str:
    """Empty if the setting applies. The longest entry that covers it decides."""
    entries = [entry for entry in unused if name == entry or (entry.endswith((".", "_")) and name.startswith(entry))]
    return unused[max(entries, key=len)] if entries else ""


def refusals(settings: Settings, names: Collection[str], unused: Unused) -> dict[str, str]:
    """A line for each of these `names` that is `unused`, unless another of them has turned its part off."""
    reasons = {name: why_unused(name, unused) for name in sorted(names) if not _is_turned_off(name, settings, names)}
    return {name: f"{name} would have no effect: {why}" for name, why in reasons.items() if why}


def refuse(settings: Settings, names: Collection[str], unused: Unused) -> None:
    """Raises InputError with the `refusals`, if there are any."""
    if lines := refusals(settings, names, unused):
        raise InputError(*lines.values())


def refuse_unused_on(settings: Settings, test: Sequence[Puzzle], val: Sequence[Puzzle] = ()) -> None:
    """Refuses the given settings that would have no effect on these puzzles."""
    refuse(settings, settings.given, settings.solver.unused_on(settings, val, test))


def unused_when_answering(settings: Settings) -> Unused:
    """Those that a command which only answers has no use for."""
    unused = {
        "train.": "this command trains nothing; its batch is solver.batch_size",
        "shuffle_control": "it is for `run`; see `report --shuffle`",
        "data.": "this command answers all that it is given; `run` and `predict` choose among puzzles",
        "data.path": "--data names the puzzles",
        "data.show": "",
        "data.crop": "",
    }
    if not settings.captions.enabled:
        unused |= {"captions.": "it needs captions.enabled=true", "captions.enabled": ""}
    if (settings.devices or 1) > 1 and not any(chat.starts_engine for chat in chats_of(settings)):
        unused["devices"] = "this command works on one device, which `device` chooses"
    return unused


def pop_secrets(fields: Any, prefix: str = "") -> Iterator[str]:
    """Takes whatever looks like a key out of these nested fields, and yields its name."""
    if isinstance(fields, list):
        for inner in fields:
            yield from pop_secrets(inner, prefix)
    elif isinstance(fields, dict):
        for name in list(fields):
            if is_secret(str(name)):
                del fields[name]
                yield f"{prefix}{name}"
            else:
                yield from pop_secrets(fields[name], f"{prefix}{name}.")


def is_secret(name: str) -> bool:
    """Whether a setting or field of this name seems to hold a key."""
    return bool(SECRET.search(name)) and not NO_SECRET.search(name)


def without_passwords(text: str) -> str:
    """Each address in the text loses its user, password and query."""
    return URL_SECRETS.sub(r"\1\2", text)


def without_secrets(argument: str) -> str:
    """A command's argument without passwords, and cut off where it gives a key."""
    argument = without_passwords(argument)
    keys = (found for found in NAMED_VALUE.finditer(argument) if is_secret(found[1]))
    return next((f"{argument[: found.end()]}..." for found in keys), argument)


def _is_turned_off(name: str, settings: Settings, switches: Collection[str]) -> bool:
    section = name.partition(".")[0]
    if section in ("captions", "sam") and not getattr(settings, section).enabled:
        return f"{section}.enabled" in switches or "data.show" in switches
    return name.startswith("solver.top_") and "solver.temperature" in switches


def _of_data(settings: Settings) -> Unused:
    data = settings.data
    found = {}
    if data.scheme != "few-shot":
        found["data.shots"] = "it needs data.scheme=few-shot"
    if data.path:
        found["data.practice"] = "data.path names the puzzles"
    if not data.extra:
        found["data.remove_leaks"] = "it is for data.extra; within the data, see data.group_duplicates"
    elif not (settings.solver.weights() or settings.solver.files()):
        found["data.extra"] = "this solver learns from no puzzles; data.path names those that it answers"
    if not data.opens_pictures:
        found["data.crop"] = "data.show has no picture or caption"
        if settings.shuffle_control:
            found["shuffle_control"] = found["data.crop"]
    return found


def _of_features(settings: Settings) -> Unused:
    found = {"captions.enabled": "", "sam.enabled": ""}
    for section, entries in (("captions", ("", "limit", "pairs_", "caption_")), ("sam", ("",))):
        why = f"it needs {section}.enabled=true"
        if section not in settings.solver.features():
            why = f"with these settings, solver.kind={settings.solver.kind} does not read it"
        if not getattr(settings, section).enabled:
            found |= {f"{section}.{entry}": why for entry in entries}
    if settings.sam.tokens != "decoder":
        found["sam.points"] = "it needs sam.tokens=decoder"
    return found
