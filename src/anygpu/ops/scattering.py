"""Writing elements at indices that a tensor holds."""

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


def _scatter(base: Array, indices: Array, updates: Array, how: str) -> Array:
    if how == "replace":
        result = base.copy()
        result[indices] = updates
        return result
    result = base.astype(dtypes.widened(base.dtype))
    _COMBINE[how].at(result, indices, updates.astype(result.dtype))
    return result.astype(base.dtype)


# Its inputs are base[n, w], int32 indices[m] in range(n), and updates[m, w]. Where `replace` meets
# an index twice, any one of the updates may win. Every other `how` sees no narrow integers.
SCATTER = Op("scatter", Kind.KERNEL, _scatter)


def scatter_rows(x: Value, indices: Value, updates: Value, how: str = "replace") -> Value:
    """Scatter the rows of one matrix to int32 rows of another, which cannot be out of range."""
    dtype = common_type("scatter", [x, updates], dtypes.ALL)
    if how == "mean":
        common_type("the mean of scatter", [x], dtypes.NUMBERS)
        wide = dtypes.widened(dtype) if dtype in dtypes.FLOATS else dtypes.int64
        total = scatter_rows(cast(x, wide), indices, cast(updates, wide), "add")
        base, each = (creation.full(x.graph, (v.shape[0], 1), 1) for v in (x, updates))
        count = cast(scatter_rows(base, indices, each, "add"), wide)
        return cast(total / count if dtype in dtypes.FLOATS else total // count, dtype)
    if how != "replace" and how not in _COMBINE:
        raise InputError(f"unknown reduction {how!r}")
    if how != "replace" and dtype.itemsize < 4 and dtype not in dtypes.FLOATS:
        x, updates = cast(x, dtypes.int32), cast(updates, dtypes.int32)
    return cast(x.graph.add(SCATTER, [x, indices, updates], x.dtype, x.shape, how=how), dtype)


def scatter_blocks(x: Value, rows: Value, updates: Value, how: str, depth: int) -> Value:
    """`rows` are flat positions on the first `depth` axes of `x`."""
    count, width = sizes.product(x.shape[:depth]), sizes.product(x.shape[depth:])
    base, updates = views.reshape(x, (count, width)), views.reshape(updates, (rows.size, width))
    return views.reshape(
        scatter_rows(base, views.reshape(rows, [rows.size]), updates, how), x.shape
    )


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
