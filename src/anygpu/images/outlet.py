"""A model's output into the bytes of a picture, on the device."""

from typing import NamedTuple

import numpy as np

from anygpu import ops
from anygpu.images import colour
from anygpu.images.convention import Convention
from anygpu.images.video import VideoFrame
from anygpu.ir import dtypes
from anygpu.ir.graph import Value


class Packing(NamedTuple):
    """How the bytes should lie. By default they are grey, RGB or RGBA, as the output is."""

    format: str | None = None  # of a video frame
    to_rgb: bytes = b""  # NV12's matrix
    checked: bool = False  # also measure how much of the output is no picture

    @staticmethod
    def of(frame: VideoFrame) -> "Packing":
        return Packing(frame.format, b"" if frame._to_rgb is None else frame._to_rgb.tobytes())

    @property
    def planes(self) -> list[str]:
        return ["pixels", *["chroma"] * bool(self.to_rgb), *["stray"] * self.checked]


def to_bytes(levels: Value) -> Value:
    return ops.cast(ops.rint(levels), dtypes.uint8)


def picked(levels: Value, convention: Convention, letters: str) -> Value:
    """The channels that `letters` name. Grey serves as any colour, and no alpha means opaque."""
    held = "" if convention.channels == "grey" else convention.channels
    places = [held.index(letter) if letter in held else 0 for letter in letters]
    if places != list(range(convention.count)):
        levels = ops.gather(levels, levels.graph.constant(places, dtypes.int32), 3)
    if "a" in letters and "a" not in held:
        return ops.where(levels.graph.constant(np.arange(4) < 3), levels, 255)
    return levels


def _nv12(rgb: Value, to_rgb: bytes) -> list[Value]:
    graph, (_, height, width, _) = rgb.graph, rgb.shape
    for side in (height, width):
        graph.guards.require_equal(side % 2, 0, "an NV12 output must have even sides")
    forward = np.frombuffer(to_rgb, np.float32).reshape(3, 4)
    backward = np.linalg.inv(np.vstack([forward, (0, 0, 0, 1)])).astype(np.float32)
    corners = [rgb[:, row::2, column::2] for row in (0, 1) for column in (0, 1)]
    average = (corners[0] + corners[1] + corners[2] + corners[3]) / 4
    return [
        to_bytes(ops.clip(colour.mixed(ops.split(x, (1, 1, 1), 3), graph.table(rows)), 0, 255))
        for x, rows in ((rgb, backward[:1]), (average, backward[1:3]))
    ]


def to_levels(output: Value, convention: Convention) -> Value:
    """[batch, height, width, channels], where 0 to 255 is the convention's range."""
    values = output if convention.axes.batched else output[None]
    values = values if convention.axes.channels_last else ops.transpose(values, (0, 2, 3, 1))
    scale, bias = map(output.graph.constant, convention.scale_and_bias)
    return (ops.cast(values, dtypes.float32) - bias) / scale


def to_planes(output: Value, convention: Convention, packing: Packing) -> list[Value]:
    """Those of `packing.planes`. Bytes are [batch, height, width, depth]."""
    raw = to_levels(output, convention)
    levels = colour.in_range(raw)
    levels = colour.to_srgb(levels) if convention.linear else levels

    if packing.format is None:
        planes = [to_bytes(picked(levels, convention, "rgba"[: convention.count]))]
    elif packing.format == "nv12":
        planes = _nv12(picked(levels, convention, "rgb"), packing.to_rgb)
    else:
        planes = [to_bytes(picked(levels, convention, packing.format.replace("x", "a")))]
    if packing.checked:
        # Models overshoot a little at sharp edges. Much more than that means a wrong range.
        planes.append(
            ops.reduce_mean(ops.cast(~(ops.absolute(raw - 127.5) <= 255), dtypes.float32))
        )
    return planes
