"""Matrix products."""

from anygpu import ops
from anygpu.errors import UnsupportedError
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.torch.lowerings.operands import as_value, wide
from anygpu.torch.lowerings.registry import aten, lowering


@lowering(aten.mm.default, aten.bmm.default, aten.mv, aten.dot, aten.vdot)
def product(a: Value, b: Value) -> Value:
    return ops.matmul(a, b)


@lowering(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def add_product(c: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    """With a `beta` of 0, not even a NaN of `c` counts."""
    if c.dtype != a.dtype:
        raise UnsupportedError(f"its operands are {c.dtype} and {a.dtype}")
    y = wide(ops.matmul(a, b))
    y = y * as_value(y.graph, alpha, y.dtype)
    added = ops.broadcast_to(wide(c), y.shape) * as_value(y.graph, beta, y.dtype)
    return y if beta == 0 else y + added


@lowering(aten.addbmm)
def addbmm(c: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    (batch, rows, depth), columns = a.shape, b.shape[2]
    left = ops.reshape(ops.transpose(a, (1, 0, 2)), (rows, batch * depth))
    return add_product(c, left, ops.reshape(b, (batch * depth, columns)), beta=beta, alpha=alpha)


@lowering(aten._int_mm)
def integer_product(a: Value, b: Value) -> Value:
    return ops.cast(a, dtypes.int32) @ ops.cast(b, dtypes.int32)
