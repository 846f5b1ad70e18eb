"""A chat model behind an OpenAI-compatible server, such as vLLM or SGLang."""

import base64
import io
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from smart_solver.chat.conversation import LazyPicture, Reply, Turn, as_text, message
from smart_solver.config import KEY_VARIABLE, ServerSettings
from smart_solver.errors import InputError, StageError
from smart_solver.prefetch import ahead

try:
    import openai
except ImportError as error:
    raise InputError("captions.server.url needs the package `openai`: pip install openai") from error

NO_KEY = "none"
"""The client insists on a key, and servers that want none ignore it."""


class ServerChat:
    def __init__(self, model: str, server: ServerSettings) -> None:
        self._model, self._server = model, server
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds characters that no key has")
        # The client would pass the account and headers in OPENAI_* on to this server, whoever runs it.
        hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
        try:
            self._client = openai.OpenAI(
                base_url=server.url, api_key=self._key or NO_KEY, timeout=server.timeout, max_retries=server.retries
            )
        finally:
            os.environ.update(hidden)

    def converse(self, pictures: Sequence[LazyPicture], turns: Sequence[Turn]) -> Iterator[list[Reply]]:
        # Queued deeper than the threads, so that one slow reply does not leave the others idle.
        threads = self._server.concurrency
        return ahead(partial(self._converse_about, turns), pictures, threads, depth=4 * threads)

    def _converse_about(self, turns: Sequence[Turn], picture: LazyPicture) -> list[Reply]:
        png = io.BytesIO()
        picture().save(png, "PNG")
        address = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        messages: list[Any] = []
        replies: list[Reply] = []
        for turn in turns:
            attachments = [] if replies else [{"type": "image_url", "image_url": {"url": address}}]
            messages.append(message("user", as_text(turn.prompt), *attachments))
            replies.append(self._ask(messages, turn.max_tokens))
            messages.append(message("assistant", as_text(replies[-1].text)))
        return replies

    def _ask(self, messages: list[Any], max_tokens: int) -> Reply:
        try:
            completion = self._client.chat.completions.create(
                model=self._model, messages=messages, max_tokens=max_tokens, temperature=0
            )
            choice = completion.choices[0]
            return Reply((choice.message.content or "").strip(), cut=choice.finish_reason == "length")
        except openai.AuthenticationError:
            cause = f"the server refused the key; set {KEY_VARIABLE}"
        except openai.APITimeoutError:
            cause = f"no reply within captions.server.timeout={self._server.timeout:g} seconds"
        except openai.APIStatusError as error:
            cause = f"status {error.status_code}: {error.body}"
        except openai.OpenAIError as error:
            cause = str(error)
        except (AttributeError, IndexError, TypeError, ValueError):
            cause = "the reply is not a chat completion; the address usually ends in /v1"
        # Raised out here so that no traceback carries the server's own words, which may repeat the key.
        cause = cause.replace(self._key, "[key]") if self._key else cause
        raise StageError(f"{self._server.url}: {cause[:500]}\nFinished captions are kept; run again to go on.")
