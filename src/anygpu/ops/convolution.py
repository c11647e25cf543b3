"""Convolutions over any number of spatial axes, on (batch, channels, *spatial)."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from anygpu.errors import InputError
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Kind, Op, Value
from anygpu.ir.sizes import Expr, Size
from anygpu.ops import views
from anygpu.ops._checks import common_type
from anygpu.ops.norms import per_channel

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = Size | Sequence[Size | tuple[Size, Size]]
Widths: TypeAlias = tuple[tuple[Size, Size], ...]


def per_axis(name: str, value: PerAxis, count: int) -> tuple[int, ...]:
    result = tuple(map(int, value)) if isinstance(value, Sequence) else (int(value),) * count
    if len(result) != count:
        raise InputError(f"{name} {list(result)} does not fit {count} spatial axes")
    return result


def pad_widths(padding: Padding, count: int) -> Widths:
    """(before, after) for each axis, from one size, a size an axis or a pair an axis."""
    listed = [padding] * count if isinstance(padding, int | Expr) else list(padding)
    if len(listed) != count:
        raise InputError(f"padding {listed} does not fit {count} spatial axes")
    pairs = (views.as_shape(p if isinstance(p, Sequence) else (p, p)) for p in listed)
    return tuple((before, after) for before, after in pairs)


def _conv(
    x: Array,
    w: Array,
    stride: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int],
    groups: int,
    widen: bool = False,  # the operands are int8, and the result is int32
) -> Any:
    w = w.astype(np.int32) if widen else w
    n = x.ndim - 2
    shape = (
        *x.shape[:2],
        *(size + a + b for size, (a, b) in zip(x.shape[2:], padding, strict=True)),
    )
    padded = views.PAD.numpy(x, (0, 0, *(a for a, _ in padding)), shape, 0)
    patches = views.WINDOWS.numpy(padded, w.shape[2:], stride, dilation)
    spatial, depth = patches.shape[2 : 2 + n], math.prod(w.shape[1:])
    patches = patches.transpose(0, 1, *range(2 + n, 2 + 2 * n), *range(2, 2 + n))
    columns = patches.reshape(x.shape[0], groups, depth, math.prod(spatial))
    rows = w.reshape(groups, w.shape[0] // groups, depth)
    return np.matmul(rows, columns).reshape(x.shape[0], w.shape[0], *spatial)


CONV = Op("conv", Kind.KERNEL, _conv)


def _check(name: str, x: Value, w: Value, channels: Size, groups: int) -> None:
    common_type(name, [x, w], dtypes.NUMBERS)
    message = f"{name}: weights {list(w.shape)} in {groups} groups do not fit input {list(x.shape)}"
    if x.rank < 3 or w.rank != x.rank or groups < 1:
        raise InputError(message)
    x.graph.guards.require_equal(x.shape[1], channels, message)
    x.graph.guards.require_equal(w.shape[0] % groups, 0, message)


def conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """Cross-correlation with weights of shape (out channels, channels / groups, *kernel)."""
    _check("conv", x, weights, weights.shape[1] * groups if weights.rank > 1 else 0, groups)
    n = x.rank - 2
    stride, dilation = per_axis("stride", stride, n), per_axis("dilation", dilation, n)
    widths = pad_widths(padding, n)
    x = views.reshape(x, (x.shape[0], weights.shape[1] * groups, *x.shape[2:]))
    patches = views.windows(views.pad(x, widths), weights.shape[2:], stride, dilation)
    shape = (x.shape[0], weights.shape[0], *patches.shape[2 : 2 + n])
    attrs = {"stride": stride, "padding": widths, "dilation": dilation, "groups": groups}
    y = x.graph.add(CONV, [x, weights], x.dtype, shape, **attrs)
    return y if bias is None else y + per_channel(bias, y)


def conv_transpose(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """The gradient of `conv`, with weights of shape (channels, out channels / groups, *kernel)."""
    # Each of the `stride` phases of the output is an ordinary convolution with every `stride`-th
    # weight, so this is one convolution with more channels, interleaved. It multiplies no inserted
    # zeros, and needs no kernel of its own.
    _check("conv_transpose", x, weights, weights.shape[0] if weights.rank else 0, groups)
    n = x.rank - 2
    stride, extra = [*per_axis("stride", stride, n)], per_axis("output_padding", output_padding, n)
    w, gaps = weights, [*per_axis("dilation", dilation, n)]
    # An axis with both a stride and a dilation does take zeros, for the smaller of the two.
    for i in range(n):
        if gaps[i] > stride[i]:
            x, stride[i] = views.dilate(x, 2 + i, stride[i]), 1
        else:
            w, gaps[i] = views.dilate(w, 2 + i, gaps[i]), 1
    kernel = w.shape[2:]
    taps = [sizes.ceil_divide(k, s) for k, s in zip(kernel, stride, strict=True)]
    inputs, outputs = w.shape[0] // groups, w.shape[1]

    # Where the kernel is shorter than the stride, the later phases have no weights and are zero.
    phases = [min(k, s) if isinstance(k, int) else s for k, s in zip(kernel, stride, strict=True)]

    # (group, in, out, tap, phase, tap, phase...) to (group, phase..., out, in, reversed tap...)
    w = views.pad(w, [(0, t * p - k) for t, p, k in zip(taps, phases, kernel, strict=True)])
    split = [size for pair in zip(taps, phases, strict=True) for size in pair]
    w = views.reshape(w, (groups, inputs, outputs, *split))
    w = views.transpose(w, (0, *range(4, 3 + 2 * n, 2), 2, 1, *range(3, 3 + 2 * n, 2)))
    w = views.reshape(w, (groups * math.prod(phases) * outputs, inputs, *taps))
    w = w[(..., *[slice(None, None, -1)] * n)]

    margins, crops = [], []
    for i, (before, after) in enumerate(pad_widths(padding, n)):
        wanted = (x.shape[2 + i] - 1) * stride[i] + (kernel[i] - 1) * gaps[i] + 1 + extra[i] - after
        span = (taps[i] - 1) * gaps[i]
        cuts = before, (x.shape[2 + i] + span) * stride[i] - wanted
        # Whole steps that would be cropped are left out of the convolution's own padding.
        first, last = (_whole_steps(cut, stride[i], span) for cut in cuts)
        margins.append((span - first, span - last))
        crops.append((first * stride[i] - cuts[0], last * stride[i] - cuts[1]))

    y = conv(x, w, padding=margins, dilation=gaps, groups=groups)
    batch, spatial = y.shape[0], y.shape[2:]
    y = views.reshape(y, (batch, groups, *phases, outputs, *spatial))
    interleaved = [axis for i in range(n) for axis in (3 + n + i, 2 + i)]
    y = views.transpose(y, (0, 1, 2 + n, *interleaved))
    y = views.pad(y, [x for p, s in zip(phases, stride, strict=True) for x in ((0, 0), (0, s - p))])
    full = [size * s for size, s in zip(spatial, stride, strict=True)]
    y = views.pad(views.reshape(y, (batch, groups * outputs, *full)), crops)
    return y if bias is None else y + per_channel(bias, y)


def _whole_steps(cut: Size, stride: int, most: Size) -> int:
    """At most half of `most`, so that both ends together leave a window."""
    if isinstance(cut, int) and isinstance(most, int):
        return min(max(cut // stride, 0), most // 2)
    return 0
