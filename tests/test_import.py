"""Real records of the other data sets, in their authors' form and in the hub's columns."""

import base64
import csv
import io
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from smart_solver import pipeline
from smart_solver.config import DataSettings
from smart_solver.data.importers import rows
from smart_solver.data.importers.items import Row
from smart_solver.data.importers.sets import scienceqa
from smart_solver.data.sources import read_puzzles, select_split
from smart_solver.errors import InputError
from smart_solver.runtime.pictures import open_picture


@pytest.fixture
def extra(real_data):
    return real_data / "extra"


@pytest.fixture
def imported(tmp_path_factory):
    def convert(name, source, pictures=True):
        out = tmp_path_factory.mktemp("imported")
        account = pipeline.import_set(name, source, out, pictures)
        left_out = (out / "left-out.jsonl").read_text().splitlines()
        assert len(left_out) == account.rows.total() - account.rows["kept"]
        return {puzzle.id: puzzle for puzzle in read_puzzles(out)}, dict(account.rows)

    return convert


def json_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def table(path):
    csv.field_size_limit(2**28)
    return list(csv.DictReader(io.StringIO(path.read_text(encoding="utf-8")), delimiter="\t"))


@pytest.mark.parametrize(
    ("name", "source", "pictures", "counts"),
    [
        ("mathvista", "mathvista", False, {"kept": 22}),
        ("MATH-Vision", "mathvision", False, {"kept": 3040}),
        ("mathverse", "mathverse", False, {"kept": 20, "not multiple choice": 6, "faulty": 2}),
        ("raven", "raven/RAVEN-10000", True, {"kept": 9}),
        ("iconqa", "iconqa", True, {"kept": 18, "not multiple choice": 3}),
        ("scienceqa", "scienceqa", True, {"kept": 22}),
        ("mmmu", "mmmu", False, {"kept": 21}),
        ("mmbench", "mmbench/MMBench_DEV_EN_reassembled.tsv", True, {"kept": 10, "circular copy": 11}),
        ("mmstar", "mmstar", False, {"kept": 21, "faulty": 1}),
        ("coco-mmr", "coco_mmr/new_test.json", False, {"kept": 20}),
        ("PuzzleVQA", "puzzlevqa", False, {"kept": 1800}),
        ("algopuzzlevqa", "algopuzzlevqa", False, {"kept": 36}),
    ],
)
def test_every_row_is_accounted_for(imported, extra, name, source, pictures, counts):
    puzzles, found = imported(name, extra / source, pictures)
    assert (found, len(puzzles)) == (counts, counts["kept"])
    assert not any("<image" in " ".join((p.question, *p.options)) for p in puzzles.values())
    assert all(p.text_only or open_picture(p.picture) for p in puzzles.values() if pictures)


def test_the_known_traps(imported, extra):
    vista = imported("mathvista", extra / "mathvista", False)[0]
    records = json.loads((extra / "mathvista" / "testmini.json").read_text(encoding="utf-8"))
    assert all(puzzle.answer_text == records[pid]["answer"] for pid, puzzle in vista.items())
    assert "None" in vista["771"].options
    verse = imported("mathverse", extra / "mathverse" / "testmini_text_only.json")[0]
    assert [verse[n].answer for n in ("339", "429", "430", "517", "525")] == [0, 1, 0, 2, 5]
    assert verse["1"].options == ("40°", "60°", "120°", "140°") and verse["1"].question.endswith("is ()")
    star = imported("mmstar", extra / "mmstar", False)[0]
    assert (star["268"].answer_text, star["391"].options[2], star["945"].options) == ("None", "None", ("Yes", "No"))
    assert star["1296"].options == ("(A)", "(B)", "(C)", "(D)") and star["776"].question.startswith("What is the diff")
    bench = imported("mmbench", extra / "mmbench" / "two_options_no_image.tsv", False)[0]
    assert len(bench["241"].options) == 2 and "\n" in bench["241"].context


def test_open_questions_keep_their_answer_and_the_form_it_is_judged_in(imported, extra, tmp_path):
    vista = imported("mathvista", extra / "mathvista", False)[0]
    assert (vista["824"].options, vista["824"].answer_text, vista["824"].tags) == ((), "0.13", ("float",))
    assert vista["824"].question.endswith("candy? (Unit: $) Round the answer to 2 decimal places.")
    account = pipeline.import_set("mathvista", extra / "mathvista", tmp_path, False, open_questions=False)
    assert account.rows == {"kept": 19, "not multiple choice": 3}


def test_a_question_that_is_only_its_picture_and_ten_options(imported, real_data):
    _, drawn, ten = imported("mmmu", real_data / "faults" / "mmmu" / "rows.jsonl")[0].values()
    assert (drawn.question, len(ten.options)) == ("Answer the question in the picture.", 10)


def test_puzzlevqa_is_grouped_and_tagged_by_type(imported, extra):
    venn = imported("puzzlevqa", extra / "puzzlevqa" / "data" / "venn.json", False)[0]["venn_0000"]
    assert (venn.root, venn.tags, venn.answer, venn.answer_text) == ("venn", ("venn",), 2, "1")
    assert venn.rationale.startswith("There are 3") and venn.rationale.endswith("should be 1.")


def test_ravens_letters_stand_over_its_candidates(imported, extra):
    file = extra / "raven" / "RAVEN-10000" / "center_single" / "RAVEN_16_val.npz"
    [puzzle], arrays = imported("raven", file)[0].values(), np.load(file)
    picture = np.array(open_picture(puzzle.picture).convert("L"))

    assert (puzzle.id, puzzle.split, puzzle.answer) == ("center_single/16", "val", arrays["target"])
    for option, panel in enumerate(arrays["image"][8:]):
        top, left = 614 + 236 * (option // 4), 98 + 180 * (option % 4)
        assert np.array_equal(picture[top : top + 160, left : left + 160], panel)
        assert picture[top - 50 : top - 8, left : left + 160].min() == 0


def cell(path):
    return {"bytes": path.read_bytes(), "path": None}


def png(panel):
    Image.fromarray(panel).save(content := io.BytesIO(), "PNG")
    return {"bytes": content.getvalue(), "path": None}


def hub_form(name, extra):
    """The real records in the hub's documented columns: the file's name, its rows, and the authors' copy."""
    folder, any_picture = extra / name, cell(extra / "mathvista" / "images" / "540.jpg")
    if name == "mathvista":
        records = json.loads((folder / "testmini.json").read_text(encoding="utf-8")).values()
        return "data/testmini", [record | {"decoded_image": any_picture} for record in records], folder
    if name == "mathvision":
        records = json_lines(source := folder / "data" / "with-images.jsonl")[:30]
        return "data/test", [record | {"decoded_image": cell(folder / record["image"])} for record in records], source
    if name == "mathverse":
        records = json.loads((source := folder / "testmini_text_only.json").read_text(encoding="utf-8"))
        return "testmini_text_only/testmini_text_only", records, source
    if name == "raven":
        arrays = np.load(source := folder / "RAVEN-10000" / "center_single" / "RAVEN_16_val.npz")
        panels = list(map(png, arrays["image"]))
        record = {"panels": panels[:8], "choices": panels[8:], "target": int(arrays["target"]), "id": 16}
        return "center_single/validation", [record], source
    if name == "iconqa":
        records = []
        for file in sorted(folder.glob("choose_*/*/data.json")):
            record = json.loads(file.read_text())
            shown = {f"choice_image_{n}": file.with_name(f"choice_{n}.png") for n in (0, 1)}
            record |= {column: cell(path) if path.exists() else None for column, path in shown.items()}
            record |= {"answer": record["choices"][record["answer"]], "choices": ",".join(record["choices"])}
            records.append(record | {"question_id": file.parent.name, "query_image": cell(file.with_name("image.png"))})
        return "data/val", records, folder
    if name == "scienceqa":
        records = json.loads((folder / "problems.json").read_text(encoding="utf-8"))
        for pid, record in records.items():
            record["image"] = record["image"] and cell(folder / "images" / record.pop("split") / pid / "image.png")
        return "data/test", list(records.values()), folder
    if name == "mmmu":
        records = json_lines(source := folder / "mmmu_pro_image_options.jsonl")
        return "Music/test", [r | {k: cell(folder / v) for k, v in r.items() if "image_" in k} for r in records], source
    if name == "mmbench":
        records = table(source := folder / "MMBench_DEV_EN_reassembled.tsv")
        records = [{column: value or "nan" for column, value in record.items()} for record in records]
        decoded = [{"bytes": base64.b64decode(r["image"] + "==") if len(r["image"]) > 64 else None} for r in records]
        return "en/dev", [r | {"image": image} for r, image in zip(records, decoded, strict=True)], source
    return "data/val", [record | {"image": any_picture} for record in table(folder / "MMStar_no_images.tsv")], folder


def write_parquet(folder, stem, records):
    parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    (file := folder / f"{stem}-00000-of-00001.parquet").parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(arrow.Table.from_pylist(records), file)


@pytest.mark.parametrize(
    "name", ["mathvista", "mathvision", "mathverse", "raven", "iconqa", "scienceqa", "mmmu", "mmbench", "mmstar"]
)
def test_the_hubs_form_gives_the_authors_puzzles(imported, extra, tmp_path, name):
    stem, records, source = hub_form(name, extra)
    write_parquet(tmp_path, stem, records)
    has_pictures = name not in ("mathvista", "mmstar")

    (hubs, counts), (authors, _) = imported(name, tmp_path), imported(name, source, has_pictures)

    def content(p):
        return p.question, p.context, p.options, p.answer, p.rationale, has_pictures and p.picture and p.picture.name

    assert sum(counts.values()) == len(records)
    assert len(hubs) >= min(len(authors), len(records)) * 2 / 3
    assert {content(puzzle) for puzzle in hubs.values()} <= {content(puzzle) for puzzle in authors.values()}
    assert name == "scienceqa" or hubs.keys() <= authors.keys()


def serve_locally(monkeypatch, hub_id, folder):
    datasets = pytest.importorskip("datasets")

    def locally(function, name, *rest, **options):
        assert name == hub_id
        return function(str(folder), *rest, **options)

    for function in ("get_dataset_config_names", "load_dataset"):
        monkeypatch.setattr(datasets, function, partial(locally, getattr(datasets, function)))


def test_a_hub_id_streams_through_datasets(imported, extra, tmp_path, monkeypatch):
    stem, records, _ = hub_form("mathvision", extra)
    for name in (stem, "data/testmini"):
        write_parquet(tmp_path, name, records)
    splits = "".join(f"  - split: {split}\n    path: data/{split}-*\n" for split in ("test", "testmini"))
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n- config_name: default\n  data_files:\n{splits}---\n")
    serve_locally(monkeypatch, "MathLLMs/MathVision", tmp_path)
    puzzles, counts = imported("mathvision", None)

    assert counts == {"kept": 30}
    assert all(puzzle.split == "test" and open_picture(puzzle.picture) for puzzle in puzzles.values())


def test_a_vision_only_version_takes_its_options_from_a_worded_one(imported, extra, tmp_path):
    worded = json.loads((extra / "mathverse" / "testmini_text_only.json").read_text(encoding="utf-8"))[1]
    drawn = worded | {"sample_index": "5", "problem_version": "Vision Only", "question": ""}
    (tmp_path / "testmini.json").write_text(json.dumps([worded, drawn]))
    first, second = imported("mathverse", tmp_path, False)[0].values()
    assert (second.options, second.answer, second.group) == (tuple("ABCD"), first.answer, first.group)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image": "absent.png"}, "missing; --skip-pictures"),
        ({"image": "../outside.png"}, "outside the data folder"),
        ({"image": "test.jsonl"}, "its picture cannot be used"),
        ({"answer": "F"}, "not the letter of one of its 2 options"),
        ({"answer": None}, "1 no answer"),
    ],
)
def test_a_bad_row_is_named_and_leaves_no_folder(tmp_path, change, cause):
    record = {"id": "1", "question": "Which?", "options": ["x", "y"], "answer": "A"} | change
    (tmp_path / "test.jsonl").write_text(json.dumps(record))
    with pytest.raises(InputError, match=cause):
        pipeline.import_set("mathvision", tmp_path / "test.jsonl", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["test.jsonl"]


def test_rows_are_read_as_they_are_needed(tmp_path):
    (tmp_path / "test.jsonl").write_text('{"id": 1}\nnot JSON')
    stream = rows.file_rows(tmp_path / "test.jsonl")
    assert next(stream).text("id") == "1"
    with pytest.raises(InputError, match="line 2"):
        next(stream)


def test_a_set_keeps_its_splits_and_prints_its_licence(cli, extra, tmp_path):
    assert "CC BY-NC-SA" in cli("import", "scienceqa", extra / "scienceqa", "--out", tmp_path / "set").stdout
    assert json.loads(cli("check", tmp_path / "set", "--json").stdout) == {
        "puzzles": 22,
        "train": 4,
        "val": 2,
        "test": 16,
    }
    assert "left alone" in cli("import", "scienceqa", extra / "scienceqa", "--out", tmp_path / "set", code=2).stderr
    cli("import", "mmstar", extra / "mmstar", "--skip-pictures", "--out", tmp_path / "val-only")
    assert len(select_split(read_puzzles(tmp_path / "val-only"), tmp_path / "val-only", None, DataSettings())) == 21


def test_a_table_streams_from_the_hub(imported, extra, tmp_path, monkeypatch):
    stem, records, _ = hub_form("mathvision", extra)
    write_parquet(tmp_path, stem, records[:5])
    serve_locally(monkeypatch, "someone/benchmark", tmp_path)
    puzzles, counts = imported("table", "someone/benchmark")
    assert counts == {"kept": 5}
    assert ["ABCDE"[puzzle.answer] for puzzle in puzzles.values()] == [record["answer"] for record in records[:5]]
    assert all(puzzle.split == "test" and open_picture(puzzle.picture) for puzzle in puzzles.values())


def test_a_scienceqa_hint_of_spaces_is_no_context():
    record = {"question": "Which?", "choices": ["a", "b"], "answer": 0, "grade": "grade2", "subject": "natural science"}
    assert "NO" in scienceqa(Row("1", record | {"hint": " "}, "test", Path())).tags
