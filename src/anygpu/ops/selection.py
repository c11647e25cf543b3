"""Finding elements, with no size read back to the host."""

from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Shape
from anygpu.ops import creation, sorting, views
from anygpu.ops.elementwise import cast, fmod, where


def coordinates(positions: Value, shape: Shape) -> list[Value]:
    """The index on each axis, for flat positions in a tensor of `shape`."""
    axes = zip(shape, sizes.dense_strides(shape), strict=True)
    return [fmod(positions / stride, size) for size, stride in axes]


def nonzero(x: Value) -> tuple[Value, Value]:
    """The coordinates of the elements that are not zero, in row-major order, and their count.

    The coordinates are (size of `x`, rank), with -1 in the rows past the count.
    """
    positions, count = sorting.true_positions(cast(x, dtypes.bool_))
    rows = creation.full(x.graph, (1, 0), 0, dtypes.int32)
    if x.rank:
        rows = views.stack(coordinates(positions, x.shape), 1)
    rows = where(creation.positions(rows, 0) < count, rows, -1)
    return cast(rows, dtypes.int64), cast(count, dtypes.int64)
