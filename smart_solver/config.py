"""The typed settings. `docs/settings.md` explains each; the defaults are the `small` preset's."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal, get_args
from urllib.parse import urlsplit

from smart_solver.errors import InputError
from smart_solver.puzzle import Puzzle

SOLVERS = {
    "routed": "smart_solver.solvers.routed.settings:RoutedSettings",
    "enigma": "smart_solver.solvers.enigma.settings:EnigmaSettings",
    "reasoner": "smart_solver.solvers.reasoner.settings:ReasonerSettings",
    "finetune": "smart_solver.solvers.reasoner.finetune.settings:FinetuneSettings",
    "ensemble": "smart_solver.solvers.ensemble.settings:EnsembleSettings",
}
"""Each `solver.kind`, with its SolverSettings. A settings file can choose among these, and can name no code itself."""
SOLVER_GROUP = "smart_solver.solvers"
"""The entry points by which installed packages add to them."""

Scheme = Literal["puzzle", "instance", "few-shot", "answer", "group", "all"]
Part = Literal["picture", "caption", "question", "options"]
PARTS: tuple[Part, ...] = get_args(Part)
Quantize = Literal["none", "8bit", "4bit"]
Devices = Literal["single", "configured", "all_gpus"]
"""What a stage works on: one device; those that a launcher or the `devices` setting asks for; or else every GPU."""

Unused = dict[str, str]
"""Settings that would have no effect, each with what applies instead. An empty reason says that one does apply.

An entry that ends in `.` or `_` stands for all the names that start with it.
"""

USUAL_CONCURRENCY = 32
"""For a server whose size is not known."""
KEY_VARIABLE = "SMART_SOLVER_API_KEY"
"""Not OPENAI_API_KEY, which would hand a user's OpenAI key to whichever server a run's settings name."""
ENGINE_VARIABLE = "SMART_SOLVER_ENGINE_ENV"
"""The environment that holds an engine. It is no setting, so that someone else's run cannot name a program."""


def bounded(default: float | None, least: float, most: float = float("inf")) -> Any:
    """A number that `presets.load_settings` holds within these limits."""
    return field(default=default, metadata={"limits": (least, most)})


@dataclass
class ExtraSettings:
    """A folder of puzzles to train on besides the run's own."""

    path: str = "???"
    splits: list[str] | None = None
    cap: int | None = bounded(None, 1)
    weight: float = bounded(1.0, 0, 100)


@dataclass
class DataSettings:
    path: str | None = None
    practice: int | None = bounded(None, 20, 20_000)
    scheme: Scheme = "puzzle"
    shots: int = bounded(100, 1, 1600)
    per_root: int | None = bounded(None, 1)
    roots: list[int | str] | None = None
    folds: int | None = bounded(None, 2, 80)
    fold: int = bounded(0, 0)
    crop: bool = True
    extra: list[ExtraSettings] = field(default_factory=list)
    remove_leaks: bool = True
    group_duplicates: bool = True
    unseen_pictures: bool = False
    redraw: list[Literal["train", "val", "test"]] | Literal["auto", "auto-val"] = "auto"
    show: list[Part] = field(default_factory=lambda: list(PARTS))

    @property
    def opens_pictures(self) -> bool:
        return "picture" in self.show or "caption" in self.show


@dataclass
class CacheSettings:
    dir: str = "~/.cache/smart-solver"
    vit_gb: float = bounded(20.0, 0)


@dataclass
class ServerSettings:
    """A server that runs at `url`, or else an `engine` to start."""

    url: str | None = None
    concurrency: int | None = bounded(None, 1, 4096)
    timeout: float | None = bounded(None, 0.01)
    retries: int = bounded(5, 0, 100)
    patience: float = bounded(600.0, 0)
    weights: str | None = None
    engine: Literal["vllm", "sglang", "transformers"] | None = None
    startup: float = bounded(3600.0, 0.01)
    context: int | None = bounded(None, 16)
    tensor_parallel: int | None = bounded(None, 1, 64)
    memory: float | None = bounded(None, 0.01, 1)
    reasoning_parser: str | None = None
    tool_parser: str | None = None


@dataclass
class ChatSettings:
    """A vision-language chat model, in this process or on a server."""

    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    adapter: str | None = None
    quantize: Quantize = "none"
    picture_size: int = bounded(512, 28, 4096)
    batch_size: int = bounded(64, 1)
    system_prompt: str | None = None
    thinking: bool | None = None
    presence_penalty: float | None = bounded(None, -2, 2)
    frequency_penalty: float | None = bounded(None, -2, 2)
    repetition_penalty: float | None = bounded(None, 0.01, 10)
    extra: dict[str, Any] = field(default_factory=dict)
    failure_limit: float = bounded(0.5, 0, 1)
    server: ServerSettings = field(default_factory=ServerSettings)

    @property
    def section(self) -> str:
        return "captions" if isinstance(self, CaptionSettings) else "solver"

    @property
    def is_served(self) -> bool:
        return bool(self.server.url or self.server.engine)

    @property
    def starts_engine(self) -> bool:
        return bool(self.server.engine and not self.server.url)

    def tokens_needed(self) -> int:
        """The context that an engine gets by default: room for a picture, a long prompt and the replies."""
        return (self.picture_size // 28) ** 2 + 4096

    def chat_problems(self) -> Iterator[str]:
        """Where these settings contradict each other."""
        server = self.server
        name = self.section
        # The address is saved with the run, so it may hold no password or query. Nor is it echoed.
        if server.url is not None and not _is_address(server.url):
            yield f"{name}.server.url: expected http(s)://HOST:PORT/v1; a key goes in {KEY_VARIABLE}"
        for parser, example in (("reasoning_parser", "qwen3"), ("tool_parser", "qwen3_coder")):
            value = getattr(server, parser)
            if value is not None and not re.fullmatch(r"\w[\w-]*", value):
                yield f"{name}.server.{parser}: expected a name, such as {example}"
        if self.starts_engine and self.quantize != "none":
            yield f"{name}.quantize is for a model in this process; give an engine a quantized model"
        if self.adapter and server.url:
            yield f"{name}.adapter cannot be sent to a server; load it there, and give its name as {name}.model"
        if fixed := self.extra.keys() & {"model", "messages", "stream"}:
            yield f"{name}.extra.{min(fixed)}: that field cannot be set"
        if not isinstance(self.extra.get("chat_template_kwargs") or {}, dict):
            yield f"{name}.extra.chat_template_kwargs: expected names with values, as in {{reasoning_effort: low}}"

    def unused_by_chat(self) -> Unused:
        """Those that belong to another place than the one where the model runs."""
        name = self.section
        server = self.server
        if not self.is_served:
            needs = f"it needs {name}.server.url or {name}.server.engine; in this process, see {name}.batch_size"
            return {f"{name}.server.": needs, f"{name}.server.url": "", f"{name}.server.engine": ""}
        found = {"batch_size": f"a server takes {name}.server.concurrency requests at once"}
        if server.url:
            of_engine = ["server.startup", "server.tensor_parallel", "server.memory"]
            if server.engine:
                of_engine.append("server.engine")
            if self.quantize != "none":
                of_engine.append("quantize")
            found |= dict.fromkeys(of_engine, f"the server at {name}.server.url has loaded its model already")
        else:
            found["server.weights"] = f"an engine loads {name}.model"
            if server.engine == "transformers":
                of_others = ["server.tensor_parallel", "server.memory", "server.reasoning_parser", "server.tool_parser"]
                of_others += ["presence_penalty", "frequency_penalty"]  # It takes the second for a repetition penalty.
                found |= dict.fromkeys(of_others, f"it needs {name}.server.engine=vllm or sglang")
        return {f"{name}.{entry}": why for entry, why in found.items()}

    def chat_models(self, role: str) -> "dict[str, ModelSetting]":
        """The model and its adapter, unless a server has them."""
        if self.server.url:
            return {}
        adapter = {f"{role}-adapter": ModelSetting(self, "adapter")} if self.adapter else {}
        return {role: ModelSetting(self, "model")} | adapter

    @property
    def memory_advice(self) -> str:
        return f"lower {self.section}.batch_size from {self.batch_size}, or set {self.section}.quantize=4bit"


@dataclass
class CaptionSettings(ChatSettings):
    thinking: bool | None = False
    enabled: bool = True
    limit: int | None = bounded(None, 1)
    pairs_prompt: str = "Write three questions about what is in this picture and where it is, each with its answer."
    caption_prompt: str = "Now describe the picture in detail."
    pairs_tokens: int = bounded(96, 1, 8192)
    caption_tokens: int = bounded(96, 1, 8192)

    def tokens_needed(self) -> int:
        return super().tokens_needed() + self.pairs_tokens + self.caption_tokens


@dataclass
class SamSettings:
    enabled: bool = True
    model: str = "facebook/sam-vit-base"
    picture_size: int = bounded(224, 16, 1024)
    tokens: Literal["encoder", "decoder"] = "encoder"
    points: int = bounded(8, 1, 32)
    grid: int = bounded(7, 1, 64)
    batch_size: int = bounded(8, 1)


@dataclass(frozen=True)
class ModelSetting:
    """A setting that names a pretrained model. If `is_cast`, all its weights are loaded in the run's precision."""

    section: object
    field: str
    is_cast: bool = False

    def get(self) -> str:
        return str(getattr(self.section, self.field))

    def set(self, model: str) -> None:
        setattr(self.section, self.field, model)


@dataclass
class SolverSettings:
    """A solver's settings, and all that the rest of the package may ask about it before torch loads.

    The defaults describe a solver that reads no feature, loads no model and trains nothing.
    """

    implementation: ClassVar[str]
    """Its `solvers.base.Solver`, as `module:Class`."""
    answers_open: ClassVar[bool] = False
    """Whether it answers puzzles that have no options."""

    kind: str = ""

    @property
    def writes_answers(self) -> bool:
        """Whether it can answer when `data.show` withholds the options."""
        return self.answers_open

    def train_only_on(self, show: Collection[str]) -> None:
        """Drops, in place, the models that a new run would not use when it is shown only these parts of a puzzle."""

    def features(self) -> tuple[str, ...]:
        """Which of `captions` and `sam` it can read. The others are turned off."""
        return ()

    def models(self) -> dict[str, ModelSetting]:
        """The pretrained models that it loads, by role. A run pins them, and an export holds them."""
        return {}

    def member_runs(self) -> list[str]:
        """The setting that lists other runs that it answers with. Paths are rewritten in place."""
        return []

    def teacher_run(self) -> str | None:
        """The run or settings whose replies it learns from."""
        return None

    def weights(self) -> list[str]:
        """The names of the weights that training saves."""
        return []

    def files(self) -> list[str]:
        """Whatever else training leaves in the run's folder that answering needs."""
        return []

    def as_trained(self, folder: Path) -> "SolverSettings":
        """Settings that answer as the run in this folder does and have nothing to train, if its kind has such."""
        return self

    def uses_best_weights(self) -> bool:
        """Whether it answers with the best weights by validation, where there are any, and not the last."""
        return False

    def fixed_in_training(self) -> tuple[str, ...]:
        """Settings that usually change only the speed, but change what this solver learns."""
        return ()

    def inference_overrides(self) -> tuple[str, ...]:
        """The starts of the names of settings that its weights do not depend on."""
        return ()

    def problems(self) -> Iterator[str]:
        """Where its settings contradict each other."""
        yield from ()

    def unused(self, settings: "Settings") -> Unused:
        """The settings of the job, its own or others, that it would pass over."""
        return {}

    def unused_on(self, settings: "Settings", val: Sequence[Puzzle], test: Sequence[Puzzle]) -> Unused:
        """Those that it would pass over only because of these validation and test puzzles."""
        idle = [name for name in ("patience", "stop_loss") if getattr(settings.train, name) and not val]
        return {f"train.{name}": "there are no validation puzzles; see data.scheme, or train.epochs" for name in idle}

    def learns_from(self, train: list[Puzzle], val: list[Puzzle], seed: int) -> tuple[list[Puzzle], list[Puzzle]]:
        """What it trains and validates on, given the data's two splits."""
        return train, val

    def puzzles_of(self, model: str, puzzles: Sequence[Puzzle]) -> list[Puzzle]:
        """Those that one of its `weights` learns from."""
        return list(puzzles)

    def check_training(self, train: Sequence[Puzzle], val: Sequence[Puzzle]) -> None:
        """Raises InputError if it cannot learn from these."""

    def check_puzzles(self, puzzles: Sequence[Puzzle]) -> None:
        """Raises InputError if it cannot answer one of these."""

    def ablation_rows(self, has_extra: bool) -> dict[str, tuple[str, ...]]:
        """The overrides of each row of its paper's table, for `ablate`."""
        return {}

    def keeps_weights(self, override: str) -> bool:
        """Whether training with this `key=value` would give the same weights, so that `ablate` can reuse them."""
        return False

    def notes(self, folder: Path) -> list[str]:
        """What `run` should say beside the score of the run in this folder."""
        return []


def solver_settings(kind: str = "routed") -> SolverSettings:
    """The default settings of one of SOLVERS, or of an installed package's solver. No other package is imported."""
    settings: SolverSettings = resolve_name(SOLVERS[kind])() if kind in SOLVERS else _installed_solver(kind)
    return replace(settings, kind=kind)


def _installed_solver(kind: str) -> SolverSettings:
    installed = entry_points(group=SOLVER_GROUP)
    targets = sorted({point.value for point in installed.select(name=kind)})
    if not targets:
        kinds = ", ".join(dict.fromkeys([*SOLVERS, *sorted(installed.names)]))
        raise InputError(f"solver.kind={kind}: choose from {kinds}, or install the package that has it")
    if len(targets) > 1:
        raise InputError(f"solver.kind={kind}: several packages have one ({', '.join(targets)}); uninstall all but one")
    try:
        found = installed[kind].load()
        if isinstance(found, type) and issubclass(found, SolverSettings) and hasattr(found, "implementation"):
            return found()
    except (Exception, SystemExit) as error:  # Another package's code may raise anything.
        raise InputError(f"solver.kind={kind}: {targets[0]} cannot be loaded: {error!r}") from error
    raise InputError(f"solver.kind={kind}: {targets[0]} must be a dataclass on SolverSettings with an `implementation`")


@dataclass
class TrainSettings:
    epochs: int = bounded(3, 1)
    patience: int | None = bounded(None, 1)
    stop_loss: float | None = bounded(None, 0)
    batch_size: int = bounded(16, 1)
    global_batch_size: int | None = bounded(None, 1)
    rate: float = bounded(5e-4, 0)
    lora_rate: float = bounded(5e-4, 0)
    warmup: float = bounded(0.1, 0, 1)
    weight_decay: float = bounded(0.01, 0)
    dropout: bool = False
    drop_rate: float = bounded(0.2, 0, 1)
    gradient_checkpointing: bool = False
    save_seconds: float = bounded(45.0, 0)
    logger: Literal["csv", "tensorboard", "wandb"] = "csv"


@dataclass
class Settings:
    seed: int = bounded(0, 0, 2**31)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    devices: int | None = bounded(None, 1, 64)
    precision: Literal["auto", "fp32", "bf16", "bf16-on-gpu"] = "auto"
    shuffle_control: bool = False
    data: DataSettings = field(default_factory=DataSettings)
    cache: CacheSettings = field(default_factory=CacheSettings)
    captions: CaptionSettings = field(default_factory=CaptionSettings)
    sam: SamSettings = field(default_factory=SamSettings)
    solver: SolverSettings = field(default_factory=solver_settings)
    train: TrainSettings = field(default_factory=TrainSettings)

    def __post_init__(self) -> None:
        self.given: set[str] = set()
        """The names of those that the user gave, and no preset."""
        self.overridden: set[str] = set()
        """Those among them that came as `key=value`, and not from a file."""


def model_settings(settings: Settings) -> dict[str, ModelSetting]:
    """Every pretrained model in use, by its role."""
    found = settings.solver.models()
    if settings.captions.enabled:
        found |= settings.captions.chat_models("captioner")
    if settings.sam.enabled:
        found["sam"] = ModelSetting(settings.sam, "model")
    return found


def served_chats(settings: Settings) -> list[str]:
    """The sections whose chat model answers from a server."""
    return [chat.section for chat in chats_of(settings) if chat.is_served]


def chats_of(settings: Settings) -> list[ChatSettings]:
    """The chat models in use."""
    sections = [settings.solver, settings.captions] if settings.captions.enabled else [settings.solver]
    return [chat for chat in sections if isinstance(chat, ChatSettings)]


def _is_address(url: str) -> bool:
    try:
        return bool(re.fullmatch(r"https?://[^\s@?#]+", url) and urlsplit(url).hostname and urlsplit(url).port != 0)
    except ValueError:
        return False
