"""Serves the tests' scripted model on loopback: python -m benchmarks.scripted_model [PORT]."""

import sys

from aiohttp import web

from tests.scripted_model import reply


async def _answer(request: web.Request) -> web.Response:
    return web.json_response(reply(await request.json()))


if __name__ == "__main__":
    app = web.Application(client_max_size=2**26)
    app.router.add_post("/v1/chat/completions", _answer)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8000)
