"""Enigma-COT: its equations on small tensors, and its two stages on tiny random models."""

import json
import math
from dataclasses import replace

import pytest
import torch
import transformers

from smart_solver import pipeline
from smart_solver.data.sources import read_puzzles
from smart_solver.evaluation.answers import read_answers
from smart_solver.evaluation.scores import CATEGORIES
from smart_solver.evaluation.texts import text_scores
from smart_solver.pipeline.job import load_and_check_job
from smart_solver.presets import resolve_settings
from smart_solver.puzzle import Detail, Prediction
from smart_solver.runs import Run
from smart_solver.solvers.enigma.learners import Answerer, Explainer
from smart_solver.solvers.enigma.model import NO_PICTURE, Hop, contrastive
from smart_solver.solvers.enigma.rationales import judge_support
from smart_solver.solvers.runner import Runner
from tests import random_models
from tests.checks import answer, assert_same_answers, batch_of, fit, python


@pytest.fixture
def enigma(models, practice, tmp_path):
    return [
        *("enigma-small", f"data.path={practice}", "data.scheme=instance", f"cache.dir={tmp_path}/cache", "devices=1"),
        *(f"solver.t5={models}/t5", f"solver.vision={models}/vit", "solver.picture_size=56", "precision=fp32"),
        *("solver.rationale_tokens=12", "solver.answer_tokens=4", "train.epochs=1"),
        *(f"sam.model={models}/sam", "sam.picture_size=128", "sam.grid=2", "sam.enabled=false"),
    ]


@pytest.fixture
def stages(enigma, tmp_path):
    def build(*overrides):
        job = load_and_check_job(
            resolve_settings(enigma[0], [*enigma[1:], *overrides])[0], None, "single", will_answer=True
        )
        solver = Runner(Run(tmp_path / "run"), job.settings).solver
        solver.features.use(job.keys, *job.splits)
        solver.features.fill()
        solver.vit = solver.load_vit()
        solver.explainer = Explainer(solver, solver.vit)
        solver.answerer = Answerer(solver, solver.vit)
        return solver

    return build


def test_a_hop_is_equations_1_and_2():
    hop = Hop(width=2, heads=1)
    with torch.no_grad():
        hop.attention.in_proj_weight.copy_(torch.eye(2).repeat(3, 1))
        hop.attention.out_proj.weight.copy_(torch.eye(2))
        hop.gate.weight.copy_(torch.tensor([[0.0, 0, 0, 0], [0, 0, 0, math.log(3)]]))
    word = 2**0.5 * math.log(3) / 4
    picture, mask = torch.tensor([[[4.0, 0], [0, 4], [9, 9]]]), torch.tensor([[True, True, False]])

    mixed = hop(torch.tensor([[[word, 0]]]), picture, mask)

    # The scores are log 3 and 0, so the attention is 3/4 and 1/4, and A is (3, 1). The gates are 1/2 and 3/4.
    assert mixed[0, 0].tolist() == pytest.approx([word / 2 + 3 / 2, 3 / 4])


def test_the_contrastive_loss_and_what_is_no_negative():
    pictures, texts = torch.tensor([[2.0, 0], [0, 1], [1, 0], [1, 0]]), torch.tensor([[1.0, 0], [0, 3], [1, 0], [1, 0]])
    losses = contrastive(pictures, texts, torch.tensor([0, 1, 0, NO_PICTURE]), temperature=0.5)
    one, two = math.log(1 + math.exp(-2)), math.log(1 + 2 * math.exp(-2))
    assert losses.tolist() == pytest.approx([one, two, one, 0], abs=1e-6)
    assert not contrastive(pictures, texts, torch.tensor([NO_PICTURE] * 4), 0.5).any()


@pytest.mark.parametrize(
    ("settings", "looks"),
    [
        ([], True),
        (["solver.vision=null", "sam.enabled=true"], True),
        (["solver.hops=0"], False),
        (["solver.contrastive=0", "sam.enabled=true"], True),
    ],
)
def test_the_picture_moves_the_answer_only_through_hops_and_every_tensor_learns(stages, puzzles, settings, looks):
    solver, asked = stages(*settings), puzzles[0]
    three = [asked, replace(asked, picture=puzzles[-1].picture), replace(puzzles[-1], picture=None)]

    together, alone = answer(solver, three), [answer(solver, [puzzle])[0] for puzzle in three]
    stage = solver.answerer
    stage.joint_losses([batch_of(stage, [*three, puzzles[-2]])]).sum().backward()

    assert (together[0].probabilities != pytest.approx(together[1].probabilities, abs=1e-6)) == looks
    assert [s for p in together for s in p.probabilities] == pytest.approx(
        [s for p in alone for s in p.probabilities], abs=1e-4
    )
    assert [name for name, tensor in stage.trained.items() if not tensor.grad.abs().sum() > 0] == []


def test_a_group_has_the_same_loss_and_gradients_in_smaller_batches(stages, puzzles):
    def gradients(size):
        stage, six = stages("solver.contrastive=1").answerer, [*puzzles[17:22], replace(puzzles[0], picture=None)]
        losses = stage.joint_losses([batch_of(stage, six[at : at + size]) for at in range(0, 6, size)])
        losses.sum().backward()
        alone = torch.cat([stage.joint_losses([batch_of(stage, [puzzle])]) for puzzle in six])
        assert (losses > alone + 0.1).tolist() == [True] * 5 + [False]
        return losses, {name: tensor.grad for name, tensor in stage.trained.items()}

    torch.testing.assert_close(gradients(2), gradients(6), atol=1e-3, rtol=1e-3)


def test_another_batch_size_is_refused_where_it_changes_the_negatives(cli, enigma, tmp_path):
    for contrastive_weight, code in ((0.1, 2), (0, 0)):
        job = [
            "train",
            *enigma,
            "data.per_root=2",
            f"solver.contrastive={contrastive_weight}",
            "--out",
            tmp_path / str(code),
        ]
        cli(*job)
        assert ("train.batch_size is 8 there" in cli(*job, "train.batch_size=4", code=code).stderr) == bool(code)


def test_the_second_stage_reads_the_generated_rationale_and_never_the_true_one(stages, puzzles):
    solver, read = stages(), []
    solver.answerer.t5.encoder.register_forward_pre_hook(
        lambda _, __, given: read.append(given["input_ids"].tolist()), with_kwargs=True
    )
    told = [replace(puzzles[0], rationale=text, answer=answer) for text, answer in (("the ball", 0), ("the box", 3))]

    first, second = (answer(solver, [puzzle])[0] for puzzle in told)

    def prompt(puzzle):
        return [solver.answerer.examples([puzzle], [Detail.CAPTION])[0].prompt]

    assert first.trace["rationale"] == second.trace["rationale"] != ""
    assert read[0] == read[1] == prompt(replace(puzzles[0], rationale=first.trace["rationale"]))
    assert prompt(told[0]) != prompt(told[1]) and read[0] not in map(prompt, told)


def test_both_stages_overfit_choices_and_open_answers(stages, puzzles, tmp_path):
    choices = [replace(puzzles[n], rationale=text) for n, text in ((0, "the large shape"), (-1, "the ribbon"))]
    open_ended = [
        replace(p, options=(), answer=None, answer_text=text, question="Where is the ball?")
        for p, text in zip(choices, ("box", "less than"), strict=True)
    ]
    solver = stages("train.epochs=120", "train.rate=3e-3")
    for stage in (solver.explainer, solver.answerer):
        fit(stage, choices + open_ended, [], Run(tmp_path / "run"))

    predictions = answer(solver, choices + open_ended)

    assert [p.trace["rationale"] for p in predictions] == ["the large shape", "the ribbon"] * 2
    assert [(p.choice, p.generated) for p in predictions] == [
        *((p.answer, None) for p in choices),
        (None, "box"),
        (None, "less than"),
    ]


def test_training_stops_when_the_validation_loss_does_not_fall(stages, puzzles, tmp_path):
    run = Run(tmp_path / "run")
    fit(stages("train.epochs=50", "train.patience=2", "train.rate=0").answerer, puzzles[:4], puzzles[4:6], run)
    assert list(run.curves()["answer"]["val_loss"]) == [1, 2, 3] and run.weights("answer").exists()


@pytest.mark.parametrize(("enough", "epochs"), [(1e6, [1]), (1e-6, [1, 2, 3])])
def test_training_stops_once_the_validation_loss_is_low_enough(stages, puzzles, tmp_path, caplog, enough, epochs):
    run, answerer = (
        Run(tmp_path / "run"),
        stages("train.epochs=3", f"train.stop_loss={enough}", "train.rate=0").answerer,
    )
    with caplog.at_level("INFO", "smart_solver"):
        fit(answerer, puzzles[:4], puzzles[4:6], run)
    assert list(run.curves()["answer"]["val_loss"]) == epochs and run.weights("answer").exists()
    assert f"Epoch {epochs[-1]}: validation accuracy" in caplog.text


@pytest.mark.integration
def test_two_ranks_and_an_export_give_the_one_rank_answers(cli, enigma, practice, tmp_path):
    settings = [
        *enigma,
        "device=cpu",
        "train.batch_size=4",
        "train.global_batch_size=8",
        "solver.checkpoint=best",
        "train.patience=1",
    ]
    cli("run", *settings, "--out", tmp_path / "one")
    done = python("-m", "smart_solver", "run", *settings, "devices=2", "--out", tmp_path / "two", OMP_NUM_THREADS="1")
    cli("export", tmp_path / "one", "--out", tmp_path / "export")
    cli(
        "predict",
        tmp_path / "export",
        "--data",
        practice,
        "--scheme=instance",
        "--out",
        tmp_path / "out.jsonl",
        "device=cpu",
        f"cache.dir={tmp_path}/cache",
    )

    assert done.returncode == 0, done.stderr
    for answers in ("two/predictions.jsonl", "out.jsonl"):
        assert_same_answers(tmp_path / answers, tmp_path / "one" / "predictions.jsonl", 1e-2)
    assert "Reference rationale" in (tmp_path / "one" / "report.html").read_text()


def test_real_scienceqa_records_train_with_written_rationales_and_score_by_category(
    cli, enigma, models, real_data, tmp_path
):
    labels = {
        "id2label": {0: "neutral", 1: "entailment"},
        "hidden_size": 8,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
    }
    transformers.BertForSequenceClassification(
        transformers.BertConfig(**labels, max_position_embeddings=4096)
    ).save_pretrained(tmp_path / "judge")
    random_models.t5_tokenizer([]).save_pretrained(tmp_path / "judge")
    cli("import", "scienceqa", real_data / "extra" / "scienceqa", "--out", tmp_path / "set")
    lines = [json.loads(line) for line in (tmp_path / "set" / "puzzles.jsonl").read_text().splitlines()]
    (tmp_path / "set" / "puzzles.jsonl").write_text(
        "".join(
            json.dumps(line | {"rationale": ""} if number % 2 else line) + "\n" for number, line in enumerate(lines)
        )
    )
    writing = [
        f"captions.model={models}/qwen2.5",
        "captions.picture_size=56",
        f"solver.entailment_model={tmp_path}/judge",
    ]

    said = cli("run", *enigma, *writing, f"data.path={tmp_path}/set", "data.scheme=puzzle", "--out", tmp_path / "run")

    written = [
        json.loads(line) for line in (tmp_path / "run" / "model-written-rationales.jsonl").read_text().splitlines()
    ]
    lacking = [p.id for p in read_puzzles(tmp_path / "set") if p.split == "train" and not p.rationale]
    assert [record["id"] for record in written] == lacking != [] and "support rate" in said.stdout
    score = json.loads((tmp_path / "run" / "score.json").read_text())
    assert score["category_mean"] == pytest.approx(sum(score["by_tag"][name]["accuracy"] for name in CATEGORIES) / 8)
    assert sum(score["by_tag"][name]["puzzles"] for name in ("NAT", "SOC", "LAN")) == score["puzzles"] == 16


def test_real_coco_mmr_records_are_answered_in_words(cli, enigma, real_data, tmp_path):
    pipeline.import_set(
        "coco-mmr", real_data / "extra" / "coco_mmr" / "new_test.json", tmp_path / "set", pictures=False
    )
    data = [f"data.path={tmp_path}/set", "solver.write_rationales=false"]
    assert "TRAINED ON" not in cli("run", *enigma, *data, "--out", tmp_path / "run").stdout
    assert [(p.choice, type(p.generated)) for p in read_answers(tmp_path / "run" / "predictions.jsonl")] == [
        (None, str)
    ] * 3
    assert (
        "has no options"
        in cli(
            "run",
            "small",
            data[0],
            "data.scheme=instance",
            f"cache.dir={tmp_path}/cache",
            "--out",
            tmp_path / "other",
            code=2,
        ).stderr
    )


@pytest.mark.hub
def test_text_scores_on_known_numbers(puzzles):
    pytest.importorskip("sentence_transformers")
    said = {"a small red ball": "a small red ball", "the dog runs home": "the dog"}
    pairs = [
        (
            replace(puzzles[0], group=truth, options=(), answer=None, answer_text=truth, rationale=""),
            Prediction(source="", id="", choice=None, generated=text),
        )
        for truth, text in said.items()
    ]
    found = {name: each.value for name, each in text_scores(pairs)["answers"].items()}
    # The second has half the words, all right: a brevity penalty of 1/e, and an F1 of 2/3.
    assert (found["bleu_1"], found["rouge_l"]) == pytest.approx((50 + 50 / math.e, 50 + 100 / 3))
    assert 70 < found["similarity"] < 95


@pytest.mark.hub
@pytest.mark.slow
def test_the_real_entailment_model_and_detr(stages, puzzles):
    solver = stages("solver.vision=facebook/detr-resnet-50", "solver.picture_size=224")
    ribbon = replace(puzzles[-1], answer_text="4")
    told = [replace(ribbon, rationale=f"The ribbon ends at {mark}, so the answer is {mark}.") for mark in (4, 6)]
    assert judge_support(told, solver.config.entailment_model, solver.settings.cache.dir, solver.machine) == [
        True,
        False,
    ]
    assert solver.vit.stack(solver.answerer.load_pictures([ribbon])).shape == (1, 100, 256)
