"""The guides' commands run as written, with tiny models behind the presets' names. The example files are valid."""

import json
import lzma
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

from smart_solver import pipeline, presets
from smart_solver.config import SOLVERS
from tests.mock_server import calling, completion
from tests.test_sandbox import has_sandbox  # noqa: F401

CHECKOUT = Path(__file__).parents[1]
DOCS = CHECKOUT / "docs"
BLOCK = re.compile(r"(?:`([\w./-]+\.\w+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
"""A block that follows "`NAME`:" is that file."""
OTHER_PROGRAMS = ("curl ", "unzip ", "git clone ", "python -m venv ", "export ", "sudo apt ")


@pytest.fixture
def follow(cli, monkeypatch, tmp_path, tiny, assembled, models, mock):
    """Does what a page says, in an empty folder, and gives what its commands printed."""
    routed = [each for each in tiny if not each.startswith("data.")]
    shared = [each for each in routed if each.startswith(("cache.", "device", "train."))]
    chat = [*shared, f"solver.model={models}/qwen3", "solver.picture_size=64", "solver.max_tokens=12"]
    served = [*shared, mock.solver_setting, "solver.samples=1"]
    small = dict.fromkeys(("paper", "challenge"), (*routed, "data.scheme=instance"))
    small |= dict.fromkeys(("reasoner", "reasoner-small", "finetune-puzzlevqa"), chat)
    small |= dict.fromkeys(("reasoner-vllm", "reasoner-tools"), (*served, "data.scheme=instance"))
    small |= {"demo": [*routed, *assembled, "data.practice=20"], "small": routed}
    (tmp_path / "presets").mkdir()
    for name, overrides in small.items():
        (tmp_path / "presets" / f"{name}.yaml").write_text(
            presets.to_yaml(presets.resolve_settings(name, overrides)[0])
        )
    monkeypatch.setattr(presets, "PRESETS", tmp_path / "presets")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Image.new("RGB", (60, 40), "red").save("photo.jpg")

    def run(page):
        said, variables = [], {}
        for name, language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
            if name:
                write(tmp_path / name, text)
            elif language == "python":
                exec(text, variables)
            for line in text.replace("\\\n", "").splitlines() if language == "sh" else ():
                if not line.startswith(OTHER_PROGRAMS):
                    words = shlex.split(line, comments=True)
                    end = words.index(">") if ">" in words else None
                    said.append(cli(*words[words.index("smart-solver") + 1 : end]).stdout)
        return "\n".join(said)

    return run


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def accuracy(run):
    return json.loads(Path("checkpoints", run, "score.json").read_text())["accuracy"]


@pytest.mark.integration
def test_the_papers_guide(follow, practice, challenge):
    shutil.copytree(practice, "SMART101-release-v1")
    assert r"\begin{tabular*}" in follow(DOCS / "guides" / "paper.md")
    assert len(json.loads(Path("submission.json").read_text())["VLAR"]) == 3


@pytest.mark.integration
def test_the_current_models_guide(follow, practice, mock, has_sandbox):  # noqa: F811
    def reply(request):
        is_first = "tools" in request and len(request["messages"]) == 1
        return calling("print(picture.size)") if is_first else completion("Answer: B")

    shutil.copytree(practice, "SMART101-release-v1")
    mock.reply = reply
    assert "noise" in follow(DOCS / "guides" / "current-model.md")
    assert "(224, 224)" in Path("checkpoints/reasoner-tools/predictions.jsonl").read_text()


@pytest.mark.integration
def test_the_fine_tuning_guide(follow, real_data):
    source, data = real_data / "extra" / "puzzlevqa" / "data", Path("LLM-PuzzleTest/PuzzleVQA/data")
    write(data / "venn.json", "".join((source / "venn.json").read_text().splitlines(keepends=True)[:20]))
    shutil.copytree(source / "images" / "venn", data / "images" / "venn")
    assert "shuffled" in follow(DOCS / "guides" / "finetune.md")
    assert Path("my-adapter/adapter_model.safetensors").exists()


@pytest.mark.integration
def test_the_guide_to_real_solving(follow):
    pipeline.practice("SMART101-release-v1", instances=25, seed=0)
    said = follow(DOCS / "guides" / "solving.md")
    assert all(label in said for label in ("Guess from the options", "options redrawn", "no picture"))


@pytest.mark.integration
def test_the_guide_to_a_papers_table(follow, real_data):
    Path("SMART101-release-v1").symlink_to(real_data / "smart101-sample")
    replies = [
        {"im": p.picture.name, "answer_llava": "A"} for p in pipeline.read_puzzles("SMART101-release-v1", "test")
    ]
    for name in ("bakllava", "llava_dpt"):
        Path(f"smart101-{name}.json.xz").write_bytes(lzma.compress(json.dumps(replies).encode()))
    said = follow(DOCS / "guides" / "table.md")
    assert all(part in said for part in ("T5 value &", "CLIP (quoted)", "NOT THE SAME PUZZLES"))
    assert Path("skills.pdf").exists()


def test_the_benchmark_guide(follow):
    assert re.search(r"mine.jsonl \| \**50.00", follow(DOCS / "guides" / "benchmark.md"))
    assert Path("mine.html").exists()


@pytest.mark.integration
def test_the_python_guide(follow, monkeypatch, capsys):
    monkeypatch.setitem(SOLVERS, "longest", SOLVERS["routed"])  # So that the guide's line is undone afterwards.
    follow(DOCS / "guides" / "python.md")
    printed = capsys.readouterr().out.splitlines()
    assert (float(printed[0]), float(printed[-1])) == (accuracy("demo"), accuracy("longest"))
    assert sys.modules.pop("longest")


def test_the_example_files_are_valid(tmp_path):
    for page in ("data", "scores", "challenge", "settings"):
        for name, _, text in BLOCK.findall((DOCS / f"{page}.md").read_text(encoding="utf-8")):
            if name:
                write(tmp_path / name, text)
    for picture in ("stars.png", "test-images/stars.png", "SMART101-Data/1/img/stars.png"):
        (tmp_path / picture).parent.mkdir(exist_ok=True)
        Image.new("RGB", (9, 9)).save(tmp_path / picture)

    for data in ("SMART101-Data", "VLAR-test.json", "puzzles.csv", "my-puzzles"):
        assert pipeline.check(tmp_path / data)[0][0].question == "How many stars are there?"
    assert pipeline.score(tmp_path / "submission.json", tmp_path / "VLAR-test.json").accuracy == 100
    assert pipeline.score(tmp_path / "answers.jsonl", tmp_path / "puzzles.csv").accuracy == 50
    assert presets.load_settings(tmp_path / "mine.yaml").train.epochs == 3


@pytest.mark.parametrize("page", sorted([*CHECKOUT.glob("*.md"), *DOCS.rglob("*.md")]), ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", re.sub(r"\]\(.*?\)", "", target.read_text(encoding="utf-8")))
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], path
