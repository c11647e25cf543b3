"""Views, which only compiled graphs need lowered, and the operators that copy or rearrange."""

from collections.abc import Sequence

import torch

from anygpu import ops
from anygpu.errors import UnsupportedError
from anygpu.ir import sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.ops.indexing import take
from anygpu.ops.patches import add_windows
from anygpu.torch.dtypes import ours
from anygpu.torch.lowerings.operands import Operand, as_value, axes, filled, flat, promote, wide
from anygpu.torch.lowerings.registry import aten, lowering, prims

lowering(aten.view.default, aten._unsafe_view, prims.reshape, eager=False)(ops.reshape)
lowering(aten.permute, prims.transpose, eager=False)(ops.transpose)
lowering(aten.t, eager=False)(ops.transpose)
lowering(aten.unsqueeze, eager=False)(ops.expand_dims)


@lowering(aten.alias, aten.detach, aten.lift_fresh_copy, prims.view_of, prims.clone, eager=False)
@lowering(aten.clone)
def unchanged(x: Value, *, memory_format: object = None) -> Value:
    return x


@lowering(aten._to_copy)
def to_copy(x: Value, *, dtype: torch.dtype | None = None, **_: object) -> Value:
    return x if dtype is None else ops.cast(x, ours(dtype))


@lowering(prims.convert_element_type)
def convert(x: Value, dtype: torch.dtype) -> Value:
    return ops.cast(x, ours(dtype))


@lowering(aten.copy.default, eager=False)
def copy(x: Value, source: Value, non_blocking: bool = False) -> Value:
    return filled(x, source)


@lowering(aten.transpose.int, eager=False)
def transpose(x: Value, first: int, second: int) -> Value:
    order = list(range(x.rank))
    if x.rank:
        order[first], order[second] = order[second], order[first]
    return ops.transpose(x, order)


@lowering(aten.expand, eager=False)
def expand(x: Value, shape: Sequence[Size], *, implicit: bool = False) -> Value:
    own = (1,) * (len(shape) - x.rank) + x.shape
    return ops.broadcast_to(
        x, [old if new == -1 else new for old, new in zip(own, shape, strict=True)]
    )


@lowering(prims.broadcast_in_dim)
def broadcast_in_dim(x: Value, shape: Sequence[Size], kept: Sequence[int]) -> Value:
    added = [axis for axis in range(len(shape)) if axis not in kept]
    return ops.broadcast_to(ops.expand_dims(x, added), shape)


@lowering(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, prims.squeeze, eager=False)
def squeeze(x: Value, dims: int | Sequence[int] | None = None) -> Value:
    named = () if dims in ([], ()) else axes(x, dims)
    return ops.squeeze(x, [axis for axis in named if x.graph.guards.equal(x.shape[axis], 1)])


def _range(
    x: Value, dim: int, start: Size | None, end: Size | None, step: Size
) -> tuple[Size, Size, int]:
    return ops.views.slice_range(x, dim, start, end, x.graph.guards.fix(step))


@lowering(aten.slice.Tensor, eager=False)
def slice_(
    x: Value, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Value:
    return ops.views.narrow(x, dim, *_range(x, dim, start, end, step))


@lowering(aten.select.int, eager=False)
def select(x: Value, dim: int, index: Size) -> Value:
    return x[(slice(None),) * (dim % x.rank) + (index,)]


@lowering(aten.split_with_sizes, aten.unsafe_split_with_sizes, eager=False)
def split_with_sizes(x: Value, lengths: Sequence[Size], dim: int = 0) -> list[Value]:
    return ops.split(x, lengths, dim)


@lowering(aten.split.Tensor, aten.unsafe_split.Tensor, eager=False)
def split(x: Value, length: Size, dim: int = 0) -> list[Value]:
    parts = (
        1 if length == 0 else max(x.graph.guards.fix(sizes.ceil_divide(x.shape[dim], length)), 1)
    )
    return ops.split(x, [*[length] * (parts - 1), x.shape[dim] - length * (parts - 1)], dim)


@lowering(aten.unbind.int, eager=False)
def unbind(x: Value, dim: int = 0) -> list[Value]:
    return [select(x, dim, i) for i in range(x.graph.guards.fix(x.shape[dim]))]


@lowering(aten.cat, prims.cat)
def cat(parts: Sequence[Value], dim: int = 0) -> Value:
    """An empty vector may stand beside tensors of any shape."""
    dtype, kept = promote(*parts), [x for x in parts if x.shape != (0,)]
    return ops.concat([ops.cast(x, dtype) for x in kept], dim) if kept else parts[0]


@lowering(aten.stack)
def stack(parts: Sequence[Value], dim: int = 0) -> Value:
    return cat([ops.expand_dims(x, dim) for x in parts], dim)


@lowering(aten.flip, prims.rev)
def flip(x: Value, dims: Sequence[int]) -> Value:
    for axis in axes(x, dims) if dims else ():
        x = ops.views.slice_axis(x, axis, None, None, -1)
    return x


@lowering(aten.repeat)
def repeat(x: Value, counts: Sequence[Size]) -> Value:
    return ops.tile(ops.reshape(x, (1,) * (len(counts) - x.rank) + x.shape), counts)


@lowering(aten.constant_pad_nd)
def constant_pad(x: Value, widths: Sequence[Size], value: float = 0) -> Value:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    fill = ops.elementwise.constant_number(as_value(x.graph, value, x.dtype))
    assert fill is not None
    return ops.pad(x, pairs, fill)


@lowering(aten.slice_scatter)
def slice_scatter(
    x: Value,
    part: Operand,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Value:
    dim %= x.rank
    first, length, gap = _range(x, dim, start, end, step)
    update = filled(x, part, (*x.shape[:dim], length, *x.shape[dim + 1 :]))
    if x.graph.guards.equal(length, 0):
        return x
    starts = [first if axis == dim else 0 for axis in range(x.rank)]
    updated = ops.update_slice(x, ops.views.dilate(update, dim, gap), starts)
    between = ops.not_equal((ops.creation.positions(x, dim) - first) % gap, 0)
    return updated if gap == 1 else ops.where(between, x, updated)


@lowering(aten.select_scatter)
def select_scatter(x: Value, part: Value, dim: int, index: Size) -> Value:
    index = index if x.graph.guards.at_most(0, index) else index + x.shape[dim]
    return slice_scatter(x, ops.expand_dims(part, dim), dim, index, index + 1)


@lowering(aten.slice_backward)
def slice_backward(
    grad: Value, shape: Sequence[Size], dim: int, start: Size, end: Size, step: Size
) -> Value:
    return slice_scatter(filled(grad, 0, shape), grad, dim, start, end, step)


@lowering(aten.select_backward)
def select_backward(grad: Value, shape: Sequence[Size], dim: int, index: Size) -> Value:
    return select_scatter(filled(grad, 0, shape), grad, dim, index)


def _above_diagonal(x: Value) -> Value:
    return ops.creation.positions(x, -1) - ops.creation.positions(x, -2)


def _diagonal(x: Value, offset: Size) -> Value:
    limit = 2**31 - 1
    return as_value(
        x.graph,
        max(-limit, min(offset, limit)) if isinstance(offset, int) else offset,
        _above_diagonal(x).dtype,
    )


@lowering(aten.tril)
def tril(x: Value, offset: Size = 0) -> Value:
    return ops.where(_above_diagonal(x) <= _diagonal(x, offset), x, 0)


@lowering(aten.triu)
def triu(x: Value, offset: Size = 0) -> Value:
    return ops.where(_above_diagonal(x) >= _diagonal(x, offset), x, 0)


@lowering(prims.collapse_view, prims.collapse)
def collapse(x: Value, first: int, last: int) -> Value:
    merged = sizes.product(x.shape[first : last + 1])
    return ops.reshape(x, (*x.shape[:first], merged, *x.shape[last + 1 :]))


@lowering(prims.split_dim)
def split_dim(x: Value, dim: int, outer: Size) -> Value:
    return ops.reshape(x, (*x.shape[:dim], outer, x.shape[dim] // outer, *x.shape[dim + 1 :]))


@lowering(aten.view.dtype, prims.view_of_dtype, eager=False)
def view_as_type(x: Value, dtype: torch.dtype) -> Value:
    return ops.bitcast(x, ours(dtype))


@lowering(aten.unfold, eager=False)
def unfold(x: Value, dim: int, size: Size, step: int) -> Value:
    rows = ops.views.move_axis(x, dim, -1)
    return ops.views.move_axis(ops.views.windows(rows, [size], [step], [1]), -2, dim % x.rank)


@lowering(aten.unfold_backward)
def unfold_backward(grad: Value, shape: Sequence[Size], dim: int, size: int, step: int) -> Value:
    if not shape or not size:
        raise UnsupportedError("its windows have no axis or no elements")
    windows = ops.views.move_axis(wide(grad), dim % len(shape), -2)
    return ops.views.move_axis(add_windows(windows, shape[dim], size, step), -1, dim)


@lowering(aten.diagonal.default, eager=False)
def diagonal(x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    first, second = first % x.rank, second % x.rank
    others = [axis for axis in range(x.rank) if axis not in (first, second)]
    block = ops.transpose(x, [*others, first, second])[..., max(-offset, 0) :, max(offset, 0) :]
    *batch, rows, columns = block.shape
    places = ops.iota(x.graph, sizes.minimum(rows, columns)) * (columns + 1)
    return take(ops.reshape(block, (*batch, rows * columns)), places, len(batch))


@lowering(aten.roll)
def roll(x: Value, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Value:
    if x.graph.guards.equal(x.size, 0):
        return x
    y = x if dims else flat(x)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        size = y.shape[dim]
        y = take(y, (ops.iota(x.graph, size) + (size - shift % size)) % size, dim % y.rank)
    return ops.reshape(y, x.shape)
