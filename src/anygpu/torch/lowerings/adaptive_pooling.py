"""Pooling whose windows follow from the size of the result, and unpooling."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anygpu import ops
from anygpu.errors import UnsupportedError
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Graph, Value
from anygpu.ir.sizes import Size
from anygpu.ops.elementwise import divide_exact
from anygpu.ops.indexing import take, take_along
from anygpu.torch.lowerings.bands import Band, through
from anygpu.torch.lowerings.operands import as_value, checked_index, filled, wide
from anygpu.torch.lowerings.pooling import as_rows
from anygpu.torch.lowerings.registry import aten, lowering
from anygpu.torch.lowerings.upsampling import in_format_of


def _windows(graph: Graph, size: Size, length: Size) -> tuple[Value, Value]:
    """The elements under each of `length` windows over `size`, as [taps, length], and their count.

    A short window repeats its last element. With the sizes exchanged, these are the windows over
    each element.
    """
    fits = graph.guards.at_most((size + 1) * length, 2**31 - 1)
    at = ops.iota(graph, length, dtypes.int32 if fits else dtypes.int64) * size
    first, last = (ops.cast(x / length, dtypes.int32) for x in (at, at + (size - 1)))
    taps = (size + length - 2) // length + 1
    if isinstance(size, int) and isinstance(length, int) and not (size % length and length % size):
        taps = sizes.ceil_divide(size, length)
    return ops.minimum(first + ops.iota(graph, taps)[:, None], last), last - first + 1


def _mean_band(axis: int, index: Value, count: Value, divisor: Value) -> Band:
    counts = ops.creation.positions(index, 0) < count
    return Band(axis, index, ops.where(counts, 1 / ops.cast(divisor, dtypes.float32), 0))


def _is_empty(x: Value, lengths: Sequence[Size]) -> bool:
    return x.graph.guards.equal(x.size * sizes.product(lengths), 0)


@lowering(aten._adaptive_avg_pool2d.default, results=in_format_of(aten._adaptive_avg_pool2d))
@lowering(aten._adaptive_avg_pool3d.default, results=in_format_of(aten._adaptive_avg_pool3d))
def average_pool(x: Value, lengths: Sequence[Size]) -> Value:
    if _is_empty(x, lengths):
        return filled(x, 0, (*x.shape[: -len(lengths)], *lengths))
    bands = []
    for axis, length in enumerate(lengths, x.rank - len(lengths)):
        index, count = _windows(x.graph, x.shape[axis], length)
        bands.append(_mean_band(axis, index, count, count))
    return through(wide(x), bands)


def average_pool_backward(rank: int, grad: Value, x: Value) -> Value:
    if _is_empty(x, grad.shape):
        return filled(x, 0)
    bands = []
    for axis in range(x.rank - rank, x.rank):
        _, widths = _windows(x.graph, x.shape[axis], grad.shape[axis])
        index, count = _windows(x.graph, grad.shape[axis], x.shape[axis])
        bands.append(_mean_band(axis, index, count, take(widths, index, 0)))
    return through(wide(grad), bands)


def _peaks(x: Value, windows: Sequence[Value]) -> tuple[Value, Value]:
    """The largest element of each window, and its place within its channel.

    For each spatial axis, `windows` has the positions as [..., taps, length].
    """
    rank = len(windows)
    places = ops.full(x.graph, (), 0, dtypes.int32)
    for i, at in enumerate(windows):
        shape: list[Size] = [1] * (2 * rank)
        shape[i], shape[rank + i] = at.shape[-1], at.shape[-2]
        at = ops.reshape(ops.move_axis(at, -1, -2), (*at.shape[:-2], *shape))
        places = places * x.shape[i - rank] + at
    places = ops.broadcast_to(places, (*x.shape[:-rank], *places.shape[-2 * rank :]))
    values = take_along(as_rows(x, rank), as_rows(places, 2 * rank), x.rank - rank)
    values, taps = ops.reshape(values, places.shape), range(-rank, 0)
    peak = ops.reduce_max(values, taps, keepdims=True)
    # The first of equal peaks wins, but the last NaN.
    ranks = ops.where(ops.equal(values, peak), places, 2**31 - 1)
    best = ops.reduce_min(ops.where(ops.equal(values, values), ranks, ~places), taps)
    return ops.squeeze(peak, taps), ops.where(best < 0, ~best, best)


@lowering(aten.adaptive_max_pool2d.default, results=in_format_of(aten.adaptive_max_pool2d))
@lowering(aten.adaptive_max_pool3d.default, results=in_format_of(aten.adaptive_max_pool3d))
def max_pool(x: Value, lengths: Sequence[Size]) -> tuple[Value, Value]:
    if _is_empty(x, lengths):
        nothing = filled(x, 0, (*x.shape[: -len(lengths)], *lengths))
        return nothing, nothing
    pairs = zip(x.shape[-len(lengths) :], lengths, strict=True)
    return _peaks(x, [_windows(x.graph, size, length)[0] for size, length in pairs])


@lowering(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def fractional_max_pool(
    x: Value, kernel: Sequence[int], lengths: Sequence[Size], samples: Value
) -> tuple[Value, Value]:
    """`samples` in [0, 1) shift the windows of each channel."""
    rank, windows = len(kernel), []
    samples = wide(samples[: x.shape[0]] if x.rank == rank + 2 else samples[0])
    samples = samples[..., ::-1] if rank == 2 else samples  # in 2D, that of the width is first
    for i, (taps, length) in enumerate(zip(kernel, lengths, strict=True)):
        room, sample = x.shape[i - rank] - taps, samples[..., i, None, None]
        gaps = sizes.maximum(length - 1, 1)
        step = divide_exact(*(as_value(x.graph, n, sample.dtype) for n in (room, gaps)))
        at = ops.iota(x.graph, length, sample.dtype)
        first, shift = (ops.cast(v * step, dtypes.int32) for v in (at + sample, sample))
        first = ops.clip(ops.where(at < length - 1, first - shift, room), 0, room)
        windows.append(first + ops.iota(x.graph, taps)[:, None])
    return _peaks(x, windows)


def _scattered(values: Value, places: Value, lengths: Sequence[Size], how: str) -> Value:
    """Zeros with the spatial `lengths`, and `values` at these places of their channels."""
    rank, area = len(lengths), sizes.product(lengths)
    zeros = filled(values, 0, (*values.shape[:-rank], area))
    places = checked_index(as_rows(places, rank), area)
    rows = ops.scatter_elements(zeros, places, as_rows(values, rank), -1, reduction=how)
    return ops.reshape(rows, (*values.shape[:-rank], *lengths))


def max_pool_backward(rank: int, grad: Value, x: Value, *rest: Any) -> Value:
    places = rest[-1]
    if grad.shape != places.shape or grad.shape[:-rank] != x.shape[:-rank]:
        raise UnsupportedError("the shapes of its tensors do not fit")
    return _scattered(wide(grad), places, x.shape[-rank:], "add")


def _unpooled_like(x: Tensor, places: Tensor, lengths: Sequence[int], *settings: Any) -> Tensor:
    """PyTorch's meta kernel reads the indices."""
    rank = 3 if settings else 2
    fits = len(lengths) == rank and x.dim() - rank in (1, 2) and 0 not in x.shape[1:]
    fits = fits and all(len(each) == rank for each in settings)
    if not fits or places.shape != x.shape or places.dtype != torch.int64:
        raise UnsupportedError("its arguments do not fit")
    if settings and min(settings[0]) <= 0:
        raise UnsupportedError("its strides are not positive")
    return x.new_empty((*x.shape[:-rank], *lengths))


@lowering(aten.max_unpool2d.default, results=in_format_of(_unpooled_like))
@lowering(aten.max_unpool3d.default, results=_unpooled_like)
def max_unpool(x: Value, places: Value, lengths: Sequence[Size], *_: object) -> Value:
    return _scattered(x, places, lengths, "replace")


for _rank in (2, 3):
    for _name, _function in {
        f"_adaptive_avg_pool{_rank}d_backward": average_pool_backward,
        f"adaptive_max_pool{_rank}d_backward": max_pool_backward,
        f"fractional_max_pool{_rank}d_backward": max_pool_backward,
    }.items():
        _op = getattr(aten, _name).default
        lowering(_op, results=in_format_of(_op, 1))(functools.partial(_function, _rank))
