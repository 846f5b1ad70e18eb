"""The tool calls in a prediction's trace. A trace may be anyone's, so nothing in it is taken on trust."""

from collections.abc import Iterable
from itertools import chain, zip_longest

import msgspec

from smart_solver.puzzle import Prediction


class ToolCall(msgspec.Struct):
    sample: int = 1
    code: str = ""
    output: str = ""
    failed: bool = False
    pictures: list[str] = []


def calls_of(answer: Prediction | None) -> list[ToolCall]:
    """None if the trace has another form."""
    try:
        return msgspec.convert(answer.trace.get("calls", []) if answer else [], list[ToolCall])
    except (msgspec.ValidationError, UnicodeError):
        return []


def shown_pictures(answers: Iterable[Prediction | None]) -> list[str]:
    """Each once. Every answer's first comes before any second, so that a report that lacks room is fair to all."""
    own = ([url for call in calls_of(answer) for url in call.pictures] for answer in answers)
    return list(dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*own)))))
