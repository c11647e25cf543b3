"""Interpolation filters, and the separable sum over their taps."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from anygpu.ir.graph import Value
from anygpu.ops import views
from anygpu.ops.elementwise import absolute, equal, maximum, sin, where
from anygpu.ops.indexing import take

Tap = tuple[Value, Value]  # indices and weights, each with one entry an output position


def filter_weight(mode: str, distance: Value, a: float = -0.75) -> Value:
    """The triangle filter, Lanczos's of three lobes, or Keys' cubic with the coefficient `a`."""
    d = absolute(distance)
    if mode == "linear":
        return maximum(1 - d, 0)
    if mode == "lanczos":
        angle = distance * math.pi
        lobes = 3 * sin(angle) * sin(angle / 3) / (angle * angle)
        return where(equal(distance, 0), 1, where(d < 3, lobes, 0))
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) * (d - 2)
    return where(d <= 1, near, where(d < 2, far, 0))


def along(table: Value, axis: int, rank: int) -> Value:
    """`table`, shaped to broadcast at `axis` of a tensor of this rank."""
    return views.reshape(table, (*table.shape, *(1,) * (rank - 1 - axis)))


def sum_taps(
    x: Value, axes: Sequence[tuple[int, Sequence[Tap]]], weigh: Callable[[Value, Value], Value]
) -> Value:
    """For each axis, add up `weigh(elements, weights)` over its taps, whose indices are in range.

    Every `take` reads `x` itself, so that nothing is stored between the axes.
    """
    if not axes:
        return x
    (axis, taps), *rest = axes
    terms = (
        weigh(sum_taps(take(x, index, axis), rest, weigh), along(weights, axis, x.rank))
        for index, weights in taps
    )
    return functools.reduce(operator.add, terms)
