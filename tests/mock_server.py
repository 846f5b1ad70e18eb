"""An OpenAI-compatible server on loopback, whose replies a test sets."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from smart_solver.config import KEY_VARIABLE

KEY = "sk-a-secret-of-the-test"


def completion(text, reason="stop", **more):
    choice = {"index": 0, "message": {"role": "assistant", "content": text} | more, "finish_reason": reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}}


@pytest.fixture
def mock(monkeypatch):
    pytest.importorskip("openai")
    monkeypatch.setenv(KEY_VARIABLE, KEY)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append((self.headers, request))
            status, body = server.reply(request)
            self.send_response(status)
            self.send_header("Content-Type", "text/html" if isinstance(body, str) else "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.reply = [], lambda _: completion("A shape.")
        server.handle_error = lambda *_: None  # A client that timed out has hung up.
        server.setting = f"captions.server.url=http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()
