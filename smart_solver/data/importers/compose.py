"""Several pictures as one, with their labels drawn in."""

import math
from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

from smart_solver.runtime.prefetch import chunks

WIDTH, GAP, LABEL = 896, 16, 56
FONT = ImageFont.load_default(48)
"""Large enough to be read once a model has shrunk the picture to 224 pixels."""

Tile = tuple[str, Image.Image]


def compose(pictures: Mapping[str, Image.Image], options: Mapping[str, Image.Image], matrix: bool) -> Image.Image:
    """The question's pictures above, and the options' below."""
    tiles = [(label if len(pictures) > 1 and not matrix else "", picture) for label, picture in pictures.items()]
    if matrix:
        gap = Image.new("RGB", tiles[0][1].size, "white")
        ImageDraw.Draw(gap).text((gap.width / 2, gap.height / 2), "?", "black", FONT, "mm")
        bands = [_band(row, 160, framed=True) for row in chunks([*tiles, ("", gap)], 3)]
    else:
        bands = _grid(tiles, tallest=480, framed=len(tiles) > 1)
    bands += _grid(list(options.items()), tallest=160 if matrix else 260, framed=True, most=4 if matrix else 3)
    canvas = Image.new("RGB", (WIDTH, sum(band.height for band in bands) + GAP), "white")
    top = GAP
    for band in bands:
        canvas.paste(band, ((WIDTH - band.width) // 2, top))
        top += band.height
    return canvas


def _grid(tiles: Sequence[Tile], tallest: int, framed: bool, most: int = 3) -> list[Image.Image]:
    """In the number of columns that draws them largest."""
    if not tiles:
        return []

    def worth(columns: int) -> float:
        scale = _scale(tiles, columns, tallest)
        rows = math.ceil(len(tiles) / columns)
        return scale / max(WIDTH, 480 + rows * (LABEL + scale * max(picture.height for _, picture in tiles)))

    columns = most if most > 3 else max(range(1, min(most, len(tiles)) + 1), key=worth)
    scale = _scale(tiles, columns, tallest)
    return [_band(row, scale * max(picture.height for _, picture in row), framed) for row in chunks(tiles, columns)]


def _scale(tiles: Sequence[Tile], columns: int, tallest: int) -> float:
    """One for all, since an answer may turn on which picture is larger."""
    widest, highest = (max(picture.size[side] for _, picture in tiles) for side in (0, 1))
    return min(((WIDTH - GAP) / columns - GAP - 4) / widest, tallest / highest)


def _band(tiles: Sequence[Tile], height: float, framed: bool) -> Image.Image:
    scale = height / max(picture.height for _, picture in tiles)
    top = LABEL if any(label for label, _ in tiles) else 0
    sized = [picture.resize([max(1, round(side * scale)) for side in picture.size]) for _, picture in tiles]
    sized = [ImageOps.expand(picture, 2, "black") if framed else picture for picture in sized]
    cell = max(LABEL, *(picture.width for picture in sized)) + GAP
    band = Image.new("RGB", (cell * len(tiles), top + max(picture.height for picture in sized) + GAP), "white")
    for column, ((label, _), picture) in enumerate(zip(tiles, sized, strict=True)):
        band.paste(picture, (column * cell + (cell - picture.width) // 2, top))
        ImageDraw.Draw(band).text(((column + 0.5) * cell, top / 2), label, "black", FONT, "mm")
    return band
