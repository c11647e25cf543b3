"""Matrix products, and the exponential."""

import math
from typing import Any

import torch
from torch import Tensor

from anygpu import ops
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.ops.indexing import take
from anygpu.torch.dtypes import ours
from anygpu.torch.lowerings.operands import as_value, demand, wide
from anygpu.torch.lowerings.registry import aten, composite, lowering

_TAYLOR_TERMS = {torch.float32: 15, torch.float64: 24}  # until 2^k / k! is lost in rounding


@lowering(aten.mm.default, aten.bmm.default, aten.mv, aten.dot, aten.vdot)
def product(a: Value, b: Value) -> Value:
    return ops.matmul(a, b)


@lowering(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def add_product(c: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    """With a `beta` of 0, not even a NaN of `c` counts."""
    demand(c.dtype == a.dtype == b.dtype, f"its operands are {c.dtype}, {a.dtype} and {b.dtype}")
    y = wide(ops.matmul(a, b))
    y = y * as_value(y.graph, alpha, y.dtype)
    added = ops.broadcast_to(wide(c), y.shape) * as_value(y.graph, beta, y.dtype)
    return y if beta == 0 else y + added


def _promoted(a: Value, b: Value, dtype: torch.dtype) -> tuple[Value, Value]:
    demand(a.dtype == b.dtype, f"its operands are {a.dtype} and {b.dtype}")
    return ops.cast(a, ours(dtype)), ops.cast(b, ours(dtype))


@lowering(aten.mm.dtype, aten.bmm.dtype)
def product_in(a: Value, b: Value, out_dtype: torch.dtype) -> Value:
    return product(*_promoted(a, b, out_dtype))


@lowering(aten.addmm.dtype, aten.baddbmm.dtype)
def add_product_in(c: Value, a: Value, b: Value, out_dtype: torch.dtype, **scales: float) -> Value:
    a, b = _promoted(a, b, out_dtype)
    return add_product(ops.cast(c, a.dtype), a, b, **scales)


@lowering(aten.addbmm)
def addbmm(c: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    (batch, rows, depth), columns = a.shape, b.shape[2]
    left = ops.reshape(ops.transpose(a, (1, 0, 2)), (rows, batch * depth))
    return add_product(c, left, ops.reshape(b, (batch * depth, columns)), beta=beta, alpha=alpha)


@lowering(aten._int_mm)
def integer_product(a: Value, b: Value) -> Value:
    return ops.cast(a, dtypes.int32) @ ops.cast(b, dtypes.int32)


@lowering(aten.linalg_cross)
def cross(a: Value, b: Value, *, dim: int = -1) -> Value:
    demand(a.dtype == b.dtype != dtypes.bool_, f"its operands are {a.dtype} and {b.dtype}")

    def turned(x: Value, by: int) -> Value:
        return take(wide(x), (ops.iota(x.graph, 3) + by) % 3, dim % x.rank)

    return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1)


@composite(aten.linalg_matrix_exp)
def matrix_exp(x: Tensor) -> Any:
    """Halve each matrix until its norm is at most 2, sum Taylor's series, and square back."""
    if x.dim() < 2 or x.shape[-1] != x.shape[-2] or not x.is_floating_point():
        return NotImplemented
    if x.shape[-1] <= 1 or not x.numel():
        return x.exp()
    a = x.to(torch.promote_types(x.dtype, torch.float32))
    norm = a.abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    halvings = (torch.frexp(norm).exponent - 1).clamp(min=0)
    a = a * torch.exp2(-halvings.to(a.dtype))
    y = identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    for k in range(_TAYLOR_TERMS[a.dtype], 0, -1):
        y = torch.add(identity, a @ y, alpha=1 / k)
    for done in range(int(halvings.max())):
        y = torch.where(halvings > done, y @ y, y)
    return y.where(norm.isfinite(), math.nan).to(x.dtype)
