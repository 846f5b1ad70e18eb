"""The command line that starts `worker.py` with nothing but Python and three libraries in sight."""

import shutil
import sys
import sysconfig
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from smart_solver.errors import InputError

PACKAGES = {"PIL": "pillow", "numpy": "numpy", "scipy": "scipy"}
"""Each with the name of its wheel, which keeps its shared libraries in `NAME.libs`."""
SYSTEM = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
"""Not all of /usr, where containers keep their users' work."""
HOME = "/tmp"


def command(disk_bytes: int, seccomp: int, info: int) -> list[str]:
    """bubblewrap reads the filter from the descriptor `seccomp`, and writes the worker's process id to `info`."""
    program = shutil.which("bwrap")
    if not program:
        raise InputError("there is no program `bwrap` on the PATH")
    python = Path(sys.executable).resolve()
    libraries = Path(sys.base_prefix, "lib")
    variables = {
        "HOME": HOME,
        "PYTHONHOME": sys.base_prefix,
        "PYTHONPATH": "/packages",
        "PYTHONHASHSEED": "0",
        "OPENBLAS_NUM_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "LD_LIBRARY_PATH": str(libraries),
        "LD_ORIGIN_PATH": str(python.parent),  # The loader would otherwise ask /proc, which is not there.
    }
    standard = Path(sysconfig.get_path("stdlib"))
    shown = [*SYSTEM, str(libraries), str(standard), str(python)]
    others = {str(folder) for folder in (*libraries.glob("python*/*-packages"), *standard.glob("*-packages"))}
    options = [
        ("--unshare-all", "--unshare-user", "--uid", "1000", "--gid", "1000", "--cap-drop", "ALL"),
        ("--hostname", "sandbox", "--as-pid-1", "--die-with-parent"),
        ("--seccomp", str(seccomp), "--info-fd", str(info)),
        ("--size", str(disk_bytes), "--tmpfs", HOME, "--chdir", HOME),  # First, since Python may be installed in it.
        *(("--ro-bind-try", path, path) for path in shown),
        *(("--tmpfs", folder, "--remount-ro", folder) for folder in others),
        *(("--ro-bind-try", str(folder), f"/packages/{folder.name}") for folder in _package_folders()),
        ("--ro-bind", str(Path(__file__).with_name("worker.py")), "/worker.py", "--remount-ro", "/"),
        *(("--setenv", name, value) for name, value in variables.items()),
        (str(python), "-S", "-B", "-P", "-u", "-X", "utf8", "/worker.py"),
    ]
    return [program, *(word for option in options for word in option)]


def _package_folders() -> Iterator[Path]:
    for module, wheel in PACKAGES.items():
        spec = find_spec(module)
        assert spec and spec.origin
        folder = Path(spec.origin).parent
        yield from (folder, folder.with_name(f"{wheel}.libs"))
