"""The columns of a user's table that we have no name for: the picture's among them, and those that go unused."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from string import ascii_lowercase
from typing import Any

log = logging.getLogger(__name__)

GROUP_COLUMNS = ("group", "root", "type")
TAG_COLUMNS = ("tags", "tag", "type")
OPTION_COLUMNS = tuple(ascii_lowercase)
PICTURE_COLUMN = re.compile(
    r"(?:(?:decoded|query|question)[ _-]?)?(?:image|img|im|picture|pic|photo|figure|diagram|file)s?"
    r"(?:[ _-]?(?:path|file|name|filename|url|\d))?|path"
)
PICTURE_TEXT = re.compile(
    r"\.(?:png|jpe?g|webp|bmp|gif|tiff?|heic|heif|avif|svg)['\"\]]*$|^data:image/|^iVBORw0KGgo|^/9j/", re.IGNORECASE
)
"""A picture's file name, a data URI, or a PNG or JPEG in base64."""

DEEPEST = 6
"""Enough for a chat request's `messages.0.content.0.image_url.url`."""


def looks_like_a_picture(value: Any) -> bool:
    """Whether a cell names or holds a picture, or a list of them."""
    if isinstance(value, list):
        return any(looks_like_a_picture(each) for each in value if not isinstance(each, list))
    if isinstance(value, Mapping):
        return "bytes" in value or looks_like_a_picture(str(value.get("path")))
    if isinstance(value, str):
        return bool(PICTURE_TEXT.search(value if len(value) < 300 else value[:100] + value[-100:]))
    return isinstance(value, bytes)


def nested_picture(column: str, value: Any) -> str | None:
    """The path to a picture inside a cell's objects and lists, such as `meta.img`."""
    if column.count(".") >= DEEPEST or not isinstance(value, list | Mapping):
        return None
    for step, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
        path = f"{column}.{step}"
        if looks_like_a_picture(inner):
            return path
        if found := nested_picture(path, inner):
            return found
    return None


def report_unused(source: object, unused: Sequence[str], pictures: Collection[str]) -> None:
    """Lists the columns that are not read, and warns of each that holds pictures."""
    if unused:
        log.info("%s: unused columns: %s.", source, ", ".join(map(repr, unused)))
    for name in unused:
        if name in pictures or PICTURE_COLUMN.fullmatch(name):
            log.warning("%s: the column %r looks like pictures, but no model will see them.", source, name)


def first_spelling(group: str, spellings: dict[str, str]) -> str:
    """Of `Maze` and `maze`, the one that came first. As two groups, one could be held out and one trained on."""
    return spellings.setdefault(" ".join(group.casefold().split()), group)


def split_tags(text: str) -> tuple[str, ...]:
    """From `a, b`, `a;b`, `a|b` or a list written as text."""
    return tuple(dict.fromkeys(filter(None, (tag.strip(" \t'\"[]") for tag in re.split(r"[,;|\n]", text)))))
