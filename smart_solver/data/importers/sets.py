"""The known data sets. Each has a function from its row to an Item, and an entry in SETS at the end."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from smart_solver.data.cells import as_list
from smart_solver.data.importers.items import (
    PLACEHOLDER,
    QUESTION_IN_PICTURE,
    DataSet,
    Item,
    LeftOutError,
    Picture,
    Row,
    split_marked,
    worded,
    worded_question,
)
from smart_solver.data.importers.rows import NO_SPLIT, file_rows, find_files, split_in, with_shared_pictures
from smart_solver.data.tables import parse_json, plain_id
from smart_solver.errors import InputError
from smart_solver.puzzle import LETTERS, letter_index, likely_labels
from smart_solver.runtime.files import read_text

ANSWER_FORMS = {"integer": "The answer is a whole number.", "list": "Write the answer as a list, like [1, 2]."}
SUBJECTS = {"natural science": "NAT", "social science": "SOC", "language science": "LAN"}
FIRST_COPY = 1_000_000
NON_COMMERCIAL = "CC BY-NC-SA 4.0: no commercial use."


def mathvista(row: Row) -> Item:
    """Its answer is the option's text, even where that looks like a letter."""
    answer = _answer(row)
    options = row.fields["choices"] if row.fields["question_type"] == "multi_choice" else ()
    return Item(
        id=row.text("pid"),
        question=row.text("question") if options else _with_answer_form(row),
        options=options,
        answer=_by_text(answer, options) if options else None,
        answer_text=answer,
        pictures=_picture(row),
        tags=[] if options else [row.text("answer_type")],
    )


def _with_answer_form(row: Row) -> str:
    """An open question, with the unit and the form that its answer is judged in, which the record keeps apart."""
    question = row.text("question")
    kind = row.text("answer_type")
    if row.text("unit") and "(Unit:" not in question:
        question += f" (Unit: {row.text('unit')})"
    if kind == "float" and row.text("precision"):
        places = int(float(row.text("precision")))
        return f"{question} Round the answer to {places} decimal {'place' if places == 1 else 'places'}."
    return f"{question} {ANSWER_FORMS.get(kind, '')}"


def mathvision(row: Row) -> Item:
    """An item's pictures come already joined into one. Half of its questions are open."""
    answer = _answer(row)
    given = row.fields["options"] or ()
    options = [PLACEHOLDER.sub("", option).strip() or LETTERS[index] for index, option in enumerate(given)]
    return Item(
        id=row.text("id"),
        question=worded_question(row.text("question"), 1),
        options=options,
        answer=_by_letter(answer, options) if options else None,
        answer_text=answer,
        pictures=_picture(row),
        rationale=row.text("solution"),
        tags=[row.text("subject")],
    )


def mathverse(row: Row) -> Item:
    """Options are inside the question, and each problem comes in several versions."""
    if row.fields["question_type"] != "multi-choice":
        raise LeftOutError("not multiple choice")
    question, options = _cut_options(row.text("wording"), r"\n{}[:.]")
    answer = _answer(row)
    labels = likely_labels(len(options))
    if len(answer.split()) > 1 and set(answer.split()) <= set(labels):
        raise ValueError("it has several right answers")
    return Item(
        id=row.text("sample_index"),
        group=f"problem {row.text('problem_index')}",
        question=question if row.text("question") else QUESTION_IN_PICTURE,
        options=options if row.text("question") else LETTERS[: len(options)],
        answer=_by_letter(answer, options) if answer.strip("()") in labels else _by_text(answer, options),
        pictures={} if row.text("problem_version") == "Text Only" else _picture(row),
        tags=[row.text("problem_version")],
    )


def _with_wording(rows: Iterator[Row]) -> Iterator[Row]:
    """The Vision Only version has its text in the picture, so its options are counted in an earlier version's."""
    wordings: dict[str, str] = {}
    for row in rows:
        problem = row.text("problem_index")
        wordings[problem] = row.text("question") or row.text("question_for_eval") or wordings.get(problem, "")
        yield row.with_field("wording", wordings[problem])


def raven(row: Row) -> Item:
    """It has no text, and its sixteen panels come apart. `target` is the label; `predict` is only a solver's pick."""
    file = row.fields.get("file")
    panels: list[Picture]
    if isinstance(file, Path):
        try:
            with np.load(file) as arrays:
                panels = list(map(Image.fromarray, arrays["image"]))
                row = row.with_field("target", arrays["target"])
        except (EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"the file is broken ({error})") from error
    else:
        panels = list(map(row.picture, [*row.fields["panels"], *row.fields["choices"]]))
    if len(panels) != 16:
        raise ValueError(f"it has {len(panels)} panels, not 16")
    return Item(
        id=f"{row.config}/{row.text('id')}",
        question="Which lettered panel completes the matrix?",
        options=LETTERS[:8],
        answer=_by_index(_answer(row, "target")),
        pictures={str(number): panel for number, panel in enumerate(panels[:8])},
        option_pictures=dict(zip(LETTERS, panels[8:], strict=False)),
        matrix=True,
        tags=[row.config],
    )


def _read_raven(file: Path) -> Iterator[Row]:
    name = re.fullmatch(r"RAVEN_(\d+)_([a-z]+)\.npz", file.name)
    if not name:
        raise InputError(f"{file}: expected a name like RAVEN_0_train.npz")
    yield Row(str(file), {"id": name[1], "file": file}, name[2], config=file.absolute().parent.name)


def iconqa(row: Row) -> Item:
    """The hub's copy has no training split, joins options with commas, and lacks some option pictures."""
    kind = row.fields["ques_type"]
    if kind not in ("choose_txt", "choose_img"):
        raise LeftOutError("not multiple choice")
    answer = _answer(row)
    choices = cells = row.fields["choices"]
    is_hubs = isinstance(choices, str)
    if is_hubs:
        # A comma may be an option's own: before a space, or inside a number like 1,000.
        if "," in answer or choices.count(",") > 4 or re.search(r", |,0\d\d\b", choices):
            raise ValueError("its options hold commas, so the hub's list cannot be split; use the authors' zip")
        choices = choices.split(",")
        cells = [row.fields.get(f"choice_image_{number}") for number in range(len(choices))]
    shown = {}
    if kind == "choose_img":
        if not all(cells):
            raise ValueError(f"the hub's copy lacks some of its {len(choices)} option pictures; use the authors' zip")
        shown = dict(zip(LETTERS, map(row.picture, cells), strict=False))
    return Item(
        id=row.text("question_id"),
        question=row.text("question"),
        options=list(shown) or choices,
        answer=_by_text(answer, choices) if is_hubs else _by_index(answer),
        pictures=_picture(row, "query_image"),
        option_pictures=shown,
        tags=[kind],
    )


def _read_iconqa(file: Path) -> Iterator[Row]:
    """From SPLIT/KIND/ID/data.json."""
    folder = file.absolute().parent
    try:
        record = dict(parse_json(read_text(file)))
    except (TypeError, ValueError) as error:
        raise InputError(f"{file}: not a JSON object ({error})") from error
    name = folder.parent.parent.name
    split = name if name in ("train", "val", "test") else NO_SPLIT
    yield Row(str(file), record | {"question_id": folder.name, "query_image": "image.png"}, split, folder)


def scienceqa(row: Row) -> Item:
    """With its rationales and its eight categories."""
    contexts = [name for name, given in (("TXT", row.text("hint")), ("IMG", row.fields.get("image"))) if given]
    grades = "G1-6" if int(row.fields["grade"].removeprefix("grade")) <= 6 else "G7-12"
    return Item(
        id=row.text("pid") or f"{row.split}/{row.number}",  # The hub's copy has no ids.
        question=row.text("question"),
        context=row.text("hint"),
        options=row.fields["choices"],
        answer=_by_index(_answer(row)),
        pictures=_picture(row) if "IMG" in contexts else {},
        rationale=f"{row.text('lecture')}\n{row.text('solution')}",
        tags=[SUBJECTS.get(row.text("subject"), ""), *(contexts or ["NO"]), grades],
    )


def _read_scienceqa(file: Path) -> Iterator[Row]:
    for row in file_rows(file, "images", key="pid"):
        name = row.text("image")
        yield row.with_field("image", name and f"images/{row.split}/{row.text('pid')}/{name}")


def mmmu(row: Row) -> Item:
    """`<image N>` stands for one of up to seven pictures, in the question or in an option."""
    if row.text("question_type") not in ("multiple-choice", ""):
        raise LeftOutError("not multiple choice")
    listed = as_list(row.fields["options"])
    if not listed or len(listed) > len(LETTERS):
        raise ValueError(f"its options are not a list of at most {len(LETTERS)}")
    options = list(map(str, listed))
    answer = _by_letter(_answer(row), options)
    lone = {}
    for index, text in enumerate(options):
        if mark := PLACEHOLDER.fullmatch(text.strip()):
            lone[LETTERS[index]] = mark[1]
            options[index] = LETTERS[index]
    held = {str(number) for number in range(1, 8) if row.fields.get(f"image_{number}")}
    marked = set(filter(None, PLACEHOLDER.findall(" ".join([row.text("question"), *options]))))
    shown = sorted(marked | (held - set(lone.values())))
    return Item(
        id=row.text("id"),
        question=worded_question(row.text("question"), len(shown)),
        options=[worded(option, len(shown)) for option in options],
        answer=answer,
        pictures={number: row.picture(row.fields.get(f"image_{number}")) for number in shown},
        option_pictures={letter: row.picture(row.fields.get(f"image_{number}")) for letter, number in lone.items()},
        rationale=row.text("explanation").strip("?"),
    )


def _read_mmmu(file: Path) -> Iterator[Row]:
    return (replace(row, split=split_in(row.text("id"))) for row in file_rows(file, "images"))


def mmbench(row: Row) -> Item:
    """Each question is repeated with its options rotated, under an index of a million or more."""
    if not _is_original(row):
        raise LeftOutError("circular copy")
    context = "" if row.text("hint") == "nan" else row.text("hint")
    return _padded_item(row, row.text("question"), list(map(row.text, "abcd")), context)


def _is_original(row: Row) -> bool:
    index = plain_id(row.text("index"))
    return not (index.isdecimal() and int(index) >= FIRST_COPY)


def _read_mmbench(file: Path) -> Iterator[Row]:
    return with_shared_pictures(partial(file_rows, file), _is_original)


def mmstar(row: Row) -> Item:
    """Options are inside the question in three styles, or in columns."""
    question = row.text("question")
    options = list(map(row.text, "abcd"))
    if "a" not in row.fields:
        mark = r"(?:\nOptions:|,) {}: ?" if "\nOptions: A:" in question else r"\n\({}\) ?"
        question, options = _cut_options(question, mark)
    if any(map(PLACEHOLDER.search, options)):
        raise ValueError("its options are pictures that the set does not hold")
    question = re.sub(r"^Hint: Please answer the question[^\n]*\n(?:Question: )?", "", question)
    return _padded_item(row, worded_question(question, 1), options)


def _padded_item(row: Row, question: str, options: list[str], context: str = "") -> Item:
    """VLMEvalKit's tables pad the options with `nan`. Any other is the word None, which pandas read as a gap."""
    answer = _by_letter(_answer(row), options)
    while options[-1] in ("nan", "") and len(options) > answer + 1:
        options.pop()
    return Item(
        id=plain_id(row.text("index")),
        question=question,
        context=context,
        options=["None" if option in ("nan", "") else option for option in options],
        answer=answer,
        pictures=_picture(row),
        tags=[row.text("category")],
    )


def coco_mmr(row: Row) -> Item:
    """Open-ended questions with rationales. Its pictures are COCO 2014's, to be put beside its files."""
    return Item(
        id=row.text("unique_id"),
        question=row.text("question"),
        answer_text=_answer(row, "final_answer"),
        rationale=row.text("rationale"),
        pictures=_picture(row),
        tags=["caption" if "caption" in row.fields else "vqa"],
    )


def puzzlevqa(row: Row) -> Item:
    """Also AlgoPuzzleVQA: a file of JSON lines for each type of puzzle. The answer is the option's value."""
    options = list(map(str, row.fields["options"]))
    picture = PurePosixPath(row.fields["image"])
    kind = row.config if picture.parent.name in ("", "images") else picture.parent.name
    return Item(
        id=picture.stem,
        question=row.text("question"),
        options=options,
        answer=_by_text(_answer(row), options),
        pictures=_picture(row),
        rationale=" ".join(filter(None, map(row.text, ("caption", "explanation", "deduction")))),
        group=kind,
        group_is_root=True,
        tags=[kind],
    )


def _read_puzzlevqa(path: Path) -> Iterator[Row]:
    files = find_files(path, "data/*.json", "*.json")
    folders = sorted({str(file.parent) for file in files})
    if len(folders) > 1:  # Their repository holds both sets.
        raise InputError(f"{path}: name one set's folder: {' or '.join(folders)}")
    return (row for file in files for row in file_rows(file, "images"))


def _answer(row: Row, column: str = "answer") -> str:
    if not row.text(column):
        raise LeftOutError("no answer")
    return row.text(column)


def _by_letter(answer: str, options: Sequence[str]) -> int:
    if answer in ("?", "nan"):
        raise LeftOutError("no answer")
    index = letter_index(answer)
    if index is None or index >= len(options):
        raise ValueError(f"the answer {answer!r} is not the letter of one of its {len(options)} options")
    return index


def _by_text(answer: str, options: Sequence[str]) -> int:
    stripped = [option.strip() for option in options]
    if answer not in stripped:
        raise ValueError(f"the answer {answer!r} is not among the options")
    return stripped.index(answer)


def _by_index(answer: str) -> int:
    return int(plain_id(answer))


def _cut_options(question: str, mark: str) -> tuple[str, list[str]]:
    found = split_marked(question, mark)
    if not found:
        raise ValueError("found no options in its question")
    return found


def _picture(row: Row, column: str = "image") -> dict[str, Picture]:
    """The hub may have only a path in `column`, and the picture itself beside it."""
    return {"1": row.picture(row.fields.get(f"decoded_{column}") or row.fields.get(column))}


def _files(
    *patterns: str, read: Callable[..., Iterator[Row]] = file_rows, **options: Any
) -> Callable[[Path], Iterator[Row]]:
    """What reads a set's files. `options` are for `read`."""
    return lambda path: (row for file in find_files(path, *patterns) for row in read(file, **options))


SETS = {
    "mathvista": DataSet(
        mathvista,
        _files("test*.json", marker="images", key="pid"),
        "CC BY-SA 4.0. Its authors allow commercial use as a test set only, and forbid it as a training set.",
        "AI4Math/MathVista",
    ),
    "mathvision": DataSet(
        mathvision,
        _files("test.jsonl", "*.jsonl", marker="images", split="test"),
        "MIT.",
        "MathLLMs/MathVision",
        passed_over=["testmini"],
    ),
    "mathverse": DataSet(
        mathverse,
        _files("testmini*.json", marker="images_version_*"),
        "MIT.",
        "AI4Math/MathVerse",
        prepare=_with_wording,
    ),
    "raven": DataSet(
        raven,
        _files("RAVEN_*.npz", read=_read_raven),
        "The repository is GPL-3.0; the data has no licence of its own.",
        "HuggingFaceM4/RAVEN",
    ),
    "iconqa": DataSet(iconqa, _files("data.json", read=_read_iconqa), NON_COMMERCIAL, "lmms-lab/ICON-QA"),
    "scienceqa": DataSet(
        scienceqa, _files("problems.json", read=_read_scienceqa), NON_COMMERCIAL, "derek-thomas/ScienceQA"
    ),
    "mmmu": DataSet(mmmu, _files("*.jsonl", "*.json", read=_read_mmmu), "Apache-2.0.", "MMMU/MMMU"),
    "mmbench": DataSet(
        mmbench,
        _files("*_[Ee][Nn]*.tsv", "*.tsv", read=_read_mmbench),
        "Apache-2.0.",
        "lmms-lab/MMBench",
        passed_over=["cn", "cc"],
    ),
    "mmstar": DataSet(
        mmstar,
        _files("*.tsv", split="val"),
        "None is stated; its items come from six other benchmarks, under their terms.",
        "Lin-Chen/MMStar",
    ),
    "coco-mmr": DataSet(
        coco_mmr, _files("new_*.json", marker="*2014"), "Apache-2.0. COCO and VQA keep their own terms."
    ),
    "puzzlevqa": DataSet(puzzlevqa, _read_puzzlevqa, "MIT."),
    "algopuzzlevqa": DataSet(puzzlevqa, _read_puzzlevqa, "MIT."),
}
