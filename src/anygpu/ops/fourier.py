"""The discrete Fourier transform, as matrix products. A last axis of size 2 is a complex number."""

import math

from anygpu.errors import InputError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Graph, Value
from anygpu.ir.sizes import Size
from anygpu.ops import creation, views
from anygpu.ops._checks import axis_of, common_type
from anygpu.ops.elementwise import cast, fmod, minimum, sin, where
from anygpu.ops.indexing import take

_LONGEST_DENSE = 1024  # beyond this, two short transforms beat one long one


def _sine(steps: Value, quarter: Size, dtype: DType) -> Value:
    """Folded in integers, so that the zeros are exact and the symmetries hold to the last bit."""
    within = fmod(steps, 2 * quarter)
    size = sin(cast(minimum(within, 2 * quarter - within), dtype) * (math.pi / 2) / quarter)
    return where(fmod(steps, 4 * quarter) < 2 * quarter, size, -size)


def _roots(graph: Graph, rows: Size, columns: Size, n: Size, dtype: DType) -> Value:
    """exp(-2πi * row * column / n), as real matrices that multiply from the right: [r, c, 2, 2]."""
    steps = 4 * creation.iota(graph, n)
    cosine, sine = _sine(steps + n, n, dtype), _sine(steps, n, dtype)
    table = views.reshape(views.stack([cosine, -sine, sine, cosine], -1), (n, 2, 2))
    index = dtypes.int32 if graph.guards.at_most(rows * columns, 2**30) else dtypes.int64
    turns = creation.iota(graph, rows, index)[:, None] * creation.iota(graph, columns, index)
    return take(table, cast(fmod(turns, n), dtypes.int32), 0)


def _factor(n: Size) -> int:
    if not isinstance(n, int) or n <= _LONGEST_DENSE:
        return 1
    return next(each for each in range(math.isqrt(n), 0, -1) if n % each == 0)


def _transform(x: Value, bins: Size) -> Value:
    """The first `bins` frequencies of (..., n, 1 or 2)."""
    *batch, n, parts = x.shape
    if (short := _factor(n)) == 1:
        roots = _roots(x.graph, n, bins, n, x.dtype)[:, :, :parts]
        matrix = views.reshape(views.move_axis(roots, 2, 1), (n * parts, bins * 2))
        return views.reshape(views.reshape(x, (*batch, n * parts)) @ matrix, (*batch, bins, 2))

    # Cooley and Tukey: transform the columns, turn each element, transform the rows.
    long = n // short
    y = views.move_axis(views.reshape(x, (*batch, long, short, parts)), -3, -2)
    y, turns = _transform(y, long), _roots(x.graph, short, long, n, x.dtype)
    y = y[..., :1] * turns[:, :, 0] + y[..., 1:] * turns[:, :, 1]
    y = views.move_axis(_transform(views.move_axis(y, -3, -2), short), -3, -2)
    return views.narrow(views.reshape(y, (*batch, n, 2)), -2, 0, bins)


def _conjugate(x: Value) -> Value:
    return x if x.shape[-1] == 1 else x * x.graph.table([1, -1], x.dtype)


def dft(
    x: Value,
    length: Size | None = None,
    axis: int = -2,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Value:
    """Transform along `axis`, cut or padded to `length`. The last axis is (real) or (real, imag).

    With `onesided`, the spectrum has only its first `length // 2 + 1` frequencies, and the signal
    is real.
    """
    dtype, axis = common_type("dft", [x], dtypes.FLOATS), axis_of(axis, x.rank)
    parts = x.graph.guards.fix(x.shape[-1])
    if axis == x.rank - 1 or parts not in (1, 2):
        raise InputError(f"cannot transform axis {axis} of {list(x.shape)}")
    x = views.move_axis(views.reshape(x, (*x.shape[:-1], parts)), axis, -2)
    x, from_half = cast(x, dtypes.widened(dtype)), inverse and onesided
    n = length if length is not None else 2 * (x.shape[-2] - 1) if from_half else x.shape[-2]
    x.graph.guards.require_at_most(1, n, f"cannot transform {n} points")
    if from_half:  # each frequency but the first and the middle one stands for its mirror too
        k = creation.positions(x, -2)
        x = where((k > 0) & (2 * k < n), 2 * x, where(2 * k <= n, x, 0))
    x = views.pad(x, [(0, n - x.shape[-2]), (0, 0)])
    if inverse:
        y = _conjugate(_transform(_conjugate(x), n)) / n
    else:
        y = _transform(x, n // 2 + 1 if onesided else n)
    return cast(views.move_axis(y[..., :1] if from_half else y, -2, axis), dtype)
