"""Tensors that are made from numbers."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from anygpu import ops
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Graph, Value
from anygpu.ir.sizes import Expr, Size
from anygpu.torch.lowerings.operands import Operand, as_value, demand, filled, finest_float
from anygpu.torch.lowerings.registry import aten, lowering, prims


@lowering(aten.fill, prims.fill, varying=True)
def fill(x: Value, value: Operand) -> Value:
    return filled(x, value)


@lowering(aten.zero)
def zero(x: Value) -> Value:
    return filled(x, 0)


# An eager call of the others allocates a tensor, and fills it in place.


@lowering(aten.full.default, prims.full, factory=True, eager=False)
def full(graph: Graph, dtype: DType, shape: Sequence[Size], value: Operand) -> Value:
    return ops.broadcast_to(as_value(graph, value, dtype), shape)


@lowering(aten.scalar_tensor, prims.scalar_tensor, factory=True, eager=False)
def scalar_tensor(graph: Graph, dtype: DType, value: Operand) -> Value:
    return as_value(graph, value, dtype)


@lowering(aten.full_like, prims.full_like, factory=True, eager=False)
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


def _progression(graph: Graph, dtype: DType, length: Size, start: Operand, step: Operand) -> Value:
    kind = dtypes.widened(dtype)
    first, gap = as_value(graph, start, kind), as_value(graph, step, kind)
    return first + ops.iota(graph, length, kind) * gap


@lowering(aten.arange.start_step, aten.arange.start, factory=True, sizes=["start", "end"])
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
    return _progression(graph, dtype, length, start, step)


@lowering(aten.arange.default, factory=True, sizes=["end"])
def arange_from_zero(graph: Graph, dtype: DType, end: Size | float) -> Value:
    return arange(graph, dtype, 0, end)


@lowering(prims.iota, factory=True)
def iota(graph: Graph, dtype: DType, length: Size, *, start: Size, step: Size) -> Value:
    return arange(graph, dtype, start, start + length * step, step)


def _range_results(start: float, end: float, step: float = 1, **options: Any) -> torch.Tensor:
    demand(step != 0 and 0 <= (end - start) / step < math.inf, "its step does not lead to its end")
    return torch.empty(int((end - start) / step + 1), dtype=options.get("dtype"), device="meta")


@lowering(aten.range.step, aten.range.default, factory=True, results=_range_results)
def closed_range(graph: Graph, dtype: DType, start: float, end: float, step: float = 1) -> Value:
    return _progression(graph, dtype, int((end - start) / step + 1), start, step)


@lowering(aten.linspace, factory=True, varying=["start", "end"])
def linspace(graph: Graph, dtype: DType, start: Operand, end: Operand, steps: Size) -> Value:
    """Measured from the nearer end, so that both ends are exact."""
    kind = dtypes.widened(dtype) if dtype in dtypes.FLOATS else finest_float()
    ends = (as_value(graph, x, dtypes.widened(dtype)) for x in (start, end))
    first, last = (ops.cast(x, kind) for x in ends)
    i, gaps = ops.iota(graph, steps), sizes.maximum(steps - 1, 1)
    step = (ops.divide if kind == dtypes.float64 else ops.elementwise.divide_exact)(
        last - first, gaps
    )
    rising, falling = first + step * ops.cast(i, kind), last - step * ops.cast(gaps - i, kind)
    return ops.where(i < sizes.maximum(steps // 2, 1), rising, falling)


@lowering(aten.logspace, factory=True)
def logspace(
    graph: Graph, dtype: DType, start: Operand, end: Operand, steps: Size, base: float = 10
) -> Value:
    """An exponent's rounding error grows with its size, so it is as fine as the device allows."""
    own = dtypes.widened(dtype) if dtype in dtypes.FLOATS else finest_float()
    ends = as_value(graph, start, own), as_value(graph, end, own)
    exponents = linspace(graph, own if own == dtypes.float64 else finest_float(), *ends, steps)
    if base <= 0 or exponents.dtype != dtypes.float64:
        return ops.power(base, ops.cast(exponents, dtypes.float32))
    powers = ops.exp(exponents * math.log(base))
    # A whole power that came out a little low must not be truncated.
    return powers if dtype in dtypes.FLOATS else powers * (1 + 2.0**-46)


@lowering(aten.eye, factory=True)
def eye(graph: Graph, dtype: DType, rows: Size, columns: Size | None = None) -> Value:
    return ops.equal(
        ops.iota(graph, rows)[:, None], ops.iota(graph, rows if columns is None else columns)
    )
