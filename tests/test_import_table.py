"""`import table`: one benchmark, in the forms that people keep it in."""

import base64
import csv
import json

import pytest
from PIL import Image

from smart_solver import pipeline
from smart_solver.errors import InputError
from smart_solver.puzzle import Skill
from tests.test_readers import write_workbook

OPTIONS = [["2", "1", "0"], ["red", "blue, dark", "green"], ["3", "1", "2"]]
ANSWERS = [0, 1, 2]


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "images").mkdir()
    for number, colour in enumerate(("red", "green", "blue")):
        Image.new("RGB", (8, 8), colour).save(tmp_path / "images" / f"{number}.png")
    return [
        {"id": n, "question": f"Which of {n}?", "options": options, "answer": "ABC"[n], "image": f"images/{n}.png"}
        for n, options in enumerate(OPTIONS)
    ]


@pytest.fixture
def convert(tmp_path, tmp_path_factory):
    def imported(rows, *fields, name="set.jsonl", **options):
        write(tmp_path / name, rows)
        out = tmp_path_factory.mktemp("out")
        account = pipeline.import_set("table", tmp_path / name, out, fields=fields, **options)
        assert not account.faults
        return pipeline.read_puzzles(out)

    return imported


def write(path, rows):
    cells = [list(rows[0]), *([str(v) if isinstance(v, list) else v for v in row.values()] for row in rows)]
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(cells)
    elif path.suffix == ".xlsx":
        write_workbook(path, cells)
    elif path.suffix == ".parquet":
        pytest.importorskip("pyarrow.parquet").write_table(pytest.importorskip("pyarrow").Table.from_pylist(rows), path)
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))


def check(puzzles):
    assert [(p.id, list(p.options), p.answer) for p in puzzles] == list(zip("012", OPTIONS, ANSWERS, strict=True))
    assert [Image.open(p.picture).getpixel((0, 0)) for p in puzzles] == [(255, 0, 0), (0, 128, 0), (0, 0, 255)]


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl", "json", "parquet"])
def test_every_format_with_columns_of_its_own(convert, rows, suffix):
    names = {"id": "No", "question": "Prompt", "options": "Candidates", "answer": "Gold", "image": "Scan"}
    names |= {"group": "Family", "tags": "Topics", "rationale": "Why", "split": "Part"}
    more = {"group": "maze", "tags": ["a", "b"], "rationale": "Because.", "split": "Train"}
    theirs = [{names[name]: value for name, value in (row | more).items()} for row in rows]
    check(puzzles := convert(theirs, *map("=".join, names.items()), name=f"set.{suffix}"))
    assert {(p.root, p.tags, p.rationale, p.split) for p in puzzles} == {("maze", ("a", "b"), "Because.", "train")}


@pytest.mark.parametrize(
    "answers",
    [["a", "(B)", "C. 2"], [0, 1, 2], ["1.0", "2.0", "3.0"], [2, "Blue, dark", 2.0], ["A", "blue, dark", ["C"]]],
)
def test_the_whole_column_tells_how_answers_are_written(convert, rows, answers):
    check(convert([row | {"answer": answer} for row, answer in zip(rows, answers, strict=True)]))


def test_answers_that_fit_two_forms_are_not_guessed_at(convert, rows):
    unclear = [rows[0] | {"answer": 2}]
    with pytest.raises(InputError, match="--answer-form text or --answer-form index"):
        convert(unclear)
    assert [convert(unclear, answer_form=form)[0].answer for form in ("text", "index", "index-from-1")] == [0, 2, 1]


@pytest.mark.parametrize(
    ("spell", "fields"),
    [
        (lambda each: {"choices": json.dumps(each)}, []),
        (lambda each: {"options": " | ".join(each)}, []),
        (lambda each: {"options": "[" + " ".join(map(repr, each)) + "]"}, []),
        (lambda each: {"options": [f"({letter}) {text}" for letter, text in zip("ABC", each, strict=True)]}, []),
        (lambda each: {"options": dict(zip("CBA", each[::-1], strict=True))}, []),
        (lambda each: {"choices": {"label": list("ABC"), "text": each}}, []),
        (lambda each: dict(zip("ABCD", [*each, None], strict=True)), []),
        (lambda each: dict(zip("xyz", each, strict=True)), ["options=x,y,z"]),
        (lambda each: dict(zip("xyz", each, strict=True)), ["A=x", "B=y", "C=z"]),
        (lambda each: {"task": {"Picks": each}}, ["options=task.picks"]),
    ],
)
def test_forms_of_options(convert, rows, spell, fields):
    check(convert([spell(row.pop("options")) | row for row in rows], *fields))


@pytest.mark.parametrize(
    "spell",
    [
        lambda path: {"picture": path.name},
        lambda path: {"images": [f"images\\{path.name}"]},
        lambda path: {"image": str(path)},
        lambda path: {"image": path.read_bytes()},
        lambda path: {"image": "elsewhere.png", "decoded_image": {"bytes": path.read_bytes(), "path": None}},
        lambda path: {"img": "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()},
    ],
)
def test_forms_of_pictures(convert, rows, tmp_path, spell):
    check(convert([spell(tmp_path / row.pop("image")) | row for row in rows], name="set.parquet"))


def test_pictures_elsewhere_need_their_folder_named(convert, rows, tmp_path):
    (tmp_path / "tables").mkdir()
    rows = [row | {"image": str(tmp_path / row["image"])} for row in rows]
    (tmp_path / "tables" / "images").mkdir()
    with pytest.raises(InputError, match="outside the data folder"):
        convert(rows, name="tables/set.csv")
    check(convert(rows, name="tables/set.csv", picture_folder=tmp_path))


def test_numbered_pictures_are_joined_and_a_null_one_is_none(convert, rows):
    row = {"question": "Is <image 1> like <image 2>?", "options": ["yes", "no"], "answer": "no"}
    both, neither = convert([row | {"image_1": "0.png", "image_2": "2.png"}, row | {"image": {"bytes": None}}])
    assert {(255, 0, 0), (0, 0, 255)} <= {colour for _, colour in Image.open(both.picture).getcolors(10**6)}
    assert (both.question, neither.text_only) == ("Is picture 1 like picture 2 ?", True)


def test_a_group_is_one_in_any_letter_case(convert, rows, tmp_path):
    rows = [row | {"group": name} for row, name in zip(rows, ("Maze", "maze", "clock"), strict=True)]
    write(tmp_path / "own.csv", [row | {"A": 1, "B": 2, "C": 3} for row in rows])
    for puzzles in (convert(rows), pipeline.read_puzzles(tmp_path / "own.csv")):
        assert [puzzle.root for puzzle in puzzles] == ["Maze", "Maze", "clock"]


def test_open_questions_skills_and_weights(convert):
    row = {
        "question": "<image 1>\nHow many?",
        "answer": 3,
        "meta": {"by": "me", "year": 1},
        "skill": "Counting",
        "weight": 2,
    }
    first, second = convert([row, row | {"skill": "luck"}])
    assert (first.id, first.question, first.options, first.answer_text) == ("1", "How many?", (), "3")
    assert (first.skill, first.weight, second.skill, second.tags) == (Skill.COUNTING, 2, None, ("luck",))


@pytest.mark.parametrize(
    ("renamed", "fields", "cause"),
    [
        ({"image": "scan"}, [], "'scan' looks like pictures; --field image=scan"),
        ({"image": "scan"}, ["id=scan"], "'scan' looks like pictures"),
        ({"options": "picks"}, [], "--field options=picks"),
        ({"question": "prompt"}, [], "no column is called 'question'; it has 'id', 'prompt'"),
        ({}, ["group=knid"], "no column is called 'knid'"),
        ({}, ["prompt=question"], "OURS is one of id, question"),
    ],
)
def test_nothing_is_lost_without_a_word(convert, rows, renamed, fields, cause):
    with pytest.raises(InputError, match=cause):
        convert([{renamed.get(name, name): value for name, value in row.items()} for row in rows], *fields)


def test_the_command_lists_faulty_rows_and_unused_columns(cli, rows, tmp_path):
    rows = [row | {"author": "me", "solution": "images/0.png"} for row in rows]
    write(tmp_path / "set.csv", [*rows, rows[0] | {"id": 9, "answer": "F"}])
    said = cli("import", "table", tmp_path / "set.csv", "--field", "rationale=author", "--out", tmp_path / "out")
    assert "line 5: the answer 'F' is not an option's letter" in said.stdout
    assert "unused columns: 'solution'." in said.stderr and "'solution' looks like pictures" in said.stderr
    check(pipeline.read_puzzles(tmp_path / "out"))


def test_answers_may_name_an_imported_picture(tmp_path, rows):
    write(tmp_path / "set.jsonl", rows)
    write(tmp_path / "answers.csv", [{"id": row["image"], "choice": "A"} for row in rows])
    pipeline.import_set("table", tmp_path / "set.jsonl", tmp_path / "out")
    assert pipeline.score(tmp_path / "answers.csv", tmp_path / "out").accuracy == pytest.approx(100 / 3)


@pytest.mark.parametrize("name", ["{}/metadata.jsonl", "{}/data.parquet", "{}ing.csv"])
def test_a_folder_or_file_names_its_split(tmp_path, rows, name):
    for split, part in (("train", rows[:2]), ("test", rows[2:])):
        (file := tmp_path / "val" / name.format(split)).parent.mkdir(parents=True, exist_ok=True)
        write(file, part)
    pipeline.import_set("table", tmp_path / "val", tmp_path / "out", picture_folder=tmp_path)
    assert {p.id: p.split for p in pipeline.read_puzzles(tmp_path / "out")} == {"0": "train", "1": "train", "2": "test"}


def test_a_folders_unread_files_are_named(tmp_path, tmp_path_factory, rows, caplog):
    write(tmp_path / "train.csv", rows[:2])
    write(tmp_path / "test.jsonl", rows[2:])
    pipeline.import_set("table", tmp_path, tmp_path_factory.mktemp("out"))
    assert "only its .csv files are read, and not these: test.jsonl" in caplog.text


def test_a_picture_given_by_its_id_is_not_lost(convert, rows):
    rows = [{name: value for name, value in row.items() if name != "image"} | {"image_id": row["id"]} for row in rows]
    with pytest.raises(InputError, match="--field image=image_id"):
        convert(rows)
    check(convert(rows, "image=image_id", name="set.csv"))


def test_a_csv_that_is_not_imported_warns_of_its_splits(tmp_path, caplog):
    (tmp_path / "set.csv").write_text("id,Question,A,B,Split\n1,Which?,x,y,train\n")
    pipeline.read_puzzles(tmp_path / "set.csv")
    assert "`split` column is not read" in caplog.text


@pytest.mark.parametrize("fields", [(), ("group=meta.kind",)])
def test_a_picture_inside_an_object_is_not_lost(convert, rows, fields):
    for row in rows:
        row["meta"] = {"kind": "maze", "files": [{"Img": row.pop("image")}]}
    with pytest.raises(InputError, match=r"--field image=meta\.files\.0\.Img"):
        convert(rows, *fields)
    check(convert(rows, *fields, "image=meta.files.0.Img"))


def test_marks_without_a_number_count_in_order(convert, rows):
    [puzzle] = convert([rows[0] | {"question": "Is <image> like <image>", "image": ["0.png", "1.png"]}])
    assert puzzle.question == "Is picture 1 like picture 2"


def one(options, answer="B"):
    return [{"question": "Which?", "options": options, "answer": answer}]


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (r"['\neq', '\theta']", (r"\neq", r"\theta")),
        (r'["\frac{1}{2}", "2 \times \beta"]', (r"\frac{1}{2}", r"2 \times \beta")),
        (r"['\nearrow', '\nu', 'x = 1\nu = 2']", (r"\nearrow", r"\nu", "x = 1\nu = 2")),
        (r"['\xi', '\uparrow', '\pi']", (r"\xi", r"\uparrow", r"\pi")),
        (r"['\\neq', 'one\ntwo']", (r"\neq", "one\ntwo")),
        (r"[\frac{1}{2}, \alpha]", (r"\frac{1}{2}", r"\alpha")),
        ("[1,000, 2,000]", ("1,000", "2,000")),
        ("[1.50, 007, 1e3, 1/2]", ("1.50", "007", "1e3", "1/2")),
        ("[100,200,300]", ("100", "200", "300")),
        ("[0, 1]; [1, 2]", ("[0, 1]", "[1, 2]")),
        ("A. thaliana | E. coli", ("A. thaliana", "E. coli")),
    ],
)
def test_an_options_cell_keeps_its_text_as_typed(convert, cell, options):
    assert convert(one(cell), name="set.csv")[0].options == options


@pytest.mark.parametrize("cell", ["[1,000,2,000]", "[1,500,2,500]", "[1,5, 2,5]", "['a; b', 'it's']"])
def test_an_options_cell_that_needs_a_guess_is_named(convert, cell):
    with pytest.raises(InputError, match=r"line 2: .*quotation marks"):
        convert(one(cell), name="set.csv")


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ({"A": "x", "C": "right", "D": "y"}, "C"),
        ({"a": "x", "b": None, "c": "right", "d": "y"}, "(c)"),
        (["C. y", "A. x", "B. right"], "B"),
        ({"label": ["B", "C", "A"], "text": ["right", "y", "x"]}, "B"),
        ([{"label": "B", "text": "right"}, {"label": "A", "text": "x"}, {"label": "C", "text": "y"}], "B"),
        ({"label": ["1", "2", "3"], "text": ["x", "right", "y"]}, "2"),
    ],
)
def test_the_key_goes_by_the_options_labels(convert, options, answer):
    [puzzle] = convert(one(options, answer))
    assert (puzzle.options, puzzle.answer) == (("x", "right", "y"), 1)


def test_a_key_that_is_no_label_is_named(convert):
    with pytest.raises(InputError, match="it has the options A, C, D"):
        convert(one({"A": "x", "C": "y", "D": "z"}))


def test_a_csv_is_the_same_puzzles_whether_it_is_imported_or_not(convert, tmp_path):
    options = [["A. Smith", "B. Jones", "", "", ""], ["", "", "", "", ""], ["x", "", "y", "z", "w"]]
    rows = [
        {"id": n, "question": "Who?", **dict(zip("ABCDE", own, strict=True)), "answer": key, "weight": "1,5"}
        for n, (own, key) in enumerate(zip(options, ["(b)", "E", "Option C"], strict=True))
    ]
    both = convert(rows, name="set.csv"), pipeline.read_puzzles(tmp_path / "set.csv")
    imported, read = ([(p.id, p.options, p.answer, p.weight) for p in puzzles] for puzzles in both)
    assert imported == read and [answer for _, _, answer, _ in read] == [1, 4, 2]


@pytest.mark.parametrize("listed", ["\n(A) 2\n(B) 3", " (A) 2 (B) 3", "\nChoices:\nA. 2\nB. 3", " A) 2 B) 3"])
def test_options_are_cut_from_a_question_whose_key_is_a_letter(convert, listed):
    [puzzle] = convert([{"question": f"How many?{listed}\nGive the letter.", "answer": "(B)"}])
    assert (puzzle.question, puzzle.options, puzzle.answer) == ("How many?\nGive the letter.", ("2", "3"), 1)


def test_letters_in_prose_are_no_options_and_initials_no_key(convert):
    with pytest.raises(InputError, match="its answer is B, but it has no options"):
        convert([{"question": "Which figure (A), (B) or (C) fits?", "answer": "B"}])
    keys = ["U.S.", "E. coli", "x", "e"]
    for blanks in ({}, dict.fromkeys("ABCDE", "")):
        found = convert([{"question": "What?", "answer": key} | blanks for key in keys])
        assert [(puzzle.options, puzzle.answer_text) for puzzle in found] == [((), key) for key in keys]


def test_a_column_that_only_looks_like_the_id_loses_no_row(convert, rows):
    rows = [{"question_id": row.pop("id") // 2} | row for row in rows]
    with pytest.raises(InputError, match="'question_id' looks like the id"):
        convert(rows)
    assert len(convert(rows, "id=")) == 3


def test_files_that_number_their_rows_alike_lose_none(tmp_path, rows):
    for name in ("mazes", "clocks", "sums"):
        write(tmp_path / f"{name}.csv", rows)
    account = pipeline.import_set("table", tmp_path, tmp_path / "out")
    assert account.rows == {"kept": 9}
    assert [puzzle.id for puzzle in pipeline.read_puzzles(tmp_path / "out")][::3] == ["clocks/0", "mazes/0", "sums/0"]


def test_an_id_gets_one_prefix_where_both_splits_and_files_share_it(tmp_path, rows):
    for name in ("a_test", "a_train", "b_train"):
        write(tmp_path / f"{name}.csv", rows[:1])
    pipeline.import_set("table", tmp_path, tmp_path / "out")
    assert [puzzle.id for puzzle in pipeline.read_puzzles(tmp_path / "out")] == ["a_test/0", "a_train/0", "b_train/0"]


def test_the_later_of_two_splits_gives_its_name_to_a_shared_id(convert, rows):
    found = convert([rows[0] | {"split": "train"}, rows[0] | {"split": "test"}, rows[1] | {"split": "test"}])
    assert [puzzle.id for puzzle in found] == ["0", "test/0", "1"]


def test_a_file_that_would_lose_most_of_its_rows_is_refused(convert, rows):
    with pytest.raises(InputError, match=r"(?s)6 of the 9 rows of set are faulty.*--field id="):
        convert(rows * 3)
    assert len(convert(rows * 3, "id=")) == 9


def test_answers_by_an_id_that_the_import_passed_over_are_refused(tmp_path, rows):
    write(tmp_path / "set.csv", rows := [{"no": 3 - row.pop("id")} | row for row in rows])
    pipeline.import_set("table", tmp_path / "set.csv", tmp_path / "out")
    with pytest.raises(InputError, match="import it with --field id=no"):
        pipeline.score(tmp_path / "set.csv", tmp_path / "out", fields=["id=no", "answer=answer"])


def test_an_answer_to_a_row_that_was_left_out_does_not_block_the_rest(tmp_path, rows, caplog):
    write(tmp_path / "set.csv", [*rows, rows[0] | {"id": 9, "answer": "F"}])
    pipeline.import_set("table", tmp_path / "set.csv", tmp_path / "out")
    assert pipeline.score(tmp_path / "set.csv", tmp_path / "out", fields=["answer=answer"]).accuracy == 100
    assert "id '9' (the answer 'F' is not" in caplog.text


@pytest.mark.parametrize(
    ("table", "answers", "fields", "expected"),
    [
        ("indexed.tsv", "indexed-answers.xlsx", ["id=index", "reply=prediction"], (100, 0)),
        ("options-in-question.jsonl", "options-in-question-replies.jsonl", [], (100, 0)),
        (
            "batch-puzzles.jsonl",
            "batch-replies.jsonl",
            ["id=custom_id", "reply=response.body.choices.0.message.content"],
            (pytest.approx(100 / 3), 1),
        ),
    ],
)
def test_other_tools_files_score_as_they_are(real_data, tmp_path, table, answers, fields, expected):
    folder = real_data / "faults" / "tables"
    pipeline.import_set("table", folder / table, tmp_path / "out")
    score = pipeline.score(folder / answers, tmp_path / "out", fields=fields)
    assert (score.accuracy, score.replies_cut) == expected


def test_a_picture_may_be_another_rows(convert, rows, tmp_path):
    held = base64.b64encode((tmp_path / "images" / "2.png").read_bytes()).decode()
    rows = [{"index": 7 + row.pop("id")} | row | {"image": cell} for row, cell in zip(rows, (8, held, 8), strict=True)]
    found = convert(rows, name="set.csv")
    assert [p.id for p in found] == ["7", "8", "9"] and len({p.picture for p in found}) == 1
