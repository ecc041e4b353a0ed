"""Pictures as people have them, and those that are refused."""

import base64
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from sharkrun import SharkrunError
from sharkrun.images import decoding
from sharkrun.images.decoding import open_picture, to_rgb
from tests.images.models import data_url, encoded, picture

CLEAN = picture(48, 32)
SMOOTH = picture(4, 4).resize((48, 32), Image.Resampling.BICUBIC)


def pixels(source):
    return np.asarray(to_rgb(open_picture(source))).astype(int)


def huge_png(width, height):
    """A PNG whose header claims this size, and which has the pixels of a small one."""
    data = encoded(CLEAN)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def test_every_way_of_giving_a_picture_is_the_same(tmp_path):
    data = encoded(CLEAN)
    (tmp_path / "no suffix").write_bytes(data)
    wrapped = "data:image/jpeg;charset=x;base64," + base64.encodebytes(data).decode()
    unpadded = "data:;base64," + base64.urlsafe_b64encode(data).decode().rstrip("=")
    lossless = encoded(CLEAN, "WEBP", lossless=True), encoded(CLEAN, "BMP")
    for source in (data, tmp_path / "no suffix", data_url(CLEAN), wrapped, unpadded, *lossless):
        assert np.array_equal(pixels(source), CLEAN)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_picture_is_turned_as_its_exif_says(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = CLEAN.rotate(90, expand=True)
    twin = np.rot90(pixels(encoded(sideways, format)), -1)
    assert np.array_equal(pixels(encoded(sideways, format, exif=exif)), twin)


def test_what_is_transparent_is_white():
    alpha = np.full((32, 48), 255, np.uint8)
    alpha[:, :9] = 0
    palette = CLEAN.quantize(20)
    grey = CLEAN.convert("L")
    for image, twin in ((CLEAN.copy(), CLEAN), (grey.copy(), grey.convert("RGB"))):
        image.putalpha(Image.fromarray(alpha))
        assert np.array_equal(pixels(encoded(image)), np.where(alpha[..., None], twin, 255))
    twin = np.where(np.asarray(palette)[..., None] == 3, 255, palette.convert("RGB"))
    for format in ("PNG", "GIF"):
        assert np.array_equal(pixels(encoded(palette, format, transparency=3)), twin)


def test_other_colour_modes_give_their_rgb_twins():
    grey = CLEAN.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    for image in (grey, deep):
        assert np.array_equal(pixels(encoded(image)), grey.convert("RGB"))
    for image in (CLEAN.quantize(20), CLEAN.convert("1")):
        assert np.array_equal(pixels(encoded(image)), image.convert("RGB"))
    cmyk = encoded(SMOOTH.convert("CMYK"), "JPEG", quality=100)
    assert np.abs(pixels(cmyk) - SMOOTH).max() <= 3


def test_an_animation_gives_its_first_frame():
    data = encoded(CLEAN, "WEBP", save_all=True, append_images=[SMOOTH], lossless=True)
    assert np.array_equal(pixels(data), CLEAN)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("https://images.invalid/cat.png", "fetches no address"),
        ("cat.png", "opens no path"),
        ("data:image/png;base64,!!!!", "not valid base64"),
        (b"<svg/>", "none of the formats"),
        (encoded(CLEAN, "TIFF"), "none of the formats"),
        (encoded(CLEAN)[:200], "damaged"),
        (7, "must be a data URL"),
    ],
)
def test_a_bad_picture_is_refused(source, words):
    with pytest.raises(SharkrunError, match=words):
        pixels(source)


def test_the_limits_are_checked_before_decoding(monkeypatch):
    for size in ((9000, 9000), (40_000, 1), (30_000, 30_000)):
        with pytest.raises(SharkrunError, match="over the limit of 67108864 pixels"):
            open_picture(huge_png(*size))
    monkeypatch.setattr(decoding, "MAX_BYTES", 1000)
    for source in (encoded(CLEAN), data_url(CLEAN)):
        with pytest.raises(SharkrunError, match="over the limit of 1000 bytes"):
            open_picture(source)
