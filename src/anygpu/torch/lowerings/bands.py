"""Linear maps along one axis, in which each result is a weighted sum of a few neighbours.

The transpose of such a map is another one, so gradients are gathered too. They need no atomics,
and are the same in every run.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from anygpu import ops
from anygpu.ir import sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.ops.filters import along, sum_taps
from anygpu.ops.indexing import take

_MOST_UNROLLED = 8  # terms of one sum; more become a reduction


class Band(NamedTuple):
    """Both tables are [taps, length of the result]."""

    axis: int
    places: Value
    weights: Value

    @property
    def taps(self) -> Size:
        return self.places.shape[0]


def runs(first: Value, count: Size, size: Size) -> Value:
    """`count` neighbours from each of `first`, moved or cut so that they lie within `size`."""
    count = sizes.minimum(count, size)
    return ops.clip(first, 0, size - count) + ops.iota(first.graph, count)[:, None]


def _weighted(x: Value, weights: Value) -> Value:
    """An element with no weight must not pass on its NaN or infinity."""
    weights = ops.cast(weights, x.dtype)
    return ops.where(ops.equal(weights, 0), 0, x * weights)


def _unrolled(x: Value, bands: Sequence[Band]) -> Value:
    axes = [
        (axis, [(index[tap], weights[tap]) for tap in range(x.graph.guards.fix(index.shape[0]))])
        for axis, index, weights in bands
    ]
    return sum_taps(x, axes, _weighted)


def _reduced(x: Value, band: Band) -> Value:
    axis, index, weights = band
    # Taken by a vector, the elements keep the order in which `x` has its axes in memory.
    taken = take(x, ops.reshape(index, [index.size]), axis)
    taken = ops.reshape(taken, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))
    return ops.reduce_sum(_weighted(taken, along(weights, axis, x.rank)), axis)


def _are_few(*bands: Band) -> bool:
    counts = [band.taps if isinstance(band.taps, int) else math.inf for band in bands]
    return math.prod(counts) <= _MOST_UNROLLED


def through(x: Value, bands: Sequence[Band]) -> Value:
    if _are_few(*bands):
        return _unrolled(x, bands)
    for band in bands:
        x = _unrolled(x, [band]) if _are_few(band) else _reduced(x, band)
    return x
