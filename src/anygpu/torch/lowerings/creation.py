"""Tensors that are made from numbers."""

import math
from collections.abc import Sequence

from anygpu import ops
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Graph, Value
from anygpu.ir.sizes import Expr, Size
from anygpu.torch.lowerings.operands import Operand, as_value, filled
from anygpu.torch.lowerings.registry import aten, lowering, prims


@lowering(aten.fill, prims.fill, varying=True)
def fill(x: Value, value: Operand) -> Value:
    return filled(x, value)


@lowering(aten.zero)
def zero(x: Value) -> Value:
    return filled(x, 0)


# An eager call of the others allocates a tensor, and fills it in place.


@lowering(aten.full.default, factory=True, eager=False)
def full(graph: Graph, dtype: DType, shape: Sequence[Size], value: Operand) -> Value:
    return ops.broadcast_to(as_value(graph, value, dtype), shape)


@lowering(aten.scalar_tensor, factory=True, eager=False)
def scalar_tensor(graph: Graph, dtype: DType, value: Operand) -> Value:
    return as_value(graph, value, dtype)


@lowering(aten.full_like, factory=True, eager=False)
def full_like(graph: Graph, dtype: DType, x: Value, value: Operand) -> Value:
    return full(graph, dtype, x.shape, value)


@lowering(aten.new_full, factory=True, eager=False)
def new_full(graph: Graph, dtype: DType, x: Value, shape: Sequence[Size], value: Operand) -> Value:
    return full(graph, dtype, shape, value)


def _constant(value: int, plain: Sequence[object], like: object, new: Sequence[object]) -> None:
    graphs_only = {"factory": True, "eager": False}
    lowering(*plain, **graphs_only)(lambda g, dtype, shape, *_: full(g, dtype, shape, value))
    lowering(like, **graphs_only)(lambda g, dtype, x: full(g, dtype, x.shape, value))
    lowering(*new, **graphs_only)(lambda g, dtype, x, shape, *_: full(g, dtype, shape, value))


_constant(0, [aten.zeros.default], aten.zeros_like, [aten.new_zeros])
_constant(1, [aten.ones.default], aten.ones_like, [aten.new_ones])
_constant(
    0,
    [aten.empty.memory_format, aten.empty_strided, aten.empty_permuted, prims.empty_strided],
    aten.empty_like,
    [aten.new_empty, aten.new_empty_strided],
)


@lowering(aten.arange.start_step, aten.arange.start, factory=True)
def arange(
    graph: Graph, dtype: DType, start: Size | float, end: Size | float, step: Size | float = 1
) -> Value:
    if all(isinstance(x, int | Expr) for x in (start, end, step)):
        gap = graph.guards.fix(step)  # type: ignore[arg-type]
        span = end - start if gap > 0 else start - end  # type: ignore[operator]
        length = sizes.maximum(sizes.ceil_divide(span, abs(gap)), 0)  # type: ignore[arg-type]
    else:
        start, end, step = (
            graph.guards.fix(x) if isinstance(x, Expr) else x for x in (start, end, step)
        )
        length = math.ceil((end - start) / step)
    kind = dtypes.widened(dtype)
    return ops.iota(graph, length, kind) * as_value(graph, step, kind) + as_value(
        graph, start, kind
    )


@lowering(aten.arange.default, factory=True)
def arange_from_zero(graph: Graph, dtype: DType, end: Size | float) -> Value:
    return arange(graph, dtype, 0, end)


@lowering(prims.iota, factory=True)
def iota(graph: Graph, dtype: DType, length: Size, *, start: Size, step: Size) -> Value:
    return arange(graph, dtype, start, start + length * step, step)
