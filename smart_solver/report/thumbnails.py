"""The puzzles' pictures as WebP data addresses, as large as the report has room for."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from PIL import ImageChops

from smart_solver.errors import InputError
from smart_solver.runtime.pictures import open_picture, thumbnail_url
from smart_solver.runtime.prefetch import ahead
from smart_solver.runtime.progress import progress_bar

log = logging.getLogger(__name__)


def thumbnails(paths: Sequence[Path], budget: int) -> list[str]:
    """One for each path, within `budget` bytes in all. A picture that cannot be read gives an empty string."""
    found = []
    with progress_bar("Report", len(paths), "pictures") as bar:
        for thumbnail in ahead(partial(_thumbnail, room=budget // max(1, len(paths))), paths):
            found.append(thumbnail)
            bar.update()
    if lost := [path for path, thumbnail in zip(paths, found, strict=True) if not thumbnail]:
        log.warning("The report lacks %d pictures that could not be read, such as %s", len(lost), lost[0])
    return found


def _thumbnail(path: Path, room: int) -> str:
    try:
        picture = open_picture(path)
    except InputError:
        return ""
    return thumbnail_url(picture.crop(ImageChops.invert(picture).getbbox()), room)  # Without its white margins.
