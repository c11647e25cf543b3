"""Matrix products."""

import numpy as np

from anygpu.errors import InputError
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import OPERATORS, Kind, Op, Value
from anygpu.ops import creation, views
from anygpu.ops._checks import common_type
from anygpu.ops.elementwise import absolute, cast, equal, in_floats, where
from anygpu.ops.indexing import take_along
from anygpu.ops.reductions import argmax

# Its operands have the same batch axes. With `widen`, they are int8 and the result is int32.
MATMUL = Op(
    "matmul",
    Kind.KERNEL,
    lambda a, b, widen=False: np.matmul(a, b, dtype=np.int32 if widen else None),
)

# Of a[batch, rows, depth], b[matrices, depth, columns], and int32 chosen[batch] among those.
INDEXED_MATMUL = Op("indexed_matmul", Kind.KERNEL, lambda a, b, chosen: np.matmul(a, b[chosen]))
MATMULS = (MATMUL, INDEXED_MATMUL)


def broadcast_batch(*matrices: Value) -> list[Value]:
    """Broadcast all axes but the last two."""
    first = matrices[0]
    probe = first.graph.constant(False)
    batch = views.broadcast_shape(probe, *(x.shape[:-2] for x in matrices))
    return [views.broadcast_to(x, (*batch, *x.shape[-2:])) for x in matrices]


def swap_last(x: Value) -> Value:
    return views.move_axis(x, -1, -2)


def matmul(a: Value, b: Value) -> Value:
    """NumPy's `matmul`."""
    dtype = common_type("matmul", [a, b], dtypes.NUMBERS)
    message = f"cannot multiply {list(a.shape)} by {list(b.shape)}"
    if a.rank == 0 or b.rank == 0:
        raise InputError(message)
    a.graph.guards.require_equal(a.shape[-1], b.shape[max(b.rank - 2, 0)], message)
    if b.rank == 1:
        return views.squeeze(matmul(a, b[:, None]), -1)
    if a.rank == 1:
        return views.squeeze(matmul(a[None], b), -2)
    if a.rank > 2 and set(b.shape[:-2]) <= {1}:  # one tall product fills tiles better than a batch
        rows = views.reshape(a, (sizes.product(a.shape[:-1]), a.shape[-1]))
        leading = (1,) * (b.rank - a.rank) + a.shape[:-1]
        return views.reshape(matmul(rows, views.reshape(b, b.shape[-2:])), (*leading, b.shape[-1]))
    a, b = broadcast_batch(a, b)
    return a.graph.add(MATMUL, [a, b], dtype, (*a.shape[:-1], b.shape[-1]))


def indexed_matmul(a: Value, b: Value, chosen: Value) -> Value:
    """`a @ b[chosen]`, for indices that cannot be out of range. It reads no other matrix."""
    dtype = common_type("matmul", [a, b], dtypes.FLOATS)
    message = f"cannot multiply {list(a.shape[1:])} by {list(b.shape[1:])}"
    a.graph.guards.require_equal(a.shape[-1], b.shape[-2], message)
    return a.graph.add(INDEXED_MATMUL, [a, b, chosen], dtype, (*a.shape[:-1], b.shape[-1]))


def scaled(x: Value, factor: float) -> Value:
    """`x * factor`, even where the factor is no value of an integer type."""
    if factor == 1:
        return x
    return x * factor if factor >= 0 and factor % 1 == 0 else in_floats(lambda v: v * factor, x)


def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Value:
    """`alpha * a @ b + beta * c`."""
    a, b = swap_last(a) if transpose_a else a, swap_last(b) if transpose_b else b
    y = scaled(matmul(a, b), alpha)
    return y if c is None or beta == 0 else y + views.broadcast_to(scaled(c, beta), y.shape)


def determinant(x: Value) -> Value:
    """Of the matrices on the last two axes, by elimination with partial pivoting."""
    dtype = common_type("determinant", [x], dtypes.FLOATS)
    if x.rank < 2 or not x.graph.guards.equal(x.shape[-1], x.shape[-2]):
        raise InputError(f"expected square matrices, but got {list(x.shape)}")
    n = x.graph.guards.fix(x.shape[-1])
    x = cast(views.reshape(x, (*x.shape[:-2], n, n)), dtypes.widened(dtype))
    result = creation.full(x.graph, (*x.shape[:-2], 1, 1), 1, x.dtype)
    for _ in range(n):
        best = cast(argmax(absolute(x[..., :1]), -2, keepdims=True), dtypes.int32)
        row = take_along(x, best, x.rank - 2)
        pivot = row[..., :1]
        result = result * where(best > 0, -pivot, pivot)
        rest = where(equal(creation.positions(x, -2), best), x[..., :1, :], x)[..., 1:, :]
        x = rest[..., 1:] - rest[..., :1] / where(equal(pivot, 0), 1, pivot) * row[..., 1:]
    return cast(views.squeeze(result, (-2, -1)), dtype)


OPERATORS["matmul"] = matmul
