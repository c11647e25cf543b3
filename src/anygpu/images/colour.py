"""Arithmetic on levels of 0 to 255, with channels last."""

import numpy as np

from anygpu import ops
from anygpu.ir.graph import Value

LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601, as Pillow has it


def _except_alpha(changed: Value, levels: Value) -> Value:
    if levels.shape[-1] != 4:
        return changed
    return ops.where(levels.graph.constant(np.arange(4) < 3), changed, levels)


def to_linear(levels: Value) -> Value:
    """From sRGB's curve to levels in proportion to light."""
    curved = ops.power((levels / 255 + 0.055) / 1.055, 2.4) * 255
    return _except_alpha(ops.where(levels <= 0.04045 * 255, levels / 12.92, curved), levels)


def to_srgb(levels: Value) -> Value:
    curved = (ops.power(levels / 255, 1 / 2.4) * 1.055 - 0.055) * 255
    return _except_alpha(ops.where(levels <= 0.0031308 * 255, levels * 12.92, curved), levels)


def to_grey(levels: Value) -> Value:
    red, green, blue = (levels[..., n : n + 1] * float(LUMA[n]) for n in range(3))
    return red + green + blue


def in_range(levels: Value) -> Value:
    """What is not a number becomes black."""
    return ops.where(levels > 0, ops.minimum(levels, 255), 0)


def mixed(channels: list[Value], matrix: Value) -> Value:
    """`matrix` has a row for each result: a factor for each of `channels`, and then an offset."""
    total = matrix[..., len(channels)]
    for place, channel in enumerate(channels):
        total = total + channel * matrix[..., place]
    return total
