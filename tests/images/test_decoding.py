"""Files and Pillow images that are odd or damaged."""

import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image

import anygpu
from tests.images.models import NOISE, PHOTO, assert_within, copier, seen

SIDEWAYS = Image.Transpose.ROTATE_90  # which orientation 6 undoes
GREY = np.asarray(PHOTO.convert("L"))


@pytest.fixture(scope="module")
def session():
    return copier("cpu")


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16B"])
def test_an_uncompressed_tiff_on_its_side(session, tmp_path, mode):
    expected = PHOTO.convert("L" if mode == "I;16B" else mode)
    image = expected
    if mode == "I;16B":
        image = Image.frombytes(mode, PHOTO.size, (GREY * np.uint16(257)).astype(">u2").tobytes())
    path = tmp_path / "scan.tif"
    image.transpose(SIDEWAYS).save(path, tiffinfo={ExifTags.Base.Orientation: 6})
    with Image.open(path) as opened:
        for given in (path, opened):
            assert_within(1e-3, seen(session, given)[0], expected.convert("RGB"))
        assert opened.filename == str(path)


@pytest.mark.parametrize("suffix", ["png", "webp"])
def test_damaged_exif_costs_no_picture(session, tmp_path, suffix):
    orientation = struct.pack(">HHIH2x", ExifTags.Base.Orientation, 3, 1, 6)
    number_as_text = struct.pack(">HHI4s", ExifTags.Base.XResolution, 2, 4, b"abc")
    bad_tag = b"MM\0*\0\0\0\x08\0\x02" + orientation + number_as_text + bytes(4)
    for image, exif in [(PHOTO.transpose(SIDEWAYS), bad_tag), (PHOTO, b"not EXIF at all")]:
        image.save(path := tmp_path / f"photo.{suffix}", exif=b"Exif\0\0" + exif, lossless=True)
        assert_within(0, seen(session, path)[0], PHOTO)


def test_grey_whose_white_is_not_stated(session):
    for values in (np.float32(GREY / 255), np.int32(GREY) * 257):
        assert_within(1e-3, seen(session, Image.fromarray(values))[0, ..., 0], GREY)
    for values in (np.float32(GREY), np.int32(GREY), np.float32([[np.nan, 1]])):
        with pytest.raises(anygpu.InputError, match="where black to white would be"):
            seen(session, Image.fromarray(values))


def test_an_image_that_is_not_read_yet(session, tmp_path):
    large = NOISE.resize((600, 500))
    large.save(path := tmp_path / "large.png", compress_level=1)
    with Image.open(path) as shared, ThreadPoolExecutor(8) as pool:
        for result in pool.map(seen, [session] * 8, [shared] * 8):
            np.testing.assert_array_equal(result[0], large)

    with Image.open(path) as closed:
        pass
    with pytest.raises(anygpu.InputError, match="closed before its pixels were read"):
        seen(session, closed)
