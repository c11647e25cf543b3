"""Sorting, and selections whose length depends on the data."""

import numpy as np

from anygpu.errors import InputError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Kind, Op, Value
from anygpu.ir.sizes import Size
from anygpu.ops import creation, views
from anygpu.ops._checks import axis_of, common_type
from anygpu.ops.elementwise import cast, where
from anygpu.ops.indexing import take_along
from anygpu.ops.reductions import argmax, reduce_sum
from anygpu.ops.scans import cumulative_sum
from anygpu.ops.scattering import scatter_flat

# Stable and ascending along the last axis, as int32. NaN sorts last, and -0 equals 0.
ARGSORT = Op("argsort", Kind.KERNEL, lambda x: np.argsort(x, -1, kind="stable"))


def sort_order(x: Value, *, descending: bool = False) -> Value:
    """`argsort` along the last axis, as int32."""
    common_type("sorting", [x], dtypes.NUMBERS)
    if descending:
        return (x.shape[-1] - 1) - sort_order(x[..., ::-1])[..., ::-1]
    return x.graph.add(ARGSORT, [x], dtypes.int32, x.shape)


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
        order = sort_order(views.move_axis(x, axis, -1), descending=largest)
        order = views.narrow(views.move_axis(order, -1, axis), axis, 0, k)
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
