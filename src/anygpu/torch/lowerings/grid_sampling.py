"""`grid_sample`, and its gradients."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from anygpu import ops
from anygpu.errors import UnsupportedError
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.ops.creation import positions
from anygpu.ops.filters import filter_weight
from anygpu.ops.indexing import take
from anygpu.ops.scattering import scatter_blocks
from anygpu.torch.lowerings.operands import filled, wide
from anygpu.torch.lowerings.registry import aten, lowering

_MODES = ("linear", "nearest", "cubic")
_PADDINGS = ("zeros", "border", "reflection")
_CUBIC = -0.75


def _sampled_like(rank: int, x: Tensor, grid: Tensor, mode: int, padding: int, _: bool) -> Tensor:
    """PyTorch's meta kernel for images computes the whole decomposition."""
    fits = x.dim() == grid.dim() == rank + 2 and (len(x), rank) == (len(grid), grid.shape[-1])
    if not fits or x.dtype != grid.dtype or not x.is_floating_point():
        raise UnsupportedError("its grid does not fit its input")
    if mode not in range(3 if rank == 2 else 2) or padding not in range(3):
        raise UnsupportedError("its mode is unknown")
    return x.new_empty((*x.shape[:2], *grid.shape[1:-1]))


@lowering(aten.grid_sampler_2d.default, results=functools.partial(_sampled_like, 2))
@lowering(aten.grid_sampler_3d.default, results=functools.partial(_sampled_like, 3))
def grid_sample(x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    return ops.grid_sample(
        x, grid, mode=_MODES[mode], padding=_PADDINGS[padding], align_corners=corners
    )


class _GridTaps(NamedTuple):
    """What each point reads along one axis. The taps are the last axis of each value."""

    place: Value
    inside: Value
    weight: Value
    slope: Value  # of the weight, by the grid's coordinate


def _folded(at: Value, size: Size, padding: str, corners: bool) -> tuple[Value, Value]:
    """Where the padding takes a coordinate, and the derivative of that."""
    slope = filled(at, 1, ())
    if padding == "zeros":
        return at, slope
    if padding == "reflection":
        low, span = (0, sizes.maximum(size - 1, 1)) if corners else (-0.5, size)
        rest = ops.fmod(ops.absolute(at - low), 2 * span)
        slope = ops.where((at < low) ^ (rest >= span), -slope, slope)
        at = ops.minimum(rest, 2 * span - rest) + low
    return ops.clip(at, 0, size - 1), ops.where((at > 0) & (at < size - 1), slope, 0)


def _cubic_slope(distance: Value) -> Value:
    d = ops.absolute(distance)
    near, far = (3 * (_CUBIC + 2) * d - 2 * (_CUBIC + 3)) * d, _CUBIC * (3 * d - 4) * (d - 2)
    return ops.where(d <= 1, near, far) * ops.sign(distance)


def _taps(unit: Value, size: Size, mode: str, padding: str, corners: bool) -> _GridTaps:
    """`unit` runs from -1 to 1, and has a last axis of size 1."""
    stretch = filled(unit, size - 1 if corners else size, ()) * 0.5
    at = (unit + 1) * stretch - (0 if corners else 0.5)
    if mode == "cubic":  # it is centred on the coordinate as given, and only its taps are folded
        place = ops.floor(at) + (ops.iota(at.graph, 4, at.dtype) - 1)
        weight, slope = filter_weight(mode, at - place, _CUBIC), _cubic_slope(at - place)
        place, _ = _folded(place, size, padding, corners)
    else:
        at, slope = _folded(at, size, padding, corners)
        place, weight = ops.rint(at), filled(at, 1)
        if mode == "linear":
            tap = ops.iota(at.graph, 2, at.dtype)
            place = ops.floor(at) + tap
            weight, slope = filter_weight(mode, at - place), slope * (2 * tap - 1)
    inside = (place >= 0) & (place <= size - 1)
    index = ops.cast(ops.where(inside, place, 0), dtypes.int32)
    return _GridTaps(index, inside, weight, ops.broadcast_to(slope * stretch, index.shape))


def _outer(parts: Sequence[Value], combine: Any = operator.mul) -> Value:
    """Every combination of one tap from each part, as the last axis."""

    def pair(a: Value, b: Value) -> Value:
        both = combine(a[..., None], b[..., None, :])
        return ops.reshape(both, (*a.shape[:-1], a.shape[-1] * b.shape[-1]))

    return functools.reduce(pair, parts)


def _gradients_like(grad: Tensor, x: Tensor, grid: Tensor, *settings: Any) -> tuple[Any, ...]:
    if grad.shape != _sampled_like(x.dim() - 2, x, grid, *settings[:3]).shape:
        raise UnsupportedError("its gradient does not fit its grid")
    return x.new_empty(x.shape), grid.new_empty(grid.shape)


@lowering(
    aten.grid_sampler_2d_backward.default,
    aten.grid_sampler_3d_backward.default,
    results=_gradients_like,
)
def grid_sample_backward(
    grad: Value, x: Value, grid: Value, mode: int, padding: int, corners: bool, wanted: list[bool]
) -> tuple[Value | None, Value]:
    (batch, channels, *spatial), rank = x.shape, x.rank - 2
    points, area = sizes.product(grid.shape[1:-1]), sizes.product(spatial)
    units = ops.reshape(wide(grid), (batch, 1, points, rank))
    axes = [
        _taps(units[..., rank - 1 - i, None], size, _MODES[mode], _PADDINGS[padding], corners)
        for i, size in enumerate(spatial)
    ]

    # From here on, the axes are the batch, the channels, the points and the taps.
    grad = ops.reshape(wide(grad), (batch, channels, points, 1))
    strides = zip(axes, sizes.dense_strides(tuple(spatial)), strict=True)
    pixels = _outer([taps.place * stride for taps, stride in strides], operator.add)
    places = (positions(grad, 0) * channels + positions(grad, 1)) * area + pixels
    inside = _outer([taps.inside for taps in axes], operator.and_)
    weights = [taps.weight for taps in axes]

    of_x = None
    if wanted[0]:
        shares = ops.views.move_axis(ops.where(inside, grad * _outer(weights), 0), 1, -1)
        rows = (positions(pixels, 0) * area + pixels)[:, 0]
        total = scatter_blocks(filled(grad, 0, (batch * area, channels)), rows, shares, "add")
        of_x = ops.views.move_axis(ops.reshape(total, (batch, *spatial, channels)), -1, 1)
    if _MODES[mode] == "nearest":
        return of_x, filled(grid, 0)
    read = take(ops.reshape(wide(x), [x.size]), places, 0)
    of_weights = ops.reduce_sum(read * grad, 1, keepdims=True)
    slopes = [_outer([*weights[:i], axes[i].slope, *weights[i + 1 :]]) for i in range(rank)]
    terms = ops.where(inside[..., None], of_weights[..., None] * ops.stack(slopes[::-1], -1), 0)
    return of_x, ops.reshape(ops.reduce_sum(terms, -2), grid.shape)
