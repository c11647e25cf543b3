"""Sorting, and selections whose length depends on the data."""

import math

import numpy as np

from anygpu.errors import InputError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Kind, Op, Value
from anygpu.ir.sizes import Size
from anygpu.ops import creation, views
from anygpu.ops._checks import axis_of, common_type
from anygpu.ops.elementwise import bitcast, cast, minimum, where
from anygpu.ops.indexing import take_along
from anygpu.ops.reductions import argmax, reduce_min, reduce_sum
from anygpu.ops.scans import cumulative_sum
from anygpu.ops.scattering import scatter_flat

# Of integers, stable and ascending along the last axis, as int32.
ARGSORT = Op("argsort", Kind.KERNEL, lambda x: np.argsort(x, -1, kind="stable"))

_LONGEST_SORTED = 1024  # row, of which only the first few are wanted
_SMALLEST_GROUP = 8


def _keys(x: Value, descending: bool) -> Value:
    """Integers that ascend in the wanted order. Every NaN is the largest, and -0 equals 0."""
    if common_type("sorting", [x], dtypes.NUMBERS) in dtypes.FLOATS:
        x = cast(x, dtypes.widened(x.dtype))
        bits = bitcast(x, f"i{x.dtype.itemsize}")
        largest, infinity = dtypes.highest(bits.dtype), np.array(np.inf, x.dtype).view(bits.dtype)
        magnitude = bits & largest
        x = where(magnitude > int(infinity), largest, where(bits < 0, -magnitude, magnitude))
    return ~x if descending else x


def sort_order(x: Value, *, descending: bool = False) -> Value:
    """`argsort` along the last axis, as int32."""
    return x.graph.add(ARGSORT, [_keys(x, descending)], dtypes.int32, x.shape)


def _is_worth_grouping(length: int, k: int) -> bool:
    return length > _LONGEST_SORTED and 0 < 2 * _SMALLEST_GROUP * k <= length


def _first_in_order(x: Value, k: Size, descending: bool) -> Value:
    """The start of `sort_order`. Those of a long row lie in the `k` groups with the best firsts."""
    *rows, length = x.shape
    last = x.rank - 1
    if not (isinstance(length, int) and isinstance(k, int) and _is_worth_grouping(length, k)):
        return views.narrow(sort_order(x, descending=descending), last, 0, k)
    share = min(math.isqrt(length // k), _LONGEST_SORTED // k)
    size = max(1 << share.bit_length() >> 1, _SMALLEST_GROUP)
    count = -(-length // size)

    keys = _keys(x, descending)
    keys = views.pad(keys, [(0, count * size - length)], worst := dtypes.highest(keys.dtype))
    best = _first_in_order(reduce_min(views.reshape(keys, (*rows, count, size)), -1), k, False)
    groups = take_along(best, sort_order(best), last)  # by position, so that ties keep their order
    places = groups[..., None] * size + creation.iota(x.graph, size)
    places = views.reshape(places, (*rows, k * size))
    keys = _keys(take_along(x, minimum(places, length - 1), last), descending)
    order = sort_order(where(places < length, keys, worst))
    return take_along(places, views.narrow(order, last, 0, k), last)


def argsort(x: Value, axis: int = -1, *, descending: bool = False) -> Value:
    """Equal elements keep their order, in either direction. NaN counts as the largest."""
    order = sort_order(views.move_axis(x, axis, -1), descending=descending)
    return cast(views.move_axis(order, -1, axis), dtypes.int64)


def top_k(x: Value, k: Size, axis: int = -1, *, largest: bool = True) -> tuple[Value, Value]:
    """The `k` largest or smallest elements in order, and their indices."""
    axis = axis_of(axis, x.rank)
    if k == 1 and largest:
        order = cast(argmax(x, axis, keepdims=True), dtypes.int32)
    else:
        order = _first_in_order(views.move_axis(x, axis, -1), k, largest)
        order = views.move_axis(order, -1, axis)
    return take_along(x, order, axis), cast(order, dtypes.int64)


def true_positions(mask: Value) -> tuple[Value, Value]:
    """Every flat position of `mask` as int32, the true ones first, and how many those are."""
    mask = views.reshape(mask, [mask.size])
    ones, places = cast(mask, dtypes.int32), creation.positions(mask, 0)
    before = cumulative_sum(ones, 0)
    # The false ones fill the result from its end, so that no two writes meet.
    targets = where(mask, before - 1, (mask.size - 1) - (places - before))
    return scatter_flat(places, targets, places), reduce_sum(ones)


def _suppress(boxes: Array, candidates: Array, threshold: Array, limit: Array) -> Array:
    keep = np.zeros(candidates.shape, bool)
    for row in np.ndindex(candidates.shape[:-1]):
        low, high, alive = boxes[row][:, :2], boxes[row][:, 2:], candidates[row].copy()
        areas = (high - low).prod(-1)
        for _ in range(int(limit)):
            if not alive.any():
                break
            best = alive.argmax()
            keep[row][best], alive[best] = True, False
            sides = np.minimum(high, high[best]) - np.maximum(low, low[best])
            shared = np.maximum(sides, 0).prod(-1)
            alive &= ~(shared / (areas + areas[best] - shared) > threshold)
    return keep


# Its inputs are float32 boxes[rows, n, 4] as (low y, low x, high y, high x) with the best first,
# bool candidates[rows, n], a float32 threshold[] and an int32 limit[]. The result is a bool mask
# [rows, n]. The division must be correctly rounded: boxes on whole pixels meet thresholds exactly.
NON_MAX_SUPPRESSION = Op("non_max_suppression", Kind.KERNEL, _suppress)


def suppress_sorted(boxes: Value, candidates: Value, threshold: Value, limit: Value) -> Value:
    """Keep up to `limit` candidates a row, dropping those that overlap a kept one too much."""
    if boxes.shape != (*candidates.shape, 4) or candidates.rank != 2:
        raise InputError(f"boxes {list(boxes.shape)} do not fit {list(candidates.shape)}")
    scalars = [cast(threshold, dtypes.float32), cast(limit, dtypes.int32)]
    inputs = [cast(boxes, dtypes.float32), candidates, *(views.reshape(x, ()) for x in scalars)]
    return boxes.graph.add(NON_MAX_SUPPRESSION, inputs, dtypes.bool_, candidates.shape)
