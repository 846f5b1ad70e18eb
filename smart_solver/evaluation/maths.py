"""Whether two formulas are equal, by math-verify."""

import atexit
import json
import logging
import re
import subprocess
import sys
import threading
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

from smart_solver.errors import StageError
from smart_solver.puzzle import LETTERS

log = logging.getLogger(__name__)

CPU_SECONDS = 5.0
ALPHABET = re.compile(r"[0-9A-Za-z\\{}()\[\]^_+\-*/=<>|!%.,& ]+")
BRACKET = re.compile(r"[][(){}]")
NOTATION = re.compile(r"[\\^=]|[\w)] ?[+*/]|\d ?[,%]|\d\)|[a-z] ?- ?\d|\d ?- ?[a-z]")
PROSE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{3}|\d +\d")
ENVIRONMENT = re.compile(r"\\(?:begin|end)\{[a-z]+\}")
VARIABLE = re.compile(r"(?<![\\A-Za-z{])[A-Za-df-hj-z](?![A-Za-z_])")
"""But for `e` and `i`."""
# math-verify takes any whole number before a fraction for a mixed number, so that `2(3)` would be 5.
IMPLIED_PRODUCT = re.compile(r"((?<![_^\d])\d+(?= ?\()|\)(?= ?(?:\(|\d|\\frac)))")
# It rounds a decimal to six places, and compares a fraction exactly.
DECIMAL = re.compile(r"(\d*)\.(\d+)")


def is_formula(latex: str) -> bool:
    """Whether it has only a formula's characters, no words, and brackets that pair up."""
    steps = (1 if bracket in "([{" else -1 for bracket in BRACKET.findall(latex))
    depths = list(accumulate(steps, initial=0))
    if depths[-1] or min(depths) < 0:
        return False
    return bool(ALPHABET.fullmatch(latex)) and not PROSE.search(ENVIRONMENT.sub("", latex))


@lru_cache(maxsize=2**12)
def has_variable(latex: str) -> bool:
    """Whether it has a letter that is no constant. That of a sum or an integral does not count."""
    return bool(VARIABLE.search(latex)) and not re.search(r"\\(?:sum|prod|int|lim)", latex)


@lru_cache(maxsize=2**16)
def same_formula(answer: str, reference: str) -> bool:
    """Both are `notation.as_latex`. Without any notation they are words, or `on` and `no` would be one product."""
    if reference in LETTERS:  # It labels something, and is no formula's value.
        return False
    if not (NOTATION.search(answer) or NOTATION.search(reference)):
        return False
    if not (is_formula(answer) and is_formula(reference)):
        return False
    return _worker.compare(_exact(answer), _exact(reference))


def _exact(latex: str) -> str:
    latex = IMPLIED_PRODUCT.sub(r"\1\\cdot ", latex)
    return DECIMAL.sub(lambda found: rf"{{\frac{{{int(found[1] + found[2])}}}{{{10 ** len(found[2])}}}}}", latex)


class _Worker:
    """math-verify in a process of its own, which the system ends if one comparison takes too long."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def compare(self, answer: str, reference: str) -> bool:
        with self._lock:
            try:
                reply = self._ask(json.dumps([answer, reference, CPU_SECONDS]))
            except BaseException:  # After Ctrl-C, its late reply would pass for the next comparison's.
                self._stop()
                raise
            if not reply:
                log.warning("Comparing %r with %r took too long, so it counts as wrong.", answer, reference)
                self._stop()
            return reply == "True"

    def _ask(self, request: str) -> str:
        is_new = self._process is None
        if self._process is None:
            command = [sys.executable, "-P", str(Path(__file__).with_name("maths_worker.py"))]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
            )
        assert self._process.stdin and self._process.stdout
        if is_new and not self._process.stdout.readline():
            raise StageError("math-verify did not start, so formulas cannot be compared")
        print(request, file=self._process.stdin, flush=True)
        return self._process.stdout.readline().strip()

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()


_worker = _Worker()
