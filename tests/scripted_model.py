"""A stand-in for a model that uses the Python tool, on five practice roots. It says nothing of any model's accuracy.

It picks its code by the question and never looks at a picture, so a right answer can only come from that code's output.
"""

import json
import re
from typing import Any

ROOTS = [202, 203, 204, 205, 208]
OPENING = """import numpy as np
from scipy import ndimage
pixels = np.array(picture).astype(int)
"""
COLOURED = "mask = np.ptp(pixels, axis=2) > 40"
SCRIPTS = {
    "ribbon": (
        COLOURED,
        "unit = (pixels.min(axis=2) < 250).any(axis=0).sum() / 6.75  # The ruler's length.\n"
        "print(round(mask.any(axis=0).sum() / unit))",
    ),
    "How many balls": (COLOURED, "print(ndimage.label(mask)[1])"),
    "where is the ball": (
        COLOURED,
        "down, across = np.round(np.array(ndimage.center_of_mass(mask)) / mask.shape * 3 - 1.5).astype(int)\n"
        "print({(-1, 0): 'above', (1, 0): 'below', (0, -1): 'left', (0, 1): 'right', (0, 0): 'inside'}[down, across])",
    ),
    "two dice": (
        "mask = ndimage.binary_opening(pixels.max(axis=2) < 128, np.ones((9, 9)))  # Only the pips are so thick.",
        "print(ndimage.label(mask)[1])",
    ),
    "Follow the string": (
        "star = ndimage.center_of_mass((pixels == (255, 255, 0)).all(axis=2))[1]\n"
        "strings = np.flatnonzero(np.ptp(pixels[40], axis=1) > 40)\n"
        "mask = (pixels == pixels[40, strings[abs(strings - star).argmin()]]).all(axis=2)",
        "print('ABCDE'[int(np.flatnonzero(mask[188]).mean() / picture.width * 5)])",
    ),
}
"""By words of the question: the code that makes a mask, and the code that reads the answer from it."""


def reply(request: dict[str, Any]) -> dict[str, Any]:
    """A chat completion: two calls in turn, and then the option that the second printed."""
    prompt = next(said for said in request["messages"] if said["role"] == "user")["content"][-1]["text"]
    outputs = [said["content"] for said in request["messages"] if said["role"] == "tool"]
    script = next((script for words, script in SCRIPTS.items() if words in prompt), None)
    if not (script and request.get("tools")):
        return _completion("I have no script for this.")
    if not outputs:
        return _completion("I will mark the pixels that matter.", f"{OPENING}{script[0]}\nshow(mask)")
    if len(outputs) == 1:
        return _completion("Now I can measure them.", script[1])
    labels = {text: label for label, text in re.findall(r"^([A-Z])\. (.*)$", prompt, re.MULTILINE)}
    return _completion(f"The code gives {outputs[-1]}.\nAnswer: {labels.get(outputs[-1], outputs[-1])}")


def _completion(text: str, code: str | None = None) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": "python", "arguments": json.dumps({"code": code})}}
    said = {"role": "assistant", "content": text, "tool_calls": [call] if code else []}
    return {"choices": [{"index": 0, "message": said, "finish_reason": "tool_calls" if code else "stop"}]}
