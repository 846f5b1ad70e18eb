"""The puzzles' pictures as WebP data addresses, as large as the report has room for."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from PIL import ImageChops

from smart_solver.errors import InputError
from smart_solver.runtime.pictures import open_picture, open_url, thumbnail_url
from smart_solver.runtime.prefetch import prefetch_map
from smart_solver.runtime.progress import progress_bar

log = logging.getLogger(__name__)

LEAST_ROOM = 2000
WEBP_URL = re.compile(r"data:image/webp;base64,[A-Za-z0-9+/=]+")


def thumbnails(paths: Sequence[Path], budget: int) -> list[str]:
    """One for each path, within `budget` bytes in all. A picture that cannot be read gives an empty string."""

    def shrunk(path: Path) -> str:
        try:
            picture = open_picture(path)
        except InputError:
            return ""
        without_margins = picture.crop(ImageChops.invert(picture).getbbox())
        return thumbnail_url(without_margins, budget // len(paths))

    found = []
    with progress_bar("Report", len(paths), "pictures") as bar:
        for thumbnail in prefetch_map(shrunk, paths):
            found.append(thumbnail)
            bar.update()
    if lost := [path for path, thumbnail in zip(paths, found, strict=True) if not thumbnail]:
        log.warning("The report lacks %d pictures that could not be read, such as %s", len(lost), lost[0])
    return found


def call_thumbnails(urls: Sequence[str], budget: int) -> list[str]:
    """The same for the pictures that tool calls showed. Where all would be too small to read, the last are left out."""
    kept = urls[: budget // LEAST_ROOM]

    def shrunk(url: str) -> str:
        room = budget // len(kept)
        if len(url) <= room and WEBP_URL.fullmatch(url):
            return url
        try:
            return thumbnail_url(open_url(url), room)
        except InputError:
            return ""

    return list(prefetch_map(shrunk, kept)) + [""] * (len(urls) - len(kept))
