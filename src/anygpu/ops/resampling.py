"""Resampling a batch of pictures, each with a filter of its own."""

import numpy as np

from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Kind, Op, Value


def _resample(x: Array, first: Array, weights: Array, axis: int) -> Array:
    x = np.moveaxis(x, axis, 1)
    pictures, total = np.arange(len(x))[:, None], np.zeros((*first.shape, *x.shape[2:]), x.dtype)
    for tap in range(weights.shape[2]):
        positions = np.minimum(first + tap, x.shape[1] - 1)
        total += x[pictures, positions] * weights[:, :, tap, None, None]
    return np.moveaxis(total, 1, axis)


RESAMPLE = Op("resample", Kind.KERNEL, _resample)


def resample(x: Value, first: Value, weights: Value, axis: int) -> Value:
    """Weighted sums of neighbours along axis 1 or 2 of [batch, height, width, channels].

    `weights` is [batch, length, taps], and `first` [batch, length] has the place of each sum's
    first tap. Taps beyond the end read the last element. The channels are few and fixed.
    """
    shape = (*x.shape[:axis], first.shape[1], *x.shape[axis + 1 :])
    return x.graph.add(RESAMPLE, [x, first, weights], x.dtype, shape, axis=axis)
