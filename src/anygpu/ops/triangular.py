"""Forward substitution, which solves a small lower-triangular system."""

from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Kind, Op, Value
from anygpu.ops._checks import common_type

MOST_ROWS = 32  # a thread holds a column of the solution in registers


def _substitute(a: Array, b: Array, unit: bool) -> Array:
    x = b.copy()
    for row in range(x.shape[-2]):
        if not unit:
            x[..., row, :] /= a[..., row, row, None]
        x[..., row + 1 :, :] -= a[..., row + 1 :, row, None] * x[..., row, None, :]
    return x


SUBSTITUTE = Op("substitute", Kind.KERNEL, _substitute)


def substitute(a: Value, b: Value, *, unit: bool = False) -> Value:
    """The x for which `tril(a) @ x` is `b`. With `unit`, the diagonal counts as ones.

    Both have the same leading axes, and at most `MOST_ROWS` rows.
    """
    dtype = common_type("substitute", [a, b], {dtypes.float32, dtypes.float64})
    b.graph.guards.require_at_most(b.shape[-2], MOST_ROWS, "substitute has too many rows")
    return b.graph.add(SUBSTITUTE, [a, b], dtype, b.shape, unit=unit)
