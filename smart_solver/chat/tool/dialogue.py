"""One sample's turns: the model calls the tool and reads the results, until it answers."""

import json
import logging
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from smart_solver.chat.conversation import Ask, Call, CallResult, Message, Reply, Request
from smart_solver.chat.tool.sandbox import SandboxError
from smart_solver.chat.tool.session import Sandboxes, Session
from smart_solver.chat.tool.settings import NAME
from smart_solver.runtime.cache import digest
from smart_solver.runtime.pictures import open_url

log = logging.getLogger(__name__)

FEWEST_TOKENS = 16
QUIET_SAMPLES = 16
"""If this many end before any has called the tool, the job says so."""
WRITTEN_CALL = re.compile(rf'<\|?tool.calls?\b|<function=|\[TOOL_CALLS\]|"name":\s*"{NAME}"', re.IGNORECASE)
UNPARSED = "the server left a call of the tool unparsed in its reply; see solver.server.tool_parser"


CallTrace = dict[str, Any]


async def converse(
    ask: Ask, request: Request, sandboxes: Sandboxes, picture: Path | None
) -> tuple[Request, list[Reply], list[CallTrace]]:
    """The last request, every reply, and every call. The last reply is the one to read.

    The request's token limits are for all the turns together, so that they fit the context that one would.
    """
    request = replace(request, options=replace(request.options, functions=(sandboxes.limits.function(),)))
    session = Session(sandboxes, picture, request.seed)
    cache = sandboxes.cache
    replies: list[Reply] = []
    calls: list[CallTrace] = []
    try:
        while True:
            asked = _within_budget(request, replies)
            reply = await ask(asked)
            replies.append(reply)
            if not reply.calls or request.options.tool_choice == "none":
                break
            key = cache.key(_within_budget(request, replies))
            request = replace(request, messages=request.messages + await _run_calls(reply, key, session, calls))
            if len(calls) > sandboxes.limits.calls:
                request = without_calls(request)
        if (
            request.options.tool_choice != "none"
            and not reply.cut
            and WRITTEN_CALL.search(reply.text or reply.thoughts)
        ):
            cache.forget(cache.key(asked))  # A mended server must be asked again.
            replies[-1] = replace(reply, failure=UNPARSED, text="")
    except SandboxError as error:
        replies.append(Reply("", cut=False, failure=f"the sandbox did not start: {error}"))
    finally:
        await session.close()
    sandboxes.used.update(samples=1, calls=len(calls))
    if sandboxes.used["samples"] == QUIET_SAMPLES and not sandboxes.used["calls"]:
        log.warning("None of the first %d samples called the tool. Check solver.server.tool_parser.", QUIET_SAMPLES)
    return request, replies, calls


def without_calls(request: Request) -> Request:
    """The tool stays described, since earlier turns speak of it, but may not be called."""
    options = request.options
    return replace(request, options=replace(options, tool_choice="none")) if options.functions else request


def _within_budget(request: Request, replies: list[Reply]) -> Request:
    spent = sum(reply.completion_tokens for reply in replies)
    if not spent:
        return request
    budget = request.options.thinking_budget
    options = replace(request.options, thinking_budget=budget and max(1, budget - spent))
    return replace(request, max_tokens=max(FEWEST_TOKENS, request.max_tokens - spent), options=options)


async def _run_calls(reply: Reply, key: bytes, session: Session, traces: list[CallTrace]) -> tuple[Message, ...]:
    """The reply and its calls' results as messages. Each result is cached under `key`, and added to `traces`."""
    most = session.sandboxes.limits.calls
    calls, results, shown = [], [], []
    for number, call in enumerate(reply.calls, len(traces) + 1):
        code = _code_of(call)
        if number > most:
            result = _refusal(f"the limit of {most} calls was passed. Give your answer now")
        elif call.name != NAME or code is None:
            result = _refusal(f'the only function is `{NAME}`, and its arguments are {{"code": "..."}}')
        else:
            result = await session.call(number, code, digest(key + json.dumps([number, code]).encode()))
        # Servers refuse a history whose arguments are not JSON, and some give no id.
        call_id = call.id or f"call{number:05}"
        calls.append(replace(call, id=call_id, arguments=json.dumps({"code": code} if code else {})))
        results.append(Message("tool", _told(result), call_id=call_id))
        # OpenAI's format has no pictures in a tool's message, and all of those must come directly after the calls.
        shown += [
            Message("user", f"Picture {at} of call {number}.", partial(open_url, url), digest(url.encode()).hex())
            for at, url in enumerate(result.pictures, 1)
        ]
        traces.append(
            {
                "code": f"{call.name}({call.arguments})" if code is None else code,
                "output": f"{result.warning}\n{result.output}" if result.warning else result.output,
                "failed": result.has_failed,
                "pictures": list(result.thumbnails),
            }
        )
    return Message("assistant", reply.text, calls=tuple(calls), thoughts=reply.thoughts), *results, *shown


def _code_of(call: Call) -> str | None:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        code = json.loads(call.arguments, strict=False)["code"]
        if isinstance(code, str):
            return code
    return None


def _refusal(cause: str) -> CallResult:
    return CallResult(f"Error: {cause}.", has_failed=True)


def _told(result: CallResult) -> str:
    pictures = f"Pictures shown: {len(result.pictures)}. They follow." if result.pictures else ""
    return "\n".join(filter(None, [result.warning, result.output, pictures])) or "The code ran, and printed nothing."
