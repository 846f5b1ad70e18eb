"""SMART-101's rows at any size."""

import csv
from pathlib import Path

from smart_solver.data.smart101 import find_roots


def stretch(release: Path, total: int) -> int:
    """Repeats each root's rows, with new ids and picture names, to `total` rows in all."""
    roots = find_roots(release)
    each = -(-total // len(roots))
    for root in roots:
        [path] = root.glob("puzzle_*.csv")
        with path.open(newline="", encoding="utf-8") as file:
            header, *rows = csv.reader(file)
        with path.open("w", newline="", encoding="utf-8") as file:
            repeated = ((number, rows[number % len(rows)]) for number in range(each))
            csv.writer(file).writerows([header, *([n, row[1], f"{n}.png", *row[3:]] for n, row in repeated)])
    return each * len(roots)
