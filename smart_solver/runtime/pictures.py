"""The one place that opens a picture, or writes one as a data URL."""

import base64
import io
import math
import struct
import warnings
import zlib
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageChops, PngImagePlugin, UnidentifiedImageError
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
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""What undoes each EXIF orientation."""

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
            return _upright(_on_white(picture), _orientation(picture))
    except Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except UnidentifiedImageError as error:
        raise InputError(f"{path}: broken, or not a picture in one of {', '.join(FORMATS)}") from error
    except FileNotFoundError as error:
        raise InputError(f"{path}: the picture is missing") from error
    except (EOFError, OSError, RuntimeError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"{path}: the picture is broken ({error})") from error


def prepare_picture(path: Path | None, size: int, crop: bool) -> Image.Image:
    """A square picture of `size` pixels for a model. None of it is cut off or stretched; no path gives a white one."""
    if path is None:
        return Image.new("RGB", (size, size), "white")
    picture = open_picture(path)
    room = size
    if crop and (content := ImageChops.invert(picture).getbbox()):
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
    """An RGB picture, with no loss. Pillow tries several filters on each row, which takes twice the time in all."""
    width, height = picture.size
    pixels = np.asarray(picture).reshape(height, 3 * width)
    rows = np.empty((height, 1 + 3 * width), np.uint8)
    rows[:, 0], rows[0, 1:] = 2, pixels[0]  # Filter 2 stores a row as its difference from the one above.
    np.subtract(pixels[1:], pixels[:-1], out=rows[1:, 1:])
    (png := io.BytesIO()).write(b"\x89PNG\r\n\x1a\n")
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # 8 bits a channel, RGB.
    for name, content in ((b"IHDR", header), (b"IDAT", zlib.compress(rows.data, 1)), (b"IEND", b"")):
        PngImagePlugin.putchunk(png, name, content)
    return _data_url("png", png)


def thumbnail_url(picture: Image.Image, room: int) -> str:
    """As WebP, shrunk in place until the URL has at most `room` bytes."""
    scale = min(1, math.sqrt(PIXELS_PER_BYTE * room / (picture.width * picture.height)))
    side = max(SMALLEST_SIDE, min(LARGEST_SIDE, round(scale * max(picture.size))))
    while True:
        picture.thumbnail((side, side), Image.Resampling.LANCZOS)
        picture.save(webp := io.BytesIO(), "WEBP", quality=20 if room < TIGHT_ROOM else 70, method=2)
        if len(url := _data_url("webp", webp)) <= room or side <= SMALLEST_SIDE:
            return url
        # Bytes grow with the side for a drawing, and with its square for a photograph.
        side = max(SMALLEST_SIDE, int(0.95 * side * (room / len(url)) ** 0.6))


def open_url(url: str) -> Image.Image:
    """The picture in a data URL. Nothing is ever fetched."""
    try:
        return open_picture(io.BytesIO(base64.b64decode(url.partition(";base64,")[2])))
    except ValueError as error:
        raise InputError(f"not a picture's data URL ({error})") from error


def _data_url(kind: str, file: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _orientation(picture: Image.Image) -> object:
    """Only this tag is read. Pillow's `exif_transpose` also writes all the others back, and fails on a mistyped one."""
    try:
        return picture.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, TypeError, ValueError, struct.error):  # A viewer, too, would show it as it is stored.
        return None


def _upright(picture: Image.Image, orientation: object) -> Image.Image:
    if not isinstance(orientation, int) or orientation not in UPRIGHT:
        return picture
    turned = picture.transpose(UPRIGHT[orientation])
    turned.info.clear()  # So that no library turns it a second time.
    return turned


def _on_white(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I;16"):  # Pillow's conversion would clip 16-bit greys to white.
        picture = picture.convert("I").point(lambda level: level / 256)
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    layer = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    ground = Image.new("RGB", picture.size, "white")
    ground.paste(layer, mask=layer)
    return ground
