"""Operations that move elements. They cost nothing: the kernel that reads them does the moving."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from anygpu.errors import InputError
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import OPERATORS, Kind, Op, Value
from anygpu.ir.guards import Guards
from anygpu.ir.reshaping import reshape_index
from anygpu.ir.sizes import Expr, Shape, Size
from anygpu.ops._checks import Axes, axes_of, axis_of, common_type

# A wider concatenation is nested, so that no kernel needs more buffers than any device has.
_WIDEST_CONCAT = 4


def _transpose_index(view: Value, index: Shape) -> Shape:
    return tuple(index[view.attrs["order"].index(axis)] for axis in range(view.rank))


def _broadcast_index(view: Value, index: Shape) -> Shape:
    return tuple(0 if size == 1 else i for i, size in zip(index, view.inputs[0].shape, strict=True))


def _slice_index(view: Value, index: Shape) -> Shape:
    steps = zip(view.attrs["starts"], view.attrs["steps"], index, strict=True)
    return tuple(start + step * i for start, step, i in steps)


def _slice(x: Array, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> Any:
    x = x[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    return x[tuple(map(slice, shape))]


def _pad(x: Array, before: Sequence[int], shape: Sequence[int], value: float) -> Array:
    result = np.full(shape, value, x.dtype)
    inner, outer = [], []
    for shift, size, total in zip(before, x.shape, shape, strict=True):
        start = max(shift, 0)
        stop = max(min(shift + size, total), start)
        outer.append(slice(start, stop))
        inner.append(slice(start - shift, stop - shift))
    result[tuple(outer)] = x[tuple(inner)]
    return result


def _windows_index(view: Value, index: Shape) -> Shape:
    n = len(view.attrs["kernel"])
    parts = zip(
        index[-2 * n : -n], view.attrs["stride"], index[-n:], view.attrs["dilation"], strict=True
    )
    return (*index[: -2 * n], *(at * stride + tap * gap for at, stride, tap, gap in parts))


def _windows(
    x: Array, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> Array:
    spans = tuple((k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True))
    every = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(-len(kernel), 0)))
    steps = (1,) * (x.ndim - len(kernel)) + (*stride, *dilation)
    return every[tuple(slice(None, None, step) for step in steps)]


RESHAPE = Op(
    "reshape",
    Kind.VIEW,
    lambda x, shape: x.reshape(shape),
    index=lambda view, index: reshape_index(index, view.shape, view.inputs[0].shape),
)
TRANSPOSE = Op("transpose", Kind.VIEW, lambda x, order: x.transpose(order), index=_transpose_index)
BROADCAST = Op("broadcast", Kind.VIEW, np.broadcast_to, index=_broadcast_index)
SLICE = Op("slice", Kind.VIEW, _slice, index=_slice_index)
WINDOWS = Op("windows", Kind.VIEW, _windows, index=_windows_index)
PAD = Op("pad", Kind.VIEW, _pad)
CONCAT = Op("concat", Kind.VIEW, lambda *parts, axis: np.concatenate(parts, axis))


def as_shape(shape: Sequence[Size]) -> Shape:
    return tuple(size if isinstance(size, Expr) else int(size) for size in shape)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    """The same elements in another shape. One size may be -1, which takes what is left."""
    shape = as_shape(shape)
    message = f"cannot reshape {list(x.shape)} to {list(shape)}"
    if shape.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in shape):
        raise InputError(message)
    if -1 in shape:
        if 0 in shape:
            raise InputError(f"{message}: beside a 0, the -1 could be any size")
        rest = x.size // sizes.product(size for size in shape if size != -1)
        shape = tuple(rest if size == -1 else size for size in shape)
    x.graph.guards.require_equal(x.size, sizes.product(shape), message)
    if x.op is RESHAPE:
        x = x.inputs[0]
    return x if shape == x.shape else x.graph.add(RESHAPE, [x], x.dtype, shape, shape=shape)


def expand_dims(x: Value, axes: int | Sequence[int]) -> Value:
    """Insert axes of size 1 at these positions of the result."""
    shape = list(x.shape)
    for axis in axes_of(axes, x.rank + (len(axes) if isinstance(axes, Sequence) else 1)):
        shape.insert(axis, 1)
    return reshape(x, shape)


def squeeze(x: Value, axes: Axes = None) -> Value:
    """Remove these axes, or all of size 1."""
    if axes is None:
        axes = [axis for axis, size in enumerate(x.shape) if x.graph.guards.equal(size, 1)]
    removed = axes_of(axes, x.rank)
    for axis in removed:
        message = f"cannot squeeze axis {axis} of {list(x.shape)}"
        x.graph.guards.require_equal(x.shape[axis], 1, message)
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in removed])


def transpose(x: Value, order: Sequence[int] | None = None) -> Value:
    """Put the axes in this order, or reverse them."""
    axes = tuple(reversed(range(x.rank)) if order is None else (axis_of(a, x.rank) for a in order))
    if sorted(axes) != list(range(x.rank)):
        raise InputError(f"{list(axes)} is no order of the axes of {list(x.shape)}")
    if x.op is TRANSPOSE:
        x, axes = x.inputs[0], tuple(x.attrs["order"][axis] for axis in axes)
    if axes == tuple(range(x.rank)):
        return x
    return x.graph.add(TRANSPOSE, [x], x.dtype, tuple(x.shape[a] for a in axes), order=axes)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(axis_of(destination, x.rank), order.pop(axis_of(source, x.rank)))
    return transpose(x, order)


def _stretches(guards: Guards, size: Size, other: Size) -> bool:
    """Whether to take `size` as 1 and broadcast it to `other`. The caller guards that it is 1."""
    if (example := guards.example(size)) is None:
        return sizes.is_at_most_one(size) and not sizes.is_at_most_one(other)
    return example == 1 and guards.example(other) != 1


def broadcast_shape(x: Value, *shapes: Sequence[Size]) -> Shape:
    """The shape that `x` and tensors of `shapes` broadcast to, by NumPy's rules."""
    guards = x.graph.guards
    shapes = (x.shape, *map(as_shape, shapes))
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            known = result[axis]
            if size in (1, known):
                continue
            if known == 1:
                result[axis] = size
                continue
            message = f"shapes {' and '.join(str(list(x)) for x in shapes)} do not broadcast"
            if _stretches(guards, known, size):
                guards.require_equal(known, 1, message)
                result[axis] = size
            elif _stretches(guards, size, known):
                guards.require_equal(size, 1, message)
            else:
                if guards.example(size - known):  # it fails only because neither is 1
                    guards.equal(size, 1)
                    guards.equal(known, 1)
                guards.require_equal(size, known, message)
                result[axis] = size if isinstance(size, int) else known
    return tuple(result)


def broadcast_to(x: Value, shape: Sequence[Size]) -> Value:
    shape, guards = as_shape(shape), x.graph.guards
    if x.shape == shape and x.op is not BROADCAST:
        return x
    message = f"cannot broadcast {list(x.shape)} to {list(shape)}"
    if x.rank > len(shape) or any(isinstance(size, int) and size < 0 for size in shape):
        raise InputError(message)

    x = unbroadcast(x)
    own = list((1,) * (len(shape) - x.rank) + x.shape)
    for axis, (size, wanted) in enumerate(zip(own, shape, strict=True)):
        if size not in (1, wanted):
            own[axis] = 1 if _stretches(guards, size, wanted) else wanted
            guards.require_equal(size, own[axis], message)
    if any(
        size == 1 and isinstance(old, Expr)
        for size, old in zip(own[::-1], x.shape[::-1], strict=False)
    ):
        x = reshape(x, own)
    elif x.rank < len(shape):
        x = reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    if tuple(own) == shape:
        return x
    return x.graph.add(BROADCAST, [x], x.dtype, shape, shape=shape)


def unbroadcast(x: Value) -> Value:
    return x.inputs[0] if x.op is BROADCAST else x


def strided(x: Value, starts: Sequence[Size], steps: Sequence[int], shape: Sequence[Size]) -> Value:
    """The elements at `starts + steps * index`, all of which must exist."""
    starts, steps, shape = as_shape(starts), tuple(steps), as_shape(shape)
    if shape == x.shape and set(starts) <= {0} and set(steps) <= {1}:
        return x
    return x.graph.add(SLICE, [x], x.dtype, shape, starts=starts, steps=steps, shape=shape)


def narrow(x: Value, axis: int, start: Size, length: Size, step: int = 1) -> Value:
    """`length` elements along one axis, from `start`."""
    axis = axis_of(axis, x.rank)
    if step == 1:
        message = f"cannot take {length} elements from {start} on axis {axis} of {list(x.shape)}"
        for low, high in ((0, start), (0, length), (start + length, x.shape[axis])):
            x.graph.guards.require_at_most(low, high, message)
    starts: list[Size] = [0] * x.rank
    steps, shape = [1] * x.rank, list(x.shape)
    starts[axis], steps[axis], shape[axis] = start, step, length
    return strided(x, starts, steps, shape)


def slice_range(
    x: Value, axis: int, start: Size | None, stop: Size | None, step: int
) -> tuple[Size, Size, int]:
    """The first position, the length and the step of Python's `start:stop:step` along one axis."""
    if step == 0:
        raise InputError("the step of a slice cannot be 0")
    size = x.shape[axis_of(axis, x.rank)]
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def resolve(position: Size | None, default: Size) -> Size:
        if position is None:
            return default
        if isinstance(position, int) and abs(position) >= 2**31 - 1:  # exporters' "to the end"
            return high if position > 0 else low
        guards = x.graph.guards
        if isinstance(position, int) and 0 < position <= (guards.example(high) or 0):
            guards.at_most(position, high)  # a fixed length is worth a guard
            return position
        if guards.at_most(0, position):
            return position if position == 0 and step > 0 else sizes.minimum(position, high)
        return sizes.maximum(position + size, low)

    first, last = (low, high) if step > 0 else (high, low)
    first, last = resolve(start, first), resolve(stop, last)
    span = last - first if step > 0 else first - last
    if span != size:
        span = sizes.maximum(span, 0)
    step = max(min(step, 2**30), -(2**30))
    length = sizes.ceil_divide(span, abs(step))
    single = step == 1 and (0 if stop is None else stop) - (0 if start is None else start) == 1
    if single and x.graph.guards.example(length) is None and not sizes.is_at_most_one(length):
        length = sizes.minimum(length, 1)  # in this form, it broadcasts
    return first, length, step


def slice_axis(x: Value, axis: int, start: Size | None, stop: Size | None, step: int = 1) -> Value:
    return narrow(x, axis, *slice_range(x, axis, start, stop, step))


def getitem(x: Value, key: Any) -> Value:
    """NumPy's basic indexing: integers, slices, None and one ellipsis."""
    items = list(key) if isinstance(key, tuple) else [key]
    spare = x.rank - sum(item is not None and item is not ... for item in items)
    axis = 0
    for item in items:
        if item is ...:
            axis += spare
        elif item is None:
            x, axis = expand_dims(x, axis), axis + 1
        elif isinstance(item, slice):
            step = 1 if item.step is None else item.step
            x, axis = slice_axis(x, axis, item.start, item.stop, step), axis + 1
        elif isinstance(item, int | Expr):
            size = x.shape[axis_of(axis, x.rank)]
            position = item if x.graph.guards.at_most(0, item) else item + size
            x = squeeze(narrow(x, axis, position, 1), axis)
        else:
            raise InputError(f"cannot index with {item!r}; use ops.gather for tensors of indices")
    return x


def split(x: Value, lengths: Sequence[Size], axis: int = 0) -> list[Value]:
    """Cut an axis into parts of these lengths."""
    message = f"cannot split axis {axis} of {list(x.shape)} into {list(lengths)}"
    x.graph.guards.require_equal(sizes.total(lengths), x.shape[axis_of(axis, x.rank)], message)
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


def concat(parts: Sequence[Value], axis: int = 0) -> Value:
    if not parts:
        raise InputError("concat needs at least one tensor")
    first = parts[0]
    dtype, axis = common_type("concat", parts, dtypes.ALL), axis_of(axis, first.rank)
    for part in parts[1:]:
        message = f"cannot concatenate {list(first.shape)} and {list(part.shape)} on axis {axis}"
        if part.rank != first.rank:
            raise InputError(message)
        for other in set(range(first.rank)) - {axis}:
            first.graph.guards.require_equal(part.shape[other], first.shape[other], message)

    parts = [part for part in parts if part.shape[axis] != 0] or [first]
    while len(parts) > _WIDEST_CONCAT:
        starts = range(0, len(parts), _WIDEST_CONCAT)
        parts = [concat(parts[start : start + _WIDEST_CONCAT], axis) for start in starts]
    if len(parts) == 1:
        return parts[0]
    shape = list(first.shape)
    shape[axis] = sizes.shortened(sizes.total(part.shape[axis] for part in parts))
    return first.graph.add(CONCAT, parts, dtype, tuple(shape), axis=axis)


def pad(x: Value, widths: Sequence[tuple[Size, Size]], value: float = 0) -> Value:
    """Surround the last axes with `value`, by (before, after) each. Negative widths crop."""
    if len(widths) > x.rank:
        raise InputError(f"cannot pad {len(widths)} axes of {list(x.shape)}")
    widths = [(0, 0)] * (x.rank - len(widths)) + [(a, b) for a, b in map(as_shape, widths)]
    shape = tuple(size + a + b for size, (a, b) in zip(x.shape, widths, strict=True))
    for size in shape:
        x.graph.guards.require_at_most(
            0, size, f"padding by {widths} crops more than {list(x.shape)}"
        )
    if all(width == (0, 0) for width in widths):
        return x
    before = tuple(a for a, _ in widths)
    return x.graph.add(PAD, [x], x.dtype, shape, before=before, shape=shape, value=value)


def dilate(x: Value, axis: int, gap: int) -> Value:
    """Put `gap - 1` zeros between the elements along an axis."""
    if gap == 1:
        return x
    size = x.shape[axis]
    spread = pad(move_axis(x, axis, -1)[..., None], [(0, gap - 1)])
    spread = reshape(spread, (*spread.shape[:-2], size * gap))
    return move_axis(narrow(spread, -1, 0, (size - 1) * gap + 1), -1, axis)


def windows(
    x: Value, kernel: Sequence[Size], stride: Sequence[int], dilation: Sequence[int]
) -> Value:
    """Every window over the last axes: the shape is (..., *positions, *kernel)."""
    n = len(kernel)
    if not 0 < n == len(stride) == len(dilation) <= x.rank or min(*stride, *dilation) < 1:
        raise InputError(
            f"no window of {list(kernel)} with stride {list(stride)} and dilation "
            f"{list(dilation)} slides over {list(x.shape)}"
        )
    positions = []
    for size, k, step, gap in zip(x.shape[-n:], kernel, stride, dilation, strict=True):
        x.graph.guards.require_at_most(0, k, f"a window of {list(kernel)} has a negative size")
        span = (k - 1) * gap + 1
        message = f"a window of {list(kernel)} does not fit the padded size {list(x.shape[-n:])}"
        x.graph.guards.require_at_most(span, size, message)
        positions.append((size - span + step) // step)
    shape = (*x.shape[:-n], *positions, *kernel)
    attrs = {"kernel": tuple(kernel), "stride": tuple(stride), "dilation": tuple(dilation)}
    return x.graph.add(WINDOWS, [x], x.dtype, shape, **attrs)


def tile(x: Value, repeats: Sequence[Size]) -> Value:
    """Repeat the whole tensor, with one count an axis."""
    if len(repeats) != x.rank:
        raise InputError(f"cannot tile {list(x.shape)} by {list(repeats)}")
    pairs = list(zip(as_shape(repeats), x.shape, strict=True))
    x = reshape(x, [size for _, own in pairs for size in (1, own)])
    x = broadcast_to(x, [size for pair in pairs for size in pair])
    return reshape(x, [count * own for count, own in pairs])


def repeat(x: Value, count: Size, axis: int) -> Value:
    """Each element along an axis, `count` times in a row."""
    axis = axis_of(axis, x.rank)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    x = broadcast_to(expand_dims(x, axis + 1), (*before, size, count, *after))
    return reshape(x, (*before, size * count, *after))


def flatten(x: Value, axis: int) -> Value:
    """A matrix, whose rows stand for the axes before `axis`."""
    if not -x.rank <= axis <= x.rank:
        raise InputError(f"axis {axis} is out of range for a tensor of rank {x.rank}")
    return reshape(x, (sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])))


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    """Join tensors of one shape along a new axis."""
    return concat([expand_dims(part, axis) for part in parts], axis)


OPERATORS["getitem"] = getitem
