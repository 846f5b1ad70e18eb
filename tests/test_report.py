"""The report, in headless Chromium."""

import os
import shutil
import time
from dataclasses import replace

import pytest

from smart_solver.data.sources import read_puzzles
from smart_solver.evaluation.scores import score
from smart_solver.puzzle import Prediction
from smart_solver.report.page import write_report

HOSTILE = "</script><img src=x onerror=\"document.title='run'\"><b>$\\frac{$ {{ 7 * 7 }} \ud83d"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser):
    page, problems = browser.new_context(offline=True).new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
    yield lambda path: page.goto(path.as_uri()) and page
    page.close()
    assert not problems


def write(path, puzzles, trace, title="run"):
    shares = (0.6, 0.1, 0.1, 0.1, 0.1)
    answers = [Prediction(source=p.source, id=p.id, choice=0, probabilities=shares, trace=trace(p)) for p in puzzles]
    write_report(path, title, puzzles, answers, score(puzzles, answers), {}, {})
    return path


def test_a_runs_report_with_its_controls(cli, trained, open_page, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    assert (run / "report.html").exists()
    assert "Options rotated, 3 puzzles" in cli("report", run, "--shuffle", "--rotate").stdout
    assert "left alone" in cli("report", run, "--out", run / "score.json", code=2).stderr

    page = open_page(run / "report.html")

    assert all(row in page.inner_text("#scores") for row in ("This run", "Chance", "Best single letter", "Guess from"))
    assert all(row in page.inner_text("#controls") for row in ("Pictures shuffled", "Options rotated"))
    plots = ["By skill", "By root", "Router", "Calibration", "Training the key model", "Training the value model"]
    assert page.locator("figcaption").all_inner_texts() == plots
    assert page.evaluate("[...document.images].filter((image) => image.naturalWidth > 0).length") == 6 + 6
    assert all(part in page.inner_text("article") for part in ("Caption", "Questions and answers", "answered by", "%"))


def test_filters_and_search(puzzles, open_page, tmp_path):
    page = open_page(write(tmp_path / "report.html", puzzles, lambda p: {"caption": f"Seen in {p.id}."}))

    assert (page.locator("article").count(), page.inner_text("#count")) == (30, "40 of 40")
    page.click("#more")
    assert page.locator("article").count() == 40
    page.check("#wrong")
    assert page.inner_text("#count") == f"{sum(p.answer != 0 for p in puzzles)} of 40"
    page.uncheck("#wrong")
    page.select_option("#skill", "measure")
    assert page.inner_text("#count") == "20 of 40"
    page.fill("#search", "seen in 202/7.")
    assert page.locator("article b").all_inner_texts() == ["202/7"]
    page.select_option("#root", "201")
    assert page.inner_text("#count") == "0 of 40"


def test_text_stays_text(puzzles, open_page, tmp_path):
    puzzle = replace(puzzles[0], id=HOSTILE, question=HOSTILE, options=(HOSTILE, *"BCDE"))
    trace = {"caption": HOSTILE, "pairs": HOSTILE, "route": HOSTILE, "routed_skill": HOSTILE}
    page = open_page(write(tmp_path / "report.html", [puzzle], lambda _: trace, title=HOSTILE))

    assert page.inner_text("body").count(HOSTILE[:-2]) == 8
    assert page.title() != "run" and page.locator("img[src=x]").count() == 0


@pytest.mark.slow
def test_6300_puzzles_open_within_3_seconds_and_50_megabytes(real_data, open_page, tmp_path):
    real, many = [p for p in read_puzzles(real_data / "smart101-sample") if int(p.group) > 60], []
    for number in range(6300):
        puzzle = real[number % len(real)]
        (picture := tmp_path / f"{number}.png").symlink_to(puzzle.picture)
        many.append(replace(puzzle, id=str(number + 1000), picture=picture))
    path = write(tmp_path / "report.html", many, lambda p: {"caption": "Some words. " * 100, "pairs": "Why? So. " * 90})

    began = time.perf_counter()
    assert open_page(path).inner_text("#count") == "6300 of 6300"
    print(f"{path.stat().st_size / 1e6:.1f} MB, opened in {(seconds := time.perf_counter() - began):.2f} s")
    assert seconds < 3 and path.stat().st_size < 50e6
