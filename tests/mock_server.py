"""An OpenAI-compatible server on loopback, whose replies a test sets."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from smart_solver.config import KEY_VARIABLE

KEY = "sk-a-secret-of-the-test"


def completion(text, reason="stop", **more):
    choice = {"index": 0, "message": {"role": "assistant", "content": text} | more, "finish_reason": reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}}


def calling(*programs):
    """A reply that calls the Python tool with each."""
    functions = ({"name": "python", "arguments": json.dumps({"code": code})} for code in programs)
    calls = [{"id": f"id-{at}", "type": "function", "function": function} for at, function in enumerate(functions)]
    return completion(None, "tool_calls", tool_calls=calls)


def last_text(request):
    return request["messages"][-1]["content"][-1]["text"]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.mock.requests.append((self.headers, request))
        self._send(*self.server.mock.reply(request))

    def do_GET(self):
        self._send(200, {"data": self.server.mock.models})

    def _send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if isinstance(body, str) else "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def log_message(self, *_):
        pass


class Listener(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """A client that timed out has hung up."""


class Mock:
    """`reply` maps a request to a status and a body. `released` is set at the end, for replies that are held back."""

    def __init__(self, port=0):
        self.requests, self.models, self.reply = [], [], lambda _: completion("A shape.")
        self.port, self.released = port, threading.Event()
        self.start()
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.setting, self.solver_setting = f"captions.server.url={self.url}", f"solver.server.url={self.url}"

    @property
    def bodies(self):
        return [body for _, body in self.requests]

    def start(self):
        self._listener = Listener(("127.0.0.1", self.port), Handler)
        self._listener.mock, self.port = self, self._listener.server_port
        threading.Thread(target=self._listener.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def stop(self):
        self._listener.shutdown()
        self._listener.server_close()


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    monkeypatch.setattr("smart_solver.chat.server.FIRST_PAUSE", 0.01)
    monkeypatch.setattr("smart_solver.runtime.memory.gc", SimpleNamespace(collect=lambda: 0))  # No model to free.
    server = Mock()
    yield server
    server.released.set()
    server.stop()
