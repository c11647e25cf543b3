"""`VideoFrame`: pixels as a decoder, a camera or a screen capture lays them out."""

import numbers
from typing import Any, Literal

import numpy as np

from anygpu.errors import InputError
from anygpu.ir.dtypes import Array

# Where red, green, blue and alpha lie in a pixel.
PACKED = {
    "bgra": (2, 1, 0, 3),
    "bgrx": (2, 1, 0, None),
    "rgba": (0, 1, 2, 3),
    "rgbx": (0, 1, 2, None),
    "bgr": (2, 1, 0, None),
    "rgb": (0, 1, 2, None),
}
_RED_AND_BLUE_IN_LUMA = {
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
}
_TALLEST_STANDARD_DEFINITION = 576


def _bytes_of(data: Any) -> Array:
    try:
        view = memoryview(data)
    except (TypeError, ValueError):
        kind = type(data).__name__
        raise InputError(f"a frame's data must be bytes or a buffer, but is {kind}") from None
    if view.format[-1:] in ("e", "f", "d"):
        raise InputError("a frame's data must hold bytes, but holds floating-point numbers")
    if not view.c_contiguous:
        raise InputError("a frame's data must be contiguous; give all of it, with its pitch")
    return np.frombuffer(view, np.uint8)


def _plane(data: Array, start: int, shape: tuple[int, int, int], pitch: int) -> Array:
    rows, columns, depth = shape
    if pitch < columns * depth:
        raise InputError(f"a frame's pitch is {pitch}, but a row has {columns * depth} bytes")
    needed = start + (rows - 1) * pitch + columns * depth
    if data.size < needed:
        raise InputError(f"the frame needs {needed:,} bytes, but its data has {data.size:,}")
    return np.ndarray(shape, np.uint8, data, start, (pitch, depth, 1))


class VideoFrame:
    """A video frame in memory that you own. It is not copied.

    Args:
        data: Any object with Python's buffer interface.
        width: In pixels.
        height: In pixels.
        format: In `bgrx` and `rgbx`, the fourth byte is unused.
        pitch: The bytes from one row to the next. By default, rows are packed.
        chroma_offset: Where NV12's chroma starts. By default `height * pitch`.
        matrix: NV12's colour matrix. By default `bt601` up to 576 rows, and `bt709` above.
        full_range: Whether luma runs from 0 to 255, instead of 16 to 235.
    """

    def __init__(
        self,
        data: Any,
        width: int,
        height: int,
        format: Literal["bgra", "bgrx", "rgba", "rgbx", "bgr", "rgb", "nv12"],
        pitch: int | None = None,
        *,
        chroma_offset: int | None = None,
        matrix: Literal["bt601", "bt709", "bt2020"] | None = None,
        full_range: bool = False,
    ) -> None:
        sizes = {"width": width, "height": height, "pitch": 1 if pitch is None else pitch}
        for name, number in sizes.items():
            if not isinstance(number, numbers.Integral) or number < 1:
                raise InputError(f"a frame's {name} must be a whole number above 0, not {number!r}")
        if format not in (formats := [*PACKED, "nv12"]):
            raise InputError(f"a frame's format is one of {formats}, not {format!r}")
        if matrix not in (None, *_RED_AND_BLUE_IN_LUMA):
            raise InputError(f"matrix is one of {list(_RED_AND_BLUE_IN_LUMA)}, not {matrix!r}")
        # NumPy's small integers, as a file's header gives them, would overflow.
        width, height, pitch = int(width), int(height), None if pitch is None else int(pitch)
        self.data, self.width, self.height, self.format = data, width, height, format
        self._chroma: Array | None = None
        self._to_rgb: Array | None = None

        raw = _bytes_of(data)
        if format != "nv12":
            self.pitch = width * len(format) if pitch is None else pitch
            self._pixels = _plane(raw, 0, (height, width, len(format)), self.pitch)
            return
        self.pitch = width + width % 2 if pitch is None else pitch
        start = height * self.pitch if chroma_offset is None else chroma_offset
        if not isinstance(start, numbers.Integral) or start < 0:
            raise InputError(f"chroma_offset must be a whole number of bytes, not {start!r}")
        self._pixels = _plane(raw, 0, (height, width, 1), self.pitch)
        if start < (end := (height - 1) * self.pitch + width):
            raise InputError(f"chroma_offset is {start:,}, but the luma takes {end:,} bytes")
        self._chroma = _plane(raw, int(start), (-(-height // 2), -(-width // 2), 2), self.pitch)
        usual = "bt601" if height <= _TALLEST_STANDARD_DEFINITION else "bt709"
        self._to_rgb = _to_rgb(matrix or usual, full_range)

    def __repr__(self) -> str:
        return f"<VideoFrame {self.format} {self.width}×{self.height}>"


def _to_rgb(matrix: str, full_range: bool) -> Array:
    """Three rows, which take (Y, U, V, 1) to red, green and blue."""
    red, blue = _RED_AND_BLUE_IN_LUMA[matrix]
    green = 1 - red - blue
    mix = np.array(
        [
            [1, 0, 2 * (1 - red)],
            [1, -2 * blue * (1 - blue) / green, -2 * red * (1 - red) / green],
            [1, 2 * (1 - blue), 0],
        ]
    )
    mix *= 1 if full_range else (255 / 219, 255 / 224, 255 / 224)
    return np.column_stack([mix, -mix @ (0 if full_range else 16, 128, 128)]).astype(np.float32)
