"""The report, in headless Chromium."""

import base64
import csv
import gzip
import json
import lzma
import os
import random
import re
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from smart_solver.data.sources import read_puzzles
from smart_solver.evaluation.answers import read_answers
from smart_solver.evaluation.controls import effect
from smart_solver.evaluation.metrics import answer_text
from smart_solver.evaluation.scores import Control, compare, score
from smart_solver.evaluation.tables import breakdown_table, score_table
from smart_solver.puzzle import LETTERS, Prediction, Puzzle, Skill
from smart_solver.report import cards, downloads, facts
from smart_solver.report import page as report_page
from smart_solver.report.facts import Origin, OtherRun
from smart_solver.report.page import write_report
from smart_solver.runtime.pictures import png_url, thumbnail_url

HOSTILE = "</script><img src=x onerror=\"document.title='run'\"><b>$\\frac{$ {{ 7 * 7 }} <!-- cards --> &#?%=+ \ud83d"
VIEWS = ("summary", "breakdown", "comparison", "puzzles", "training", "tables")
browser_test = pytest.mark.integration


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """Fails the test on any script error, console message or request for something outside the file."""
    context, problems = browser.new_context(offline=True), []
    page = context.new_page()
    page.set_default_timeout(15_000)
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda r: r.is_navigation_request() or r.url.startswith("data:") or problems.append(r.url))
    yield page
    context.close()
    assert not problems


def visit(page, path, address=""):
    """Loads the address afresh, as from a link that someone was sent."""
    page.goto("about:blank")
    page.goto(path.as_uri() + address)


def step(page, action, *arguments):
    """Does something that changes the address, and waits until the page has followed it."""
    page.evaluate(
        """void (window.arrived = new Promise((done, fail) => {
            addEventListener("hashchange", () => done());
            setTimeout(fail, 10000, "the address did not change");
        }))"""
    )
    action(*arguments)
    page.evaluate("window.arrived")


def rows(page, table):
    found = page.locator(f"{table} tr").all_inner_texts()
    return [[" ".join(cell.split()) for cell in row.split("\t")] for row in found]


def listed(page):
    return page.locator("article h3").all_inner_texts()


def download(page, name):
    with page.expect_download() as started:
        page.click(f"a[download='{name}']")
    return Path(started.value.path()).read_bytes()


def answer(puzzle, is_right=True, **trace):
    choice = puzzle.answer if is_right else (puzzle.answer + 1) % len(puzzle.options)
    probabilities = tuple(0.6 if option == choice else 0.1 for option in range(len(puzzle.options)))
    return Prediction(source=puzzle.source, id=puzzle.id, choice=choice, probabilities=probabilities, trace=trace)


def beside(puzzles, predictions, title, name, others, origin=None):
    standings = compare(puzzles, {name: [others], title: [predictions]})
    own = score(puzzles, others)
    return OtherRun(name=name, predictions=others, score=own, standings=standings, origin=origin or Origin())


@browser_test
def test_tool_calls_are_shown_as_text_and_pictures(page, puzzles, tmp_path):
    red = Image.new("RGB", (40, 30), "red")
    svg = f"data:image/svg+xml;base64,{base64.b64encode(b'<svg/>').decode()}"
    pictures = [thumbnail_url(red, 8000), png_url(red), svg, "http://127.0.0.1:9/a.png"]
    calls = [
        {"sample": 1, "code": HOSTILE, "output": "three  apples", "pictures": pictures},
        {"sample": 2, "code": "1 / 0", "output": HOSTILE, "failed": True},
    ]
    predictions = [answer(puzzles[0], calls=calls), answer(puzzles[1], calls=[7]), answer(puzzles[2], calls="many")]
    write_report(path := tmp_path / "report.html", "tools", puzzles[:3], predictions, score(puzzles[:3], predictions))

    visit(page, path, f"#puzzle?id={puzzles[0].id}")
    assert page.locator(".calls li > b").all_inner_texts() == ["Sample 1, call 1", "Sample 2, call 1 · failed"]
    code, printed, _, error = page.locator(".calls pre").all_inner_texts()
    assert code[:-1] == error[:-1] == HOSTILE[:-1] and printed == "three  apples"
    assert page.locator(".shown img").evaluate_all("found => found.map(each => each.naturalWidth)") == [40, 40]
    assert page.get_by_text("A picture is left out").count() == 2
    for query in ("q=apples", "flag=calls_failed"):
        visit(page, path, f"#puzzles?{query}")
        assert listed(page) == [puzzles[0].id]


def test_any_number_of_tool_calls_fits_the_report(puzzles):
    noise = (Image.frombytes("RGB", (99, 99), random.Random(at).randbytes(3 * 99 * 99)) for at in range(60))
    calls = [{"code": "x" * 900, "output": "y" * 900, "pictures": [thumbnail_url(each, 8000)]} for each in noise]
    entries = cards.entries(puzzles[:2], [([answer(puzzles[0], calls=calls * 9), answer(puzzles[1])], Origin())])
    data = cards.card_data(entries, ["tools"], budget=40_000)
    assert len(data) <= 40_000 and json.loads(data)["cards"][0]["answers"][0]["called"] == 540
    assert 0 < sum(map(bool, json.loads(data)["shown"])) < 60


@pytest.fixture(scope="module")
def routed(puzzles):
    """Root 202 is all right. Of root 201, 1 to 8 and 20 are misrouted, and 1 to 10 are wrong (10 has no reply)."""
    found = []
    for puzzle in puzzles:
        number = int(puzzle.id.split("/")[1]) if puzzle.root == "201" else 99
        named = Skill.MATH if number < 9 or number == 20 else puzzle.skill
        trace = {"route": named.expert, "routed_skill": named.value, "caption": f"Seen in {puzzle.id}."}
        trace |= {
            2: {"caption_cut": True},
            3: {"caption": ""},
            4: {"replies_cut": 3, "replies_unread": 2, "reasoning": "First. " + "Think. " * 200 + "Last."},
            10: {"replies_failed": 2, "failures": ["400: filtered", "400: filtered"]},
        }.get(number, {})
        own = answer(puzzle, number > 10, **trace)
        found.append(replace(own, choice=None, probabilities=()) if number == 10 else own)
    return found


@pytest.fixture(scope="module")
def report(puzzles, routed, tmp_path_factory):
    """A report with every part. The other run is right on root 201 alone."""
    origin = Origin(
        solver="routed",
        models={"t5": "google/flan-t5-small"},
        data="practice",
        split="test, by the instance scheme",
        seed=0,
        settings={"sam": {"enabled": True, "grid": 7}},
    )
    others = [answer(puzzle, puzzle.root == "201") for puzzle in puzzles]
    other_origin = replace(origin, settings={"sam": {"enabled": False, "grid": 7}})
    shuffled = effect(puzzles, routed, [answer(puzzle, False) for puzzle in puzzles])
    write_report(
        path := tmp_path_factory.mktemp("report") / "report.html",
        "ours",
        puzzles,
        routed,
        score(puzzles, routed, fixed_roots=True, subset="40 of the test split's 200 puzzles"),
        {"key": {"loss": {0: 2.0, 1: 1.0}, "val_loss": {1: 1.5}, "val_accuracy": {1: 50.0}}},
        {"shuffled": shuffled, "rotated": shuffled},
        origin=origin,
        model_scores={"key": Control(20, 95.0, 15.0)},
        other=beside(puzzles, routed, "ours", "theirs", others, other_origin),
    )
    return path


@browser_test
def test_the_summary_explains_the_run(page, report):
    visit(page, report)

    assert page.inner_text("#scope").startswith("A subset 40 of the test split's 200 puzzles")
    assert page.inner_text("#facts").split("\n") == [
        *("Solver", "routed", "T5", "google/flan-t5-small", "Data", "practice"),
        *("Split", "test, by the instance scheme", "Seed", "0"),
    ]
    assert page.inner_text("#verdict").startswith("30 of 40 right, with 1 unanswered. That beats every baseline")
    assert "resample instances within each root" in page.inner_text("#method")
    scores = rows(page, "#scores")
    assert scores[0][0] == f"O_acc {facts.MEANINGS['accuracy']}" and scores[0][1].startswith("75.0 ")
    assert re.fullmatch(r"\+55\.0 \+\S+ to \+\S+ better", rows(page, "#baselines")[2][-1])
    assert page.inner_text("#misroutes").startswith("8 of the 10 errors")
    assert rows(page, "#routes")[1:] == [["The right model", "31", "29", "2"], ["The wrong model", "9", "1", "8"]]
    assert rows(page, "#models")[1] == ["The key model", "20", "95.0", "15.0"]
    assert rows(page, "#controls")[4][1].startswith("−76.9")  # Of the 39 with no failed request.
    counts = [row[1:] for row in rows(page, "#lapses")[1:]]  # Unanswered, cut, unread, failed; no caption, cut caption.
    assert counts == [["1", ""], ["1", "3"], ["1", "2"], ["1", "2"], ["1", ""], ["1", ""]]
    assert rows(page, "#failures")[1] == ["400: filtered", "2"]


@browser_test
def test_plain_data_shows_accuracy_and_nothing_empty(page, tmp_path):
    puzzles = [Puzzle(source="s", id=n, group=n, question="?", options=("x", "y"), answer=int(n) % 2) for n in "0123"]
    answers = [Prediction(source=None, id=puzzle.id, choice=0) for puzzle in puzzles]
    write_report(path := tmp_path / "report.html", "plain", puzzles, answers, score(puzzles, answers))
    visit(page, path)

    assert [row[0].split()[0] for row in rows(page, "#scores")] == ["Accuracy"]
    assert not re.search("O_acc|S_acc|WOSA|[Rr]oute|subset|–", page.inner_text("body"))
    assert "beats no baseline" in page.inner_text("#verdict")
    assert page.locator("#tabs a").all_inner_texts() == ["Summary", "Puzzles", "Tables"]
    step(page, page.click, "#tabs >> text=Puzzles")
    assert page.locator("#filters select:visible").count() == 1


@browser_test
def test_every_count_is_what_its_link_lists(page, report):
    visit(page, report)
    links = page.eval_on_selector_all("td > a[href^='#puzzles']", "(links) => links.map((a) => [a.hash, a.text])")

    assert len(links) == 6 + 6 + 3 + 4  # Routes, lapses, the router's matrix, and the two runs.
    for address, count in links:
        step(page, page.goto, report.as_uri() + address)
        assert page.inner_text("#count") == f"{count} of 40", address


@browser_test
def test_rows_are_worst_first_and_set_the_filter(page, report):
    visit(page, report, "#breakdown")

    assert [row[:2] for row in rows(page, "#by-skill")[1:]] == [["pattern", "20"], ["measure", "20"]]
    assert [row[:2] for row in rows(page, "#by-root")[1:]] == [["201", "pattern"], ["202", "measure"]]
    bar = page.locator("#by-skill .track").last.bounding_box()
    step(page, page.mouse.click, bar["x"] + 5, bar["y"] + 5)
    assert page.url.endswith("#puzzles?skill=measure") and page.input_value("[name=skill]") == "measure"
    assert listed(page) == [f"202/{number}" for number in range(1, 21)]


@browser_test
def test_search_takes_words_in_any_order_and_phrases(page, report):
    visit(page, report, "#puzzles")

    searches = {
        "202/7. SEEN": 1,
        '"in seen"': 0,
        '"seen in"': 39,
        "measure": 20,
        '"wrong route"': 9,
        "pattern value": 9,
        '"root 202"': 20,
        "“seen in”": 39,
    }
    for words, count in searches.items():
        page.fill("[name=q]", words)
        assert page.inner_text("#count") == f"{count} of 40", words
    step(page, page.go_back)
    assert (page.input_value("[name=q]"), page.inner_text("#count")) == ("", "40 of 40")


@browser_test
def test_back_restores_the_filters_the_list_and_the_place(page, report):
    visit(page, report, "#puzzles")
    page.select_option("[name=result]", "wrong")
    page.select_option("[name=route]", "right")
    assert listed(page) == ["201/9", "201/10"]
    step(page, page.go_back)
    assert (page.input_value("[name=route]"), len(listed(page))) == ("", 10)
    page.goto("about:blank")
    page.go_back()
    assert (page.input_value("[name=result]"), len(listed(page))) == ("wrong", 10)

    step(page, page.click, "#clear")
    page.click("#more")
    page.locator("h3 >> text=202/15").focus()
    scroll = page.evaluate("scrollY")
    step(page, page.keyboard.press, "Enter")
    assert page.url.endswith("#puzzle?id=202/15") and listed(page) == ["202/15"]
    step(page, page.go_back)
    assert len(listed(page)) == 40 and page.evaluate("scrollY") == scroll > 1000
    assert page.inner_text(":focus") == "202/15"

    page.select_option("[name=result]", "right")
    filters, first = (page.locator(part).first.bounding_box() for part in ("#filters", "article"))
    assert first["y"] == pytest.approx(filters["y"] + filters["height"], abs=2)


@browser_test
def test_a_puzzle_has_an_address_and_neighbours(page, report):
    visit(page, report, "#puzzles?flag=replies_cut")
    assert page.inner_text("article").count("Think.") < 50
    step(page, page.click, "text=read it all")
    assert page.inner_text("article").count("Think.") == 200

    visit(page, report, "#puzzle?id=201/9&result=wrong")
    assert page.inner_text("#position") == "9 of 10"
    step(page, page.click, "#next")
    assert listed(page) == ["201/10"] and page.get_attribute("#next", "href") is None
    assert all(words in page.inner_text("article") for words in ("unanswered", "request failed", "400: filtered"))

    for address, words in {
        "#puzzle?id=gone": "no puzzle with the id gone",
        "#puzzles?skill=constructor&__proto__=%": "No puzzle matches",
        "#nowhere": "30 of 40 right",
    }.items():
        visit(page, report, address)
        assert words in page.inner_text("main")


@browser_test
def test_the_keyboard_keeps_its_place_and_pictures_enlarge(page, report):
    visit(page, report, "#puzzles")
    page.focus("#more")
    page.keyboard.press("Enter")
    assert page.inner_text(":focus") == "202/11"

    page.keyboard.press("Shift+Tab")
    small = page.locator(":focus img").bounding_box()
    page.keyboard.press("Enter")
    assert page.locator("#large").bounding_box()["height"] > 2 * small["height"]
    assert page.get_attribute("#large", "alt").endswith("202/11")
    page.keyboard.press("Escape")
    assert not page.is_visible("#large") and page.get_attribute(":focus img", "alt").endswith("202/11")


@browser_test
def test_back_closes_a_picture_and_the_list_keeps_its_place(page, report):
    visit(page, report, "#puzzle?id=202/15")
    step(page, page.click, "#next")
    for close in (page.go_back, lambda: page.keyboard.press("Escape")):
        page.click(".picture")
        assert page.is_visible("#large")
        close()
        page.wait_for_function("() => !history.state.isZoomed && !zoom.open")
        assert listed(page) == ["202/16"]

    step(page, page.click, "#list")
    assert page.inner_text(":focus") == "202/16" and 0 < page.locator(":focus").bounding_box()["y"] < 400
    step(page, page.go_back)
    step(page, page.go_back)
    assert listed(page) == ["202/15"]


@browser_test
def test_the_routers_matrix_holds_every_puzzle(page, puzzles, tmp_path):
    answers = [answer(p, route="key", routed_skill="order" if at < 3 else "path") for at, p in enumerate(puzzles)]
    write_report(path := tmp_path / "r.html", "r", puzzles, answers, score(puzzles, answers))
    visit(page, path, "#breakdown")
    assert sorted(map(int, page.locator("#confusion td a").all_inner_texts())) == [3, 17, 20]


@browser_test
def test_a_card_marks_a_wrong_choice_and_a_cut_or_absent_caption(page, report):
    visit(page, report, "#puzzles?root=201")

    def badges(number):
        return page.locator("article").nth(number - 1).locator("h4").first.locator(".badge").all_inner_texts()

    def bar(option):
        colour = page.eval_on_selector(f"li.{option} .probability i", "(i) => getComputedStyle(i).backgroundColor")
        return list(map(int, re.findall(r"\d+", colour)))

    assert badges(2) == ["wrong", "wrong route", "caption cut"]
    assert badges(3) == ["wrong", "wrong route", "no caption"]
    assert badges(11) == ["right"]
    assert max(bar("mistake")) == bar("mistake")[0] and max(bar("key")) == bar("key")[1]  # Red, and green.


@browser_test
def test_two_runs_side_by_side(page, report):
    visit(page, report, "#comparison")

    assert page.inner_text("#gain").startswith("ours against theirs: +25.0")
    assert [row[1] for row in rows(page, "#versus")[1:]] == ["20", "10", "10", "0", "30"]
    assert rows(page, "#differences")[1:] == [["sam.enabled", "true", "false"]]
    for by in ("root", "skill"):
        lost, gained = (row[-1] for row in rows(page, f"#versus-by-{by}")[1:])
        assert re.fullmatch(r"−50\.0 −\S+ to −\S+ worse", lost) and re.fullmatch(
            r"\+100\.0 \+\S+ to \+100\.0 better", gained
        )
    step(page, page.click, "#versus-by-root >> text=201")
    assert listed(page) == [f"201/{number}" for number in range(1, 11)]
    assert page.locator("article").first.locator("h4").last.inner_text().split() == ["theirs", "right"]


@browser_test
def test_tables_download(page, report, puzzles, routed):
    visit(page, report, "#tables")
    result = score(puzzles, routed, fixed_roots=True, subset="40 of the test split's 200 puzzles")

    assert download(page, "scores.tex").decode() == score_table(result, "ours").text("latex")
    assert download(page, "by-root.md").decode() == breakdown_table(result, "root").text("markdown")
    table = list(csv.DictReader(download(page, "puzzles.csv").decode().splitlines()))
    assert [sum(int(row[f"{name}: right"]) for row in table) for name in ("ours", "theirs")] == [30, 20]


@browser_test
def test_nothing_is_clipped_on_a_phone(page, report):
    page.set_viewport_size({"width": 375, "height": 700})
    for view in (*VIEWS, "puzzle?id=201/4"):
        visit(page, report, f"#{view}")
        too_wide = page.eval_on_selector_all(
            "html, .scroll, .panel, article",
            "(all) => all.filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.innerText)",
        )
        assert not too_wide and page.is_visible(f"#view-{view.partition('?')[0]}"), view


@browser_test
def test_text_stays_text(page, puzzles, tmp_path):
    texts = dict.fromkeys(("group", "question", "rationale"), HOSTILE)
    puzzle = replace(puzzles[0], id=HOSTILE + "1", options=(HOSTILE, *"BCDE"), tags=(HOSTILE,), **texts)
    keys = ("caption", "pairs", "route", "routed_skill", "reading")
    answers = [answer(puzzle, failures=[HOSTILE], replies_failed=1, **dict.fromkeys(keys, HOSTILE))]
    origin = Origin(data=HOSTILE, split=HOSTILE, models={HOSTILE: HOSTILE}, settings={HOSTILE: HOSTILE})
    other = beside([puzzle], answers, HOSTILE, HOSTILE + "2", answers)
    result, curves = score([puzzle], answers, subset=HOSTILE), {HOSTILE: {"loss": {0: 1.0}}}
    write_report(path := tmp_path / "r.html", HOSTILE, [puzzle], answers, result, curves, origin=origin, other=other)

    for view in VIEWS:
        visit(page, path, f"#{view}")
        assert view == "tables" or HOSTILE[:-2] in page.inner_text("main")
        assert page.title() != "run" and page.locator("img[src=x]").count() == 0
    visit(page, path, "#breakdown")
    step(page, page.click, "#by-tag a")
    step(page, page.click, "article h3 a")
    assert page.inner_text("article").count(HOSTILE[:-2]) == 19


@browser_test
def test_open_answers_many_options_and_a_lost_picture(page, puzzles, tmp_path, caplog):
    open_ended = replace(puzzles[0], options=(), answer=None, answer_text="twelve", picture=tmp_path / "gone.png")
    many = replace(puzzles[1], options=tuple(map(str, range(26))), answer=25, answer_text="25")
    answers = [Prediction(source=None, id=open_ended.id, choice=None, generated="ten")]
    write_report(path := tmp_path / "r.html", "r", [open_ended, many], answers, score([open_ended, many], answers))
    visit(page, path, "#puzzles")

    first, second = (" ".join(text.split()) for text in page.locator("article").all_inner_texts())
    assert all(words in first for words in ("gone.png could not be read", "Wrote: ten", "Right answer: twelve"))
    assert "gone.png" in caplog.text
    assert "unanswered" in second and "Z 25right answer" in second


@browser_test
def test_a_runs_report_with_its_controls(cli, trained, page, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    assert (run / "report.html").exists()
    assert "Options rotated, 3 puzzles" in cli("report", run, "--shuffle", "--rotate", "--redraw").stdout
    assert "left alone" in cli("report", run, "--out", run / "score.json", code=2).stderr

    visit(page, run / "report.html")

    assert all(row in page.inner_text("#baselines") for row in ("Chance", "Best single letter", "Guess from"))
    assert all(fact in page.inner_text("#facts") for fact in ("InstructBLIP", "Captioner", "instance", "Seed"))
    routes = sorted({each.trace["route"] for each in read_answers(run / "predictions.jsonl")})
    assert [row[0] for row in rows(page, "#models")[1:]] == [f"The {route} model" for route in routes]
    assert rows(page, "#controls")[0] == ["", "Pictures shuffled", "Options rotated", "Options redrawn"]
    assert [row[0] for row in rows(page, "#controls-by-skill")] == ["Skill", "measure", "pattern"]
    step(page, page.click, "#tabs >> text=Training")
    assert page.locator("#view-training h2").all_inner_texts() == ["The key model", "The value model"]
    step(page, page.click, "#tabs >> text=Puzzles")
    assert all(part in page.inner_text("article") for part in ("Caption", "Questions and answers", "router said", "%"))
    page.wait_for_function("() => [...document.images].filter((image) => image.naturalWidth).length === 3 + 6")


def test_a_servers_credentials_stay_out_of_the_page():
    settings = {"solver": {"server": {"url": "https://me:p@ss@host:8000/v1?key=secret"}}, "seed": 0}
    assert facts.flat_settings(settings) == {"solver.server.url": "https://host:8000/v1", "seed": "0"}
    assert facts.flat_settings({"solver": {"api_key": "sk-1"}}) == {"solver.api_key": "..."}
    origin = Origin(models={"reasoner": "qwen at http://me:pass@host/v1"})
    assert facts.facts(origin) == {"Reasoner": "qwen at http://host/v1"}


def test_a_large_run_is_sampled_and_shrunk_to_the_budget(puzzles, monkeypatch, tmp_path):
    monkeypatch.setattr(report_page, "BUDGET", 150_000)
    monkeypatch.setattr(cards, "MOST_CARDS", 30)
    many = [replace(puzzle, picture=tmp_path / f"{number}.png") for number, puzzle in enumerate(puzzles)]
    for number, puzzle in enumerate(many):
        Image.frombytes("L", (200, 100), random.Random(number).randbytes(20_000)).save(puzzle.picture)
    answers = [replace(answer(p, reasoning="Start " + "<é>" * 5000 + " end"), probabilities=()) for p in many]
    write_report(path := tmp_path / "report.html", "large", many, answers, score(many, answers))

    data = json.loads(re.search(r'id="data">(.*?)</script>', path.read_text())[1])
    assert 100_000 < path.stat().st_size <= 150_000
    assert (len(data["cards"]), data["total"], data["cards"][-1]["id"]) == (30, 40, "202/19")
    assert re.fullmatch(r"Start .* \[…\] .* end", data["cards"][0]["answers"][0]["notes"][0][1])


def test_a_large_table_is_gzipped_or_left_out(puzzles, routed, monkeypatch):
    def files():
        return downloads.downloads("run", puzzles, routed, score(puzzles, routed), None)["One row a puzzle"]

    def content(file):
        return base64.b64decode(file.address.partition(",")[2])

    [plain] = files()
    monkeypatch.setattr(downloads, "LARGEST_PLAIN", 1000)
    [packed] = files()
    assert packed.name == "puzzles.csv.gz" and gzip.decompress(content(packed)) == content(plain)
    monkeypatch.setattr(downloads, "LARGEST_GZIPPED", 100)
    assert files() == []


@pytest.mark.slow
def test_6300_real_puzzles_open_within_3_seconds_and_50_megabytes(real_data, all_rows, page, tmp_path):
    """Two models' published answers. Each puzzle has a file of its own, linked to a sample picture of its root."""
    pictures = {}
    for puzzle in read_puzzles(real_data / "smart101-sample"):
        pictures.setdefault(puzzle.root, []).append(puzzle.picture)
    published = {}
    for name in ("llava_dpt", "bakllava"):
        items = json.loads(lzma.decompress((real_data / "replies" / f"smart101-{name}.json.xz").read_bytes()))
        published[name] = {item["im"]: item["answer_llava"].strip() for item in items}
    puzzles = [puzzle for puzzle in read_puzzles(all_rows) if puzzle.picture.name in published["bakllava"]]
    for number, puzzle in enumerate(puzzles):
        own = pictures[puzzle.root]
        (tmp_path / puzzle.picture.name).symlink_to(own[number % len(own)])
    puzzles = [replace(puzzle, picture=tmp_path / puzzle.picture.name) for puzzle in puzzles]
    choices = {letter: number for number, letter in enumerate(LETTERS[:5])}
    trace = {"caption": "Some words. " * 40, "pairs": "Why? So. " * 50}  # About as long as the `paper` preset's.
    first, second = (
        [Prediction(source=None, id=p.id, choice=choices.get(replies[p.picture.name]), trace=trace) for p in puzzles]
        for replies in published.values()
    )
    other = beside(puzzles, first, "LLaVA", "BakLLaVA", second)
    write_report(path := tmp_path / "report.html", "LLaVA", puzzles, first, score(puzzles, first), other=other)

    began = time.perf_counter()
    visit(page, path, "#puzzles")
    assert page.inner_text("#count") == "6,300 of 6,300"
    seconds = time.perf_counter() - began
    sides = page.evaluate(
        """Promise.all(pictures.filter((_, number) => number % 20 === 0).map(async (src) => {
            const image = Object.assign(new Image(), { src });
            await image.decode();
            return Math.max(image.width, image.height);
        }))"""
    )
    side = sorted(sides)[len(sides) // 2]
    print(f"{path.stat().st_size / 1e6:.1f} MB, opened in {seconds:.2f} s; the median picture has {side} px")
    assert seconds < 3 and path.stat().st_size < 50e6 and side >= 280
    page.select_option("[name=versus]", "differ")
    differ = sum(answer_text(p, a) != answer_text(p, b) for p, a, b in zip(puzzles, first, second, strict=True))
    assert page.inner_text("#count") == f"{differ:,} of 6,300"
    step(page, page.click, "#tabs >> text=Tables")
    assert len(download(page, "puzzles.csv").splitlines()) > 6300
