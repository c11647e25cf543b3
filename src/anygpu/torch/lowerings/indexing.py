"""Reading and writing at indices that tensors hold."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anygpu import ops
from anygpu.errors import UnsupportedError
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.ops.indexing import take, wrap_index
from anygpu.ops.scattering import scatter_blocks
from anygpu.torch.lowerings.operands import Operand, checked_index, filled, wide, with_axis
from anygpu.torch.lowerings.registry import aten, composite, lowering

_COMBINATIONS = {None: "replace", "add": "add", "multiply": "mul"}


@lowering(aten.index_select)
def index_select(x: Value, dim: int, index: Value) -> Value:
    rows = with_axis(x)
    taken = take(rows, checked_index(with_axis(index), rows.shape[dim]), dim % rows.rank)
    return taken if x.rank else ops.reshape(taken, ())


@lowering(aten.embedding)
def embedding(table: Value, index: Value, *_: object) -> Value:
    return take(table, checked_index(index, table.shape[0]), 0)


def add_rows(rows: Value, index: Value, count: Size) -> Value:
    """`count` rows, each the sum of those whose int32 `index` is its own."""
    return scatter_blocks(filled(rows, 0, (count, rows.shape[1])), index, rows, "add")


@lowering(aten.embedding_dense_backward)
def embedding_backward(
    grad: Value, index: Value, count: Size, padding: Size, by_frequency: bool
) -> Value:
    index = checked_index(ops.reshape(index, [index.size]), count)
    rows = ops.reshape(wide(grad), (index.size, grad.shape[-1]))
    total = add_rows(rows, index, count)
    if by_frequency:
        total = total / ops.maximum(add_rows(filled(rows, 1, (index.size, 1)), index, count), 1)
    if padding == -1:
        return total
    return ops.where(ops.equal(ops.creation.positions(total, 0), padding), 0, total)


@lowering(aten.gather)
def gather(x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    if x.graph.guards.equal(index.size, 0):
        return filled(x, 0, index.shape)
    rows = with_axis(x)
    taken = ops.gather_elements(rows, checked_index(with_axis(index), rows.shape[dim]), dim)
    return ops.reshape(taken, index.shape)


def scatter_along(x: Value, dim: int, index: Value, source: Operand, how: str) -> Value:
    """A tensor `source` may be larger than `index`."""
    if x.graph.guards.equal(index.size, 0):
        return x
    rows, index = with_axis(x), with_axis(index)
    if isinstance(source, Value) and source.rank:
        source = source[tuple(slice(size) for size in index.shape)]
    places, updates = checked_index(index, rows.shape[dim]), filled(x, source, index.shape)
    return ops.reshape(ops.scatter_elements(rows, places, updates, dim, reduction=how), x.shape)


@lowering(aten.scatter, varying=["value"])
def scatter(
    x: Value, dim: int, index: Value, source: Operand, *, reduce: str | None = None
) -> Value:
    return scatter_along(x, dim, index, source, _COMBINATIONS[reduce])


@lowering(aten.scatter_add)
def scatter_add(x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter_along(x, dim, index, source, "add")


def _with_integer_indices(
    x: Tensor, indices: Sequence[Tensor | None], *rest: Any
) -> tuple[Any, ...]:
    """A mask becomes the positions of its true elements, which waits for the device."""
    plain: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            plain.append(None if index is None else index.to(x.device))
        elif index.shape != x.shape[len(plain) : len(plain) + index.dim()]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} at index {len(plain)} does not match "
                f"the shape of the indexed tensor {list(x.shape)}"
            )
        else:
            plain += index.nonzero().to(x.device).unbind(1) if index.dim() else [index]
    return (x, plain, *rest)


def _indexed(x: Value, indices: Sequence[Value | None]) -> Value:
    """The indices' axes replace those that they index if these are adjacent, or else lead."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not given or any(x.dtype not in (dtypes.int32, dtypes.int64) for x in given.values()):
        raise UnsupportedError("its indices are not integers")
    flat = ops.full(x.graph, (), 0, dtypes.int32)
    for axis, index in given.items():
        flat = flat * x.shape[axis] + wrap_index(index, x.shape[axis])
    first = min(given) if max(given) - min(given) < len(given) else 0
    others = [axis for axis in range(x.rank) if axis not in given]
    moved = ops.transpose(x, [*others[:first], *given, *others[first:]])
    merged = sizes.product(x.shape[axis] for axis in given)
    shape = (*moved.shape[:first], merged, *moved.shape[first + len(given) :])
    return take(ops.reshape(moved, shape), flat, first)


lowering(aten.index.Tensor, prepare=_with_integer_indices)(_indexed)
lowering(aten._unsafe_index.Tensor, eager=False)(_indexed)


@lowering(aten.index_put, aten._unsafe_index_put, eager=False)
@lowering(aten._index_put_impl, prepare=_with_integer_indices)
def index_put(
    x: Value,
    indices: Sequence[Value | None],
    values: Value,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Value:
    if values.dtype != x.dtype:
        raise UnsupportedError(f"it puts {values.dtype} into {x.dtype}")
    depth = 1 + max((axis for axis, index in enumerate(indices) if index is not None), default=0)
    blocks, block = x.shape[:depth], x.shape[depth:]
    places = _indexed(ops.reshape(ops.iota(x.graph, sizes.product(blocks)), blocks), indices)
    while values.rank > places.rank + len(block) and values.shape[0] == 1:
        values = values[0]
    updates = ops.broadcast_to(values, (*places.shape, *block))
    return scatter_blocks(x, places, updates, "add" if accumulate else "replace", depth)


@lowering(aten.nonzero_static)
def nonzero_static(x: Value, *, size: Size, fill_value: int = -1) -> Value:
    rows, count = ops.nonzero(x)
    rows = ops.pad(rows, [(0, size - x.size), (0, 0)])
    return ops.where(ops.creation.positions(rows, 0, dtypes.int64) < count, rows, fill_value)


@composite(aten.nonzero)
def nonzero(x: Tensor) -> Tensor:
    """The count is left out of the plan, so that another needs no new one."""
    return torch.nonzero_static(x, size=x.numel())[: int(torch.count_nonzero(x))].clone()


@composite(aten.masked_select)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


@composite(aten.equal)
def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@composite(aten._assert_async)
def assert_true(x: Tensor, message: str = "Expected Tensor with single nonzero value") -> None:
    if not x:
        raise RuntimeError(message)
