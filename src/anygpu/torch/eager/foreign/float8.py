"""Floats of 8 bits, which PyTorch only stores, converts and multiplies as matrices.

Conversions look up tables that PyTorch's own make, so that every format rounds as it does there.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from anygpu import ops
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.torch.eager import library
from anygpu.torch.eager.foreign import linear
from anygpu.torch.lowerings.registry import aten, lowering
from anygpu.torch.runtime import context
from anygpu.torch.schemas import Operator

FORMATS = frozenset(x for name, x in vars(torch).items() if name.startswith("float8_"))

_LOOK_UP = library.define(
    "look_up(Tensor table, Tensor x) -> Tensor",
    lambda table, x: torch.empty_like(x, dtype=table.dtype),
)


@lowering(_LOOK_UP)
def _look_up(table: Value, x: Value) -> Value:
    """A float is first rounded to odd in 16 bits, after which any coarser rounding is exact."""
    if x.dtype in dtypes.FLOATS:
        bits = ops.bitcast(ops.cast(x, dtypes.float32), dtypes.uint32)
        x = ops.shift_right(bits, 16) | ops.minimum(bits & 0xFFFF, 1)
    return ops.indexing.take(table, ops.cast(x, dtypes.int32), 0)


@functools.cache
def _table(source: torch.dtype, target: torch.dtype) -> Tensor:
    with torch.device("cpu"), torch.inference_mode(False):
        if source in FORMATS:
            table = torch.arange(256, dtype=torch.uint8).view(source).float().to(target)
        else:
            table = (torch.arange(1 << 16, dtype=torch.int32) << 16).view(source).to(target)
        return _bits(table).to(context.torch_device())


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.dtype in FORMATS else x


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """It may be `x` itself."""
    if x.dtype == dtype:
        return x
    if x.dtype not in FORMATS:
        table, x = _table(torch.float32, dtype), x if x.is_floating_point() else x.float()
    else:
        table, x = _table(x.dtype, dtype), _bits(x)
    return _LOOK_UP(table, x).view(dtype)  # type: ignore[no-any-return]


def copy_(target: Tensor, source: Tensor) -> None:
    _bits(target).copy_(_bits(converted(source, target.dtype)))


def _scaled_product(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Any:
    by_rows = scale_a.shape == (a.shape[0], 1) and scale_b.shape == (1, b.shape[1])
    if not by_rows and scale_a.numel() * scale_b.numel() != 1:
        return NotImplemented
    y = (a.float() @ b.float()) * (scale_a * scale_b)
    y, dtype = y if bias is None else y + bias, out_dtype or a.dtype
    return (y / scale_result if scale_result is not None and dtype in FORMATS else y).to(dtype)


def spelled(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op is aten._scaled_mm.default:
        return _scaled_product(*args, **kwargs)
    if op.overloadpacket not in linear.MOVES:
        return NotImplemented
    found: list[Any] = []
    linear.mapped(op, args, kwargs, found.append)
    dtype, *others = {x.dtype for x in tree_leaves(found) if isinstance(x, Tensor)}
    if others or dtype not in FORMATS:
        return NotImplemented

    def bits(x: Any) -> Any:
        if isinstance(x, Tensor):
            return _bits(x)
        return _bits(torch.tensor(x, device="cpu").to(dtype)).item()

    given, named = linear.mapped(op, args, kwargs, bits)
    return op(*given, **named).view(dtype)
