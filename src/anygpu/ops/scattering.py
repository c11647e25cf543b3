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
    result = base.copy()
    if how == "replace":
        result[indices] = updates
    else:
        _COMBINE[how].at(result, indices, updates)
    return result


# Its inputs are base[n], int32 indices[m] in range(n), and updates[m]. Where `replace` meets an
# index twice, any one of the updates may win. Every other `how` sees types of 32 bits or more.
SCATTER = Op("scatter", Kind.KERNEL, _scatter)


def scatter_flat(x: Value, indices: Value, updates: Value, how: str = "replace") -> Value:
    """Scatter to int32 positions in the flattened `x`, which cannot be out of range."""
    dtype = common_type("scatter", [x, updates], dtypes.ALL)
    if how == "mean":
        common_type("the mean of scatter", [x], dtypes.NUMBERS)
        wide = dtypes.widened(dtype) if dtype in dtypes.FLOATS else dtypes.int64
        total = scatter_flat(cast(x, wide), indices, cast(updates, wide), "add")
        base, each = (creation.full(x.graph, v.shape, 1) for v in (x, updates))
        count = cast(scatter_flat(base, indices, each, "add"), wide)
        return cast(total / count if dtype in dtypes.FLOATS else total // count, dtype)
    if how != "replace" and how not in _COMBINE:
        raise InputError(f"unknown reduction {how!r}")
    if how != "replace" and dtype.itemsize < 4:  # GPUs combine whole words
        wide = dtypes.float32 if dtype in dtypes.FLOATS else dtypes.int32
        return cast(scatter_flat(cast(x, wide), indices, cast(updates, wide), how), dtype)
    indices = views.broadcast_to(indices, updates.shape)
    flat = [views.reshape(each, [each.size]) for each in (x, indices, updates)]
    return views.reshape(x.graph.add(SCATTER, flat, dtype, (x.size,), how=how), x.shape)


def scatter_elements(
    x: Value, indices: Value, updates: Value, axis: int = 0, *, reduction: str = "replace"
) -> Value:
    """The reverse of `gather_elements`. `reduction` is replace, add, mul, max, min or mean."""
    axis = axis_of(axis, x.rank)
    check_element_indices(x, indices, axis)
    strides = sizes.dense_strides(x.shape)
    flat = wrap_index(indices, x.shape[axis]) * strides[axis]
    for other in sorted(set(range(x.rank)) - {axis}):
        flat = flat + creation.positions(indices, other) * strides[other]
    return scatter_flat(x, flat, views.broadcast_to(updates, indices.shape), reduction)


def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "replace") -> Value:
    """The reverse of `gather_nd`. `reduction` is replace, add, mul, max, min or mean."""
    depth = x.graph.guards.fix(indices.shape[axis_of(-1, indices.rank)])
    if depth > x.rank:
        raise InputError(f"indices {list(indices.shape)} do not fit {list(x.shape)}")
    row = creation.full(x.graph, indices.shape[:-1], 0, dtypes.int32)
    for axis, size in enumerate(x.shape[:depth]):
        row = row * size + wrap_index(indices[..., axis], size)
    width = sizes.product(x.shape[depth:])
    flat = row[..., None] * width + creation.iota(x.graph, width)
    updates = views.broadcast_to(updates, (*row.shape, *x.shape[depth:]))
    return scatter_flat(x, flat, views.reshape(updates, flat.shape), reduction)
