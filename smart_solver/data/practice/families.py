"""One family of puzzles for each skill. Each draws its picture, and returns its words."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from random import Random
from typing import Any

from PIL import ImageFont
from PIL.ImageDraw import ImageDraw

from smart_solver.puzzle import LETTERS, Skill

SIZE = 224
FONT = ImageFont.load_default(18)
LARGE_FONT = ImageFont.load_default(34)
FIVE = LETTERS[:5]
SHAPES = {"circle": [1.0] * 60, "triangle": [1.0] * 3, "diamond": [1.0] * 4, "star": [1, 0.4] * 5, "sun": [1, 0.7] * 12}
"""How far each corner is from the centre."""
PLACES = {"above": (0, -76), "below": (0, 76), "left": (-76, 0), "right": (76, 0), "inside": (0, 0)}
PIPS = {1: [4], 2: [0, 8], 3: [0, 4, 8], 4: [0, 2, 6, 8], 5: [0, 2, 4, 6, 8], 6: [0, 2, 3, 5, 6, 8]}


@dataclass(frozen=True)
class Drawn:
    """`scene` holds what was drawn, as data."""

    question: str
    options: tuple[str, ...]
    answer: int
    solution: str
    description: str
    scene: dict[str, Any]


def matching_shape(draw: ImageDraw, rng: Random) -> Drawn:
    names = list(SHAPES)
    for option, name in enumerate(names):
        _shape(draw, name, 24 + 44 * option, 180, 16, "white")
        _label(draw, 24 + 44 * option, 210, FIVE[option])
    answer = rng.randrange(5)
    large = names[answer]
    _shape(draw, large, rng.randint(85, 139), rng.randint(72, 84), rng.randint(50, 68), _colour(rng))
    return Drawn(
        rng.choice(("Which small shape is like the large one?", "Which small shape matches the large shape?")),
        FIVE,
        answer,
        f"The large shape is a {large}. The small {large} is {FIVE[answer]}.",
        f"A large {large} above five small shapes, lettered A to E: {', '.join(names)}.",
        {"large": large, "small": names},
    )


def ribbon_on_a_ruler(draw: ImageDraw, rng: Random) -> Drawn:
    left = 16
    unit = 32
    ruler_top = rng.randint(124, 140)
    draw.rectangle((4, ruler_top, 220, ruler_top + 44), outline="black", width=2)
    for mark in range(7):
        draw.line((left + mark * unit, ruler_top, left + mark * unit, ruler_top + 14), fill="black", width=2)
        _label(draw, left + mark * unit, ruler_top + 28, str(mark))
    lengths = rng.sample(range(1, 7), 5)
    answer = rng.randrange(5)
    length = lengths[answer]
    ribbon = (left, ruler_top - rng.randint(44, 60), left + length * unit, ruler_top - 6)
    draw.rectangle(ribbon, fill=_colour(rng), outline="black")
    return Drawn(
        rng.choice(("How many centimetres long is the ribbon?", "What is the ribbon's length in centimetres?")),
        tuple(map(str, lengths)),
        answer,
        f"The ribbon runs from 0 to {length}. Its length is {length}.",
        f"A ribbon above a ruler that is marked from 0 to 6. It starts at 0 and ends at {length}.",
        {"ribbon": ribbon, "unit": unit},
    )


def balls(draw: ImageDraw, rng: Random) -> Drawn:
    cells = rng.sample(list(product((42, 112, 182), repeat=2)), rng.randint(1, 5))
    colour = _colour(rng)
    centres = [(x + rng.randint(-5, 5), y + rng.randint(-5, 5)) for x, y in cells]
    for x, y in centres:
        _shape(draw, "circle", x, y, 27, colour)
    return Drawn(
        "How many balls are there?",
        *_options(len(centres), range(1, 6), rng),
        f"Counting the balls gives {len(centres)}.",
        f"Balls of one colour on a white ground: {len(centres)} in all.",
        {"centres": centres},
    )


def ball_and_box(draw: ImageDraw, rng: Random) -> Drawn:
    draw.rectangle((72, 72, 152, 152), outline="black", width=4)
    place = rng.choice(list(PLACES))
    x, y = (SIZE // 2 + offset + rng.randint(-6, 6) for offset in PLACES[place])
    _shape(draw, "circle", x, y, rng.randint(20, 27), _colour(rng))
    where = f"to the {place} of" if place in ("left", "right") else place
    return Drawn(
        "Seen from the box, where is the ball?",
        *_options(place, list(PLACES), rng),
        f"The ball is {where} the box.",
        f"A square box in the middle, and a ball {where} it.",
        {"box": (72, 72, 152, 152), "ball": (x, y)},
    )


def two_dice(draw: ImageDraw, rng: Random) -> Drawn:
    total = rng.randint(2, 12)  # The sum comes first, or the middle option would be a good guess.
    first, second = rng.choice([pair for pair in product(PIPS, repeat=2) if sum(pair) == total])
    for left, face in ((10, first), (118, second)):
        top = rng.randint(50, 78)
        draw.rounded_rectangle((left, top, left + 96, top + 96), 12, outline="black", width=3)
        for pip in PIPS[face]:
            _shape(draw, "circle", left + 21 + 27 * (pip % 3), top + 21 + 27 * (pip // 3), 9, "black")
    return Drawn(
        "What do the two dice add up to?",
        *_options(total, range(2, 13), rng),
        f"The dice show {first} and {second}. Their sum is {total}.",
        f"Two dice side by side. The left shows {first}, and the right {second}.",
        {"pips": [PIPS[first], PIPS[second]]},
    )


def balance(draw: ImageDraw, rng: Random) -> Drawn:
    boxes = rng.randint(2, 3)
    each = rng.randint(1, 5)
    colour = _colour(rng)
    total = boxes * each
    draw.line((8, 140, 216, 140), fill="black", width=4)
    draw.polygon(((112, 140), (92, 190), (132, 190)), fill="grey")
    for box in range(boxes):
        draw.rectangle((10 + 34 * box, 104, 40 + 34 * box, 137), fill=colour, outline="black", width=2)
    draw.rectangle((146, 78, 210, 137), outline="black", width=2)
    draw.text((178, 108), str(total), fill="black", font=LARGE_FONT, anchor="mm")
    return Drawn(
        "The boxes are alike, and the scales balance. What does one box weigh?",
        *_options(each, range(1, 6), rng),
        f"The {boxes} boxes weigh {total}. One weighs {total} divided by {boxes}, which is {each}.",
        f"Level scales, with {boxes} like boxes on the left and a weight marked {total} on the right.",
        {"boxes": boxes, "weight": total},
    )


def taller_than(draw: ImageDraw, rng: Random) -> Drawn:
    spots = {name: _polar(112, 118, 88, number / 5) for number, name in enumerate(FIVE)}
    order = rng.sample(FIVE, 5)
    for taller, shorter in pairwise(order):
        _arrow(draw, spots[taller], spots[shorter])
    for name, (x, y) in spots.items():
        _shape(draw, "circle", x, y, 17, "white")
        _label(draw, x, y, name)
    arrows = sorted(pairwise(order))
    return Drawn(
        "Each arrow points from a taller child to a shorter one. Who is the tallest?",
        FIVE,
        FIVE.index(order[0]),
        f"The arrows lead from {' to '.join(order)}. None points at {order[0]}.",
        f"Five circles lettered A to E, with arrows from {', '.join(f'{a} to {b}' for a, b in arrows)}.",
        {"arrows": arrows},
    )


def tangled_strings(draw: ImageDraw, rng: Random) -> Drawn:
    columns = [24 + 44 * column for column in range(5)]
    held = rng.randrange(5)
    strings = list(zip(columns, rng.sample(columns, 5), rng.sample(columns, 5), strict=True))
    colours = rng.sample(("red", "blue", "green", "orange", "purple"), 5)
    for (top, middle, bottom), colour in zip(strings, colours, strict=True):
        draw.line((top, 36, middle, 112, bottom, 190), fill=colour, width=4, joint="curve")
        _label(draw, bottom, 206, FIVE[columns.index(bottom)])
    _shape(draw, "star", columns[held], 22, 18, "yellow")
    ends = [FIVE[columns.index(bottom)] for *_, bottom in strings]
    return Drawn(
        "Follow the string from the star. At which letter does it end?",
        FIVE,
        FIVE.index(ends[held]),
        f"The star is on string {held + 1} from the left. That string ends at {ends[held]}.",
        f"Five crossing strings, which from the left end at {', '.join(ends)}. A star is on string {held + 1}.",
        {"star": columns[held], "strings": strings, "letters": dict(zip(FIVE, columns, strict=True))},
    )


# Numbered clear of SMART-101's roots, so that no split scheme or score mistakes one for the other.
FAMILIES: dict[int, tuple[Skill, Callable[[ImageDraw, Random], Drawn]]] = {
    201: (Skill.PATTERN, matching_shape),
    202: (Skill.MEASURE, ribbon_on_a_ruler),
    203: (Skill.COUNTING, balls),
    204: (Skill.SPATIAL, ball_and_box),
    205: (Skill.MATH, two_dice),
    206: (Skill.ALGEBRA, balance),
    207: (Skill.LOGIC, taller_than),
    208: (Skill.PATH, tangled_strings),
}


def _options(right: object, pool: Sequence[object], rng: Random) -> tuple[tuple[str, ...], int]:
    """Five of the pool, shuffled, and the right one's place among them."""
    options = rng.sample([right, *rng.sample([other for other in pool if other != right], 4)], 5)
    return tuple(map(str, options)), options.index(right)


def _polar(x: float, y: float, reach: float, turns: float) -> tuple[float, float]:
    return x + reach * math.sin(2 * math.pi * turns), y - reach * math.cos(2 * math.pi * turns)


def _shape(draw: ImageDraw, name: str, x: float, y: float, radius: int, colour: str) -> None:
    corners = [_polar(x, y, radius * reach, corner / len(SHAPES[name])) for corner, reach in enumerate(SHAPES[name])]
    draw.polygon(corners, fill=colour, outline="black", width=2)


def _arrow(draw: ImageDraw, start: tuple[float, float], end: tuple[float, float]) -> None:
    back = math.atan2(start[0] - end[0], end[1] - start[1]) / (2 * math.pi)
    tip = _polar(*end, 18, back)
    draw.line((start, tip), fill="black", width=2)
    draw.polygon((tip, _polar(*tip, 18, back - 0.05), _polar(*tip, 18, back + 0.05)), fill="black")


def _label(draw: ImageDraw, x: float, y: float, text: str) -> None:
    draw.text((x, y), text, fill="black", font=FONT, anchor="mm")


def _colour(rng: Random) -> str:
    return f"hsl({rng.randrange(360)}, {rng.randint(60, 100)}%, {rng.randint(35, 55)}%)"
