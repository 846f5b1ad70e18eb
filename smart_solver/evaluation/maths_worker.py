"""The process that `maths.py` starts. It reads `[answer, reference, seconds]` lines, and prints True or False."""

import json
import logging
import resource
import signal
import sys
from typing import Any

from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify
from sympy import Expr, PrecisionExhausted

MEMORY_BYTES = 2 * 2**30
DIGITS = 200
"""math-verify takes a difference beyond this many decimals for none. Its default is 15."""
# Only the LaTeX grammar: math-verify's reader of plain expressions hands text to Python's `eval`.
LATEX = LatexExtractionConfig(normalization_config=LatexNormalizationConfig(malformed_operators=True))


def read(text: str) -> Any:
    """The formula as SymPy objects. The time limit is the process's own, so math-verify's is off."""
    return parse(f"${text}$", [LATEX], extraction_mode="first_match", parsing_timeout=0)


def are_other_numbers(first: Any, second: Any) -> bool:
    """Whether both are numbers, whose difference is not zero, however small it is."""
    if not all(isinstance(each, Expr) and each.is_number for each in (first, second)):
        return False
    try:
        return (first - second).evalf(strict=True).is_zero is False
    except (PrecisionExhausted, ArithmeticError, TypeError, ValueError):
        return False


def are_equal(answer: str, reference: str) -> bool:
    ours = read(answer)
    theirs = read(reference)
    if ours and theirs and are_other_numbers(ours[0], theirs[0]):
        return False
    return bool(verify(theirs, ours, numeric_precision=DIGITS, timeout_seconds=None))


def main() -> None:
    """Compares until standard input ends."""
    logging.disable()
    if sys.platform == "linux":
        _, most = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES if most < 0 else min(MEMORY_BYTES, most), most))
    print("ready", flush=True)
    for line in sys.stdin:
        answer, reference, seconds = json.loads(line)
        # CPU time, so that a busy machine gives the same score. With no handler, the signal ends even a loop in C.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        is_equal = are_equal(answer, reference)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(is_equal, flush=True)


if __name__ == "__main__":
    main()
