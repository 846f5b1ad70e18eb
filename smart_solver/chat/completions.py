"""The chat completions format of OpenAI-compatible servers: writing a request, and reading what comes back."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import msgspec

from smart_solver.chat.conversation import Call, LazyPicture, Message, Reply, Request, as_text, message
from smart_solver.evaluation.choices import deciding_token, label_in

MOST_LOGPROBS = 20
"""OpenAI's limit, and vLLM's by default."""
PASSING_STATUSES = (408, 409, 429)
TOO_LONG = re.compile("context|too large|too long|greater than", re.IGNORECASE)
NOT_IN_NAMES = re.compile(r"[^\w.:-]", re.ASCII)
TOOL_PICTURES = "pictures in a tool's message"
USER_AFTER_TOOL = "a user's message straight after a tool's"
"""Forms of a conversation that a server may refuse, as it may a field."""
NOT_A_COMPLETION = "the reply is not a chat completion; the address usually ends in /v1"


class RequestError(Exception):
    """One request that failed. `wait` is the pause that the server asked for."""

    def __init__(self, cause: str, status: int | None = None, wait: float | None = None) -> None:
        super().__init__(cause)
        self.status = status
        self.wait = wait

    @property
    def is_passing(self) -> bool:
        return self.status is None or self.status in PASSING_STATUSES or self.status >= 500


class _Alternative(msgspec.Struct):
    token: str = ""
    logprob: float | None = None


class _Token(_Alternative):
    top_logprobs: list[_Alternative] | None = None


class _Logprobs(msgspec.Struct):
    content: list[_Token] | None = None


class _Message(msgspec.Struct):
    content: str | list[dict[str, Any] | str] | None = None
    reasoning: Any = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class _Choice(msgspec.Struct):
    message: _Message | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    error: Any = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


def request_body(
    model: str, request: Request, pictures: Mapping[LazyPicture, str], refused: set[str], engine: str | None
) -> dict[str, Any]:
    """Without the fields that are unset, or that the server has `refused`. `pictures` holds each one's data URL."""
    options = request.options
    body: dict[str, Any] = {
        "model": model,
        "messages": _messages(request, pictures, refused),
        "tools": options.functions,
        "tool_choice": options.tool_choice,
        "temperature": request.temperature,
        "presence_penalty": options.presence_penalty,
        "frequency_penalty": options.frequency_penalty,
        "thinking_token_budget": options.thinking_budget,
    }
    if not options.extra.get("max_completion_tokens"):
        body["max_completion_tokens" if "max_tokens" in refused else "max_tokens"] = request.max_tokens
    if request.temperature != 0:
        body.update(top_p=request.top_p, seed=request.seed)
    if request.labels and options.logprobs and "logprobs" not in refused:
        body.update(logprobs=True, top_logprobs=min(MOST_LOGPROBS, len(request.labels) + 3))
    sampling: dict[str, Any] = {"top_k": options.top_k, "repetition_penalty": options.repetition_penalty}
    if engine == "transformers":  # It refuses these two as fields, and samples only where a generation config says so.
        sampling["do_sample"] = bool(request.temperature)
    sampling = {name: value for name, value in sampling.items() if value}
    if sampling and engine == "transformers":
        sampling = {"generation_config": json.dumps(sampling)}
    body |= {**sampling, **options.extra}
    if options.extra.get("chat_template_kwargs", {}) is not None:  # A null there keeps the field from being sent.
        body["chat_template_kwargs"] = options.template_arguments or None
    return {name: value for name, value in body.items() if value is not None and name not in refused}


def refused_field(error: RequestError, body: Mapping[str, Any], request: Request) -> str | None:
    """A field that the error names, and that a request can do without, or can call by another name."""
    if error.status not in (400, 422) or TOO_LONG.search(str(error)):
        return None
    messages = body["messages"]
    if any(said["role"] == "tool" and isinstance(said["content"], list) for said in messages):
        return TOOL_PICTURES
    if re.search(r"\b(?:role|order)", str(error)) and ("tool", "user") in pairwise(said["role"] for said in messages):
        return USER_AFTER_TOOL
    spare = ["max_tokens", "seed", "logprobs", "tool_choice"]
    if body.get("chat_template_kwargs") == {"enable_thinking": False}:
        spare.append("chat_template_kwargs")
    return next(
        (name for name in spare if name in body and name not in request.options.extra and name in str(error)), None
    )


def read_reply(content: bytes, request: Request) -> Reply:
    """From the body of a response with status 200, which may still hold a failure."""
    try:
        # The standard parser takes what Python servers write and msgspec's refuses: -Infinity, and half an emoji.
        completion = msgspec.convert(json.loads(content), _Completion, strict=False)
    except (ValueError, RecursionError, msgspec.ValidationError):
        raise RequestError(NOT_A_COMPLETION) from None
    choice = completion.choices[0] if completion.choices else None
    if error := completion.error or (choice and choice.error):
        code = str(error.get("code")) if isinstance(error, dict) else ""
        status = int(code) if re.fullmatch(r"4\d\d", code) else None
        raise RequestError(f"the server reports an error: {error_text(error)}", status)
    if choice is None:
        raise RequestError(NOT_A_COMPLETION)
    said = choice.message or _Message()
    if choice.finish_reason == "content_filter" or said.refusal:
        raise RequestError(f"refused: {said.refusal or 'finish_reason is content_filter'}", 400)
    if choice.finish_reason in ("error", "abort"):
        raise RequestError(f"finish_reason is {choice.finish_reason}")
    # vLLM's name for a thinking model's thoughts, and then its older one, which SGLang keeps.
    thoughts = (said.reasoning if isinstance(said.reasoning, str) else "") or said.reasoning_content or ""
    text = _text_of(said)
    cut = choice.finish_reason == "length"
    calls = () if cut else tuple(map(_call_of, said.tool_calls or ()))  # Half of a program is not run.
    if request.options.tool_choice == "none" and not (text or cut or calls):
        calls = (Call("", "_", ""),)  # vLLM drops a call that was not allowed, which leaves nothing.
    if not (text or thoughts.strip() or cut or calls):
        raise RequestError("the reply is empty")
    usage = completion.usage or _Usage()
    prompt = usage.prompt_tokens or 0
    total = usage.total_tokens or 0
    if usage.prompt_tokens is None and usage.completion_tokens:
        prompt = max(0, total - usage.completion_tokens)
    return Reply(
        text,
        cut,
        thoughts=thoughts.strip(),
        probabilities=_probabilities(choice.logprobs, request.labels, text) if text and not cut else (),
        prompt_tokens=prompt,
        completion_tokens=max(usage.completion_tokens or 0, total - prompt),  # Some count thoughts only in the total.
        calls=calls,
    )


def error_text(error: Any) -> str:
    """The message in an error's body, which each server nests in its own way."""
    while isinstance(error, dict):
        inner = error.get("error") or error.get("message") or error.get("detail")
        if not inner:
            break
        about = error.get("param")
        error = f"{inner} ({about})" if about and isinstance(inner, str) and str(about) not in inner else inner
    return " ".join(str(error).split())


def _messages(request: Request, pictures: Mapping[LazyPicture, str], refused: set[str]) -> list[dict[str, Any]]:
    """A call's pictures go into the tool's message where that is allowed: a user's would end the model's thoughts."""
    found: list[dict[str, Any]] = []
    for said in request.messages:
        written = _written(said, pictures)
        if said.role == "user" and found and found[-1]["role"] == "tool":
            if said.picture and TOOL_PICTURES not in refused:
                tool = found[-1]
                if isinstance(tool["content"], str):
                    tool.update(message("tool", tool["content"]))
                tool["content"] += written["content"]
                continue
            if USER_AFTER_TOOL in refused:
                found.append(message("assistant", "Show me."))
        found.append(written)
    return found


def _written(said: Message, pictures: Mapping[LazyPicture, str]) -> dict[str, Any]:
    text = as_text(said.text)
    if said.role == "tool":
        return {"role": "tool", "tool_call_id": said.call_id, "content": text}
    if said.picture:
        return message(said.role, text, {"type": "image_url", "image_url": {"url": pictures[said.picture]}})
    if not said.calls:
        return message(said.role, text)
    calls = [
        json.loads(call.extra or "{}")
        | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": as_text(call.arguments)}}
        for call in said.calls
    ]
    # vLLM takes this name as well as its newer one.
    thoughts = {"reasoning_content": as_text(said.thoughts)} if said.thoughts else {}
    return {"role": said.role, "content": text, "tool_calls": calls} | thoughts


def _call_of(call: dict[str, Any]) -> Call:
    """Its id and name go back into the prompt, so they keep only the characters that such names have."""
    function = call["function"] if isinstance(call.get("function"), dict) else {}
    arguments = function.get("arguments")
    call_id = NOT_IN_NAMES.sub("_", str(call.get("id") or ""))
    name = NOT_IN_NAMES.sub("_", str(function.get("name") or "_"))
    extra = {key: value for key, value in call.items() if value and key not in ("id", "type", "function", "index")}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return Call(call_id, name, text, json.dumps(extra) if extra else "")


def _text_of(said: _Message) -> str:
    if not isinstance(said.content, list):
        return (said.content or "").strip()
    parts = ({"text": part} if isinstance(part, str) else part for part in said.content)
    texts = (part.get("text") or "" for part in parts if str(part.get("type") or "text").endswith("text"))
    return "".join(map(str, texts)).strip()


def _probabilities(logprobs: _Logprobs | None, labels: Sequence[str], text: str) -> list[float]:
    """Of each label, at the token where the reply chose one."""
    if not (labels and logprobs and logprobs.content):
        return []
    tokens = [each.token for each in logprobs.content]
    if tokens[-1].strip() not in text:  # vLLM lists the stop token too.
        tokens.pop()
    at = deciding_token(tokens, labels) if tokens else None
    if at is None:
        return []
    chosen = logprobs.content[at]
    found = {each.token: each.logprob for each in [chosen, *(chosen.top_logprobs or [])]}
    weights = dict.fromkeys(labels, 0.0)
    for token, logprob in found.items():
        if label_in(token) in weights and logprob is not None:
            weights[label_in(token)] += math.exp(min(logprob, 0))
    total = sum(weights.values())
    return [weight / total for weight in weights.values()] if total > 0 else []
