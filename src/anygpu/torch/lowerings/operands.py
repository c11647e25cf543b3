"""PyTorch's rules for the types of operands, and for axes."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from anygpu import ops
from anygpu.backends.base import Feature
from anygpu.errors import InputError
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Graph, Value
from anygpu.ir.sizes import Expr, Size
from anygpu.ops._checks import axes_of
from anygpu.torch.dtypes import THEIRS, default_float, ours
from anygpu.torch.runtime import context
from anygpu.torch.tracing.trace import Number

Scalar: TypeAlias = Number | Expr | float
Operand: TypeAlias = Value | Scalar
Dims: TypeAlias = int | Sequence[int] | None


def _standing(x: Operand) -> tuple[int, DType]:
    """Tensors with axes count for most, and Python's numbers for least."""
    if isinstance(x, Value):
        return 1 + (x.rank > 0), x.dtype
    if isinstance(x, Number) and x.is_tensor:
        return 1, x.dtype
    kind = x.dtype if isinstance(x, Number) else np.dtype(int if isinstance(x, Expr) else type(x))
    return 0, default_float() if kind in dtypes.FLOATS else kind


def _category(dtype: DType) -> int:
    return (dtype != dtypes.bool_) + (dtype in dtypes.FLOATS)


def promote(*operands: Operand | None) -> DType:
    """`torch.result_type`: an operand of lower standing matters only if its category is higher."""
    types: dict[int, DType] = {}
    for standing, dtype in (_standing(x) for x in operands if x is not None):
        types[standing] = ours(
            torch.promote_types(THEIRS[types.get(standing, dtype)], THEIRS[dtype])
        )
    ranked = sorted(types.items(), key=lambda item: (_category(item[1]), item[0]))
    return ranked[-1][1]


def floating(dtype: DType) -> DType:
    """The type in which a function of real numbers computes on `dtype`."""
    return dtypes.widened(dtype if dtype in dtypes.FLOATS else default_float())


def wide(x: Value) -> Value:
    return ops.cast(x, dtypes.widened(x.dtype))


def as_value(graph: Graph, x: Operand, dtype: DType) -> Value:
    if isinstance(x, Value):
        return ops.cast(x, dtype)
    if isinstance(x, Number):
        return x.to(dtype)
    if isinstance(x, Expr):
        return ops.cast(graph.size_tensor([x], (), dtypes.int32), dtype)
    with np.errstate(all="ignore"):
        return graph.constant(np.array(x).astype(dtype))


def filled(like: Value, x: Operand, shape: Sequence[Size] | None = None) -> Value:
    """`x` in the type of `like`, and in its shape by default."""
    return ops.broadcast_to(
        as_value(like.graph, x, like.dtype), like.shape if shape is None else shape
    )


def graph_of(*operands: Any) -> Graph:
    return next(x.graph for x in operands if isinstance(x, Value | Number))


def axes(x: Value, dims: Dims) -> tuple[int, ...]:
    """None or an empty list means all. A tensor with no axes accepts 0 and -1."""
    return axes_of(dims if x.rank and dims not in ([], ()) else None, x.rank)


def count(x: Value, over: Sequence[int]) -> Size:
    return sizes.product(x.shape[axis] for axis in over)


def with_axis(x: Value) -> Value:
    """Operators along one axis take a tensor with none as one of length 1."""
    return x if x.rank else x[None]


def per_axis(given: Sequence[int], rank: int) -> list[int]:
    return list(given) * rank if len(given) == 1 else list(given)


def checked_index(index: Value, size: Size) -> Value:
    """As int32. Unlike in `ops`, a negative index fails the run."""
    if index.graph.guards.equal(size, 0):
        index.graph.guards.require_equal(index.size, 0, "an empty axis has no index")
    index = index if index.dtype.itemsize >= 4 else ops.cast(index, dtypes.int32)
    return ops.indexing.checked_index(index, size)


def demand(holds: bool, fault: str) -> None:
    """For what PyTorch's meta kernel does not check. The CPU's kernel then raises its own error."""
    if not holds:
        raise InputError(fault)


def verified(x: Value, holds: Value, fault: str) -> Value:
    """The numbers `x`, whose computation fails the run unless all of `holds` is true."""
    zero = ops.indexing.wrap_index(ops.cast(~holds, dtypes.int32), 1, fault)
    return x + ops.cast(zero, x.dtype)


def flat(x: Value) -> Value:
    return ops.reshape(x, [x.size])


def is_nan(x: Value) -> Value:
    """For any type."""
    if x.dtype in dtypes.FLOATS:
        return ops.is_nan(x)
    return ops.full(x.graph, x.shape, False, dtypes.bool_)


def doublings(graph: Graph, size: Size) -> int:
    """How often 1 must double to reach `size`."""
    return next(steps for steps in range(64) if graph.guards.at_most(size, 2**steps))


def finest_float() -> DType:
    capabilities = context.current().device.capabilities
    has_double = capabilities is not None and Feature.FLOAT64 in capabilities.features
    return dtypes.float64 if has_double else dtypes.float32
