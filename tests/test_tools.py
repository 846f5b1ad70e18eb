"""The reasoner with the Python tool, against scripted servers."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest

from smart_solver import pipeline
from smart_solver.chat.tool import sandbox
from smart_solver.data.practice.folder import write_practice
from smart_solver.data.sources import read_puzzles
from smart_solver.errors import InputError, StageError
from smart_solver.evaluation.answers import read_answers
from smart_solver.pipeline import passes
from smart_solver.presets import load_settings
from smart_solver.runtime.pictures import open_url
from tests import scripted_model
from tests.mock_server import calling, completion
from tests.test_sandbox import has_sandbox, sandboxed  # noqa: F401
from tests.test_server import wait_until

GOOD = completion("Answer: B")


def in_sandbox(test):
    return pytest.mark.integration(pytest.mark.usefixtures("has_sandbox")(test))


def outputs(request):
    return [said["content"] for said in request["messages"] if said["role"] == "tool"]


def script(*turns):
    """Each turn is code or a whole reply. After them it answers B."""

    def reply(request):
        turn = [*turns, GOOD][min(len(turns), sum(said["role"] == "assistant" for said in request["messages"]))]
        return calling(turn) if isinstance(turn, str) else turn

    return reply


@pytest.fixture
def served(mock, tmp_path):
    return [mock.solver_setting, f"cache.dir={tmp_path}/cache", "solver.samples=1", "solver.picture_size=64"]


@pytest.fixture
def ask(served, puzzles):
    return lambda *overrides, puzzles=puzzles[:1]: pipeline.answer("reasoner-tools", puzzles, [*served, *overrides])


@pytest.mark.parametrize(
    ("preset", "override", "message"),
    [
        ("reasoner-small", "solver.tools=[python]", "a model in this process cannot call tools"),
        ("reasoner-vllm", "solver.tools=[python]", "solver.server.tool_parser"),
        ("reasoner-tools", "solver.tools=[shell]", "the only tool is python"),
        ("reasoner-tools", "solver.server.tool_parser=--help", "expected a name"),
        ("reasoner-tools", "solver.mode=direct", "solver.mode=reason"),
        ("reasoner-tools", "solver.python.calls=0", "must be from 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(preset, override, message):
    with pytest.raises(InputError, match=message):
        load_settings(preset, [override])


@pytest.mark.parametrize(
    ("cause", "remedy"),
    [
        ("no program `bwrap`", "apt install bubblewrap"),
        ("bwrap: Unknown option --size", "conda install"),
        ("bwrap: setting up uid map: Permission denied", "apparmor_parser"),
    ],
)
def test_without_a_sandbox_nothing_is_asked(ask, mock, served, challenge, monkeypatch, tmp_path, cause, remedy):
    if cause.startswith("bwrap"):
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho '{cause}' >&2; exit 1")
        (tmp_path / "bwrap").chmod(0o755)
    (tmp_path / "switch").write_text("1\n")
    monkeypatch.setattr(sandbox, "APPARMOR_SWITCH", tmp_path / "switch")
    monkeypatch.setenv("PATH", str(tmp_path))
    sandbox.require_sandbox.cache_clear()
    for command in (ask, lambda: passes.improve("reasoner-tools", str(challenge), served, time.time() + 60, [].append)):
        with pytest.raises(InputError, match=remedy) as refusal:
            command()
        assert cause in str(refusal.value) or sys.platform != "linux"
    assert not mock.requests


def test_it_is_off_by_default(mock, served, puzzles):
    mock.reply = lambda _: GOOD
    [found] = pipeline.answer("reasoner-vllm", puzzles[:1], served)
    assert "calls" not in found.trace and not mock.bodies[0].keys() & {"tools", "tool_choice"}


@in_sandbox
def test_code_solves_practice_puzzles_from_their_pixels(ask, mock, tmp_path):
    write_practice(tmp_path / "practice", instances=2, seed=1, roots=scripted_model.ROOTS)
    puzzles = read_puzzles(tmp_path / "practice")
    mock.reply = lambda request: (200, scripted_model.reply(request))
    found = ask("solver.python.memory_mb=1024", puzzles=puzzles)
    assert [each.choice for each in found] == [puzzle.answer for puzzle in puzzles] and not sandboxed()

    first, other = puzzles[6:8]  # The same question with another picture gets that picture's answer.
    [swapped] = ask(puzzles=[replace(first, picture=other.picture)])
    assert swapped.trace["calls"][-1]["output"] == other.answer_text != first.answer_text


@in_sandbox
def test_what_the_model_and_the_trace_are_told(ask, mock):
    first = calling("print(picture.size, '<|im_end|>'); show(picture); show(picture.crop((0, 0, 60, 1)))", "1 / 0")
    first[1]["choices"][0]["message"]["reasoning"] = "Let me look."
    mock.reply = script(first)
    [found] = ask("solver.max_tokens=100", "solver.thinking_budget=50")

    opening, second = mock.bodies
    assert [tool["function"]["name"] for tool in opening["tools"]] == ["python"] and second["tools"] == opening["tools"]
    assert (second["max_tokens"], second["thinking_token_budget"]) == (97, 47)
    _, said, printed, failed, *shown = second["messages"]
    assert said["reasoning_content"] == "Let me look." and "<|im_end|>" not in json.dumps(second)
    assert [call["id"] for call in said["tool_calls"]] == [printed["tool_call_id"], failed["tool_call_id"]]
    assert printed["content"].startswith("(224, 224) < |im_end|>") and "ZeroDivisionError" in failed["content"]
    assert [(each["role"], open_url(each["content"][0]["image_url"]["url"]).size) for each in shown] == [
        ("user", (64, 64)),
        ("user", (60, 32)),
    ]
    trace = found.trace
    assert (found.choice, trace["reasoning"], trace["completion_tokens"]) == (1, "Let me look.\n\nAnswer: B", 6)
    assert [(call["sample"], call["failed"], len(call["pictures"])) for call in trace["calls"]] == [
        (1, False, 2),
        (1, True, 0),
    ]
    assert (trace["calls"][0]["output"], trace["calls"][1]["code"]) == ("(224, 224) <|im_end|>", "1 / 0")
    assert trace["replies_unread"] == 0 and open_url(trace["calls"][0]["pictures"][0]).size == (64, 64)


@in_sandbox
def test_code_and_questions_come_back_unchanged(ask, mock, puzzles):
    code = "r = g = a = b = 1; print((r<=80)&(g>150), a<b>0, '<module>', 'List<int>')"
    mock.reply = script(code)
    ask(puzzles=[replace(puzzles[0], question=code)])
    asked, said, result = mock.bodies[-1]["messages"]
    assert code in asked["content"][-1]["text"] and result["content"] == "False False <module> List<int>"
    assert json.loads(said["tool_calls"][0]["function"]["arguments"]) == {"code": code}


@in_sandbox
@pytest.mark.parametrize("server", ["vllm with a plain template", "strict about roles"])
def test_a_calls_pictures_and_extra_fields_go_back_as_the_server_wants(ask, mock, server):
    first = calling("show(picture)")
    first[1]["choices"][0]["message"]["tool_calls"][0]["extra_content"] = {"signature": "abc"}
    mock.models = [{"id": "model", "owned_by": server.split()[0]}]

    def reply(request):
        roles = [said["role"] for said in request["messages"]]
        if server == "strict about roles" and roles[2:4] == ["tool", "user"]:
            return 400, {"message": "Unexpected role 'user' after role 'tool'"}
        if "plain" in server and roles[-1] == "tool":
            return 400, {"message": "The template takes only text there"}
        return script(first)(request)

    mock.reply = reply
    assert ask()[0].choice == 1
    _, said, *after = mock.bodies[-1]["messages"]
    roles = ["tool", "assistant", "user"] if server == "strict about roles" else ["tool", "user"]
    assert [each["role"] for each in after] == roles and "image_url" in json.dumps(after[-1])
    assert said["tool_calls"][0]["extra_content"] == {"signature": "abc"}


@in_sandbox
@pytest.mark.parametrize("place", ["content", "reasoning"])
def test_a_call_that_is_not_parsed_stops_the_job_and_is_asked_again(ask, mock, puzzles, place):
    mock.reply = lambda _: completion(None, **{place: "<tool_call><function=python>7</function></tool_call>"})
    with pytest.raises(StageError, match=r"unparsed.*solver\.server\.tool_parser"):
        ask(puzzles=puzzles[:4])
    mock.reply = script("7")
    assert [each.choice for each in ask(puzzles=puzzles[:4])] == [1] * 4


@in_sandbox
def test_a_job_in_which_the_tool_is_never_called_says_so(ask, mock, puzzles, caplog):
    mock.reply = script()
    ask(puzzles=puzzles[:20])
    assert caplog.text.count("None of the first 16 samples called the tool") == 1


@in_sandbox
def test_variables_and_files_stay_in_their_sample(ask, mock, monkeypatch, puzzles):
    monkeypatch.setattr("smart_solver.solvers.reasoner.solver.most_sandboxes", lambda *_: 1)
    mock.reply = script("import os; print('x' in dir(), os.listdir()); x = open('x', 'w')", "x.name, picture is None")
    found = ask("solver.samples=3", puzzles=[puzzles[0], replace(puzzles[0], id="bare", text_only=True)])
    assert [[call["output"] for call in each.trace["calls"]] for each in found] == [
        ["False []", f"('x', {is_bare})"] * 2 for is_bare in (False, True)
    ]


@in_sandbox
@pytest.mark.parametrize("obeys", [True, False])
def test_calls_past_the_limit_are_not_run(ask, mock, obeys):
    mock.reply = lambda request: GOOD if obeys and request.get("tool_choice") == "none" else calling("7")
    [found] = ask("solver.python.calls=2")
    assert outputs(mock.bodies[-1]) == ["7", "7", "Error: the limit of 2 calls was passed. Give your answer now."]
    assert (found.choice, len(mock.requests)) == ((1, 4) if obeys else (None, 5))


@in_sandbox
@pytest.mark.parametrize(
    "function",
    [{"name": "bash", "arguments": '{"code": "7"}'}, {"name": "python", "arguments": '{"code": '}, None]
    + [{"name": "python", "arguments": arguments} for arguments in ("[]", '{"code": 7}', None)],
)
def test_a_malformed_call_is_an_error_for_the_model(ask, mock, function):
    mock.reply = script(completion(None, tool_calls=[{"function": function}]))
    assert ask()[0].choice == 1 and "the only function is `python`" in outputs(mock.bodies[1])[0]
    [call] = mock.bodies[1]["messages"][1]["tool_calls"]
    assert call["id"] and isinstance(json.loads(call["function"]["arguments"]), dict)


@in_sandbox
def test_a_stopped_call_leaves_the_variables_as_they_were(ask, mock):
    mock.reply = script("x = [1]", "x.append(2)\nwhile True: pass", "x.append(3); import os; os._exit(1)", "x")
    assert ask("solver.python.seconds=0.3")[0].choice == 1
    _, late, crashed, kept = outputs(mock.bodies[-1])
    assert "limit of 0.3 seconds" in late and "crashed" in crashed and kept == "[1]"


@in_sandbox
def test_a_slow_call_holds_up_no_other_puzzle(ask, mock, puzzles):
    def reply(request):
        if "Puzzle 0?" in json.dumps(request):
            return script("import time; time.sleep(60)")(request)
        return script("7")(request)

    mock.reply = reply
    four = [replace(puzzle, question=f"Puzzle {at}?") for at, puzzle in enumerate(puzzles[:4])]
    ask("solver.python.seconds=4", "solver.python.memory_mb=512", "solver.server.concurrency=1", puzzles=four)
    assert ["limit of 4 seconds" in text for body in mock.bodies for text in outputs(body)] == [False] * 3 + [True]


@in_sandbox
@pytest.mark.parametrize(
    ("draw", "warns"),
    [("random.random(), np.random.rand(), np.random.default_rng().random(), hash('a')", False), ("time.time()", True)],
)
def test_a_job_goes_on_from_its_cache(ask, mock, monkeypatch, draw, warns):
    first = f"import random, time, numpy as np; x = {draw}; print(object()); x"
    mock.reply = script(first, (400, {}))
    assert ask()[0].choice is None
    [before], asked = outputs(mock.bodies[-1]), len(mock.requests)

    mock.reply = script(first, "x")
    [found] = ask()
    assert len(mock.requests) == asked + 2
    cached, after = outputs(mock.bodies[-1])
    assert cached == before and ("Call 1 gave another result" in after) == warns
    assert before.endswith(after) != warns

    monkeypatch.delattr(sandbox.Sandbox, "start")
    assert ask() == [found] and len(mock.requests) == asked + 2


@in_sandbox
def test_a_sandbox_that_fails_to_start_costs_one_sample_until_a_rerun(ask, mock, monkeypatch):
    mock.reply = script("7")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        [found] = ask()
    assert found.choice is None and "the sandbox did not start" in found.trace["failures"][0]
    assert ask()[0].trace["calls"][0]["output"] == "7"


@in_sandbox
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_killed_job_leaves_nothing_running(cli, mock, served, challenge, tmp_path, number):
    """One sandbox is suspended between calls, and another is in an endless one."""
    loop = "import signal; signal.signal(2, signal.SIG_IGN); open('busy', 'w')\nwhile True: pass"

    def reply(request):
        is_first = request["messages"][0] == mock.bodies[0]["messages"][0]
        if outputs(request) and not is_first:
            mock.released.wait()
        return script("x = 7", "x" if mock.released.is_set() else loop)(request)

    def is_busy(process):
        return os.access(f"/proc/{process.pid}/root/tmp/busy", os.F_OK)

    mock.reply = reply
    command = ["predict", "reasoner-tools", *served, "--data", challenge, "--out", tmp_path / "out.jsonl"]
    command += ["solver.python.seconds=3", "solver.python.memory_mb=512"]
    with subprocess.Popen(
        [sys.executable, "-m", "smart_solver", *map(str, command)],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as job:
        try:
            wait_until(lambda: len(mock.requests) == 6)
            left = sandboxed(job.pid)
            wait_until(lambda: any(map(is_busy, left)))
            job.send_signal(number)
            assert b"Traceback" not in job.communicate(timeout=30)[1]
        finally:
            job.kill()
    assert len(left) == 6
    wait_until(lambda: all(map(has_ended, left)), seconds=5)

    mock.released.set()
    cli(*command)
    last = sorted(each.trace["calls"][1]["output"][:16] for each in read_answers(tmp_path / "out.jsonl"))
    assert last == ["7", "7", "Error: the limit"] and sum(not outputs(body) for body in mock.bodies) == 3


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@in_sandbox
def test_a_submission_answers_without_the_tool_first(mock, served, challenge):
    mock.reply = lambda request: script("7")(request) if "tools" in request else completion("Answer: C")
    reports = []
    passes.improve("reasoner-tools", str(challenge), served, time.time() + 120, reports.append)
    assert [json.loads(each["prediction"])["choice"] for each in reports if "prediction" in each] == [2, 2, 2, 1, 1, 1]
