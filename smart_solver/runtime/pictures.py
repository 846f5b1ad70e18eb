"""The one place that opens a picture, or writes one as a data URL."""

import base64
import io
import math
import struct
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from PIL import ExifTags, Image, ImageChops, ImageOps, PngImagePlugin, UnidentifiedImageError
from pillow_heif import register_heif_opener

from smart_solver.errors import InputError
from smart_solver.runtime.prefetch import CORES

MAX_PIXELS = 100_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF")
DECODERS = min(CORES, 4)
"""Pictures that a client decodes at once. SMART-101's largest take 150 MB each on the way to their small size."""
MARGIN = 0.03
"""White kept around cropped content, as a fraction of its longer side."""
LARGEST_SIDE, SMALLEST_SIDE = 1200, 16
"""Of a thumbnail."""
PIXELS_PER_BYTE = 50
"""About what a line drawing comes to as WebP. It only sets the first size that is tried."""
TIGHT_ROOM = 12_000
"""Below this many bytes a picture, more pixels at a low quality are easier to read than fewer at a high one."""
PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
PIECE = 2**18
"""The most bytes of a PNG that are unpacked at once. They stay in the CPU's cache."""

register_heif_opener(thumbnails=False)
# Editors leave megabytes of history in a PNG's XMP. Pillow's limit on all its text together, 64 MiB, still holds.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
# Pillow warns from 89 megapixels, below the limit that is enforced here.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Keeps up to 128 MB for the next picture. Fresh memory took a sixth of the time to prepare one.
Image.core.set_blocks_max(8)  # type: ignore[attr-defined]


def open_picture(path: Path | BinaryIO) -> Image.Image:
    """The picture as a person sees it: upright, in RGB, on white where it is transparent."""
    too_large = f"{path}: the picture is over the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        with Image.open(path, formats=FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise InputError(too_large)
            picture.load()
            return _upright(picture)
    except Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except UnidentifiedImageError as error:
        raise InputError(f"{path}: broken, or not a picture in one of {', '.join(FORMATS)}") from error
    except FileNotFoundError as error:
        raise InputError(f"{path}: the picture is missing") from error
    except (EOFError, OSError, RuntimeError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"{path}: the picture is broken ({error})") from error


def check_picture(path: Path) -> None:
    """Raises what `open_picture` would. A PNG that is known to be sound is spared the decoding."""
    with suppress(Exception):  # Whatever is wrong, `open_picture` will name it.
        if _is_sound_png(path):
            return
    open_picture(path)


def prepare_picture(path: Path | None, size: int, crop: bool) -> Image.Image:
    """A square picture of `size` pixels for a model. None of it is cut off or stretched; no path gives a white one."""
    if path is None:
        return Image.new("RGB", (size, size), "white")
    picture = open_picture(path)
    room = size
    content = ImageChops.invert(picture).getbbox() if crop else None
    if content:
        picture = picture.crop(content)
        room = round(size / (1 + 2 * MARGIN))
    scale = room / max(picture.size)
    width, height = (max(1, round(side * scale)) for side in picture.size)
    picture = picture.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3)
    square = Image.new("RGB", (size, size), "white")
    square.paste(picture, ((size - width) // 2, (size - height) // 2))
    return square


def is_blank(picture: Image.Image) -> bool:
    """Whether every pixel of an RGB picture is white."""
    return picture.getcolors(1) == [(picture.width * picture.height, (255, 255, 255))]  # It stops at a second colour.


def png_url(picture: Image.Image) -> str:
    """With no loss."""
    return _data_url(picture, "png", compress_level=2, icc_profile=None, transparency=None)


def thumbnail_url(picture: Image.Image, room: int) -> str:
    """As WebP, shrunk in place until the URL has at most `room` bytes."""
    scale = min(1, math.sqrt(PIXELS_PER_BYTE * room / (picture.width * picture.height)))
    side = max(SMALLEST_SIDE, min(LARGEST_SIDE, round(scale * max(picture.size))))
    while True:
        picture.thumbnail((side, side), Image.Resampling.LANCZOS)
        url = _data_url(picture, "webp", quality=20 if room < TIGHT_ROOM else 70, method=2)
        if len(url) <= room or side <= SMALLEST_SIDE:
            return url
        # Bytes grow with the side for a drawing, and with its square for a photograph.
        side = max(SMALLEST_SIDE, int(0.95 * side * (room / len(url)) ** 0.6))


def open_url(url: str) -> Image.Image:
    """The picture in a data URL. Nothing is ever fetched."""
    try:
        return open_picture(io.BytesIO(base64.b64decode(url.partition(";base64,")[2])))
    except ValueError as error:
        raise InputError(f"not a picture's data URL ({error})") from error


def _data_url(picture: Image.Image, kind: str, **options: object) -> str:
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _is_sound_png(path: Path) -> bool:
    """Whether it is a plain 8-bit PNG whose data unpack to whole rows, each of which starts with one of five filters.

    Undoing the filters cannot fail, and takes most of the time.
    """
    from zlib_ng import zlib_ng  # Python's own zlib is slower than Pillow's whole decoding.

    with Image.open(path, formats=["PNG"]) as picture:
        [(_, _, start, stored_mode)] = picture.tile
    is_unusual = picture.info.keys() & {"interlace", "transparency", "bbox"}
    if is_unusual or stored_mode not in ("L", "RGB", "RGBA") or picture.width * picture.height > MAX_PIXELS:
        return False
    row_bytes = 1 + picture.width * len(picture.mode)
    left = row_bytes * picture.height
    unpacker = zlib_ng.decompressobj()
    for packed in _png_data(path, start):
        while packed and not unpacker.eof:
            rows = unpacker.decompress(packed, PIECE)
            packed = unpacker.unconsumed_tail
            filters = rows[left % row_bytes :: row_bytes]
            left -= len(rows)
            if left < 0 or max(filters, default=0) > 4:
                return False
    return unpacker.eof and not left


def _png_data(path: Path, start: int) -> Iterator[bytes]:
    """The packed pixels, from `start`. Raises ValueError unless only the file's end follows them."""
    with path.open("rb") as file:
        file.seek(start - 8)
        header = file.read(8)
        while header.endswith(b"IDAT"):
            length = int.from_bytes(header[:4])
            for done in range(0, length, PIECE):
                yield file.read(min(PIECE, length - done))
            file.read(4)  # The chunk's checksum, which Pillow passes over too.
            header = file.read(8)
        if header + file.read(4) != PNG_END:
            raise ValueError("other chunks follow the pixels")


def _upright(picture: Image.Image) -> Image.Image:
    """Only the orientation is kept, since Pillow would write the other tags back, and fail on a mistyped one."""
    flat = _on_white(picture)
    with suppress(SyntaxError, TypeError, ValueError, struct.error):  # A viewer, too, would show it as it is stored.
        orientation = picture.getexif().get(ExifTags.Base.Orientation)
        if isinstance(orientation, int) and orientation > 1:
            flat.info.clear()
            flat.getexif()[ExifTags.Base.Orientation] = orientation
            return ImageOps.exif_transpose(flat)
    return flat


def _on_white(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I;16"):  # Pillow's conversion would clip 16-bit greys to white.
        picture = picture.convert("I").point(lambda level: level / 256)
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    layer = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    ground = Image.new("RGB", picture.size, "white")
    ground.paste(layer, mask=layer)
    return ground
