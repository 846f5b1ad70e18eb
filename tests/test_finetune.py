"""Fine-tuning tiny random chat models, beside stock transformers with PEFT."""

import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback
from peft import PeftModel
from safetensors.torch import load_file

from smart_solver import pipeline
from smart_solver.chat import adapters
from smart_solver.chat.local import LocalChat
from smart_solver.errors import InputError
from smart_solver.features.store import FeatureStore
from smart_solver.presets import load_settings
from smart_solver.puzzle import Detail
from smart_solver.runs import Run
from smart_solver.runtime.machine import choose_machine
from smart_solver.runtime.picture_index import index_pictures
from smart_solver.runtime.pictures import prepare_picture
from smart_solver.solvers.reasoner.finetune import vision
from smart_solver.solvers.reasoner.finetune.learner import ChatLearner
from smart_solver.solvers.reasoner.finetune.lessons import shuffled
from smart_solver.solvers.reasoner.finetune.vision import PictureTokens
from smart_solver.training.fit import fit
from tests.checks import python
from tests.random_models import QWEN_TEMPLATE
from tests.test_ranks import LOOPBACK

FAMILIES = ["qwen2.5", "qwen3", "qwen3.5"]
SIZE = 64


def tiny_job(models, practice, cache, family="qwen3"):
    return [
        *(f"solver.model={models}/{family}", f"solver.picture_size={SIZE}", "solver.lora_rank=4"),
        *(f"data.path={practice}", "data.scheme=instance", "device=cpu", "precision=fp32", f"cache.dir={cache}"),
        *("train.epochs=1", "train.lora_rate=1e-2", "train.gradient_checkpointing=false", "train.global_batch_size=8"),
    ]


@pytest.fixture
def job(chat_models, practice, tmp_path):
    return tiny_job(chat_models, practice, tmp_path / "cache")


@pytest.fixture
def learn(chat_models, practice, puzzles, tmp_path):
    """Makes a learner, and a function that trains it."""

    def build(family, *overrides, held_out=()):
        settings = load_settings("finetune", [*tiny_job(chat_models, practice, tmp_path / "cache", family), *overrides])
        machine = choose_machine(settings)
        features = FeatureStore(settings, machine)
        features.use(index_pictures(puzzles, settings.cache.dir), puzzles)
        features.fill()
        learner = ChatLearner(settings.solver, settings, machine, features, held_out)
        return learner, lambda train, run, *callbacks: fit(learner, train, held_out, run, settings, machine, callbacks)

    return build


@pytest.fixture(scope="module")
def tuned(cli, chat_models, practice, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    cli("run", "finetune", *tiny_job(chat_models, practice, folder / "cache"), "--out", folder / "run")
    return folder / "run"


def bare(puzzles):
    return [replace(puzzle, rationale="") for puzzle in puzzles]


def stock_inputs(processor, text, puzzle, reply, size=SIZE):
    picture = [] if puzzle.text_only else [prepare_picture(puzzle.picture, size, True)]
    asked = [{"role": "user", "content": [*[{"type": "image"}] * len(picture), {"type": "text", "text": text}]}]
    opening = processor.apply_chat_template(asked, add_generation_prompt=True, enable_thinking=False)
    return processor(text=[opening + reply], images=picture or None, return_tensors="pt")


def stock_probabilities(model, processor, config, puzzle, cue="Answer:"):
    inputs = stock_inputs(processor, config.prompt(puzzle, "", False), puzzle, cue, config.picture_size)
    with torch.no_grad():
        logits = model(**inputs).logits[0, -1]
    spellings = [{processor.tokenizer.encode(gap + letter)[-1] for gap in ("", " ")} for letter in "ABCDE"]
    return torch.stack([logits[list(own)].logsumexp(0) for own in spellings]).softmax(0).tolist()


def probabilities(run, puzzles, *overrides):
    return [share for answer in pipeline.answer(run, puzzles, overrides) for share in answer.probabilities]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("how", ["cache.vit_gb=1", "cache.vit_gb=0", "train.gradient_checkpointing=true"])
def test_losses_and_gradients_are_those_of_stock_passes_from_pixels(learn, puzzles, family, how):
    learner, _ = learn(family, how)
    for tensor in learner.trained.values():
        torch.nn.init.normal_(tensor, std=0.1)
    some = [puzzles[0], *bare([puzzles[-1], replace(puzzles[1], text_only=True)])]
    learner.prepare(some)
    learner.set_training(False)
    examples = learner.examples(some, [Detail.CAPTION] * 3)

    losses = learner.losses(learner.load(examples))

    stock, processor = [], learner.chat.processor
    for example in examples:
        puzzle, text = example.puzzle, example.lesson.messages[-1].text
        reply = f"{puzzle.rationale}\nAnswer: {'ABCDE'[puzzle.answer]}<|im_end|>".lstrip()
        inputs = stock_inputs(processor, text, puzzle, reply)
        labels = inputs["input_ids"].clone()
        labels[:, : stock_inputs(processor, text, puzzle, "")["input_ids"].shape[1]] = -100
        stock.append(learner.peft(**inputs, labels=labels, use_cache=False).loss)
    torch.testing.assert_close(losses, torch.stack(stock), atol=1e-4, rtol=1e-4)
    ours, theirs = (torch.autograd.grad(sum(each), list(learner.trained.values())) for each in (losses, stock))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)
    assert all(gradient.any() for gradient in ours)
    assert all(".lora_" in name and "language_model" in name for name in learner.trained)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_resumed_training_ends_with_the_weights_of_an_unbroken_one(learn, puzzles, tmp_path, family):
    lively, train = ["train.epochs=2", "train.dropout=true", "train.save_seconds=0"], bare(puzzles[:20])
    whole, broken, steps = Run(tmp_path / "whole"), Run(tmp_path / "broken"), []

    def stop(trainer, *_):
        if trainer.global_step == 5:
            raise ConnectionError

    learn(family, *lively, held_out=puzzles[-2:])[1](train, whole)
    with pytest.raises(ConnectionError):
        learn(family, *lively, held_out=puzzles[-2:])[1](train, broken, LambdaCallback(on_train_batch_end=stop))
    counting = LambdaCallback(on_train_batch_end=lambda trainer, *_: steps.append(trainer.global_step))
    learn(family, *lively, held_out=puzzles[-2:])[1](train, broken, counting)

    assert steps == [5, 6]
    torch.testing.assert_close(broken.load_weights("chat"), whole.load_weights("chat"), atol=0, rtol=0)
    assert all(tensor.any() for tensor in whole.load_weights("chat").values())


@pytest.mark.parametrize("how", ["solver.quantize=4bit", "precision=bf16"])
def test_a_small_base_model_passes_gradients_to_the_last_layers(learn, puzzles, tmp_path, how):
    learner, train = learn("qwen3.5", how, "solver.lora_layers=1", "train.gradient_checkpointing=true")
    train(bare(puzzles[:4]), run := Run(tmp_path / "run"))
    weights = run.load_weights("chat")
    assert all(".layers.1." in name and t.any() and t.dtype == torch.float32 for name, t in weights.items())
    assert any("4bit" in type(layer).__name__ for layer in learner.model.modules()) == ("4bit" in how)


@pytest.mark.parametrize("mode", ["direct", "reason"])
def test_it_trains_on_the_prompt_that_it_answers_with(job, chat_models, puzzles, tmp_path, monkeypatch, mode):
    learned, asked, load, inputs = set(), [], ChatLearner.load, PictureTokens.inputs
    monkeypatch.setattr("smart_solver.solvers.reasoner.finetune.learner.shuffled", lambda puzzle, _: puzzle)
    monkeypatch.setattr(ChatLearner, "load", lambda *a: learned.update(each.text for each in a[1]) or load(*a))
    monkeypatch.setattr(PictureTokens, "inputs", lambda *a: asked.extend(a[1]) or inputs(*a))
    more = [f"solver.model={chat_models}/qwen3.5", f"solver.mode={mode}", "solver.system_prompt=Be brief."]
    more += ["captions.enabled=true", f"captions.model={chat_models}/qwen3", "captions.picture_size=64"]
    more += ["captions.pairs_tokens=2", "captions.caption_tokens=4", "train.drop_rate=0", "data.per_root=2"]
    more += ["solver.max_tokens=24", "solver.thinking=true", *["solver.rationales=option"] * (mode == "reason")]

    run = pipeline.train(load_settings("finetune", [*job, *more]), tmp_path / "run", caption_command=None)
    asked.clear()
    pipeline.answer(run.folder, puzzles[:1])

    [opening], letter = asked, "ABCDE"[puzzles[0].answer]
    reply = f"{puzzles[0].answer_text}\n</think>\n\nAnswer: {letter}" if mode == "reason" else f" {letter}"
    assert opening + reply in learned and "Be brief." in opening and "A description of the picture" in opening


def test_it_learns_and_encodes_each_picture_once(job, puzzles, tmp_path, monkeypatch):
    encoded, run_tower = [], vision._run_tower
    monkeypatch.setattr(vision, "_run_tower", lambda *a: encoded.extend(a[1]) or run_tower(*a))
    more = ["data.per_root=2", "train.epochs=4", "shuffle_control=true"]

    outcome = pipeline.run(load_settings("finetune", [*job, *more]), tmp_path / "run")

    losses = list(outcome.run.curves()["chat"]["loss"].values())
    assert losses[-1] < 0.8 * losses[0] and outcome.control["finetune"].puzzles == 4
    assert sum(picture.getextrema()[0][0] < 255 for picture in encoded) == 4 + 2 + 4


def test_options_are_shuffled_anew_in_each_epoch_unless_their_order_matters(learn, puzzles):
    learner, [puzzle, other] = learn("qwen3")[0], bare(puzzles[-2:])
    orders = [
        next(e.puzzle for e in learner.examples(window, [Detail.CAPTION] * 2) if e.puzzle.id == puzzle.id)
        for window in ([puzzle, other], [other, puzzle], [puzzle, other])
    ]
    assert orders[0] == orders[2] != orders[1]
    assert {each.options[each.answer] for each in orders} == {puzzle.answer_text}

    def moves(**changes):
        return shuffled(changed := replace(puzzle, **changes), random.Random(0)) != changed

    assert moves(rationale="The box holds 3 (of them).")
    by_position = ("So it is B.", "Only A has three dots.", "That leaves (b).", "The first option.", "The last one.")
    assert not any(moves(rationale=text) for text in by_position)
    sampled, written = (
        learn("qwen3", "solver.mode=reason", "solver.rationales=self")[0],
        replace(puzzle, rationale="Hm."),
    )
    assert sampled.examples([written], [Detail.CAPTION])[0].puzzle == written
    assert not moves(options=("1", "2", "3", "4", "none of the above")) and not moves(options=tuple("ABCDE"))


@pytest.mark.parametrize("family", FAMILIES)
def test_stock_transformers_with_peft_gives_our_probabilities(chat_models, practice, puzzles, tmp_path, family):
    settings = load_settings("finetune", tiny_job(chat_models, practice, tmp_path / "cache", family))
    adapter = pipeline.train(settings, tmp_path / "run").folder / "adapter"
    processor, some = transformers.AutoProcessor.from_pretrained(adapter), [puzzles[0], puzzles[-1]]
    model = transformers.AutoModelForImageTextToText.from_pretrained(chat_models / family)

    def stock(model):
        return [share for puzzle in some for share in stock_probabilities(model, processor, settings.solver, puzzle)]

    before, ours = stock(model), probabilities(tmp_path / "run", some)
    assert ours == pytest.approx(stock(PeftModel.from_pretrained(model, adapter)), abs=1e-4)
    assert ours != pytest.approx(before, abs=1e-2)


@pytest.mark.parametrize("takes_tokens", [True, False])
def test_a_model_of_another_family_trains_with_stored_tokens_or_from_pixels(
    chat_models, practice, puzzles, tmp_path, monkeypatch, takes_tokens
):
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_models / "qwen3")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=32, patch_size=16),
        text_config=transformers.LlamaConfig(**sizes, vocab_size=400, initializer_range=0.3),
        image_token_index=tokenizer.convert_tokens_to_ids("<|image_pad|>"),
    )
    (model := transformers.LlavaForConditionalGeneration(config)).save_pretrained(tmp_path / "llava")
    pictures = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    processor = transformers.LlavaProcessor(pictures, tokenizer, 16, "default", QWEN_TEMPLATE, "<|image_pad|>", 1)
    processor.save_pretrained(tmp_path / "llava")
    if not takes_tokens:
        monkeypatch.setattr(PictureTokens, "of", lambda *_: None)
    settings = load_settings(
        "finetune", [*tiny_job(tmp_path, practice, tmp_path / "cache", "llava"), "data.per_root=2"]
    )

    run = pipeline.train(settings, tmp_path / "run").folder

    stock = stock_probabilities(
        PeftModel.from_pretrained(model, run / "adapter"), processor, settings.solver, puzzles[0]
    )
    assert probabilities(run, puzzles[:1]) == pytest.approx(stock, abs=1e-4)
    assert any(tmp_path.glob("cache/*/vit-*")) == takes_tokens


@pytest.mark.hub
def test_smolvlm_at_a_small_size_gives_stock_probabilities(practice, puzzles, tmp_path):
    more = [f"data.path={practice}", "data.scheme=instance", "data.per_root=1", f"cache.dir={tmp_path}/cache"]
    more += ["solver.picture_size=128", "train.epochs=1", "train.lora_rate=1e-3", "device=cpu", "precision=fp32"]
    settings = load_settings("finetune-small", more)
    adapter = pipeline.train(settings, tmp_path / "run").folder / "adapter"
    code = (adapter / "README.md").read_text().split("```python")[1].split("```")[0]
    exec(code, stock := {"ADAPTER": str(adapter)})

    expected = stock_probabilities(stock["model"].float(), stock["processor"], settings.solver, puzzles[0], " Answer:")
    assert probabilities(tmp_path / "run", puzzles[:1]) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(InputError, match="a multiple of 64"):
        pipeline.train(load_settings("finetune-small", [*more, "solver.picture_size=100"]), tmp_path / "odd")


def test_every_export_answers_as_the_run_does(cli, tuned, chat_models, puzzles, tmp_path):
    expected, cache = pytest.approx(probabilities(tuned, puzzles[:2]), abs=1e-4), f"cache.dir={tmp_path}/cache"
    for name, *flags in (["whole"], ["merged", "--merged"], ["adapter", "--adapter-only"]):
        cli("export", tuned, "--out", tmp_path / name, *flags)
    elsewhere = [f"solver.model={chat_models}/qwen3", f"solver.adapter={tmp_path}/adapter", "solver.mode=direct"]
    elsewhere += [f"solver.picture_size={SIZE}", "solver.thinking=false", "precision=fp32", cache]
    shutil.copytree(tuned / "adapter", tmp_path / "adapter" / "checkpoint-1")
    cli("export", "reasoner-small", *elsewhere, "--out", tmp_path / "bundled")

    assert probabilities("reasoner-small", puzzles[:2], *elsewhere) == expected
    shutil.rmtree(tmp_path / "adapter")
    for name in ("whole", "merged", "bundled"):
        assert probabilities(tmp_path / name, puzzles[:2], f"{cache}-{name}") == expected
    assert not list((tmp_path / "merged").rglob("adapter*")) + list((tmp_path / "bundled").rglob("checkpoint*"))
    for file in (tmp_path / "whole").rglob("*"):
        assert file.is_dir() or str(chat_models).encode() not in file.read_bytes(), file
    assert (
        "no chat model with an adapter"
        in cli("export", "reasoner-small", "--merged", "--out", tmp_path / "x", code=2).output
    )


def test_it_goes_through_predict_submit_and_an_ensemble(cli, tuned, job, practice, challenge, tmp_path):
    cli("predict", tuned, "--data", practice, "--out", tmp_path / "again.jsonl")
    assert (tmp_path / "again.jsonl").read_text() == (tuned / "predictions.jsonl").read_text()
    result = pipeline.submit(tuned, challenge, tmp_path / "submission.json", budget=float("inf"))
    assert not result.failure and result.counts["guess"] == 0
    cli("export", tuned, "--merged", "--out", tmp_path / "merged")
    data = [each for each in job if each.startswith(("data.", "cache.", "device"))]
    cli("run", "ensemble", *data, f"solver.runs=[{tuned},{tmp_path}/merged]", "--out", tmp_path / "both")
    assert Run(tmp_path / "both").load_weights("ensemble")["weights"].tolist() == pytest.approx([0.5, 0.5], abs=0.02)


def test_replies_are_keyed_by_the_adapters_content(tuned, chat_models, puzzles, tmp_path, monkeypatch):
    def ask(adapter):
        own = [f"solver.model={chat_models}/qwen3", f"solver.adapter={adapter}", f"cache.dir={tmp_path}/cache"]
        return probabilities("reasoner-small", puzzles[:1], *own, "solver.mode=direct", f"solver.picture_size={SIZE}")

    first = ask(changed := shutil.copytree(tuned / "adapter", tmp_path / "changed"))
    config = json.loads((changed / "adapter_config.json").read_text())
    (changed / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 1}))
    assert ask(changed) != pytest.approx(first, abs=1e-3)
    monkeypatch.delattr(LocalChat, "ask")
    assert ask(tuned / "adapter") == first


@pytest.mark.parametrize(
    ("family", "damage", "cause"),
    [
        ("qwen3.5", None, "not an adapter of this model"),
        ("qwen3", "adapter_model.safetensors", "damaged"),
        ("qwen3", "adapter_config.json", "damaged"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tuned, chat_models, tmp_path, family, damage, cause):
    adapter, machine = shutil.copytree(tuned / "adapter", tmp_path / "adapter"), choose_machine(load_settings("small"))
    if damage:
        (adapter / damage).write_text("{")
    with pytest.raises(InputError, match=cause):
        LocalChat(str(chat_models / family), machine, 1, adapter=str(adapter))
    with pytest.raises(InputError, match=r"has no adapter_config\.json"):
        LocalChat(str(chat_models / family), machine, 1, adapter=str(tuned))


def test_the_best_weights_go_into_the_adapter_also_after_a_kill(job, tmp_path):
    settings = load_settings("finetune", [*job, "solver.checkpoint=best", "data.per_root=2"])
    run = pipeline.train(settings, tmp_path / "run")
    best = {name: 2 * tensor for name, tensor in run.load_weights("chat").items()}
    run.save_weights("chat", best, best=True)
    shutil.rmtree(run.folder / "adapter")

    pipeline.train(settings, tmp_path / "run")

    saved = load_file(run.folder / "adapter" / "adapter_model.safetensors")
    torch.testing.assert_close(saved, {name.replace(".default", ""): tensor for name, tensor in best.items()})


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("solver.adapter=mine", "use a `reasoner` preset"),
        ("solver.rationales=self", "needs solver.mode=reason"),
        ("solver.teacher=reasoner", "needs solver.rationales=teacher"),
        ("solver.server.url=http://127.0.0.1:1/v1", "lacks the run's adapter"),
    ],
)
def test_settings_that_contradict_are_refused(override, cause):
    with pytest.raises(InputError, match=cause):
        load_settings("finetune-small", [override])


def test_the_prompt_cannot_change_after_training(tuned):
    assert Run(tuned).settings(["solver.samples=3", "solver.server.engine=vllm"]).solver.samples == 3
    for override in ("solver.template={question}", "captions.enabled=true"):
        with pytest.raises(InputError, match="cannot change"):
            Run(tuned).settings([override])
    solver = Run(tuned).settings().solver
    assert solver.keeps_weights("solver.samples=5") and not solver.keeps_weights("solver.lora_rank=8")


def test_a_merged_model_is_cached_in_its_precision_until_its_adapter_is_gone(tuned, chat_models, tmp_path):
    model = transformers.AutoModelForImageTextToText.from_pretrained(chat_models / "qwen3", dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "base")
    own = [f"solver.model={tmp_path}/base", f"solver.adapter={shutil.copytree(tuned / 'adapter', tmp_path / 'mine')}"]
    for precision, dtype in (("fp32", torch.float32), ("auto", torch.bfloat16)):
        settings = load_settings("reasoner-small", [*own, f"cache.dir={tmp_path}/cache", f"precision={precision}"])
        merged = Path(adapters.merged_in_cache(settings.solver, settings))
        assert {tensor.dtype for tensor in load_file(merged / "model.safetensors").values()} == {dtype}
    adapters.forget_orphans(settings.cache.dir)
    assert merged.exists()
    shutil.rmtree(tmp_path / "mine")
    adapters.forget_orphans(settings.cache.dir)
    assert not merged.exists()


@pytest.mark.hub
def test_an_adapter_that_was_trained_on_tiles_keeps_them(tuned, tmp_path):
    name, folder = "HuggingFaceTB/SmolVLM-256M-Instruct", tmp_path / "theirs"
    transformers.AutoProcessor.from_pretrained(name).save_pretrained(folder)
    for file in adapters.FILES:
        shutil.copy(tuned / "adapter" / file, folder)

    def tiles(*named):
        return adapters.load_processor(*map(str, named)).image_processor.do_image_splitting

    assert tiles(name, folder) and not tiles(name) and not tiles(folder)
    (folder / adapters.MERGED).write_text("{}")
    assert tiles(folder)


def test_train_says_so_when_there_is_nothing_to_learn(cli, job, tmp_path):
    shared = [each for each in job if not each.startswith(("solver.lora", "train."))]
    said = cli("train", "reasoner-small", *shared, "--out", tmp_path / "run").output
    assert "Nothing to train" in said and "finetune-small" in said and "Trained" not in said


def test_a_rehearsal_times_every_stage(job, tmp_path):
    stages = {s.name: s for s in pipeline.rehearse(load_settings("finetune", job), tmp_path / "run").stages}
    assert stages["Training the chat model"].items == 32
    assert all(stages[name].rate for name in ("ViT tokens", "Training the chat model", "Answering"))


@pytest.mark.integration
def test_two_ranks_train_the_adapter_of_one(tuned, job, tmp_path):
    more = ["devices=2", "train.batch_size=2", "train.gradient_checkpointing=true"]
    done = python("-m", "smart_solver", "run", "finetune", *job, *more, "--out", tmp_path / "run", **LOOPBACK)
    assert done.returncode == 0 and "2 CPU ranks" in done.stderr, done.stderr
    ours, one = (load_file(run / "adapter" / "adapter_model.safetensors") for run in (tmp_path / "run", tuned))
    torch.testing.assert_close(ours, one, atol=2e-3, rtol=0)
