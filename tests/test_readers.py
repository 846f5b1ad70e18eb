import csv
import io
import json
import re
from dataclasses import replace

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smart_solver import pipeline
from smart_solver.data import smart101
from smart_solver.data.sources import read_puzzles, read_to_submit
from smart_solver.data.tables import cell as cell_of
from smart_solver.data.tables import parse_fields, plain_id, read_records
from smart_solver.errors import InputError
from smart_solver.puzzle import LETTERS, Skill

HEADER = "id,Question,image,A,B,C,D,E,Answer,Note"
CLEAN = f"{HEADER}\n1,How many?,a.png,1,2,3,4,5,B,\n2,Which one?,b.png,NA,NAN,x,y,z,E,\n"


def read(folder, text, name="puzzles.csv"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_puzzles(folder / name)


def test_the_clean_file(tmp_path):
    first, second = read(tmp_path, CLEAN)
    assert (first.id, first.question, first.answer, first.answer_text) == ("1", "How many?", 1, "2")
    assert first.picture == tmp_path / "img" / "a.png"
    assert second.options == ("NA", "NAN", "x", "y", "z")


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(HEADER, HEADER.upper()),
        CLEAN.replace("\n", "\n,,,,,,,,,\n\n"),
        CLEAN.replace(",B,\n", ",b,\n"),
        CLEAN.replace("\n", ",,\n"),
        "My puzzles,,,\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.rstrip(),
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_reads_like_the_clean_one(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (CLEAN.replace(",B,\n", ",F,\n"), "line 2: the answer 'F' is not an option"),
        (CLEAN.replace(",B,\n", ",2,\n"), "line 2: the answer '2' is not an option's letter"),
        (CLEAN.replace(",B,\n", ",,\n"), "line 2: the answer is empty"),
        (CLEAN.replace("\n2,", "\n1,"), "line 3: the id '1' is repeated"),
        (CLEAN.replace("\n2,", "\n,"), "line 3: the id is empty"),
        (CLEAN.replace("How many?", "Well, how many?"), "line 2: 11 cells under 10 columns"),
        (CLEAN.replace("How many?", '"How many?'), "stray quotation mark"),
        (CLEAN.replace("How many?", "x" * 10_001), "line 2: the question is over the limit"),
        (CLEAN.replace(",4,5,B,", ""), "line 2: the row ends before"),
        (CLEAN.replace("a.png", "../a.png"), "line 2: the picture '../a.png' is outside"),
        (CLEAN.replace("a.png", "/etc/a.png"), "is outside the data folder"),
        (CLEAN.replace("Question", "Text"), r"no header with the column\(s\) question"),
        (CLEAN.replace("Note", "answer"), "'answer' appears twice"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("Note", "Weight").replace(",B,\n", ",B,2\n"), "line 3: the weight is empty"),
        (CLEAN.replace("How many?", '"How').replace("one?", '7"'), "line 2: a quoted cell runs on"),
        (CLEAN.replace("Note", "Weights"), "the column 'weights' would be ignored"),
        (CLEAN.replace("Answer", "Correct answer"), "call it 'answer'"),
        (CLEAN.replace(",Note", ",,").replace("How many?", "Well, how?"), "11 cells under 9 columns"),
        (HEADER, "no puzzles"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_fault_is_named_with_its_place(tmp_path, broken, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, broken)


def test_every_fault_is_named_at_once(tmp_path):
    with pytest.raises(InputError) as raised:
        read(tmp_path, CLEAN.replace(",B,\n", ",F,\n").replace(",E,\n", ",G,\n"))
    assert len(raised.value.problems) == 2


def test_a_link_cannot_lead_out_of_the_data_folder(tmp_path):
    (tmp_path / "data" / "img").mkdir(parents=True)
    (tmp_path / "private.png").touch()
    (tmp_path / "data" / "img" / "a.png").symlink_to(tmp_path / "private.png")
    with pytest.raises(InputError, match="outside the data folder"):
        read(tmp_path / "data", CLEAN)


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (",,,,", tuple("ABCDE")),
        ("x,,y,z,w", ("x", "", "y", "z", "w")),
        ("yes,no,,,", ("yes", "no")),
        ("w,x,y,z,", tuple("wxyz")),
    ],
)
def test_blank_options(tmp_path, cells, options):
    assert read(tmp_path, f"{HEADER}\n1,Q?,a.png,{cells},B,\n")[0].options == options


def test_nine_options_with_skill_weight_and_no_picture(tmp_path):
    text = "id;question;image;a;b;c;d;e;f;g;h;i;answer;skill;weight\nx;Q?;;1;2;3;4;5;6;7;8;9;I;Arithmetic;2,5\n"
    [puzzle] = read(tmp_path, text)
    assert (puzzle.answer, puzzle.skill, puzzle.weight, puzzle.text_only) == (8, Skill.MATH, 2.5, True)


cell = st.text('ab ,;\t|"\né=<', min_size=1, max_size=8).map(str.strip).filter(bool)


@given(st.lists(st.lists(cell, min_size=6, max_size=6), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_text_survives_and_no_row_is_dropped(tmp_path_factory, rows, separator):
    text = io.StringIO()
    numbered = [[number, row[0], "a.png", *row[1:], "A", ""] for number, row in enumerate(rows)]
    csv.writer(text, delimiter=separator).writerows([HEADER.split(","), *numbered])
    puzzles = read(tmp_path_factory.getbasetemp(), text.getvalue())
    assert [[puzzle.question, *puzzle.options] for puzzle in puzzles] == rows


def test_the_release_with_its_quirks(tmp_path):
    release = tmp_path / "SMART101-release-v1"
    overlong = CLEAN.replace(",B,\n", ",B,a note,with,commas\n")
    for root, name in ((9, "puzzle_9.csv"), (62, "puzzle_63.csv")):
        (release / "SMART101-Data" / str(root)).mkdir(parents=True)
        (release / "SMART101-Data" / str(root) / name).write_text(overlong)
    (release / "puzzle_type_info.csv").write_bytes(b"puzzle_id,type\r9,math\r62,order\r")

    puzzles = read_puzzles(tmp_path)

    assert puzzles == read_puzzles(release) == read_puzzles(release / "SMART101-Data")
    assert [(p.id, p.answer, p.skill.expert, p.text_only) for p in puzzles[::2]] == [
        ("9/1", 1, "value", True),
        ("62/1", 1, "key", False),
    ]
    assert "note" not in repr(puzzles).replace(str(tmp_path), "")


ODD_CELLS = ["", " ", " C ", "c", "F", "1", "x" * 1001, "x" * 10_001, '"a, b"', '"a\nb"', '"', "a,b", "../a.png", "a\0"]


@given(st.dictionaries(st.integers(0, 29), st.sampled_from(ODD_CELLS), max_size=2), st.sampled_from([0, 1, 2, 5]))
def test_the_release_reads_the_same_by_columns_as_by_rows(tmp_path_factory, odd, blanks):
    cells = CLEAN.replace("\n", ",").split(",")
    cells[13 : 13 + blanks] = [""] * blanks
    cells = [odd.get(at, cell) for at, cell in enumerate(cells)]
    release = tmp_path_factory.getbasetemp() / "by-columns"
    (release / "9").mkdir(parents=True, exist_ok=True)
    (release / "9" / "puzzle_9.csv").write_text("\n".join(",".join(cells[at : at + 10]) for at in (0, 10, 20)))

    def outcome():
        try:
            return read_puzzles(release)
        except InputError as error:
            return error.problems

    usual = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(smart101, "_read_as_shipped", lambda *_: None)
        assert outcome() == usual


@pytest.mark.parametrize("options", ["1,2,3,4,5", ",,,,", "1,2,3,4,"])
def test_the_release_as_it_ships_is_read_by_columns(tmp_path, monkeypatch, options):
    (tmp_path / "9").mkdir()
    (tmp_path / "9" / "puzzle_9.csv").write_text(f"{HEADER}\n1,Q?,a.png,{options},B,a note,with commas\n\n")
    monkeypatch.delattr(smart101, "read_puzzle_csv")
    assert [(puzzle.id, len(puzzle.options), puzzle.answer) for puzzle in read_puzzles(tmp_path)] == [("9/1", 5, 1)]


def test_a_hidden_challenge_file_may_lack_answers_weights_and_modality(tmp_path):
    item = {"Id": "7", "Question": "Q?", "Image": "7.png", "A": "1", "B": "2", "C": "3", "D": "4", "E": "5"}
    [puzzle] = read(tmp_path, json.dumps({"VLAR": [{key: key for key in item}, item]}), "VLAR-test.json")
    assert (puzzle.id, puzzle.answer, puzzle.weight) == ("7", None, 1)
    assert puzzle.picture == tmp_path / "test-images" / "7.png"


@pytest.mark.parametrize(("text", "cause"), [("{", "not valid JSON"), ("[]", "VLAR"), ('{"VLAR": [3]}', "item 1")])
def test_a_broken_challenge_file(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text, "VLAR-test.json")


def test_twenty_six_options(tmp_path):
    text = f"id,question,{','.join(LETTERS)},answer\n1,Q?,{','.join(map(str, range(26)))},z\n"
    [puzzle] = read(tmp_path, text)
    assert (len(puzzle.options), puzzle.answer_text, puzzle.can_rotate) == (26, "25", True)
    assert not replace(puzzle, options=(*puzzle.options[:-1], "K and L")).can_rotate
    with pytest.raises(InputError, match="no letter left out"):
        read(tmp_path, text.replace(",M,", ",other,"))


def test_a_late_letter_is_no_option_or_label(tmp_path):
    [puzzle] = read(tmp_path, "id,question,X,A,B,N,answer,note\n1,Q?,7,X,Y,9,B,see,x\n")
    assert (puzzle.options, puzzle.can_rotate) == (("X", "Y"), True)


ITEM = {"Id": "7", "Question": "Q?", "Image": "7.png", "Modality": "V+L", "Answer": "A", "Weight": "2"}
ITEM |= dict(zip("ABCDE", "12345", strict=True))
FIVE = tuple("12345")


def changed(*without, **changes):
    return json.dumps({key: value for key, value in ITEM.items() if key not in without} | changes)


@pytest.mark.parametrize(
    ("odd", "cause", "repaired"),
    [
        (changed(Question=""), "the question is empty", {"question": "", "options": FIVE}),
        (changed(Question="x" * 20_000), "over the limit", {"question": "x" * 10_000}),
        (changed(Question="a\ud800b"), "broken character", {"question": "a?b"}),
        (changed(Question="a#b").replace("#", "\udce9"), "broken character", {"question": "a?b"}),
        (changed(B="", D=""), "option B is empty", {"options": ("1", "", "3", "", "5")}),
        (changed("C"), "no letter left out", {"options": ("1", "2", "", "4", "5")}),
        (changed(*"ABCDE"), "this has 0", {"options": tuple("ABCDE")}),
        (changed(*"BCDE"), "this has 1", {"options": tuple("1BCDE")}),
        (changed(Weight=""), "the weight is empty", {"weight": 1}),
        (changed(Weight=1e308), "the weight '1e+308'", {"weight": 1}),
        (changed(Weight="#").replace('"#"', "9" * 5000), "is not a number from 0", {"weight": 1}),
        (changed(Answer="?"), "the answer '?'", {"answer": None}),
        (changed(Modality="VL"), "the modality 'VL'", {"text_only": False}),
        (changed(Skill="luck"), "the skill 'luck'", {"skill": None}),
        (changed(Extra=[1]), "'extra' holds a list", {"question": "Q?", "options": FIVE}),
        (changed(Extra="#").replace('"#"', "[" * 9999 + "]" * 9999), "holds a list", {"options": FIVE}),
        (changed(Id="1"), "the id '1' is repeated", {"id": "1"}),
        (changed("Id"), "the id is empty", {"id": "item 2", "options": FIVE}),
        (changed(Image="a\0.png"), "no file name holds", {"picture": None, "text_only": False}),
        (changed(Image="../a.png"), "outside the data folder", {"picture": None}),
        ("null", "expected an object", {"id": "item 2", "options": tuple("ABCDE")}),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_an_odd_record_costs_a_submission_only_itself(tmp_path, odd, cause, repaired):
    text = f'{{"VLAR": [{changed(Id="1")}, {odd}, {changed(Id="3")}]}}'
    (tmp_path / "VLAR-test.json").write_bytes(text.encode(errors="surrogateescape"))

    (first, middle, last), [problem] = read_to_submit(tmp_path)

    assert (first.id, last.id, last.options, last.weight) == ("1", "3", FIVE, 2)
    assert {name: getattr(middle, name) for name in repaired} == repaired
    assert "item 2: " in problem and cause in problem
    with pytest.raises(InputError):
        read_puzzles(tmp_path)


@pytest.mark.parametrize("odd", ['9,"How many?,a.png,1,2,3,4,5,B,', "9,So, how?,a.png,1,2,3,4,5,B,", "9", "9,\udce9"])
def test_an_odd_row_costs_a_submission_only_itself(tmp_path, odd):
    text = CLEAN.replace("\n1,", f"\n{odd}\n1,").replace("Which one?", '"Which one?"')
    (tmp_path / "odd.csv").write_bytes(text.encode(errors="surrogateescape"))
    (first, *others), [problem] = read_to_submit(tmp_path / "odd.csv")
    assert (first.id, len(first.options), others) == ("9", 5, read(tmp_path, CLEAN))
    assert "line 2: " in problem


def write_workbook(path, *sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_a_workbook_reads_as_it_is_shown(tmp_path):
    rows = [
        ["My puzzles"],
        [],
        ["id", "Question", *"ABCD", "Answer", "Note"],
        [1.0, "Q?", 0.1 + 0.2, 0.5, True, 7, "B"],
    ]
    book = write_workbook(tmp_path / "book.xlsx", [["Read me", "first"]], rows)
    book.worksheets[-1]["D4"].number_format = "0%"
    book.save(tmp_path / "book.xlsx")
    [puzzle] = read_puzzles(tmp_path / "book.xlsx")
    assert (puzzle.id, puzzle.options, puzzle.answer) == ("1", ("0.3", "50%", "TRUE", "7"), 1)
    with pytest.raises(InputError, match="not a readable xlsx"):
        read(tmp_path, CLEAN, "text.xlsx")


ROWS = [{"ID": "1", "Reply": "One,\ntwo, three"}, {"ID": "2", "Reply": "B"}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", "\n\n".join(map(json.dumps, ROWS))),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
        ("a.jsonl", json.dumps(ROWS, indent=1)),
        ("a.json", "[\n" + ",\n".join(map(json.dumps, ROWS)) + "\n]"),
        ("a.json", json.dumps({"model": "m", "results": ROWS})),
        ("a.json", json.dumps({row["ID"]: {"Reply": row["Reply"]} for row in ROWS})),
        ("a.txt", "\n".join(map(json.dumps, ROWS))),
        ("a.csv", json.dumps(ROWS, indent=1)),
        ("a.csv", '[Title]\nID,Reply\n1,"One,\ntwo, three"\n2,B'),
    ],
)
def test_every_form_of_table_gives_the_same_records(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    records = list(read_records(tmp_path / name, ["id"]))
    assert [record.values for record in records] == [{"id": row["ID"], "reply": row["Reply"]} for row in ROWS]
    assert not any(record.fault for record in records)


@pytest.mark.parametrize(
    ("line", "cause"),
    [("[" * 99_999, "nested too deeply"), ("9" * 5000, "too many digits"), ("{", "not valid JSON"), ("3", "an object")],
    ids=range(4),
)
def test_a_broken_line_is_a_fault_of_its_own(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_text(f'{{"id": 1}}\n{line}\n{{"id": 3}}')
    first, middle, last = read_records(tmp_path / "a.jsonl")
    assert (first.values, last.values, middle.place[-6:]) == ({"id": 1}, {"id": 3}, "line 2")
    assert cause in middle.fault


def test_fields_cells_and_ids():
    assert parse_fields(["ID = Im", "reply=out.0.Text"], ["id", "reply"]) == {"id": "im", "reply": "out.0.text"}
    assert cell_of({"out": [{"Text": "B"}]}, "out.0.text") == "B"
    assert list(map(plain_id, [1.0, "10.00", "1.10", "007"])) == ["1", "10", "1.10", "007"]
    for pairs, cause in ((["im=id"], "one of id"), (["id"], "OURS=THEIRS"), (["id=a", "id=b"], "twice")):
        with pytest.raises(InputError, match=cause):
            parse_fields(pairs, ["id"])


@pytest.mark.parametrize("name", ["picture", "Img", "image_path", "Photo", "file name"])
def test_a_picture_column_by_another_name_is_used(tmp_path, name):
    assert read(tmp_path, CLEAN.replace("image", name)) == read(tmp_path, CLEAN)


def test_any_other_column_of_pictures_is_named(tmp_path, caplog):
    with pytest.raises(InputError, match="the column 'solution' looks like pictures"):
        read(tmp_path, CLEAN.replace("image", "solution"))
    read(tmp_path, CLEAN.replace("Note", "Second").replace(",\n", ",c.jpg\n"))
    assert "'second' looks like pictures" in caplog.text


@pytest.mark.parametrize("name", ["Group", "Root", "Type"])
def test_groups_tags_and_unused_columns(cli, tmp_path, name):
    first, second = read(tmp_path, f"id,Question,A,B,{name},Tags,Author\n1,Q?,x,y,1,a; b,me\n2,R?,x,y,maze,,me\n")
    assert (first.root, first.tags, second.root, second.tags) == ("1", ("a", "b"), "maze", ())
    assert "unused columns: 'author'." in cli("check", tmp_path / "puzzles.csv").stderr


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"id": 1, "split": "a", "question": "Q?", "options": []}', "Expected `str`, got `int` - at `$.id`"),
        ('{"id": "1", "question": "Q?", "options": []}', "missing required field `split`"),
        ('{"id": "1", "image": "a.png"}', "the key 'image' is none of id, split"),
        ('{"id": "1", "split": "a", "question": "Q?", "options": ["x", "y"], "answer": 2}', "not an index"),
        ("[" * 99_999, "nested too deeply"),
    ],
    ids=range(5),
)
def test_a_faulty_line_of_a_puzzle_folder(tmp_path, line, cause):
    (tmp_path / "import.json").write_text('{"format": 1, "source": "mine"}')
    (tmp_path / "puzzles.jsonl").write_text(line)
    with pytest.raises(InputError, match="line 1: .*" + re.escape(cause)):
        read_puzzles(tmp_path)


def test_reading_from_python(practice):
    assert len(pipeline.read_puzzles(str(practice))) == 40
    assert [puzzle.id for puzzle in pipeline.read_puzzles(practice, "val", "instance")] == ["201/17", "202/17"]
    for bad in ([None], ["a\0"], ["x" * 999], [practice, "tset"], [practice, 3], [practice, "test", "random"]):
        with pytest.raises(InputError):
            pipeline.read_puzzles(*bad)
