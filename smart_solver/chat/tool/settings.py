"""The tool's limits, and how a model is told of the tool."""

from dataclasses import dataclass
from typing import Any

from smart_solver.config import bounded

NAME = "python"
MOST_FILES = 1000


@dataclass
class PythonSettings:
    """`calls`, `memory_mb` and `disk_mb` are for one sample, and the others for one call."""

    calls: int = bounded(8, 1, 100)
    seconds: float = bounded(20.0, 0.1, 3600)
    memory_mb: int = bounded(2048, 512, 2**20)
    disk_mb: int = bounded(64, 1, 2**16)
    characters: int = bounded(4000, 100, 10**6)
    pictures: int = bounded(4, 0, 16)

    def function(self) -> dict[str, Any]:
        """As a request's `tools` holds it. It names every limit, so other limits have other cache keys."""
        description = (
            "Runs Python code, and returns what it prints, the value of its last line, and any error. "
            "`picture` is the puzzle's picture at full size, as an RGB PIL image, or None if there is none. "
            "You see a copy that is cropped and scaled, so take coordinates from `picture` itself. "
            "`show(image)` shows you a PIL image or an array. You can import PIL, numpy, scipy and the standard "
            "library, and nothing else. Variables last between calls. There is no network, and you cannot start "
            f"processes or threads. In all you have {self.calls} calls, {self.memory_mb} MB of memory and "
            f"{self.disk_mb} MB of files. A call may take {self.seconds:g} seconds, print {self.characters} "
            f"characters and show {self.pictures} pictures."
        )
        code = {"type": "string", "description": "The code to run."}
        parameters = {"type": "object", "properties": {"code": code}, "required": ["code"]}
        return {"type": "function", "function": {"name": NAME, "description": description, "parameters": parameters}}
