"""Chat models on a server: a mock shows each way in which real ones are reported to fail."""

import asyncio
import base64
import io
import json
import math
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import replace

import pytest
from PIL import Image

from smart_solver import pipeline
from smart_solver.chat import chat, server
from smart_solver.config import KEY_VARIABLE
from smart_solver.errors import StageError
from smart_solver.evaluation.answers import read_answers
from smart_solver.features import store
from smart_solver.pipeline import passes
from smart_solver.runtime.cache import Store, digest
from tests.mock_server import KEY, Mock, completion, last_text

GOOD = completion("Answer: B")


@pytest.fixture
def served(mock, tmp_path):
    return [mock.solver_setting, f"cache.dir={tmp_path}/cache"]


@pytest.fixture
def six(puzzles):
    return [replace(puzzle, question=f"Puzzle {number}?") for number, puzzle in enumerate(puzzles[:6])]


@pytest.fixture
def ask(served, six):
    return lambda *overrides, puzzles=six: pipeline.answer("reasoner-small", puzzles, [*served, *overrides])


def choices(predictions):
    return [prediction.choice for prediction in predictions]


def for_the_third(reply):
    return lambda request: reply if "Puzzle 2?" in json.dumps(request) else GOOD


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def captions_of(percepts, puzzles):
    percepts.fill()
    return percepts.read_captions(puzzles)


def test_the_second_turn_has_the_first_as_history_and_as_text(mock, perceive, puzzles):
    mock.reply = lambda request: completion("See <image>." if len(request["messages"]) == 1 else "A shape.")

    [caption] = captions_of(perceive(mock.setting, puzzles=puzzles[:1]), puzzles[:1])

    assert (caption.pairs, caption.text, caption.cut) == ("See <image>.", "A shape.", False)
    (headers, first), (_, second) = mock.requests
    assert headers["Authorization"] == f"Bearer {KEY}"
    assert first["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")
    assert second["messages"][:2] == [
        *first["messages"],
        {"role": "assistant", "content": [{"type": "text", "text": "See < image>."}]},
    ]
    assert set(second) == {"model", "messages", "max_tokens", "temperature", "chat_template_kwargs"}
    assert second["chat_template_kwargs"] == {"enable_thinking": False}


def test_what_is_meant_for_openai_is_not_sent(mock, perceive, puzzles, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE)
    for variable in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(variable, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway: {KEY}\nAuthorization: Bearer {KEY}")
    perceive(mock.setting, puzzles=puzzles[:1]).fill()
    assert [KEY in str(headers) for headers, _ in mock.requests] == [False, False]


def test_concurrency_reaches_its_bound_and_no_more(mock, perceive, puzzles):
    inside, counts = set(), []

    def slowly(_):
        inside.add(threading.get_ident())
        counts.append(len(inside))
        time.sleep(0.1)
        inside.remove(threading.get_ident())
        return completion("A shape.")

    mock.reply = slowly
    perceive(mock.setting, "captions.server.concurrency=3", puzzles=puzzles[:9]).fill()
    assert max(counts) == 3


def test_a_busy_server_is_tried_again(mock, perceive, puzzles):
    failures = [(429, {}), (503, {})]
    mock.reply = lambda _: failures.pop() if failures else completion("A shape.")
    assert captions_of(perceive(mock.setting, puzzles=puzzles[:1]), puzzles[:1])[0].text == "A shape."
    assert len(mock.requests) == 4


def test_thoughts_are_no_caption(mock, perceive, puzzles):
    mock.reply = lambda _: completion("<think>Let me", "length")
    features = perceive(mock.setting, puzzles=puzzles[:1])
    assert captions_of(features, puzzles[:1]) == [None]

    mock.reply = lambda _: completion("<think>Let me see.</think> A shape", "length")
    [caption] = captions_of(features, puzzles[:1])
    assert (caption.text, caption.cut) == ("A shape", True)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (lambda _: (401, {"error": f"wrong key {KEY}"}), KEY_VARIABLE),
        (lambda _: (400, {"error": f"no such model for {KEY}"}), "no such model"),
        (lambda _: (200, "<html>"), "not a chat completion"),
        (lambda _: (200, {"choices": []}), "not a chat completion"),
        (lambda _: time.sleep(1.5) or completion("Late."), "captions.server.timeout"),
    ],
)
def test_a_failure_is_named_without_the_key(mock, cli, tiny, reply, cause):
    mock.reply = reply
    limits = [
        "captions.server.timeout=0.5",
        "data.per_root=2",
        "captions.server.retries=0",
        "captions.server.concurrency=1",
    ]
    printed = cli("caption", "paper", *tiny, mock.setting, *limits, code=1).output
    assert cause in printed
    assert KEY not in printed


@pytest.mark.integration
def test_a_refused_picture_costs_its_caption_until_a_rerun(mock, cli, served, practice, perceive, puzzles, tmp_path):
    puzzle = pipeline.read_puzzles(practice, "test", "instance")[0]
    refused = server._data_url(perceive(mock.setting).shown("", puzzle, 56).picture)
    mock.reply = lambda request: (400, {"error": "Filtered."}) if refused in json.dumps(request) else GOOD
    captions = [
        "data.crop=false",
        mock.setting,
        "captions.model=served",
        "captions.picture_size=56",
        "captions.pairs_tokens=4",
    ]
    command = ["run", "reasoner-small", *served, *captions, "captions.enabled=true", "captions.caption_tokens=6"]
    command += [f"data.path={practice}", "data.scheme=instance", "--out", tmp_path / "run"]

    assert f"{puzzle.picture} has no caption: status 400: Filtered." in cli(*command).stderr
    first = read_answers(tmp_path / "run" / "predictions.jsonl")[0]
    assert (first.choice, first.trace["failures"]) == (1, ["caption: status 400: Filtered."])

    asked, features = len(mock.requests), perceive(*captions, puzzles=[puzzle])
    features.require_captions("smart-solver caption")  # As `train` does.
    assert captions_of(features, [puzzle]) == [None] and len(mock.requests) == asked

    mock.reply = lambda _: GOOD
    cli(*command)
    assert read_answers(tmp_path / "run" / "predictions.jsonl")[0].trace["caption"] == "Answer: B"


@pytest.mark.integration
def test_a_run_saves_no_key(mock, cli, tiny, tmp_path):
    cli("run", "paper", *tiny, mock.setting, "--out", tmp_path / "run")
    saved = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert any(b"A shape." in content for content in saved)
    assert not any(KEY.encode() in content for content in saved)


@pytest.mark.parametrize(
    ("reply", "cause", "requests"),
    [
        ((400, {"error": {"message": "The maximum context length is 9."}}), "status 400: The maximum context", 1),
        ((200, {"choices": [{"finish_reason": "content_filter"}]}), "content_filter", 1),
        (completion(None, refusal="I cannot help."), "refused: I cannot help.", 1),
        ((200, {"error": {"code": 429, "message": "Slow down."}}), "Slow down.", 3),
        (completion("Answer: A", "error"), "finish_reason is error", 3),
        (completion(""), "empty", 3),
        ((500, "<h1>Oops</h1>"), "status 500", 3),
        ((503, {}), "status 503", 3),
    ],
)
def test_a_failure_costs_one_puzzle_and_is_asked_again(ask, mock, reply, cause, requests):
    mock.reply = for_the_third(reply)
    predictions = ask("solver.server.retries=2")

    trace = predictions[2].trace
    assert choices(predictions) == [1, 1, None, 1, 1, 1] and len(mock.requests) == 5 + requests
    assert trace["replies_failed"] == 1 and cause in trace["failures"][0]

    mock.reply = lambda _: GOOD
    assert choices(ask()) == [1] * 6 and len(mock.requests) == 5 + requests + 1


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (completion("What a nice picture."), "no answer could be read from 'What a nice picture.'"),
        (completion(None, reasoning_content="Answer: B"), "wholly in its thoughts"),
        (completion("Let me", "length"), "solver.max_tokens"),
        ((400, {"detail": "No pictures, please."}), "No pictures, please."),
    ],
)
def test_a_job_whose_first_replies_are_useless_stops_and_later_asks_again(ask, mock, puzzles, reply, cause):
    mock.reply = lambda _: reply
    with pytest.raises(StageError, match="stopped early: 9 of the first 16") as stop:
        ask("solver.server.concurrency=1", puzzles=puzzles)
    assert cause in str(stop.value) and len(mock.requests) < 30

    mock.reply = lambda _: GOOD
    assert choices(ask(puzzles=puzzles)) == [1] * 40


def test_a_useless_reply_that_arrives_while_the_job_stops_is_not_kept(ask, mock, puzzles, monkeypatch):
    """The last puzzle's first reply is held back until the breaker trips, and the job's end until it is read."""
    many = [replace(puzzle, question=f"Puzzle {number}?") for number, puzzle in enumerate(puzzles[:16])]
    is_read, cancel = threading.Event(), chat._Job._cancel

    def uselessly(request):
        if "Puzzle 15?" in json.dumps(request):
            if len(request["messages"]) > 1:
                is_read.set()
                time.sleep(1)  # So it is never judged.
            mock.released.wait()
        return GOOD if is_mended else completion("What a nice picture.")

    async def cancel_late(job):
        mock.released.set()
        assert await asyncio.to_thread(is_read.wait, 60)
        await cancel(job)

    mock.reply, is_mended = uselessly, False
    monkeypatch.setattr(chat._Job, "_cancel", cancel_late)
    with pytest.raises(StageError, match="stopped early"):
        ask(puzzles=many)

    is_mended = True
    assert [found.trace["reasoning"] for found in ask(puzzles=many)] == ["Answer: B"] * 16


def test_quick_refusals_do_not_stop_a_job_whose_answers_are_slow(ask, mock, puzzles):
    marked = [replace(p, question=f"{'Puzzle 2?' if at < 12 else 'Other'} {at}") for at, p in enumerate(puzzles)]
    reply = for_the_third((400, {}))
    mock.reply = lambda request: (reply(request) == GOOD and time.sleep(0.1)) or reply(request)
    assert Counter(choices(ask(puzzles=marked))) == {None: 12, 1: 28}
    assert choices(ask(puzzles=marked[:12])) == [None] * 12  # As a rerun asks for them.


@pytest.mark.integration
def test_a_rerun_asks_only_for_what_failed(cli, mock, served, practice, tmp_path):
    command = ["run", "reasoner-small", *served, f"data.path={practice}", "data.scheme=instance"]
    command += ["--out", tmp_path / "run"]
    mock.reply = lambda request: (400, {}) if request == mock.bodies[0] else GOOD
    cli(*command)
    assert Counter(choices(read_answers(tmp_path / "run" / "predictions.jsonl"))) == {None: 1, 1: 5}

    mock.reply = lambda _: GOOD
    for _ in range(2):
        cli(*command)
    assert choices(read_answers(tmp_path / "run" / "predictions.jsonl")) == [1] * 6 and len(mock.requests) == 7


def test_a_job_that_stopped_does_not_keep_a_failure_as_an_answer(cli, mock, served, practice, tmp_path):
    command = ["predict", "reasoner-small", *served, "--data", practice, "--split=all", "--out", tmp_path / "out.jsonl"]
    mock.reply = lambda _: {1: (400, {}), 30: (401, {})}.get(len(mock.requests), GOOD)
    cli(*command, "solver.server.concurrency=1", code=1)
    cli(*command)
    assert choices(read_answers(tmp_path / "out.jsonl")) == [1] * 40 and len(mock.requests) <= 40 + 3


@pytest.mark.parametrize(
    ("content", "usage", "tokens"),
    [
        ([{"type": "thinking", "thinking": "Answer: A"}, {"type": "text", "text": "Answer: B"}], None, (0, 0)),
        ([{"type": None, "text": "Answer: B"}], None, (0, 0)),
        ("Answer: B", {"prompt_tokens": 7, "completion_tokens": None}, (7, 0)),
        ("Answer: B", {"completion_tokens": 3, "total_tokens": 10}, (7, 3)),
        (
            "Half an emoji \ud83d\nAnswer: B",
            {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 900},
            (7, 893),
        ),
    ],
)
def test_replies_as_other_servers_write_them(ask, mock, six, content, usage, tokens):
    mock.reply = lambda _: (200, completion(content)[1] | {"usage": usage})
    [found] = ask(puzzles=six[:1])
    assert (found.choice, found.trace["prompt_tokens"], found.trace["completion_tokens"]) == (1, *tokens)


def test_a_service_that_refuses_fields_is_asked_without_them(ask, mock):
    def strictly(request):
        for name in ("max_tokens", "seed", "top_logprobs"):
            if name in request:
                return 400, {"error": {"message": "Unsupported parameter.", "param": name}}
        return GOOD

    mock.reply = strictly
    assert choices(ask("solver.temperature=1", "solver.server.concurrency=1")) == [1] * 6
    assert len(mock.requests) == 3 + 6 and mock.bodies[-1]["max_completion_tokens"] == 192


def test_replies_that_version_0_1_cached_are_not_asked_for_again(ask, mock, six, tmp_path):
    """Its keys and values, written out. Its second request held the whole first reply."""
    asked = "Puzzle 0?\nA. x\nB. y\nReason step by step. Then end with one last line of the form `Answer: LETTER`."
    again = "Which option is your final choice? Reply with only one line, of the form `Answer: LETTER`."
    said = [["user", asked, ""], ["assistant", "Let me", ""], ["user", again, ""]]
    sampling = {"max_tokens": 192, "labels": ["A", "B"], "temperature": 0.5, "top_p": 0.95, "seed": 0}
    rest = {"tokens": [], "thoughts": "", "shares": [], "prompt_tokens": 7, "completion_tokens": 3}
    with Store(tmp_path / "cache", "replies", {"picture_size": 512, "crop": True, "served_model": "m"}).writer() as add:
        for messages, text, cut in ((said[:1], "Let me", True), (said, "Answer: B", False)):
            key = digest(json.dumps({"messages": messages} | sampling).encode())
            add({key: json.dumps({"text": text, "cut": cut} | rest).encode()})

    puzzle = replace(six[0], options=("x", "y"), answer=0, picture=None)
    assert choices(ask("solver.model=m", "solver.temperature=0.5", puzzles=[puzzle])) == [1] and not mock.requests


def with_odds(*tokens):
    status, body = completion("Answer: B")
    odds = [{"token": " B", "logprob": math.log(0.6)}, {"token": " C", "logprob": math.log(0.4)}]
    listed = [{"token": token, "logprob": math.log(0.6), "top_logprobs": odds * (token == " B")} for token in tokens]
    body["choices"][0]["logprobs"] = {"content": listed}
    return status, body


@pytest.mark.parametrize("stop", [[], ["<|im_end|>"], ["<end_of_utterance>"], ["[EOS]"]])
def test_a_listed_stop_token_leaves_the_letters_their_likelihoods(ask, mock, six, stop):
    mock.reply = lambda _: with_odds("Answer", ":", " B", *stop)
    assert ask(puzzles=six[:1])[0].probabilities[1:3] == pytest.approx((0.6, 0.4))


def test_a_cached_reply_that_lost_its_likelihoods_is_asked_again_once(ask, mock, six, monkeypatch):
    mock.models, mock.reply = [{"id": "model", "root": "me/model"}], lambda _: with_odds("Answer", ":", " B")
    earlier = json.dumps({"text": "Answer: B", "cut": False, "shares": []}).encode()
    with monkeypatch.context() as patch:
        patch.setattr("smart_solver.chat.replies.ReplyCache.put", lambda cache, key, _: cache._add({key: earlier}))
        ask(puzzles=six[:1])
    for _ in range(2):
        assert ask(puzzles=six[:1])[0].probabilities[1] == pytest.approx(0.6)
    assert len(mock.requests) == 2


def test_a_long_reply_has_a_longer_timeout(ask, mock, six, monkeypatch):
    monkeypatch.setattr(server, "SHORTEST_TIMEOUT", 0.1)
    mock.reply = lambda _: time.sleep(0.5) or GOOD
    [short], [long] = (ask(f"solver.max_tokens={n}", "solver.server.retries=0", puzzles=six[:1]) for n in (1, 1000))
    assert "timeout=0.2 seconds" in short.trace["failures"][0] and long.choice == 1


def test_a_proxy_is_not_used_for_this_machine(ask, mock, monkeypatch):
    proxy = Mock()
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", address := proxy.url.removesuffix("/v1"))
    mock.reply = lambda _: GOOD
    assert choices(ask()) == [1] * 6 and not proxy.requests
    assert server._proxy_for("http://server.invalid/v1") == address
    proxy.stop()


def test_other_weights_under_the_same_name_are_asked_anew(ask, mock, six, caplog):
    def answer(root, letter, *overrides):
        mock.models = [{"id": "tuned", "root": root}] if root else []
        mock.reply = lambda _: completion(f"Answer: {letter}")
        return choices(ask("solver.model=tuned", *overrides, puzzles=six[:1]))[0]

    assert [answer(None, "A"), answer("me/first", "E"), answer("me/second", "B"), answer(None, "E")] == [0, 4, 1, 1]
    assert "solver.server.weights='me/first'" in caplog.text
    assert answer("me/moved", "C", "solver.server.weights=me/first") == 4


def test_a_served_folder_is_known_by_its_files(ask, mock, six, tmp_path):
    (folder := tmp_path / "model").mkdir()
    for letter, config in (("A", "{}"), ("B", "{ }")):
        (folder / "config.json").write_text(config)
        mock.reply = lambda _, letter=letter: completion(f"Answer: {letter}")
        assert choices(ask(f"solver.model={folder}", puzzles=six[:1])) == ["AB".index(letter)]


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_server_that_restarts_is_waited_for(ask, mock, comes_back):
    def go_down(_):
        if len(mock.requests) == 2:
            mock.stop()
            if comes_back:
                threading.Timer(0.5, mock.start).start()
        return GOOD

    mock.reply = go_down
    limits = ["solver.server.concurrency=1", "solver.server.retries=1"]
    if comes_back:
        assert choices(ask(*limits)) == [1] * 6
    else:
        with pytest.raises(StageError, match=r"still down after solver\.server\.patience=0\.1"):
            ask(*limits, "solver.server.patience=0.1")


def test_a_server_that_was_never_there_is_not_waited_for(ask, mock):
    mock.stop()
    with pytest.raises(StageError, match="the connection failed"):
        ask()


def test_a_picture_is_prepared_once_and_few_at_a_time(ask, mock, puzzles, monkeypatch):
    inside, counts, prepare = set(), [], store.prepare_picture

    def counted(*arguments):
        inside.add(threading.get_ident())
        counts.append(len(inside))
        time.sleep(0.01)
        inside.remove(threading.get_ident())
        return prepare(*arguments)

    monkeypatch.setattr(store, "prepare_picture", counted)
    mock.reply = lambda _: GOOD
    ask("solver.samples=5", "solver.temperature=1", "solver.picture_size=28", puzzles=puzzles[:20])
    assert len(counts) == 20 and max(counts) <= 4 and len(mock.requests) >= 60


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (9, 1), (301, 97)])
def test_a_picture_is_sent_with_every_pixel(size):
    picture = Image.frombytes("RGB", size, random.Random(0).randbytes(3 * math.prod(size)))
    png = base64.b64decode(server._data_url(lambda: picture).removeprefix("data:image/png;base64,"))
    Image.open(io.BytesIO(png)).verify()
    assert Image.open(io.BytesIO(png)).tobytes() == picture.tobytes()


def test_a_notebooks_event_loop_is_no_obstacle(ask, mock):
    async def cell():
        return choices(ask())

    mock.reply = lambda _: GOOD
    assert asyncio.run(cell()) == [1] * 6


def test_a_log_gives_back_what_a_killed_writer_held(tmp_path):
    with Store(tmp_path, "replies", {}).writer(at_once=True) as add:
        add({b"a" * 32: b"kept", b"b" * 32: b"cut short"})
        [log] = tmp_path.rglob("*.log")
        log.write_bytes(log.read_bytes()[:-3])
        other = Store(tmp_path, "replies", {})
        assert other.read([b"a" * 32]) == [b"kept"] and b"b" * 32 not in other
    assert not log.exists() and b"b" * 32 in Store(tmp_path, "replies", {})


@pytest.mark.integration
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_job_at_once_and_loses_no_reply(cli, mock, served, practice, tmp_path, number):
    command = ["predict", "reasoner-small", *served, "--data", practice, "--split=all", "--out", tmp_path / "out.jsonl"]
    mock.reply = lambda request: (request == mock.bodies[0] and mock.released.wait() and None) or GOOD
    with subprocess.Popen(
        [sys.executable, "-m", "smart_solver", *map(str, command)],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as job:
        try:
            journal = tmp_path / ".out.jsonl.partial"
            wait_until(lambda: sum(log.read_text().count("\n") for log in journal.rglob("*.log")) == 39)
            job.send_signal(number)
            assert b"Traceback" not in job.communicate(timeout=3 * max(1, os.getloadavg()[0]))[1]
        finally:
            job.kill()

    mock.released.set()
    shutil.rmtree(journal)
    cli(*command)
    assert len(mock.requests) == 41


@pytest.mark.integration
def test_a_submission_has_the_answers_of_all_but_the_puzzle_that_is_held(mock, served, challenge):
    def hold_one(request):
        if request["messages"] == mock.bodies[0]["messages"]:
            mock.released.wait()
        return completion("Answer: C" if "step by step" in last_text(request) else "Answer: B")

    mock.reply, reports = hold_one, []
    passes.improve("reasoner-small", str(challenge), served, time.time() + 3, reports.append)
    answers = [json.loads(report["prediction"])["choice"] for report in reports if "prediction" in report]
    assert answers == [1, 1, 2, 2, 2]


@pytest.mark.slow
def test_the_slots_stay_busy_with_five_votes(ask, mock, puzzles):
    """Replies take a lognormal time, and 60% of votes agree. Timed from the first request to the last reply."""
    many = [replace(puzzles[at % 40], id=str(at), question=f"Puzzle {at}?") for at in range(6300)]
    spans = []

    def slowly(request):
        rng, start = random.Random(f"{last_text(request)}{request['seed']}"), time.monotonic()
        time.sleep(rng.lognormvariate(math.log(0.2), 0.7))
        spans.append((start, time.monotonic()))
        return completion(f"Answer: {'A' if rng.random() < 0.6 else rng.choice('BCDE')}")

    mock.reply = slowly
    ask("solver.samples=5", "solver.temperature=1", "solver.rotate=false", "solver.picture_size=64", puzzles=many)

    starts, ends = zip(*spans, strict=True)
    busy = (sum(ends) - sum(starts)) / (32 * (max(ends) - min(starts)))
    print(f"{len(spans)} requests kept {busy:.1%} of 32 slots busy.")
    assert busy >= 0.95
