"""Triangular systems. Gated DeltaNet, as in Qwen3.5, solves two in each layer."""

from typing import Any

import torch
from torch import Tensor

from anygpu.ir.graph import Value
from anygpu.ops.triangular import MOST_ROWS, substitute
from anygpu.torch.eager import library
from anygpu.torch.lowerings.registry import aten, composite, lowering

_SUBSTITUTE = library.define(
    "substitute(Tensor a, Tensor b, bool unit) -> Tensor", lambda a, b, _: b.new_empty(b.shape)
)


@lowering(_SUBSTITUTE)
def _substitute(a: Value, b: Value, unit: bool) -> Value:
    return substitute(a, b, unit=unit)


def _solve_lower(a: Tensor, b: Tensor, unit: bool) -> Any:
    """By halves, so that nearly all the work of a large system is in matrix products."""
    if (rows := a.shape[-1]) <= MOST_ROWS:
        return _SUBSTITUTE(a.expand(*b.shape[:-1], rows), b, unit)
    half = 1 << ((rows - 1).bit_length() - 1)  # a power of two, so that most shapes recur
    top = _solve_lower(a[..., :half, :half], b[..., :half, :], unit)
    rest = b[..., half:, :] - a[..., half:, :half] @ top
    return torch.cat([top, _solve_lower(a[..., half:, half:], rest, unit)], -2)


@composite(aten.linalg_solve_triangular)
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    if min(a.dim(), b.dim()) < 2 or not a.shape[-1] == a.shape[-2] == b.shape[-2 if left else -1]:
        return NotImplemented
    if not left:
        x = solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular)
        return x if x is NotImplemented else x.mT
    if a.dtype != b.dtype or a.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    b = b.expand(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    if not b.numel():
        return b
    if upper:
        return _solve_lower(a.flip(-2, -1), b.flip(-2), unitriangular).flip(-2)
    return _solve_lower(a, b, unitriangular)
