"""Writing elements at indices that a tensor holds."""

import math

import numpy as np

from anygpu.errors import InputError
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Kind, Op, Value
from anygpu.ops import creation, views
from anygpu.ops._checks import axis_of, common_type
from anygpu.ops.elementwise import cast
from anygpu.ops.indexing import check_element_indices, wrap_index

_COMBINE: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def _scatter(base: Array, indices: Array, updates: Array, how: str, depth: int) -> Array:
    result = base.astype(base.dtype if how == "replace" else dtypes.widened(base.dtype), "C")
    rows = result.reshape(math.prod(base.shape[:depth]), updates.shape[1])
    if how == "replace":
        rows[indices] = updates
    else:
        _COMBINE[how].at(rows, indices, updates.astype(result.dtype))
    return result.astype(base.dtype)


# Its inputs are a base, int32 indices[m], and updates[m, w]. The base is seen as rows of w, which
# its first `depth` axes number, and the indices are in range. Where `replace` meets an index twice,
# any one of the updates may win. Every other `how` sees no narrow integers.
SCATTER = Op("scatter", Kind.KERNEL, _scatter)


def scatter_blocks(x: Value, rows: Value, updates: Value, how: str, depth: int = 1) -> Value:
    """`rows` are int32 positions on the first `depth` axes of `x`, which cannot be out of range."""
    dtype = common_type("scatter", [x, updates], dtypes.ALL)
    if how == "mean":
        common_type("the mean of scatter", [x], dtypes.NUMBERS)
        wide = dtypes.widened(dtype) if dtype in dtypes.FLOATS else dtypes.int64
        total = scatter_blocks(cast(x, wide), rows, cast(updates, wide), "add", depth)
        base = creation.full(x.graph, (*x.shape[:depth], *[1] * (x.rank - depth)), 1)
        each = creation.full(x.graph, rows.shape, 1)
        count = cast(scatter_blocks(base, rows, each, "add", depth), wide)
        return cast(total / count if dtype in dtypes.FLOATS else total // count, dtype)
    if how != "replace" and how not in _COMBINE:
        raise InputError(f"unknown reduction {how!r}")
    if how != "replace" and dtype.itemsize < 4 and dtype not in dtypes.FLOATS:
        x, updates = cast(x, dtypes.int32), cast(updates, dtypes.int32)
    updates = views.reshape(updates, (rows.size, sizes.product(x.shape[depth:])))
    inputs = [x, views.reshape(rows, [rows.size]), updates]
    return cast(x.graph.add(SCATTER, inputs, x.dtype, x.shape, how=how, depth=depth), dtype)


def scatter_flat(x: Value, indices: Value, updates: Value, how: str = "replace") -> Value:
    """Scatter to int32 positions in the flattened `x`, which cannot be out of range."""
    return scatter_blocks(x, views.broadcast_to(indices, updates.shape), updates, how, x.rank)


def scatter_elements(
    x: Value, indices: Value, updates: Value, axis: int = 0, *, reduction: str = "replace"
) -> Value:
    """The reverse of `gather_elements`. `reduction` is replace, add, mul, max, min or mean."""
    axis = axis_of(axis, x.rank)
    check_element_indices(x, indices, axis)
    updates, varying, depth = views.broadcast_to(updates, indices.shape), indices, x.rank
    if views.unbroadcast(indices).rank == x.rank:
        varying = views.unbroadcast(indices)
    # An index that is the same along the last axes, as a graph's edges are, names a whole row.
    while depth - 1 > axis and varying.shape[depth - 1] == 1:
        if indices.shape[depth - 1] != x.shape[depth - 1]:
            break
        depth -= 1
    if depth < x.rank:
        rows = views.reshape(varying, varying.shape[:depth])
        indices = views.broadcast_to(rows, indices.shape[:depth])
    strides = sizes.dense_strides(x.shape[:depth])
    flat = wrap_index(indices, x.shape[axis]) * strides[axis]
    for other in sorted(set(range(depth)) - {axis}):
        flat = flat + creation.positions(indices, other) * strides[other]
    return scatter_blocks(x, flat, updates, reduction, depth)


def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "replace") -> Value:
    """The reverse of `gather_nd`. `reduction` is replace, add, mul, max, min or mean."""
    depth = x.graph.guards.fix(indices.shape[axis_of(-1, indices.rank)])
    if depth > x.rank:
        raise InputError(f"indices {list(indices.shape)} do not fit {list(x.shape)}")
    row = creation.full(x.graph, indices.shape[:-1], 0, dtypes.int32)
    for axis, size in enumerate(x.shape[:depth]):
        row = row * size + wrap_index(indices[..., axis], size)
    updates = views.broadcast_to(updates, (*row.shape, *x.shape[depth:]))
    return scatter_blocks(x, row, updates, reduction, depth)
