"""One CSV file in SMART-101's columns."""

from pathlib import Path

from smart_solver.data.records import PictureFolder, Record, Root, to_puzzles
from smart_solver.data.tables import read_table
from smart_solver.errors import InputError
from smart_solver.puzzle import LETTERS, Puzzle


def read_puzzle_csv(path: Path, root: Root | None = None) -> list[Puzzle]:
    table = read_table(path, required=("id", "question", "image", "a", "b"))
    if not table.rows:
        raise InputError(f"{path}: there are no puzzles under the header")
    prefix = f"{path}, line "
    records = ((f"{prefix}{line}", _record(table.columns, cells, root)) for line, cells in table.rows)
    return to_puzzles(records, "smart101" if root else "csv", PictureFolder(path.parent, "img"), root)


def _record(columns: list[str], cells: list[str], root: Root | None) -> Record | str:
    # The release has rows that run past the header, with the named cells in place.
    if len(cells) > len(columns) and not root and not _only_the_note_overflows(columns, cells):
        return (
            f"{len(cells)} cells under {len(columns)} columns; put quotation marks around text that holds a separator"
        )
    if missing := [name for name in columns[len(cells) :] if name not in ("", "note")]:
        return f"the row ends before the column {missing[0]!r}"
    return dict(zip(columns, cells, strict=False))


def _only_the_note_overflows(columns: list[str], cells: list[str]) -> bool:
    if columns[-1] != "note":
        return not any(cells[len(columns) :])
    # A lone letter out there is probably the answer, pushed along by an unquoted separator.
    return not any(cell.upper() in LETTERS for cell in cells[len(columns) - 1 :])
