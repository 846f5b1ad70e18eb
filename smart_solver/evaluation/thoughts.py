"""Telling what a model thinks from what it says, by the marks that the model families use."""

import re
from typing import NamedTuple

TAG = "think|thinking|thought|reasoning|scratchpad|seed:think"
MARK = re.compile(
    rf"(?P<opens><(?:{TAG})>|\[THINK\]|◁think▷|<\|(?:begin_of_thought|START_THINKING)\|>"
    r"|<\|channel\|>analysis(?:<\|message\|>)?|<\|channel>thought)"
    rf"|</(?:{TAG})>|\[/THINK\]|◁/think▷|<\|(?:end_of_thought|END_THINKING)\|>"
    r"|(?:<\|start\|>assistant)?<\|channel\|>final|<channel\|>|assistantfinal",
    re.IGNORECASE,
)


class Parts(NamedTuple):
    """The thoughts are `left_open` if the reply ends inside them."""

    spoken: str
    thoughts: str
    left_open: bool


def split_thoughts(reply: str) -> Parts:
    """A chat template may open the thoughts, so that the reply only closes them."""
    spoken: list[str] = []
    thoughts: list[str] = []
    start = 0
    is_thinking = False
    for mark in MARK.finditer(reply):
        (thoughts if is_thinking else spoken).append(reply[start : mark.start()])
        if not (is_thinking or mark["opens"]):
            thoughts += spoken
            spoken = []
        start = mark.end()
        is_thinking = bool(mark["opens"])
    (thoughts if is_thinking else spoken).append(reply[start:])
    return Parts("\n".join(spoken).strip(), "\n".join(thoughts).strip(), is_thinking)
