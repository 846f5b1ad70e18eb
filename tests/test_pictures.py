import random
import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageChops, ImageOps, ImageStat

from smart_solver.errors import InputError
from smart_solver.runtime import pictures
from smart_solver.runtime.pictures import check_picture, open_picture, prepare_picture

BLACK, WHITE = (0, 0, 0), (255, 255, 255)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_black_line_on_a_transparent_ground_is_black_on_white(tmp_path, mode):
    picture = Image.new(mode, (4, 4), 0)
    if mode == "P":
        picture.putpalette([0] * 6)
        picture.info["transparency"] = 0
    picture.putpixel((1, 1), {"RGBA": (0, 0, 0, 255), "LA": (0, 255), "P": 1}[mode])
    picture.save(tmp_path / "line.png")
    opened = open_picture(tmp_path / "line.png")
    assert (opened.getpixel((1, 1)), opened.getpixel((0, 0))) == (BLACK, WHITE)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 20)).save(tmp_path / "photo.jpg", exif=exif)
    assert open_picture(tmp_path / "photo.jpg").size == (20, 40)


def test_sixteen_bit_greys_keep_their_shade(tmp_path):
    Image.new("I;16", (2, 2), 128 * 256).save(tmp_path / "grey.png")
    assert open_picture(tmp_path / "grey.png").getpixel((0, 0)) == (128, 128, 128)


def test_cropping_enlarges_the_content_without_stretching_it(tmp_path):
    picture = Image.new("RGB", (200, 200), "white")
    picture.paste("black", (80, 90, 120, 110))
    picture.save(tmp_path / "small.png")
    left, top, right, bottom = ImageChops.invert(prepare_picture(tmp_path / "small.png", 106, crop=True)).getbbox()
    assert (right - left, bottom - top) == (100, 50)
    assert prepare_picture(tmp_path / "small.png", 200, crop=False).tobytes() == picture.tobytes()


def test_a_picture_cut_short_is_broken(tmp_path, puzzles):
    (tmp_path / "half.png").write_bytes(puzzles[0].picture.read_bytes()[:600])
    with pytest.raises(InputError, match="broken"):
        open_picture(tmp_path / "half.png")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_each_orientation_is_undone_once(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.frombytes("RGB", (3, 2), bytes(range(18))).save(path := tmp_path / f"photo.{suffix}", exif=exif)
    expected, opened = ImageOps.exif_transpose(Image.open(path)), open_picture(path)
    assert opened.tobytes() == expected.tobytes() == ImageOps.exif_transpose(opened).tobytes()


@pytest.mark.parametrize("name", ["exif_res_text.jpg", "IMG_0001.HEIC", "web.avif", "big_xmp.png"])
def test_pictures_as_phones_and_editors_save_them(real_data, name):
    good, other = (open_picture(real_data / "faults" / "pictures" / each) for each in ("good.jpg", name))
    assert other.size == good.size == (240, 160)
    assert max(ImageStat.Stat(ImageChops.difference(good, other).crop((0, 0, 120, 160))).mean) < 3


@pytest.mark.parametrize("suffix", ["heic", "avif"])
def test_a_phone_held_upright(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (128, 64)).save(tmp_path / f"photo.{suffix}", exif=exif.tobytes())
    assert open_picture(tmp_path / f"photo.{suffix}").size == (64, 128)


@pytest.mark.parametrize("name", ["IMG_0001.HEIC", "web.avif"])
def test_those_cut_short_are_named(real_data, tmp_path, name):
    (tmp_path / name).write_bytes((real_data / "faults" / "pictures" / name).read_bytes()[:-60])
    with pytest.raises(InputError, match=f"{name}: .*broken"):
        open_picture(tmp_path / name)


def png(rows=None, packed=None, header=(40, 30, 8, 2, 0, 0, 0), before=(), after=(), pieces=1):
    """A PNG of 40 × 30 whose checksums are right, whatever it holds."""
    packed = zlib.compress(ROWS if rows is None else rows) if packed is None else packed
    step = len(packed) // pieces + 1
    data = [(b"IDAT", packed[start : start + step]) for start in range(0, len(packed), step)]
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", *header)), *before, *data, *after, (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))
        for name, content in chunks
    )


def problem(function, path):
    try:
        function(path)
    except InputError as error:
        return str(error)
    return None


ROWS = b"".join(bytes([row % 5]) + random.Random(row).randbytes(120) for row in range(30))


@pytest.mark.parametrize("pieces", [1, 7])
def test_a_sound_png_is_checked_without_being_decoded(tmp_path, monkeypatch, pieces):
    (tmp_path / "a.png").write_bytes(png(pieces=pieces))
    monkeypatch.setattr(pictures, "PIECE", 500)
    monkeypatch.delattr(pictures, "open_picture")
    assert problem(check_picture, tmp_path / "a.png") is None


@pytest.mark.parametrize(
    "content",
    [
        png(ROWS[:-121] + b"\5" + ROWS[-120:]),
        png(ROWS[:-1]),
        png(packed=zlib.compress(ROWS)[:-200]),
        png(packed=b"x\x9c\xff"),
        png()[:-300],
        png(header=(40, 30, 8, 2, 0, 0, 1)),
        png(header=(40, 30, 16, 2, 0, 0, 0)),
        png(after=[(b"zTXt", b"a\0\1")]),
        png(header=(10_000, 10_001, 8, 0, 0, 0, 0)),
        b"",
    ],
    ids=range(10),
)
def test_checking_names_what_opening_would(tmp_path, content):
    (path := tmp_path / "a.png").write_bytes(content)
    assert problem(check_picture, path) == problem(open_picture, path) is not None


@given(st.integers(0, 4000), st.integers(0, 3), st.binary(max_size=3), st.sampled_from(["file", "packed", "rows"]))
def test_checking_and_opening_agree_on_any_damage(tmp_path_factory, at, cut, added, layer):
    whole = {"file": png(pieces=3), "packed": zlib.compress(ROWS), "rows": ROWS}[layer]
    damaged = whole[:at] + added + whole[at + cut :]
    path = tmp_path_factory.getbasetemp() / "damaged.png"
    path.write_bytes(damaged if layer == "file" else png(**{layer: damaged}, pieces=3))
    assert problem(check_picture, path) == problem(open_picture, path)


def test_a_sound_png_over_the_limit_is_refused(tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(png())
    monkeypatch.setattr(pictures, "MAX_PIXELS", 40 * 30 - 1)
    assert "over the limit" in problem(check_picture, tmp_path / "a.png")
