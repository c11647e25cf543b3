"""Reading and writing elements at indices that a tensor holds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anygpu.errors import InputError
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Kind, Op, Value
from anygpu.ir.sizes import Size
from anygpu.ops import creation, elementwise, views
from anygpu.ops._checks import axis_of, common_type


def _wrap_index(indices: Array, size: int, fault: str | None, from_end: bool) -> Array:
    bad = indices[(indices < (-size if from_end else 0)) | (indices >= size)]
    if bad.size:
        raise IndexError(fault or f"index {bad[0]} is out of range for an axis of size {size}")
    indices = indices.astype(np.int64)
    return np.where(indices < 0, indices + size, indices)


def _update_slice(x: Array, update: Array, starts: Sequence[int]) -> Array:
    result = x.copy()
    result[tuple(slice(a, a + n) for a, n in zip(starts, update.shape, strict=True))] = update
    return result


def _take_along(x: Array, indices: Array, axis: int) -> Any:
    leading = [slice(size) for size in indices.shape]
    leading[axis] = slice(None)
    return np.take_along_axis(x[tuple(leading)], indices, axis)


WRAP_INDEX = Op("wrap_index", Kind.POINTWISE, _wrap_index)
TAKE = Op("take", Kind.VIEW, lambda x, indices, axis: np.take(x, indices, axis))
TAKE_ALONG = Op("take_along", Kind.VIEW, _take_along)
UPDATE_SLICE = Op("update_slice", Kind.VIEW, _update_slice)


def wrap_index(
    indices: Value, size: Size, fault: str | None = None, *, from_end: bool = True
) -> Value:
    """int32 indices in `range(size)`. Negative ones count from the end; bad ones fail the run.

    `fault` says what a bad one means, if the user knows of no index.
    """
    common_type("indexing", [indices], dtypes.INTEGERS)
    attrs = {"size": size, "fault": fault, "from_end": from_end}
    return elementwise.apply(WRAP_INDEX, dtypes.int32, [indices], **attrs)


def checked_index(indices: Value, size: Size, fault: str | None = None) -> Value:
    """`wrap_index` for what is never negative, such as a position or the number of an image."""
    return wrap_index(indices, size, fault, from_end=False)


def checked_length(lengths: Value, most: Size) -> Value:
    """As int32. One that is negative or more than `most` fails the run."""
    return checked_index(lengths, most + 1, "a sequence's length is out of range")


def rows_at(table: Value, indices: Value) -> Value:
    """`gather` along the first axis, where a negative index fails the run."""
    return take(table, checked_index(indices, table.shape[axis_of(0, table.rank)]), 0)


def take(x: Value, indices: Value, axis: int) -> Value:
    """`gather` for int32 indices that cannot be out of range."""
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return x.graph.add(TAKE, [x, indices], x.dtype, shape, axis=axis)


def take_along(x: Value, indices: Value, axis: int) -> Value:
    """`gather_elements` for int32 indices that cannot be out of range. They may broadcast."""
    indices = views.broadcast_to(
        indices, (*x.shape[:axis], indices.shape[axis], *x.shape[axis + 1 :])
    )
    return x.graph.add(TAKE_ALONG, [x, indices], x.dtype, indices.shape, axis=axis)


def gather(x: Value, indices: Value, axis: int = 0) -> Value:
    """NumPy's `take`: the axes of `indices` replace `axis`."""
    axis = axis_of(axis, x.rank)
    position = elementwise.constant_number(indices)
    if position is not None and indices.size == 1 and indices.dtype in dtypes.INTEGERS:
        one = x[(slice(None),) * axis + (int(position),)]
        return views.reshape(one, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return take(x, wrap_index(indices, x.shape[axis]), axis)


def check_element_indices(x: Value, indices: Value, axis: int) -> None:
    """Along the other axes, each index stands for its own place in `x`."""
    message = f"indices {list(indices.shape)} do not fit {list(x.shape)}"
    if indices.rank != x.rank:
        raise InputError(message)
    for other in set(range(x.rank)) - {axis}:
        x.graph.guards.require_at_most(indices.shape[other], x.shape[other], message)


def gather_elements(x: Value, indices: Value, axis: int = 0) -> Value:
    """The result has the shape of `indices`, which replace the index along `axis` alone."""
    axis = axis_of(axis, x.rank)
    check_element_indices(x, indices, axis)
    inputs = [x, wrap_index(indices, x.shape[axis])]
    return x.graph.add(TAKE_ALONG, inputs, x.dtype, indices.shape, axis=axis)


def gather_nd(x: Value, indices: Value, batch_dims: int = 0) -> Value:
    """The last axis of `indices` holds coordinates in the axes of `x` after `batch_dims`."""
    depth = batch_dims + x.graph.guards.fix(indices.shape[-1])
    if depth > x.rank or batch_dims >= indices.rank:
        raise InputError(f"indices {list(indices.shape)} do not fit {list(x.shape)}")
    row = creation.full(x.graph, indices.shape[:-1], 0, dtypes.int32)
    for axis, size in enumerate(x.shape[:depth]):
        if axis < batch_dims:
            x.graph.guards.require_equal(indices.shape[axis], size, "the batch sizes differ")
            row = row * size + creation.positions(row, axis)
        else:
            row = row * size + wrap_index(indices[..., axis - batch_dims], size)
    return take(views.reshape(x, (sizes.product(x.shape[:depth]), *x.shape[depth:])), row, 0)


def update_slice(x: Value, update: Value, starts: Sequence[Size]) -> Value:
    """`x`, with the block at `starts` replaced. An output that aliases `x` writes only that."""
    message = f"{list(update.shape)} at {list(starts)} does not fit in {list(x.shape)}"
    if not x.rank == update.rank == len(starts):
        raise InputError(message)
    for start, length, size in zip(starts, update.shape, x.shape, strict=True):
        x.graph.guards.require_at_most(0, start, message)
        x.graph.guards.require_at_most(start + length, size, message)
    dtype = common_type("update_slice", [x, update], dtypes.ALL)
    return x.graph.add(UPDATE_SLICE, [x, update], dtype, x.shape, starts=views.as_shape(starts))


def update_rows(x: Value, update: Value, starts: Value, axis: int, *, wrap: bool = False) -> Value:
    """`x`, with `update` written along `axis` from a start of its own for each entry of axis 0."""
    axis = axis_of(axis, x.rank)
    size, length = x.shape[axis], update.shape[axis_of(axis, update.rank)]
    message = f"{list(update.shape)} does not fit in {list(x.shape)}"
    x.graph.guards.require_at_most(length, size, message)
    if x.graph.guards.equal(length, 0):
        return x
    update = views.broadcast_to(update, (*x.shape[:axis], length, *x.shape[axis + 1 :]))
    starts = views.reshape(starts, (starts.size, *(1,) * (x.rank - 1)))
    starts = (
        checked_index(starts % size, size) if wrap else checked_index(starts, size - length + 1)
    )
    at = (creation.positions(x, axis) - starts) % size
    written = take_along(update, elementwise.minimum(at, length - 1), axis)
    return elementwise.where(at < length, written, x)


def reverse_sequence(x: Value, lengths: Value, *, time_axis: int = 0, batch_axis: int = 1) -> Value:
    """Reverse the first `lengths[i]` steps of each sequence `i`, and leave the rest.

    `lengths` is a vector along `batch_axis`, or has the rank of `x` and broadcasts against it.
    """
    time_axis = axis_of(time_axis, x.rank)
    time, lengths = creation.positions(x, time_axis), checked_length(lengths, x.shape[time_axis])
    if lengths.rank != x.rank:
        lengths = views.reshape(lengths, creation.positions(x, axis_of(batch_axis, x.rank)).shape)
    return take_along(x, elementwise.where(time < lengths, lengths - 1 - time, time), time_axis)


def pad_from_inside(x: Value, widths: Sequence[tuple[Size, Size]], mode: str) -> Value:
    """Pad the last axes with their own elements: `mode` is edge, reflect, symmetric or wrap."""
    for axis, (before, after) in enumerate(widths, x.rank - len(widths)):
        if (before, after) == (0, 0):
            continue
        size = x.shape[axis]
        x.graph.guards.require_at_most(1, size, f"cannot pad the empty axis {axis} from inside")
        at = creation.iota(x.graph, before + size + after) - before
        if mode == "edge":
            at = elementwise.clip(at, 0, size - 1)
        elif mode == "wrap":
            at = at % size
        elif mode in ("reflect", "symmetric"):
            period = sizes.maximum(2 * size - 2, 1) if mode == "reflect" else 2 * size
            at = at % period
            at = elementwise.minimum(at, (period if mode == "reflect" else period - 1) - at)
        else:
            raise InputError(f"unknown padding mode {mode!r}")
        x = take(x, at, axis)
    return x
