"""Settings from a preset or a YAML file, with `key=value` overrides."""

import difflib
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import Field, asdict, fields, is_dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from smart_solver.config import KEY_VARIABLE, PARTS, SOLVERS, ChatSettings, Settings, solver_settings
from smart_solver.errors import InputError, first_line
from smart_solver.runtime.files import read_text
from smart_solver.unused import pop_secrets, refusals, unused_settings

FOLD_SCHEMES = ("puzzle", "group", "instance")
Layer = tuple[str, DictConfig]
"""A file or an override, with the settings that it gives."""

_PACKAGE = Path(__file__).parent
# A wheel carries the presets inside the package; a checkout keeps them beside it.
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def load_settings(config: str | Path, overrides: Sequence[str] = (), *, is_trained: bool = False) -> Settings:
    """`config` is a preset's name or a YAML file, which may name a `preset` to start from.

    A setting that the user gives must take effect. A solver that `is_trained` keeps its models, whatever it is shown.
    """
    settings, problems = checked_settings(config, overrides, is_trained)
    if problems:
        raise InputError(*problems.values())
    return settings


def checked_settings(
    config: str | Path, overrides: Sequence[str] = (), is_trained: bool = False
) -> tuple[Settings, dict[str, str]]:
    """The settings, and by name a line for each given one that would have no effect."""
    settings, problems = resolve_settings(config, overrides, is_trained)
    problems = refusals(settings, settings.given, unused_settings(settings)) | problems
    if overrides and problems.keys() - settings.overridden:
        with suppress(InputError):  # What an override has turned off is no fault of the file's.
            faults = settings.overridden.union(checked_settings(config)[1])
            problems = {name: line for name, line in problems.items() if name in faults}
    return settings, problems


def resolve_settings(
    config: str | Path, overrides: Sequence[str] = (), is_trained: bool = False
) -> tuple[Settings, dict[str, str]]:
    """The settings, used or not, and by name a line for each given one that they could not keep."""
    files = _file_layers(config)
    own = files[-1][1]
    layers = [*files, *map(_override_layer, overrides)]
    try:
        kind = _settle_kind(layers)
        if kind not in SOLVERS:  # Only now is it known which of its settings are text.
            layers = [*files, *(_override_layer(override, kind) for override in overrides)]
            _settle_kind(layers)
        in_file = set(_names_in(own))
        is_whole = all(entry.name in own for entry in fields(Settings) if entry.name != "solver")
        merged = OmegaConf.structured(Settings(solver=solver_settings(kind)))
        for place, layer in layers:
            merged = _merge(merged, layer, place, kind)
        settings = cast(Settings, OmegaConf.to_object(merged))
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {first_line(error)}") from error

    settings.overridden = names_of(overrides)
    lost = {}
    for chat in _chats(settings):
        for name in pop_secrets(chat.extra, f"{chat.section}.extra."):
            lost[f"{chat.section}.extra"] = f"{name}: settings are saved with a run, so a key goes in {KEY_VARIABLE}"
    settings.data.show = [part for part in PARTS if part in settings.data.show]
    asked = flatten(settings)
    _turn_off_unread(settings, is_trained)
    if problems := [*_out_of_range(settings)] or [*_contradictions(settings)]:
        raise InputError(*problems)
    for name, value in flatten(settings).items():
        if value != asked[name]:
            lost[name] = (
                f"{name}={json.dumps(asked[name])} cannot hold: solver.kind, data.show and data.scheme "
                f"make it {json.dumps(value)}"
            )

    if config in _preset_names() or (is_whole and (Path(config).parent / "run.json").is_file()):
        in_file = set()
    elif is_whole:  # A copy of a run's settings lists them all. There, only a value that no preset has is the user's.
        presets = _preset_values(PRESETS)
        in_file = {name for name in in_file if all(each.get(name) != asked.get(name) for each in presets)}
    settings.given = settings.overridden | in_file
    return settings, {name: line for name, line in lost.items() if name in settings.given}


def names_of(overrides: Sequence[str]) -> set[str]:
    """The settings that these overrides give."""
    return {name for _, layer in map(_override_layer, overrides) for name in _names_in(layer)}


def _names_in(layer: DictConfig, prefix: str = "") -> Iterator[str]:
    for key, value in layer.items_ex(resolve=False):
        if isinstance(value, DictConfig) and key != "extra":
            yield from _names_in(value, f"{prefix}{key!s}.")
        else:
            yield f"{prefix}{key!s}"


@cache
def _preset_values(folder: Path) -> list[dict[str, Any]]:
    return [flatten(resolve_settings(path.stem)[0]) for path in folder.glob("*.yaml")]


def _preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def _chats(settings: Settings) -> list[ChatSettings]:
    """In use or not."""
    return [chat for chat in (settings.captions, settings.solver) if isinstance(chat, ChatSettings)]


def _turn_off_unread(settings: Settings, is_trained: bool) -> None:
    """Nothing is loaded or computed for a part of the puzzles that is not shown, or that the solver does not read."""
    data = settings.data
    if "caption" not in data.show:
        settings.captions.enabled = False
    elif "picture" not in data.show:  # The caption is all that stands for the picture.
        settings.captions.enabled = True
    if not is_trained:
        settings.sam.enabled &= "picture" in data.show
        settings.solver.train_only_on(data.show)
    settings.captions.enabled &= "captions" in settings.solver.features()
    settings.sam.enabled &= "sam" in settings.solver.features()
    if data.folds and data.scheme not in FOLD_SCHEMES and "data.folds" not in settings.overridden:
        data.folds = None
        data.fold = 0


def is_config(name: str | Path) -> bool:
    return str(name) in _preset_names() or (Path(name).suffix.lower() in (".yaml", ".yml") and Path(name).is_file())


def _settle_kind(layers: Sequence[Layer]) -> str:
    """The last kind of solver that is named. What earlier layers said of another kind is dropped."""
    kind = "routed"
    for position, (_, layer) in enumerate(layers):
        if "solver" in layer and not isinstance(layer.solver, DictConfig):
            raise InputError("solver: is a section; choose one with solver.kind=KIND")
        named = str(layer.get("solver", {}).get("kind", kind))
        for _, earlier in layers[:position]:
            section = earlier.get("solver", ())
            if named != kind and (len(section) > 1 or "kind" in section):  # Not a lone override.
                earlier.pop("solver")
        kind = named
    return kind


def read_values(file: Path) -> dict[str, Any]:
    """A YAML file's settings, nested and unchecked, less any key that an earlier release saved. It needs no solver."""
    try:
        values = cast(dict[str, Any], OmegaConf.to_container(_file_layers(file)[-1][1], resolve=True))
    except OmegaConfBaseException as error:
        raise InputError(f"{file}: {first_line(error)}") from error
    list(pop_secrets([section.get("extra") for section in values.values() if isinstance(section, dict)]))
    return values


def to_yaml(settings: Settings) -> str:
    """A file that `load_settings` reads back as the same settings."""
    return OmegaConf.to_yaml(_escape(asdict(settings)))


def _escape(value: Any) -> Any:
    """OmegaConf would take `${` in a prompt for a reference."""
    if isinstance(value, list):
        return list(map(_escape, value))
    if isinstance(value, dict):
        return {name: _escape(inner) for name, inner in value.items()}
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def flatten(settings: Settings) -> dict[str, Any]:
    """Every setting by its dotted name."""
    found = {name: value for name, value, _ in _walk(settings)}
    return found | {"data.extra": list(map(asdict, settings.data.extra))}


def _file_layers(config: str | Path) -> list[Layer]:
    names = _preset_names()
    path = PRESETS / f"{config}.yaml" if config in names else Path(config)
    if not path.is_file():
        raise InputError(f"{config}: neither a preset ({', '.join(names)}) nor a YAML file")
    try:
        text = read_text(path)
        if not isinstance(yaml.safe_load(text), dict):
            raise InputError(f"{path}: expected `name: value` lines")
        layer = cast(DictConfig, OmegaConf.create(text))
        if _calls_a_resolver(OmegaConf.to_container(layer)):
            raise InputError(f"{path}: a value like ${{oc.env:NAME}} is not read, since a shared file could leak it")
    except RecursionError as error:
        raise InputError(f"{path}: its values are nested too deeply") from error
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise InputError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from error
    if "preset" not in layer:
        return [(str(path), layer)]
    base = str(layer.pop("preset")).lower()
    if base not in names:
        raise InputError(f"{path}: no preset is called {base!r}; choose from {', '.join(names)}")
    return [*_file_layers(base), (str(path), layer)]


def _calls_a_resolver(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_calls_a_resolver, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(re.search(r"(?<!\\)(\\\\)*\$\{[^}]*[:$]", value))


def _override_layer(override: str, kind: str = "routed") -> Layer:
    if "=" not in override:
        raise InputError(f"{override!r}: a setting is written key=value, as in train.epochs=3")
    name, _, value = override.partition("=")
    try:
        # YAML would end a path or a prompt at ` #`, and read the folder `1.10` as a number.
        if name in _text_settings((*SOLVERS, kind)) and value != "null" and not value.startswith(('"', "'")):
            layer = OmegaConf.create()
            OmegaConf.update(layer, name, _escape(value))
            return name, layer
        return override, OmegaConf.from_dotlist([override])
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError, ValueError) as error:
        raise InputError(f"{override:.200}: cannot read the value; quote it, as in key='\"text\"'") from error


@cache
def _text_settings(kinds: tuple[str, ...]) -> set[str]:
    every = (found for kind in kinds for found in _walk(Settings(solver=solver_settings(kind))))
    return {name for name, _, entry in every if entry.type in (str, str | None)}


def _merge(settings: DictConfig, layer: DictConfig, place: str, kind: str) -> DictConfig:
    if str(layer.get("precision")).lower() in ("fp16", "float16", "16", "16-mixed", "half"):
        raise InputError(f"{place}: fp16 is refused because Flan-T5 overflows in it; use bf16 or fp32")
    try:
        return cast(DictConfig, OmegaConf.unsafe_merge(settings, layer))
    except ConfigKeyError as error:
        close = difflib.get_close_matches(str(error.full_key), flatten(Settings(solver=solver_settings(kind))), n=1)
        owner = f" for solver.kind={kind}" if str(error.full_key).startswith("solver.") else ""
        hint = f"; did you mean {close[0]}?" if close else ""
        raise InputError(f"{place}: there is no setting {error.full_key}{owner}{hint}") from error
    except (OmegaConfBaseException, TypeError) as error:
        name = getattr(error, "full_key", None)
        raise InputError(f"{place}: {f'{name}: ' if name else ''}{first_line(error)}") from error


def _walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field[Any]]]:
    for entry in fields(section):
        value = getattr(section, entry.name)
        if is_dataclass(value):
            yield from _walk(value, f"{prefix}{entry.name}.")
        else:
            yield prefix + entry.name, value, entry


def _out_of_range(settings: Settings) -> Iterator[str]:
    extras = (_walk(extra, f"data.extra[{number}].") for number, extra in enumerate(settings.data.extra))
    for name, value, entry in chain(_walk(settings), *extras):
        if value is not None and "limits" in entry.metadata:
            least, most = entry.metadata["limits"]
            if not (least <= value <= most and abs(value) < 2**63):
                limits = f"at least {least}" if math.isinf(most) else f"from {least} to {most}"
                yield f"{name}: too large" if value >= 2**63 else f"{name}={value}: must be {limits}"


def _contradictions(settings: Settings) -> Iterator[str]:
    solver = settings.solver
    sam = settings.sam
    if settings.data.fold >= (settings.data.folds or 1):
        yield f"data.fold={settings.data.fold}: folds are numbered from 0, and data.folds is {settings.data.folds}"
    if settings.data.folds and settings.data.scheme not in FOLD_SCHEMES:
        yield "data.folds needs data.scheme=puzzle, group or instance"
    if "options" not in settings.data.show and not solver.writes_answers:
        yield f"data.show lacks `options`, and with these settings solver.kind={solver.kind} can only choose among them"
    if sam.picture_size % 16 or sam.grid > sam.picture_size // 16:
        yield "sam.picture_size must be a multiple of 16, and at least 16 times sam.grid"
    for chat in _chats(settings):
        yield from chat.chat_problems()
    yield from solver.problems()
