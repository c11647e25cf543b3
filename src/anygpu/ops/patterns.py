"""Tensors whose elements follow from their positions."""

from collections.abc import Sequence

from numpy.typing import DTypeLike

from anygpu.errors import InputError
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Graph, Operand, Value
from anygpu.ir.sizes import Size
from anygpu.ops import creation, views
from anygpu.ops._checks import common_type
from anygpu.ops.elementwise import cast, equal, where


def sequence(
    graph: Graph,
    shape: Sequence[Size],
    start: Operand = 0,
    step: Operand = 1,
    dtype: DTypeLike = "float32",
) -> Value:
    """`start`, `start + step` and so on, in row-major order."""
    wide = dtypes.widened(dtypes.as_dtype(dtype))
    places = creation.iota(graph, sizes.product(views.as_shape(shape)), wide)
    return views.reshape(cast(places * step + start, dtype), shape)


def diagonal_numbers(x: Value) -> Value:
    """`column - row` for the elements of its matrices."""
    if x.rank < 2:
        raise InputError(f"expected matrices, but got {list(x.shape)}")
    return creation.positions(x, -1) - creation.positions(x, -2)


def fill_diagonals(
    x: Value, value: Operand, start: Size | None = None, stop: Size | None = None
) -> Value:
    """Set the elements of each matrix for which `start <= column - row < stop`."""
    diagonal = diagonal_numbers(x)
    start, stop = -x.shape[-2] if start is None else start, x.shape[-1] if stop is None else stop
    return where((diagonal >= start) & (diagonal < stop), value, x)


def eye(
    graph: Graph, shape: Sequence[Size], dtype: DTypeLike = "float32", *, offset: Size = 0
) -> Value:
    """Matrices with ones on the diagonal that lies `offset` to the right of the main one."""
    return fill_diagonals(creation.full(graph, shape, 0, dtype), 1, offset, offset + 1)


def one_hot(indices: Value, depth: Size, values: Value | None = None, *, axis: int = -1) -> Value:
    """Add an axis of `depth` that is true at each index, or holds `values`, which is (off, on).

    Negative indices count from the end. Those out of range turn nothing on.
    """
    common_type("one_hot", [indices], dtypes.INTEGERS)
    at = cast(indices, dtypes.int32 if indices.dtype.itemsize < 4 else indices.dtype)[..., None]
    hot = equal(where(at < 0, at + depth, at), creation.iota(at.graph, depth, at.dtype))
    hot = views.move_axis(hot, -1, axis)
    return hot if values is None else where(hot, values[1], values[0])
