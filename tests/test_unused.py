"""Every setting that a user gives to any solver and command is read by the job, or refused by name."""

import json
import sys
from dataclasses import is_dataclass
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest

from smart_solver import pipeline, presets
from smart_solver.changes import inference_overrides
from smart_solver.errors import InputError
from smart_solver.pipeline.answering import PREDICT_TAKES
from smart_solver.pipeline.job import check_job, read_job
from smart_solver.presets import flatten, load_settings
from smart_solver.runs import open_run
from smart_solver.unused import unused_settings, why_unused
from tests.mock_server import completion

BOOKKEEPING = {"dataclasses", "copy", "presets", "changes", "unused", "migrations", "provenance", "runs", "asked"}
CHECKS = {"problems", "chat_problems", "unused", "unused_on", "unused_by_chat"}
"""Reading a setting in these modules and functions does not honour it."""
SELDOM_READ = (
    *("seed", "device", "cache.", "data.fold", "data.unseen_pictures", "data.per_root", "data.roots"),
    *("solver.server.patience", "solver.server.retries", "captions.failure_limit", "solver.server.weights"),
    *("train.patience", "train.stop_loss", "solver.answer_tokens", "solver.answer_pattern", "solver.entailment_model"),
)
"""These are read only when something draws, fails or is lacking, or else on a copy that is not watched."""


class Watcher:
    """Notes which settings of one config the package reads."""

    def __init__(self, monkeypatch):
        self.read, self.configs, self._patch, self._classes = set(), set(), monkeypatch.setattr, set()
        resolve = presets.resolve_settings

        def watched(config, *more, **named):
            settings, lost = resolve(config, *more, **named)
            if str(config) in self.configs:
                self._watch(settings, "")
            return settings, lost

        monkeypatch.setattr(presets, "resolve_settings", watched)

    def _watch(self, section, prefix):
        for name, value in list(vars(section).items()):
            if is_dataclass(value):
                self._watch(value, f"{prefix}{name}.")
        vars(section)["_prefix"] = prefix
        if type(section) not in self._classes:
            self._classes.add(type(section))
            self._patch(type(section), "__getattribute__", lambda own, name: self._get(own, name))

    def _get(self, section, name):
        prefix, code = object.__getattribute__(section, "__dict__").get("_prefix"), sys._getframe(2).f_code
        if prefix is not None and Path(code.co_filename).stem not in BOOKKEEPING and code.co_name not in CHECKS:
            self.read.add(prefix + name)
        return object.__getattribute__(section, name)


def other_value(name, value, entry):
    """One that is allowed, and not the one that it has."""
    kinds = (entry.type, *get_args(entry.type))
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    if choices:
        return next(choice for choice in choices if choice != value)
    if bool in kinds:
        return json.dumps(not value)
    if "limits" in entry.metadata:
        least, most = entry.metadata["limits"]
        return next(each for each in (2 * (value or 1), max(least, 1), most) if least <= each <= most and each != value)
    named = {"data.extra": "[{path: other}]", "data.show": "[question,options]", "solver.lora.targets": "[k]"}
    if name.endswith(".extra") and name not in named:
        return "{chat_template_kwargs: {other: 1}}"
    if name.endswith(".url"):
        return "http://127.0.0.1:9/v1"
    return named.get(name, "[other]" if "list" in str(entry.type) else "other")


def passed_over(settings, read, give, free=("",)):
    """The settings that were not read, and that `give` takes all the same. Of those with one reason, one is tried."""
    found, reasons, unused = [], set(), unused_settings(settings)
    for name, value, entry in presets._walk(settings):
        reason = why_unused(name, unused) or (name if name.startswith(free) else "trained with it")
        if name in read or name.startswith(SELDOM_READ) or reason in reasons:
            continue
        try:
            give(f"{name}={other_value(name, value, entry)}")
        except InputError as error:
            assert name.rpartition(".")[2] in str(error), (name, str(error))
            reasons.add(reason)
        else:
            found.append(name)
    return found


@pytest.fixture
def jobs(tiny, assembled, models, practice, trained, mock, tmp_path):
    mock.reply = lambda _: completion("Answer: A")
    data = [f"data.path={practice}", "data.scheme=instance", "data.per_root=3", f"cache.dir={tmp_path}/cache"]
    chat = [f"solver.model={models}/qwen3", "solver.picture_size=64"]
    text = [f"solver.parts.t5={models}/t5", "data.show=[question]", "data.roots=[202]", "train.epochs=1"]
    enigma = [f"solver.t5={models}/t5", "train.epochs=1"]
    sight = [f"solver.vision={models}/vit", "solver.picture_size=56"]
    return {
        "paper": ["paper", *tiny, *data, "solver.routing=true-skill"],
        "assembled": ["paper", *tiny, *assembled, *data, "solver.routing=soft"],
        "lora alone": ["small", *data, *text],
        "numbers": ["text-subset", *data, *text],
        "enigma": [
            "enigma-small",
            *data,
            *enigma,
            *sight,
            "solver.rationale_tokens=2",
            "solver.write_rationales=false",
        ],
        "bare enigma": [
            "enigma-small",
            *data,
            *enigma,
            "solver.hops=0",
            "solver.contrastive=0",
            "solver.rationales=false",
        ],
        "direct": ["reasoner-small", *data, *chat, "solver.mode=direct"],
        "served": ["reasoner-small", *data, mock.solver_setting, "solver.samples=2", "solver.temperature=1"],
        "finetune": ["finetune-small", *data, *chat, "train.epochs=1"],
        "ensemble": ["ensemble", *data, f"solver.runs=[{trained},{trained}]"],
    }


@pytest.mark.parametrize(
    "job",
    [
        "paper",
        "assembled",
        "lora alone",
        "numbers",
        "enigma",
        "bare enigma",
        "direct",
        "served",
        "finetune",
        "ensemble",
    ],
)
def test_a_setting_is_read_or_refused(jobs, job, practice, puzzles, tmp_path, monkeypatch):
    (config, *overrides), run, watcher = jobs[job], tmp_path / "run", Watcher(monkeypatch)
    watcher.configs = {config, str(run / "settings.yaml")}
    settings = load_settings(config, overrides)
    commands = {
        "run": (lambda: pipeline.run(settings, run), lambda one: load_settings(config, [*overrides, one])),
        "predict": (
            lambda: pipeline.predict(run, practice, tmp_path / "out", overrides=[f"cache.dir={tmp_path}/new"]),
            lambda one: open_run(run, [one], also=PREDICT_TAKES),
        ),
        "solve, submit and export": (
            lambda: pipeline.answer(run, puzzles[-1:], [f"cache.dir={tmp_path}/newer"]),
            lambda one: open_run(run, [one]),
        ),
    }
    found = {}
    for name, (command, give) in commands.items():
        watcher.read.clear()
        command()
        read = set(watcher.read) | (set(PREDICT_TAKES) if name == "predict" else set())
        if "data.show=[question]" in overrides:  # What the user turns off may stay configured.
            read |= {each for each in flatten(settings) if each.startswith(("captions.", "sam."))}
        found[name] = passed_over(settings, read, give, ("",) if name == "run" else inference_overrides(settings))
    assert found == {name: [] for name in commands}


@pytest.mark.parametrize(
    ("config", "override", "applies"),
    [
        ("finetune", "train.rate=1e-2", "train.lora_rate"),
        ("enigma", "train.lora_rate=1e-2", "train.rate"),
        ("reasoner-vllm", "solver.batch_size=4", "solver.server.concurrency"),
        ("reasoner-small", "solver.top_p=0.5", "solver.temperature"),
        ("reasoner-small", "sam.enabled=true", "cannot hold"),
        ("text-subset", "solver.routing=learned", "cannot hold"),
    ],
)
def test_the_refusal_names_what_applies_also_in_a_file_or_a_sweep(config, override, applies, practice, tmp_path):
    with pytest.raises(InputError, match=applies):
        load_settings(config, [override])
    with pytest.raises(InputError, match=f"{applies}|how fast"):
        pipeline.ablate(config, tmp_path / "sweep", [f"data.path={practice}"], [override])
    section, _, line = override.replace("=", ": ").partition(".")
    (tmp_path / "mine.yaml").write_text(f"preset: {config}\n{section}:\n  {line}\n")
    with pytest.raises(InputError, match=applies):
        load_settings(tmp_path / "mine.yaml")


@pytest.mark.parametrize("setting", ["solver.presence_penalty=1", "solver.frequency_penalty=1"])
def test_a_penalty_that_transformers_serve_lacks_is_refused(setting):
    load_settings("reasoner-small", ["solver.server.engine=vllm", setting])
    with pytest.raises(InputError, match="engine=vllm or sglang"):
        load_settings("reasoner-small", ["solver.server.engine=transformers", setting])


@pytest.mark.parametrize("setting", ["train.patience=2", "train.stop_loss=0.1"])
def test_early_stopping_needs_validation_puzzles_unless_a_preset_asks_for_it(cli, tiny, practice, tmp_path, setting):
    job = ["paper", *tiny, "--out", tmp_path / "run"]
    for command in (
        ["run", *job, "data.scheme=all", setting],
        ["train", *job, "data.scheme=all", setting],
        ["ablate", *job, "--folds=2", "--vary", setting],
    ):
        assert f"{setting.partition('=')[0]} would have no effect" in cli(*command, code=2).stderr
    assert not list(tmp_path.iterdir())
    no_validation = [f"data.path={practice}", "data.scheme=all"]
    for config, more in (("demo", []), ("demo", ["train.stop_loss=null"]), ("enigma-small", ["train.patience=2"])):
        check_job(read_job(load_settings(config, [*no_validation, *more])), will_answer=False)


def test_a_direct_choice_in_this_process_has_no_use_for_max_tokens(cli, jobs, practice, puzzles, challenge, tmp_path):
    config, *direct = [*jobs["direct"], "solver.max_tokens=2"]
    answering, out = [each for each in direct if not each.startswith("data.")], ["--out", tmp_path / "out"]
    for command in (
        ["run", config, *direct, *out],
        ["ablate", *jobs["direct"], "--vary=solver.max_tokens=2", *out],
        ["predict", config, *direct, "--data", practice, *out],
        ["submit", config, *answering, "--data", challenge, *out],
        ["solve", config, puzzles[0].picture, *answering, "--question=Which?", "--option=1", "--option=2"],
    ):
        assert "solver.max_tokens would have no effect" in cli(*command, code=2).stderr
    for used in ([*answering, "data.show=[picture,question]"], [*answering, "solver.mode=reason"]):
        assert pipeline.answer(config, puzzles[:1], used)[0].trace["completion_tokens"]
    assert pipeline.solve(config, puzzles[0].picture, "How many?", (), answering).trace["completion_tokens"]
    (tmp_path / "mine.yaml").write_text(f"preset: {config}\nsolver:\n  max_tokens: 2\n")
    check_job(read_job(load_settings(tmp_path / "mine.yaml", direct[:-1])), will_answer=True)


def test_the_scheme_flag_is_the_setting(cli, mock, practice, tmp_path):
    """It takes the place of a file's folds, and `data.shots` applies under it."""
    mock.reply = lambda _: completion("Answer: A")
    (tmp_path / "mine.yaml").write_text("preset: reasoner-small\ndata:\n  scheme: instance\n  folds: 2\n  fold: 1\n")
    job = ["predict", tmp_path / "mine.yaml", mock.solver_setting, f"cache.dir={tmp_path}/cache", "data.per_root=1"]
    job += ["--data", practice, "--out", tmp_path / "out.jsonl", "--split=train"]
    assert "Wrote 2 " in cli(*job, "--scheme=all").stdout
    assert "Wrote 2 " in cli(*job, "--scheme=few-shot", "data.shots=1").stdout
    assert "disagree" in cli(*job, "--scheme=all", "data.scheme=instance", code=2).stderr
    assert "data.folds needs" in cli(*job, "--scheme=all", "data.folds=2", code=2).stderr


def test_an_override_need_take_effect_in_only_one_row(mock, practice, tmp_path):
    mock.reply = lambda _: completion("Answer: A")
    job = [mock.solver_setting, mock.setting, f"data.path={practice}", "data.scheme=instance", "data.per_root=1"]
    job.append(f"cache.dir={tmp_path}/cache")
    assert len(pipeline.ablate("reasoner-small", tmp_path / "a", job, ["captions.enabled=true"], seeds=1).rows) == 2
    for row, idle in (("solver.max_tokens=9", "captions.server.url"), ("data.per_root=2", "data.per_root")):
        with pytest.raises(InputError, match=f"{idle} would have no effect"):
            pipeline.ablate("reasoner-small", tmp_path / "b", job, [row])


def test_what_the_user_turns_off_may_stay_configured(tmp_path):
    assert not load_settings("small", ["captions.model=mine", "captions.enabled=false"]).captions.enabled
    (tmp_path / "mine.yaml").write_text("solver:\n  lora:\n    rank: 4\n")
    assert load_settings(tmp_path / "mine.yaml", ["solver.tune=blocks", "solver.routing=key"]).solver.tune == "blocks"


def test_a_copy_of_a_runs_settings_is_a_config_until_an_idle_setting_is_edited(tmp_path):
    copy, settings = tmp_path / "copy.yaml", load_settings("finetune-puzzlevqa")
    copy.write_text(presets.to_yaml(settings))
    assert flatten(load_settings(copy)) == flatten(settings)
    copy.write_text(copy.read_text().replace("  rate: 0.0005", "  rate: 0.01"))
    with pytest.raises(InputError, match=r"train\.lora_rate"):
        load_settings(copy)


@pytest.mark.parametrize(
    "name", ["solver.extra.api_key", "solver.extra.hf_token", "captions.extra.headers.Authorization"]
)
def test_a_key_is_never_saved_or_echoed(name):
    with pytest.raises(InputError, match="SMART_SOLVER_API_KEY") as raised:
        load_settings("reasoner-small", [f"{name}=sk-secret"])
    assert "sk-secret" not in str(raised.value)


def test_predict_honours_a_choice_of_puzzles(cli, mock, practice, trained, tmp_path):
    mock.reply, out = lambda _: completion("Answer: A"), tmp_path / "out.jsonl"
    served = ["reasoner-small", mock.solver_setting, f"cache.dir={tmp_path}/cache", "data.scheme=instance"]
    for job in (served, [trained]):
        assert (
            "Wrote 1 "
            in cli("predict", *job, "data.roots=[202]", "data.per_root=1", "--data", practice, "--out", out).stdout
        )
        assert json.loads(out.read_text())["id"] == "202/18"
    assert len(mock.requests) == 1
    assert "--data" in cli("predict", trained, "data.path=other", "--data", practice, "--out", out, code=2).stderr
