"""Starting a serving engine on a loopback port, and stopping it. Settings name one of three, and never a command."""

import json
import logging
import math
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import weakref
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import psutil

from smart_solver.chat import watchdog
from smart_solver.chat.adapters import merged_in_cache, one_tile_options
from smart_solver.chat.layout import Cards, Layout, model_size, plan_layout
from smart_solver.config import ENGINE_VARIABLE, KEY_VARIABLE, USUAL_CONCURRENCY, ChatSettings, Settings
from smart_solver.errors import InputError, StageError
from smart_solver.runtime import hub
from smart_solver.runtime.files import user_path
from smart_solver.runtime.machine import has_bf16, why_no_card
from smart_solver.runtime.processes import RANK_VARIABLES

log = logging.getLogger(__name__)

HOST = "127.0.0.1"
LOG_LINES = 10
ERROR_LINE = re.compile(r"\b[\w.]*(?:Error|Exception)(?::| at )\s*\S.*|\berror: .*|\bdied unexpectedly.*")
NO_CAUSE = re.compile(r"\bWARNING\b|\bINFO\b|\braise |\bexcept |root cause")
EXIT_SECONDS = 30
PROBE = """
import importlib.util, json, pathlib, sysconfig, torch
vllm = importlib.util.find_spec("vllm")
print(json.dumps({
    "cuda": torch.version.cuda,
    "memory": [torch.cuda.get_device_properties(at).total_memory for at in range(torch.cuda.device_count())],
    "has_cpu_kernels": bool(vllm and list(pathlib.Path(vllm.origin).parent.glob("_C_AVX*"))),
    "has_headers": pathlib.Path(sysconfig.get_path("include"), "Python.h").exists(),
}))
"""
"""Runs in the engine's own Python, whose torch is not ours."""


def find_program(chat: ChatSettings) -> str:
    """In the engine's own environment if one is named; or else on the PATH, or beside this Python."""
    name = str(chat.server.engine)
    home = os.environ.get(ENGINE_VARIABLE)
    folders = [str(user_path(home) / "bin")] if home else [*os.get_exec_path(), sysconfig.get_path("scripts")]
    program = shutil.which(name, path=os.pathsep.join(folders))
    if not program:
        package = "'transformers[serving]'" if name == "transformers" else name
        place = f"in {folders[0]}" if home else "on the PATH"
        raise InputError(
            f"{chat.section}.server.engine={name}: no program `{name}` {place}. "
            f"Install it in an environment of its own, and name that:\n"
            f"  python -m venv ~/{name} && ~/{name}/bin/pip install {package} && export {ENGINE_VARIABLE}=~/{name}"
        )
    return program


def engine_cards(chat: ChatSettings, devices: int | None) -> Cards:
    """The first `devices` of those that the engine sees. Raises InputError if it could not start here."""
    program = find_program(chat)
    name = f"{chat.section}.server.engine={chat.server.engine}"
    if chat.server.engine == "transformers":
        return Cards(0)
    found = _probe(shutil.which("python", path=Path(program).parent) or sys.executable)
    if found["has_cpu_kernels"] or not (found["cuda"] or found["memory"]):
        return Cards(0)
    if not found["memory"]:
        raise InputError(
            f"{name} needs a GPU, and the engine's torch sees none: {why_no_card(found['cuda'])}.",
            "Where `nvidia-smi` shows a card, install the engine's build for the CUDA version that it names.",
        )
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))) or not found["has_headers"]:
        raise InputError(
            f"{name} compiles its kernels, so it needs a C compiler and Python's headers:\n"
            "  sudo apt install gcc python3-dev    # or load your cluster's compiler module"
        )
    memory = found["memory"][:devices]
    return Cards(len(memory), min(memory))


@cache
def _probe(python: str) -> dict[str, Any]:
    done = subprocess.run([python, "-I", "-c", PROBE], capture_output=True, text=True, check=False)
    if done.returncode:
        raise InputError(f"{python}: the engine's Python cannot use torch ({done.stderr.strip().splitlines()[-1:]})")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def layout_for(chat: ChatSettings, settings: Settings) -> Layout:
    """Raises InputError if the engine could not start with this model here. It downloads only the model's config."""
    cards = engine_cards(chat, settings.devices)
    size = model_size(hub.pin(chat.model), settings.precision == "fp32")
    dtype = {"fp32": "float32", "bf16": "bfloat16"}.get(settings.precision)
    if chat.server.engine == "vllm":
        has_linear_attention = size.each_sequence > 0
        if has_linear_attention and dtype == "float32":
            raise InputError(f"precision=fp32: vLLM has no such kernels for {chat.model}; set precision=bf16")
        # It would take the model's own bf16, and emulating that is several times slower.
        if not (dtype or cards.number or has_linear_attention or has_bf16(gpu=False)):
            dtype = "float32"
    return replace(plan_layout(chat, size, cards), dtype=dtype)


def concurrency_of(chat: ChatSettings, settings: Settings) -> int:
    """The requests to keep in flight. An engine gets a few more than it runs, so that none of its places waits."""
    if chat.server.concurrency or not chat.starts_engine:
        return chat.server.concurrency or USUAL_CONCURRENCY
    layout = layout_for(chat, settings)
    return math.ceil(1.25 * layout.copies * layout.sequences)


class Engine:
    """A running engine, ready at `url`. It stops with `stop`, when it is dropped, and when this process ends."""

    def __init__(self, chat: ChatSettings, settings: Settings) -> None:
        self._name = chat.server.engine
        layout = layout_for(chat, settings)
        # Downloaded here, where its progress shows and `startup` does not count it.
        self.model = merged_in_cache(chat, settings) if chat.adapter else str(hub.model_folder(chat.model))
        self.key = secrets.token_hex(16)
        with socket.create_server((HOST, 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://{HOST}:{port}/v1"
        self._log = user_path(settings.cache.dir) / "logs" / f"{self._name}-{secrets.token_hex(4)}.log"
        self._log.parent.mkdir(parents=True, exist_ok=True)
        self._log.touch(0o600)  # SGLang logs its key.
        command = [find_program(chat), *arguments(chat, settings.device, self.model, port, layout)]
        options = one_tile_options(self.model) if self._name == "vllm" else None
        if options:
            command += ["--mm-processor-kwargs", json.dumps(options)]
        variables = {"VLLM_API_KEY": self.key, "VLLM_ENGINE_READY_TIMEOUT_S": str(math.ceil(chat.server.startup))}
        log.info("Starting %s for %s: %s. Its log is %s", self._name, chat.model, layout, self._log)
        # On a command line, the node's other users could read the key.
        with NamedTemporaryFile("w", suffix=".yaml") as private, self._log.open("wb") as output:
            if self._name == "sglang":
                print(f'api-key: "{self.key}"', file=private, flush=True)
                command += ["--config", private.name]
            self._watchdog = subprocess.Popen(
                [sys.executable, "-I", watchdog.__file__, *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=_environment() | variables | {"VLLM_NO_USAGE_STATS": "1", "PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            )
            self.stop = weakref.finalize(self, _stop, self._watchdog)
            try:
                deadline = time.monotonic() + chat.server.startup
                while not _is_healthy(port):
                    self.check()
                    if time.monotonic() > deadline:
                        limit = f"{chat.section}.server.startup={chat.server.startup:g}"
                        raise self._failure(f"was not ready within {limit} seconds")
                    time.sleep(0.1)
            except BaseException:
                self.stop()
                raise

    @property
    def has_ended(self) -> bool:
        return self._watchdog.poll() is not None

    def check(self) -> None:
        """Raises, with the cause from its log, if the engine has ended."""
        if self.has_ended:
            status = self._watchdog.returncode
            raise self._failure(f"ended with status {status}" if status else "ended")

    def _failure(self, what: str) -> StageError:
        lines = self._log.read_text(errors="replace").replace(self.key, "[key]").splitlines()
        for line in lines:
            cause = ERROR_LINE.search(line)
            if cause and not NO_CAUSE.search(line):
                return StageError(f"{self._name} {what}. The first error in its log, {self._log}:\n{cause[0][:1000]}")
        return StageError("\n".join([f"{self._name} {what}. Its log, {self._log}, ends:", *lines[-LOG_LINES:]]))


def arguments(chat: ChatSettings, device: str, model: str, port: int, layout: Layout) -> list[str]:
    """The engine's command line, after its program. `model` is a folder."""
    server = chat.server
    is_sglang = server.engine == "sglang"
    flags: dict[str, object] = {
        "host": HOST,
        "port": port,
        "dtype": layout.dtype,
        "context-length" if is_sglang else "max-model-len": layout.context,
    }
    if server.engine == "transformers":
        flags["device"] = "cpu" if device == "cpu" else "auto"
    else:
        flags |= {
            "reasoning-parser": server.reasoning_parser,
            "mem-fraction-static" if is_sglang else "gpu-memory-utilization": server.memory,
            "tool-call-parser": server.tool_parser,
            "max-running-requests" if is_sglang else "max-num-seqs": layout.sequences,
            "tensor-parallel-size": layout.tensor_parallel,
            "data-parallel-size": layout.copies if layout.copies > 1 else None,
        }
    words = [word for flag, value in flags.items() if value for word in (f"--{flag}", str(value))]
    if server.engine == "vllm" and server.tool_parser:
        words.append("--enable-auto-tool-choice")
    return ["serve", model, *words]


def _is_healthy(port: int) -> bool:
    with suppress(OSError, HTTPException), closing(HTTPConnection(HOST, port, timeout=10)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _environment() -> dict[str, str]:
    """Without the job's place among its ranks, which an engine would take for its own."""
    kept = {name: value for name, value in os.environ.items() if not RANK_VARIABLES.fullmatch(name)}
    kept.pop(KEY_VARIABLE, None)
    kept.pop("PYTORCH_ALLOC_CONF", None)  # The commands set it, and it breaks vLLM's all-reduce between cards.
    if home := os.environ.get(ENGINE_VARIABLE):  # Its compilers are in its `bin`, and our packages are not its own.
        kept["PATH"] = os.pathsep.join([str(user_path(home) / "bin"), *os.get_exec_path()])
        kept.pop("PYTHONPATH", None)
    return kept


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Returns when all its processes are gone, and their GPU memory with them."""
    family = []
    with suppress(psutil.NoSuchProcess):
        if process.poll() is None:
            family = psutil.Process(process.pid).children(recursive=True)
    assert process.stdin
    with suppress(OSError), process.stdin:
        process.stdin.write(b"\n")  # A forked data loader may hold the pipe open.
    with suppress(subprocess.TimeoutExpired):
        process.wait(EXIT_SECONDS)
    deadline = time.monotonic() + EXIT_SECONDS
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
            while member.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.02)
