"""The reasoner, in process on tiny random models and against a mock server; and ensembles."""

import json
import math
import re
import shutil
import time
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smart_solver import pipeline
from smart_solver.chat.conversation import Reply
from smart_solver.chat.prompts import TEMPLATE
from smart_solver.config import chats_of
from smart_solver.data.sources import read_puzzles
from smart_solver.errors import InputError, StageError
from smart_solver.evaluation.answers import read_answers
from smart_solver.pipeline import passes
from smart_solver.presets import load_settings
from smart_solver.puzzle import Prediction
from smart_solver.runs import Run
from smart_solver.runtime import hub
from smart_solver.solvers.ensemble.solver import combine, fit_weights
from smart_solver.solvers.reasoner.voting import Ballot, Sample
from tests.mock_server import completion, last_text

COLOURS = ("A red star", "blue", "12", "3.5", "green")


@pytest.fixture
def local(models, tmp_path):
    return [
        f"solver.model={models}/qwen3",
        "solver.picture_size=64",
        "solver.max_tokens=5",
        f"cache.dir={tmp_path}/cache",
        "precision=fp32",
    ]


@pytest.fixture
def ask(mock, tmp_path):
    served = [mock.solver_setting, f"cache.dir={tmp_path}/cache"]
    return lambda puzzles, *overrides: pipeline.answer("reasoner-small", puzzles, [*served, *overrides])


def letter_of(option, request):
    return re.search(rf"^(\w)\. {option}$", last_text(request), re.MULTILINE)[1]


def test_root_98s_shuffled_letters_come_out_right(ask, mock, real_data):
    cats = [puzzle for puzzle in read_puzzles(real_data / "smart101-sample") if puzzle.group == "98"]
    spots = {puzzle.question.strip(): puzzle.answer_text for puzzle in cats}
    mock.reply = lambda request: completion(f"Answer: {spots[last_text(request).partition(chr(10))[0]]}")

    predictions = ask(cats, "solver.samples=3", "solver.temperature=1")

    assert any(puzzle.answer_text != "ABCDE"[puzzle.answer] for puzzle in cats)
    assert [prediction.choice for prediction in predictions] == [puzzle.answer for puzzle in cats]
    assert all("Choose one of A, B, C, D, E." in last_text(request) for _, request in mock.requests)


def test_votes_rotate_the_options_and_stop_once_the_leader_is_safe(ask, mock, puzzles):
    picks = ["blue", "green", "blue", "blue", "green"]
    mock.reply = lambda request: completion(f"Answer: {letter_of(picks[request['seed']], request)}", reasoning="Hmm.")

    [prediction] = ask([replace(puzzles[0], options=COLOURS)], "solver.samples=5", "solver.temperature=0.6")

    requests = sorted(mock.bodies, key=lambda request: request["seed"])
    assert [letter_of("blue", request) for request in requests] == list("BAED")
    assert (prediction.choice, prediction.probabilities) == (1, (0, 0.75, 0, 0, 0.25))
    assert (prediction.trace["reasoning"], prediction.trace["prompt_tokens"]) == ("Hmm.\nAnswer: B", 28)


@given(st.lists(st.sampled_from([0, 1, 2, None]), min_size=1, max_size=9))
def test_samples_asked_at_once_are_those_that_one_by_one_would_be(puzzles, votes):
    def taken(at_once):
        ballot = Ballot(puzzles[0], len(votes), {})
        while needed := ballot.needed:
            for vote in votes[len(ballot.samples) :][: needed if at_once else 1]:
                ballot.add(Sample((Reply("", False),), [] if vote is None else [n == vote for n in range(5)]))
        return ballot

    first, second, *_ = [*sorted(taken(True).tally.values(), reverse=True), 0, 0]
    assert taken(True).samples == taken(False).samples
    assert len(taken(True).samples) == len(votes) or first - second > len(votes) - len(taken(True).samples)


@pytest.mark.parametrize(
    ("replies", "choice", "counts"),
    [
        ([("No idea.",), ("blue",)], 1, (0, 1)),
        ([("Answer: A", "length"), ("Answer: C",)], 2, (1, 0)),
        ([("Hmm.",), ("Sorry.",)], None, (0, 2)),
    ],
)
def test_a_missing_choice_is_asked_for_once_more(ask, mock, puzzles, replies, choice, counts):
    said = cycle(replies)
    mock.reply = lambda _: completion(*next(said))
    [prediction] = ask([replace(puzzles[0], options=COLOURS, text_only=True)])
    assert (prediction.choice, [len(request["messages"]) for request in mock.bodies]) == (choice, [1, 3])
    assert (prediction.trace["replies_cut"], prediction.trace["replies_unread"]) == counts
    assert "image_url" not in json.dumps(mock.bodies[0])


def test_asking_again_after_cut_thoughts_is_short_and_does_not_think(ask, mock, puzzles):
    thoughts = "Let me count. " * 5000 + "It must be blue."
    cut = 200, completion(None, "length", reasoning=thoughts)[1] | {"usage": {"completion_tokens": 16384}}
    mock.reply = lambda r: completion("Answer: B") if r["messages"][1:] else cut

    [prediction] = ask(puzzles[:1], "solver.max_tokens=16384", "solver.thinking=true", "solver.thinking_budget=16000")

    again = mock.bodies[1]
    recalled = again["messages"][1]["content"][0]["text"]
    assert prediction.choice == 1 and thoughts.endswith(recalled) and 1000 < len(recalled) <= 4000
    assert (again["max_tokens"], again["chat_template_kwargs"]) == (256, {"enable_thinking": False})
    assert "thinking_token_budget" not in again


def test_a_token_cap_stops_cleanly_and_nothing_is_paid_twice(ask, mock, puzzles, caplog):
    mock.reply = lambda _: completion("Answer: A")
    with pytest.raises(StageError, match="token_cap=35, after 40 tokens"):
        ask(puzzles[:12], "solver.token_cap=35", "solver.server.concurrency=1")

    with caplog.at_level("INFO", "smart_solver"):
        assert ask(puzzles[:12]) == ask(puzzles[:12])
    assert len(mock.requests) == 12 and "Replies: 8 new, 4 from the cache, 0 failed." in caplog.text


@pytest.mark.parametrize(
    ("setting", "sent"),
    [
        ("max_tokens=9", {"max_tokens": 9}),
        ("top_k=20", {"top_k": 20}),
        ("presence_penalty=1.5", {"presence_penalty": 1.5}),
        ("frequency_penalty=0.5", {"frequency_penalty": 0.5}),
        ("repetition_penalty=1.1", {"repetition_penalty": 1.1}),
        ("thinking=false", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("thinking_budget=50", {"thinking_token_budget": 50}),
        ("extra.reasoning_effort=low", {"reasoning_effort": "low"}),
        ("extra={seed: null}", {"seed": None}),
        ("extra.max_completion_tokens=7", {"max_tokens": None, "max_completion_tokens": 7}),
        ("logprobs=false", {"logprobs": None, "top_logprobs": None}),
        ("temperature=null", {"temperature": None}),
        ("top_p=null", {"top_p": None}),
    ],
)
def test_a_setting_changes_its_field_and_the_cache_key(ask, mock, puzzles, setting, sent):
    mock.reply = lambda _: completion("Answer: A")
    for more in ([], [f"solver.{setting}"], [f"solver.{setting}"]):
        ask(puzzles[:1], "solver.temperature=1", *more)

    usual, changed = mock.bodies
    assert set(usual) == {"model", "messages", "max_tokens", "temperature", "top_p", "seed", "logprobs", "top_logprobs"}
    assert changed == {name: value for name, value in (usual | sent).items() if value is not None}


def test_the_prompt_and_the_answers_form_are_the_users(ask, mock, puzzles):
    mock.reply = lambda _: completion("Answer: A is tempting. PICK=B")
    puzzle = replace(puzzles[0], question="Is {options} a set?", options=("x", "y"))
    template = "solver.template={caption}\nQ: {question}\n\n{options}\nUse \\boxed{} or \\text{pick}."

    [prediction] = ask([puzzle], template, "solver.system_prompt=Be brief.", r"solver.answer_pattern=PICK=(\w)")

    assert mock.bodies[0]["messages"][0] == {"role": "system", "content": [{"type": "text", "text": "Be brief."}]}
    assert last_text(mock.bodies[0]) == "Q: Is {options} a set?\n\nA. x\nB. y\nUse \\boxed{} or \\text{pick}."
    assert prediction.choice == 1


def test_the_docs_show_the_default_prompt(ask, mock, puzzles):
    ask([replace(puzzles[0], question="How many stars?", options=("3", "4", "5"))])
    docs = (Path(__file__).parents[1] / "docs" / "solvers.md").read_text()
    assert last_text(mock.bodies[0]) in docs and TEMPLATE.replace("\n", "\\n") in docs


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ("template=Solve it.", "needs {question}"),
        ("template={question} {choices}", "{choices} is none of"),
        ("answer_pattern=(", "not a regular expression"),
        ("thinking_budget=192", "leave room"),
        ("extra.messages=[]", "cannot be set"),
        ("extra.chat_template_kwargs=3", "expected names"),
        ("server.engine=bash", "engine"),
        ("server.reasoning_parser=--trust-remote-code", "expected a name"),
        ("server.url=http://127.0.0.1:port/v1", "expected http"),
    ],
)
def test_a_bad_setting_is_named(setting, problem):
    with pytest.raises(InputError, match=re.escape(problem)):
        load_settings("reasoner-small", [f"solver.{setting}"])


def test_a_models_own_generation_config_is_the_default(local, models, puzzles, tmp_path):
    shutil.copytree(models / "qwen3", folder := tmp_path / "sampling")
    config = json.loads((folder / "generation_config.json").read_text())
    own = {"do_sample": True, "temperature": 1.7, "top_p": 0.9, "top_k": 3}
    (folder / "generation_config.json").write_text(json.dumps(config | own))

    def reasoning(temperature, top_p, top_k):
        sampling = [f"solver.temperature={temperature}", f"solver.top_p={top_p}", f"solver.top_k={top_k}"]
        answers = pipeline.answer("reasoner-small", puzzles[:2], [*local, f"solver.model={folder}", *sampling])
        return [each.trace["reasoning"] for each in answers]

    assert reasoning("null", "null", "null") == reasoning(1.7, 0.9, 3) != reasoning(1.7, 0.9, 0)


def test_votes_in_process_do_not_depend_on_the_batch(local, puzzles, tmp_path):
    def votes(size):
        settings = [f"cache.dir={tmp_path}/{size}", f"solver.batch_size={size}", "solver.samples=3"]
        answers = pipeline.answer("reasoner-small", puzzles[:5], [*local, *settings, "solver.temperature=1"])
        return [(each.trace["votes"], each.trace["reasoning"]) for each in answers]

    assert votes(1) == votes(4)


@pytest.mark.parametrize(("written", "expected"), [("B", (0.25, 0.75, 0)), ("A", (1, 0, 0))])
def test_a_servers_logprobs_are_the_probabilities_of_what_it_wrote(ask, mock, puzzles, written, expected):
    odds = {" B": 0.5, "B": 0.1, " A": 0.2, " The": 0.2, " C": 0}
    top = [{"token": token, "logprob": math.log(p) if p else -math.inf} for token, p in odds.items()]
    tokens = [{"token": token, "logprob": -0.1, "top_logprobs": []} for token in ("Not", " C", ".", " Answer", ":")]
    status, body = completion(f"Not C. Answer: {written}")
    body["choices"][0]["logprobs"] = {"content": [*tokens, {"token": f" {written}", "top_logprobs": top}]}
    mock.reply = lambda _: (status, body)
    [prediction] = ask([replace(puzzles[0], options=("x", "y", "z"))])
    assert prediction.probabilities == pytest.approx(expected)


def test_a_puzzle_may_have_26_options(ask, mock, puzzles):
    mock.reply = lambda request: completion(f"Answer: {letter_of('25', request)}")
    [prediction] = ask([replace(puzzles[0], options=tuple(map(str, range(26))))])
    assert (prediction.choice, mock.bodies[0]["top_logprobs"]) == (25, 20)


def test_open_answers_that_are_equal_vote_together(ask, mock, puzzles):
    said = ["Answer: 7", "So \\boxed{0.50}.", "The answer is 0.5"]
    mock.reply = lambda request: completion(said[request["seed"]])
    [prediction] = ask([replace(puzzles[0], options=(), answer=None)], "solver.samples=3", "solver.temperature=1")
    assert (prediction.choice, prediction.generated, prediction.trace["votes"]) == (None, "0.50", [1, 2])
    assert "logprobs" not in mock.bodies[0] and "`Answer: ANSWER`" in last_text(mock.bodies[0])


def test_solve_reads_the_question_from_the_photo(cli, mock, puzzles, tmp_path):
    command = ["solve", "reasoner-small", puzzles[0].picture, mock.solver_setting, f"cache.dir={tmp_path}"]
    mock.reply = lambda _: (400, {"error": {"message": "Filtered."}})
    assert "status 400: Filtered." in cli(*command, code=1).stderr
    mock.reply = lambda _: completion("There are three stars, so \\boxed{C}")
    assert cli(*command).stdout.endswith("Answer: C\n")
    assert "The picture holds a question" in last_text(mock.bodies[-1]) and "image_url" in json.dumps(mock.bodies[-1])


def test_a_run_adds_captions_and_examples_from_training_puzzles(cli, mock, practice, puzzles, tmp_path):
    mock.reply = lambda request: completion("Answer: A" if "Answer:" in last_text(request) else "A drawing.")
    settings = [
        mock.setting,
        mock.setting.replace("captions.", "solver."),
        f"cache.dir={tmp_path}/cache",
        "captions.enabled=true",
        "solver.examples=2",
    ]

    said = cli(
        "run", "reasoner-small", *settings, f"data.path={practice}", "data.scheme=instance", "--out", tmp_path / "run"
    )

    messages = mock.requests[-1][1]["messages"]
    learned = {p.rationale for p in puzzles if int(p.id.partition("/")[2]) <= 16}
    assert [turn["role"] for turn in messages] == ["user", "assistant"] * 2 + ["user"]
    assert {turn["content"][0]["text"].partition("\n")[0] for turn in messages[1::2]} <= learned
    assert "A description of the picture: A drawing." in last_text(mock.requests[-1][1])
    assert "Tokens: 42 of prompts and 18 of replies" in said.stdout
    refused = cli(
        "solve", "reasoner-small", puzzles[0].picture, "--question=?", "--option=x", "--option=y", *settings, code=2
    )
    assert "need `smart-solver train` first" in refused.stderr


def test_solve_needs_no_training_and_a_second_time_no_model(cli, local, puzzles, monkeypatch):
    command = ["solve", "reasoner-small", puzzles[0].picture, "--question=Which?", "--option=x", "--option=y", *local]
    first = cli(*command).stdout
    monkeypatch.delattr(hub, "load_weights")
    assert cli(*command).stdout == first and all(part in first for part in ("Reasoning", "Probability", "Answer: "))


@pytest.mark.parametrize(
    "preset", ["reasoner", "reasoner-small", "reasoner-vllm", "enigma", "enigma-small", "ensemble"]
)
def test_no_preset_names_a_server(preset):
    settings = load_settings(preset)
    assert not any(chat.server.url for chat in chats_of(settings))


def test_the_ensembles_weights_follow_what_is_right(puzzles):
    def member(share_of_right):
        shares = [[share_of_right if n == p.answer else (1 - share_of_right) / 4 for n in range(5)] for p in puzzles]
        return [Prediction(source="", id="", choice=0, probabilities=tuple(each)) for each in shares]

    silent = [Prediction(source="", id="", choice=None)] * len(puzzles)
    assert fit_weights(puzzles, [member(0.1), member(0.6), silent]) == pytest.approx([0, 1, 0], abs=1e-3)
    mixed = combine({0: member(0.1)[0], 1: member(0.6)[0], 2: silent[0]}, [0.1, 0.3, 0.6])
    assert (mixed.choice, max(mixed.probabilities)) == (puzzles[0].answer, pytest.approx(0.475))


def test_an_export_keeps_prompts_that_start_like_a_path(local, tmp_path):
    texts = {"system_prompt": "/no_think", "template": "/no_think {question}", "answer_pattern": "/([A-E])/"}
    overrides = [*local, *(f"solver.{name}={text}" for name, text in texts.items())]
    solver = pipeline.export("reasoner-small", tmp_path / "export", overrides).settings().solver
    assert {name: getattr(solver, name) for name in texts} == texts


@pytest.mark.integration
def test_an_ensemble_goes_through_run_export_and_the_timed_passes(cli, trained, local, practice, challenge, tmp_path):
    data, cache = [f"data.path={practice}", "data.scheme=instance"], f"cache.dir={tmp_path}/cache"
    routed = shutil.copytree(trained, tmp_path / "routed")
    cli("run", "reasoner-small", *local, *data, "--out", tmp_path / "reasoner")
    members = f"solver.runs=[{routed},{tmp_path}/reasoner]"
    cli("run", "ensemble", members, *data, cache, "--out", tmp_path / "both")

    weights = Run(tmp_path / "both").load_weights("ensemble")["weights"].tolist()
    first, second, both = (
        read_answers(tmp_path / name / "predictions.jsonl")[0] for name in ("routed", "reasoner", "both")
    )
    assert both.probabilities == pytest.approx(combine({0: first, 1: second}, weights).probabilities, abs=1e-3)

    expected = {p.id: p for p in pipeline.answer(tmp_path / "both", read_puzzles(challenge))}
    cli("export", tmp_path / "both", "--out", tmp_path / "export")
    shutil.rmtree(routed)
    cli("run", "reasoner-small", *local, *data, "--out", routed)
    assert (
        "not the run that it was fitted on" in cli("export", tmp_path / "both", "--out", tmp_path / "x", code=2).stderr
    )
    submission = tmp_path / "submission.json"
    refused = cli("submit", tmp_path / "both", "--data", challenge, "--out", submission, "--budget=1", code=2)
    assert "not the run that it was fitted on" in refused.stderr and not submission.exists()
    reports = []
    passes.improve(str(tmp_path / "export"), str(challenge), [cache], time.time() + 100, reports.append)
    latest = {
        answer["id"]: answer
        for answer in (json.loads(report["prediction"]) for report in reports if "prediction" in report)
    }
    assert all(latest[name]["probabilities"] == pytest.approx(expected[name].probabilities, abs=1e-3) for name in "012")


@pytest.mark.integration
def test_an_ensemble_is_not_fitted_on_what_a_member_learned(cli, tiny, trained, practice, tmp_path):
    cli(
        "run",
        "paper",
        *tiny,
        "data.scheme=all",
        "captions.enabled=false",
        "sam.enabled=false",
        "--out",
        tmp_path / "all",
    )
    settings = [
        f"solver.runs=[{trained},{tmp_path}/all]",
        f"data.path={practice}",
        "data.scheme=instance",
        f"cache.dir={tmp_path}/cache",
    ]
    assert (
        "trained on 2 of the validation"
        in cli("train", "ensemble", *settings, "--out", tmp_path / "both", code=2).stderr
    )
