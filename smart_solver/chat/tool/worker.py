"""The interpreter inside the sandbox, where nothing else of this package is in sight.

On its channel it reads a line of JSON with its orders, the picture's pixels, and then a line for each call. It answers
each with a line of JSON and the pixels of what was shown. The code can tamper with all of this, so none of it is a
guard: it only words the errors of limits that are enforced from outside.
"""

import ast
import builtins
import errno
import json
import linecache
import os
import random
import resource
import site
import sys
import traceback
from types import ModuleType
from typing import Any

from PIL import Image, ImageShow

STARTS = {"os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen"}
ONE_PROCESS = "the limit is one process with one thread"
OPEN_FILES = 256


class Notebook(ImageShow.Viewer):
    """Runs calls as cells. As Pillow's first viewer, it also gets what `image.show()` shows."""

    def __init__(self, orders: dict[str, Any], picture: Image.Image | None) -> None:
        self._orders = orders
        self.shown: list[Image.Image] = []
        sys.modules["__main__"] = self._main = ModuleType("__main__")
        vars(self._main).update(picture=picture)
        vars(builtins).update(show=self._display, display=self._display)

    def show(self, image: Image.Image, **options: Any) -> int:
        if len(self.shown) == self._orders["pictures"]:
            raise RuntimeError(f"the limit is {len(self.shown)} pictures a call")
        if not (image.width and image.height):
            raise ValueError("the picture to show is empty")
        layer = image.convert("RGBA") if image.has_transparency_data else image.convert("RGB")
        layer.thumbnail((self._orders["side"],) * 2)
        ground = Image.new("RGB", layer.size, "white")
        ground.paste(layer, mask=layer if layer.mode == "RGBA" else None)
        self.shown.append(ground)
        return 1

    def run(self, number: int, code: str) -> str:
        """The error, if there is one."""
        name = f"call {number}"
        self.shown = []
        linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
        try:
            cell = ast.parse(code, name)
            last = cell.body.pop() if cell.body and isinstance(cell.body[-1], ast.Expr) else None
            exec(compile(cell, name, "exec"), vars(self._main))
            if isinstance(last, ast.Expr):
                value = eval(compile(ast.Expression(last.value), name, "eval"), vars(self._main))
                if isinstance(value, Image.Image):
                    self.show(value)
                elif value is not None:
                    print(repr(value))
        except BaseException as error:
            return "" if isinstance(error, SystemExit) and not error.code else self._explain(error)
        return ""

    def _display(self, image: Any) -> None:
        """An array that is not of bytes is stretched from black to white."""
        if not isinstance(image, Image.Image):
            import numpy as np

            levels = np.asarray(image)
            if levels.ndim not in (2, 3):
                raise TypeError("show takes a PIL image, or an array of shape (height, width) or (height, width, 3)")
            if levels.dtype != np.uint8 or levels.max() <= 1:
                levels = np.nan_to_num(levels.astype(np.float32))
                levels -= min(0, levels.min())
                levels = (levels * (255 / (levels.max() or 1))).round().astype(np.uint8)
            image = Image.fromarray(levels)
        self.show(image)

    def _explain(self, error: BaseException) -> str:
        """The traceback of the calls' own lines, and the limit that the error comes from."""
        told = traceback.TracebackException.from_exception(error)
        told.stack[:] = [frame for frame in told.stack if frame.filename.startswith("call ")]
        disk = f"The limit of {self._orders['disk_mb']} MB of files or output was passed."
        notes: dict[object, str] = {
            errno.ENOMEM: f"The limit of {self._orders['memory_mb']} MB of memory was passed.",
            errno.ENOSPC: disk,
            errno.EFBIG: disk,
            errno.ENOSYS: f"The sandbox does not allow this. It has no network, and {ONE_PROCESS}.",
        }
        cause = error.errno if isinstance(error, OSError) else None
        if isinstance(error, MemoryError):
            cause = errno.ENOMEM
        elif isinstance(error, RuntimeError) and "new thread" in str(error):
            cause = errno.ENOSYS
        return "".join(told.format(chain=False)) + notes.get(cause, "")


def limit(orders: dict[str, Any]) -> None:
    """Nothing in the sandbox may raise these again. A core size of 1 also keeps a crash from the system's reporter."""
    limits = {
        resource.RLIMIT_AS: orders["memory_mb"] * 2**20,
        resource.RLIMIT_FSIZE: orders["disk_mb"] * 2**20,
        resource.RLIMIT_NOFILE: OPEN_FILES,
        resource.RLIMIT_SIGPENDING: 64,
        resource.RLIMIT_CORE: 1,
    }
    for kind, most in limits.items():
        already = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if already == resource.RLIM_INFINITY else min(most, already),) * 2)


def seed(number: int) -> None:
    """So that calls which are run again draw the same numbers. NumPy seeds itself from `random.SystemRandom`."""
    random.seed(number)
    vars(random)["_urandom"] = os.urandom = random.Random(f"entropy {number}").randbytes


def refuse_starts(event: str, _: object) -> None:
    if event in STARTS:  # `os.system` would fail without a word.
        raise PermissionError(ONE_PROCESS)


def main(channel: int) -> None:
    with open(channel, "rb") as incoming, open(channel, "wb", closefd=False) as outgoing:

        def answer(error: str, shown: list[Image.Image]) -> None:
            header = {"error": error, "sizes": [image.size for image in shown]}
            outgoing.writelines([json.dumps(header).encode(), b"\n", *(image.tobytes() for image in shown)])
            outgoing.flush()

        orders = json.loads(incoming.readline())
        limit(orders)
        size = orders["size"]
        notebook = Notebook(orders, size and Image.frombytes("RGB", size, incoming.read(3 * size[0] * size[1])))
        ImageShow.register(notebook, order=0)
        site.setquit()
        seed(orders["seed"])
        sys.addaudithook(refuse_starts)
        answer("", [])
        most = orders["characters"]
        for line in incoming:
            error = notebook.run(*json.loads(line))
            answer(error if len(error) <= 2 * most else error[:most] + error[-most:], notebook.shown)


if __name__ == "__main__":
    main(int(sys.argv[1]))
