"""Seeded practice puzzles, written in the release's layout. Only the picture tells the answer."""

import csv
import io
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from smart_solver.data.smart101 import DATA_FOLDER, SKILLS_FILE
from smart_solver.files import filling_whole, write_whole
from smart_solver.puzzle import LETTERS, Skill

VERSION = 1
"""Part of the folder's name: raise it when the puzzles change."""
SIZE = 224
FONT = ImageFont.load_default(18)
SHAPES = ([1.0] * 60, [1.0] * 3, [1.0] * 4, [1, 0.4] * 5, [1, 0.7] * 12)
"""How far each corner is from the centre, for a circle, a triangle, a diamond, a star and a sun."""


@dataclass(frozen=True)
class Drawn:
    question: str
    options: tuple[str, ...]
    answer: int


def matching_shape(draw: ImageDraw.ImageDraw, rng: random.Random) -> Drawn:
    """A large coloured shape above five small lettered ones."""
    for option in range(5):
        _draw_shape(draw, option, 24 + 44 * option, 180, 16, "white")
        draw.text((24 + 44 * option, 210), LETTERS[option], fill="black", font=FONT, anchor="mm")
    answer = rng.randrange(5)
    _draw_shape(draw, answer, rng.randint(85, 139), rng.randint(72, 84), rng.randint(50, 68), _colour(rng))
    question = rng.choice(("Which small shape is like the large one?", "Which small shape matches the large shape?"))
    return Drawn(question, LETTERS[:5], answer)


def ribbon_on_a_ruler(draw: ImageDraw.ImageDraw, rng: random.Random) -> Drawn:
    """A ribbon that starts at a ruler's zero."""
    left, unit, ruler_top = 16, 32, rng.randint(124, 140)
    draw.rectangle((4, ruler_top, 220, ruler_top + 44), outline="black", width=2)
    for mark in range(7):
        draw.line((left + mark * unit, ruler_top, left + mark * unit, ruler_top + 14), fill="black", width=2)
        draw.text((left + mark * unit, ruler_top + 28), str(mark), fill="black", font=FONT, anchor="mm")
    lengths = rng.sample(range(1, 7), 5)
    answer = rng.randrange(5)
    ribbon = (left, ruler_top - rng.randint(44, 60), left + lengths[answer] * unit, ruler_top - 6)
    draw.rectangle(ribbon, fill=_colour(rng), outline="black")
    question = rng.choice(("How many centimetres long is the ribbon?", "What is the ribbon's length in centimetres?"))
    return Drawn(question, tuple(map(str, lengths)), answer)


# Numbered clear of SMART-101's roots, so that no split scheme or score mistakes one for the other.
FAMILIES: dict[int, tuple[Skill, Callable[[ImageDraw.ImageDraw, random.Random], Drawn]]] = {
    201: (Skill.PATTERN, matching_shape),
    202: (Skill.MEASURE, ribbon_on_a_ruler),
}


def practice_folder(cache_dir: Path, instances: int, seed: int) -> Path:
    folder = cache_dir / "practice" / f"v{VERSION}-{instances}-seed-{seed}"
    write_practice(folder, instances, seed)
    return folder


def write_practice(folder: Path, instances: int, seed: int) -> None:
    """Write `instances` puzzles of each family, unless `folder` already has them."""
    if (folder / SKILLS_FILE).exists():
        return
    try:
        with filling_whole(folder) as draft:
            _draw_all(draft, instances, seed)
    except OSError:
        if not (folder / SKILLS_FILE).exists():  # Or else another job has just drawn the same.
            raise


def _draw_all(folder: Path, instances: int, seed: int) -> None:
    for root, (_, family) in FAMILIES.items():
        root_folder = folder / DATA_FOLDER / str(root)
        (root_folder / "img").mkdir(parents=True, exist_ok=True)
        rows = [["id", "Question", "image", *LETTERS[:5], "Answer", "Note"]]
        for number in range(1, instances + 1):
            picture, name = Image.new("RGB", (SIZE, SIZE), "white"), f"puzzle_{root}_{number}.png"
            drawn = family(ImageDraw.Draw(picture), random.Random(f"{seed}/{root}/{number}"))
            picture.save(root_folder / "img" / name)
            rows.append([str(number), drawn.question, name, *drawn.options, LETTERS[drawn.answer], ""])
        _write_csv(root_folder / f"puzzle_{root}.csv", rows)
    _write_csv(folder / SKILLS_FILE, [["puzzle_id", "type"], *([str(root), s] for root, (s, _) in FAMILIES.items())])


def _draw_shape(draw: ImageDraw.ImageDraw, shape: int, x: int, y: int, radius: int, colour: str) -> None:
    reaches = SHAPES[shape]
    angles = [2 * math.pi * corner / len(reaches) for corner in range(len(reaches))]
    corners = [
        (x + radius * r * math.sin(a), y - radius * r * math.cos(a)) for r, a in zip(reaches, angles, strict=True)
    ]
    draw.polygon(corners, fill=colour, outline="black", width=2)


def _colour(rng: random.Random) -> str:
    return f"hsl({rng.randrange(360)}, {rng.randint(60, 100)}%, {rng.randint(35, 55)}%)"


def _write_csv(path: Path, rows: list[list[str]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    write_whole(path, text.getvalue())
