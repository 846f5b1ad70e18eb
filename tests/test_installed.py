"""The demo, installed outside the checkout as a user would."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]

pytestmark = [pytest.mark.slow, pytest.mark.hub]


def call(*command, cwd):
    return subprocess.run(list(map(str, command)), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_learns(tmp_path, origin):
    package = f"git+{CHECKOUT.as_uri()}"
    if origin == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path, CHECKOUT, cwd=tmp_path)
        [package] = tmp_path.glob("*.whl")
    call(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    call(tmp_path / "env" / "bin" / "pip", "install", "--quiet", package, cwd=tmp_path)

    # Another seed for each, so that the result is not one seed's luck.
    settings = ["device=cpu", "cache.dir=cache", f"seed={int(origin == 'git')}"]
    printed = call(tmp_path / "env" / "bin" / "smart-solver", "run", "demo", *settings, cwd=tmp_path)

    print(printed)
    control = json.loads((tmp_path / "checkpoints" / "demo" / "shuffle-control.json").read_text())
    for model in ("key", "value"):
        assert control[model]["puzzles"] == 100
        assert control[model]["accuracy"] >= 50
        assert control[model]["shuffled_accuracy"] <= 30
    assert "zero-shot routing" in printed
