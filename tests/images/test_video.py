"""Video frames, in and out."""

import numpy as np
import pytest
from PIL import Image

import anygpu
from tests.images.models import BILINEAR, PHOTO, assert_within, copier, seen

PIXELS = np.asarray(PHOTO)
# Red, green and blue as Y, U and V, from each standard's colour bars.
BARS = {
    "bt601": [(81, 90, 240), (145, 54, 34), (41, 240, 110)],
    "bt709": [(63, 102, 240), (173, 42, 26), (32, 240, 118)],
}


def pitched(rows, pitch):
    padded = np.full((len(rows), pitch), 77, np.uint8)
    padded[:, : rows[0].size] = rows.reshape(len(rows), -1)
    return padded


def nv12_of(image, pitch, gap=0):
    """A full-range frame, and what Pillow makes of its planes."""
    planes = np.array(image.convert("YCbCr"))
    chroma = planes[::2, ::2, 1:].copy()
    planes[..., 1:] = chroma.repeat(2, 0).repeat(2, 1)[: image.height, : image.width]
    data = np.vstack(
        [pitched(planes[..., 0], pitch), np.zeros((gap, pitch), np.uint8), pitched(chroma, pitch)]
    )
    frame = anygpu.VideoFrame(
        data,
        *image.size,
        "nv12",
        pitch,
        chroma_offset=(image.height + gap) * pitch,
        full_range=True,
    )
    return frame, Image.frombytes("YCbCr", image.size, planes.tobytes()).convert("RGB")


def test_bgra_with_a_pitch(either):
    data = pitched(np.asarray(PHOTO.convert("RGBA"))[..., [2, 1, 0, 3]], 640).tobytes()
    frame = anygpu.VideoFrame(data[: -640 + 151 * 4], *PHOTO.size, "bgra", pitch=640)
    np.testing.assert_array_equal(seen(copier(either), frame)[0], PIXELS)
    assert_within(
        2, seen(copier(either, size=(30, 20)), frame)[0], PHOTO.resize((30, 20), BILINEAR)
    )


@pytest.mark.parametrize("size", [None, (30, 20)])
def test_nv12_with_a_pitch_and_odd_sides(any_device, size):
    frame, decoded = nv12_of(PHOTO.crop((0, 0, 151, 101)), 192, gap=3)
    for device in (any_device, "cpu"):
        session = copier(device, size=size, channels="bgr")
        assert_within(
            2,
            seen(session, [frame, frame])[1, ..., ::-1],
            decoded.resize(size or decoded.size, BILINEAR),
        )


@pytest.mark.parametrize(("matrix", "height"), [("bt601", 480), ("bt709", 720)])
def test_the_usual_matrix_follows_the_height(either, matrix, height):
    bars = np.uint8(BARS[matrix])
    rows = [bars[:, 0].repeat(2)] * height + [bars[:, 1:].ravel()] * (height // 2)
    frame = anygpu.VideoFrame(np.stack(rows), 6, height, "nv12")
    assert_within(2, seen(copier(either), frame)[0, 0, ::2], np.eye(3) * 255)

    written = anygpu.VideoFrame(data := np.zeros_like(rows), 6, height, "nv12")
    primaries = np.broadcast_to(np.eye(3, dtype=np.uint8).repeat(2, 0) * 255, (height, 6, 3))
    copier(either).run({"x": primaries}, outputs={"y": written})
    assert_within(1, data, rows)


def test_writes_bgra_and_leaves_the_padding(either):
    data = np.full((102, 640), 77, np.uint8)
    frame = anygpu.VideoFrame(data, *PHOTO.size, "bgra", pitch=640)
    assert copier(either).run({"x": PHOTO}, outputs={"y": frame})["y"] is frame
    expected = np.asarray(PHOTO.convert("RGBA"))[..., [2, 1, 0, 3]]
    np.testing.assert_array_equal(data, pitched(expected, 640))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((bytes(15), 2, 2, "bgra"), "needs 16 bytes, but its data has 15"),
        ((bytes(5), 2, 2, "nv12"), "needs 6 bytes"),
        ((bytes(99), 2, 2, "bgra", 7), "pitch is 7, but a row has 8"),
        ((bytes(99), 2, 2, "yuy2"), "not 'yuy2'"),
        ((bytes(99), 0, 2, "bgra"), "width must be"),
        ((np.zeros(16, np.float32), 2, 2, "bgra"), "floating-point"),
        (("text", 1, 1, "bgra"), "must be bytes or a buffer"),
    ],
)
def test_a_wrong_frame_is_named(arguments, message):
    with pytest.raises(anygpu.InputError, match=message):
        anygpu.VideoFrame(*arguments)


def test_chroma_lies_after_the_luma():
    data = np.zeros(300 * 450, np.uint8)
    with pytest.raises(anygpu.InputError, match="the luma takes 90,000 bytes"):
        anygpu.VideoFrame(data, 300, 300, "nv12", chroma_offset=0)

    data[90_000:] = 128
    side = np.uint16(300)  # whose square overflows
    assert_within(0, seen(copier("cpu"), anygpu.VideoFrame(data, side, side, "nv12")).max(), 0)


def test_a_frame_that_cannot_be_written(device):
    for data, size, message in [(bytes(16), 2, "read-only"), (bytearray(16), 2, "does not fit")]:
        frame = anygpu.VideoFrame(data, size, size, "bgra")
        with pytest.raises(anygpu.InputError, match=message):
            copier(device).run({"x": PHOTO}, outputs={"y": frame})
