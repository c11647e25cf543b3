"""Padding, slicing and moving blocks, composed from the views."""

from collections.abc import Sequence
from typing import TypeAlias

from anygpu.errors import InputError
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.ops import creation, indexing, views
from anygpu.ops._checks import check_gradient, one_of
from anygpu.ops.elementwise import where

Bounds: TypeAlias = Sequence[Size | None]


def pad(
    x: Value,
    widths: Sequence[tuple[Size, Size]],
    value: Value | float = 0,
    *,
    mode: str = "constant",
) -> Value:
    """Widen the last axes by (before, after) each. Negative widths crop.

    `mode` is constant, which fills with the scalar `value`, or edge, reflect, symmetric or wrap,
    as in NumPy.
    """
    if (
        one_of("padding mode", mode, ("constant", "edge", "reflect", "symmetric", "wrap"))
        != "constant"
    ):
        pairs = [views.as_shape(pair) for pair in widths]
        x = views.pad(x, [(sizes.minimum(a, 0), sizes.minimum(b, 0)) for a, b in pairs])
        grown = [(sizes.maximum(a, 0), sizes.maximum(b, 0)) for a, b in pairs]
        return indexing.pad_from_inside(x, grown, mode)
    if not isinstance(value, Value):
        return views.pad(x, widths, value)
    inside = views.pad(creation.full(x.graph, x.shape, True, dtypes.bool_), widths)
    return where(inside, views.pad(x, widths), views.reshape(value, ()))


def _slices(x: Value, starts: Bounds, stops: Bounds, steps: Sequence[int] | None) -> list[slice]:
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(stops) == len(steps) <= x.rank:
        raise InputError(f"cannot slice {list(x.shape)} from {starts} to {stops} by {steps}")
    return list(map(slice, starts, stops, steps))


def strided_slice(
    x: Value, starts: Bounds, stops: Bounds, steps: Sequence[int] | None = None
) -> Value:
    """`x[start:stop:step, ...]` on the first axes."""
    return x[tuple(_slices(x, starts, stops, steps))]


def strided_slice_grad(
    grad: Value, x: Value, starts: Bounds, stops: Bounds, steps: Sequence[int] | None = None
) -> Value:
    grad = check_gradient(grad, strided_slice(x, starts, stops, steps))
    if x.graph.guards.equal(grad.size, 0):
        return creation.full(x.graph, x.shape, 0, x.dtype)
    widths: list[tuple[Size, Size]] = [(0, 0)] * x.rank
    for axis, part in enumerate(_slices(x, starts, stops, steps)):
        first, length, step = views.slice_range(x, axis, part.start, part.stop, part.step)
        if step < 0:
            grad, first = views.slice_axis(grad, axis, None, None, -1), first + (length - 1) * step
        grad = views.dilate(grad, axis, abs(step))
        widths[axis] = first, x.shape[axis] - first - grad.shape[axis]
    return views.pad(grad, widths)


def _image_shape(x: Value, block: int) -> tuple[Size, Size, Size, Size]:
    if x.rank != 4:
        raise InputError(f"expected (batch, channels, height, width), but got {list(x.shape)}")
    if block < 1:
        raise InputError(f"a block cannot have the size {block}")
    return x.shape[0], x.shape[1], x.shape[2], x.shape[3]


def depth_to_space(x: Value, block: int, *, order: str = "DCR") -> Value:
    """Turn channels into squares of `block` pixels.

    With the order DCR, the input's channels are (row, column, channel). With CRD, they are
    (channel, row, column), as in PyTorch's `pixel_shuffle`.
    """
    batch, depth, height, width = _image_shape(x, block)
    channels = depth // block**2
    if one_of("order", order, ("DCR", "CRD")) == "DCR":
        x = views.move_axis(views.reshape(x, (batch, block, block, channels, height, width)), 3, 1)
    x = views.reshape(x, (batch, channels, block, block, height, width))
    x = views.transpose(x, (0, 1, 4, 2, 5, 3))
    return views.reshape(x, (batch, channels, height * block, width * block))


def space_to_depth(x: Value, block: int, *, order: str = "DCR") -> Value:
    """The reverse of `depth_to_space`."""
    batch, channels, height, width = _image_shape(x, block)
    rows, columns = height // block, width // block
    orders = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}
    x = views.reshape(x, (batch, channels, rows, block, columns, block))
    x = views.transpose(x, orders[one_of("order", order, orders)])
    return views.reshape(x, (batch, channels * block**2, rows, columns))
