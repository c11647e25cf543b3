"""Finds the values that float16 would spoil without overflowing, so that they stay in float32."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from anygpu.compiler.passes.magnitudes import SMALLEST_NORMAL, magnitudes
from anygpu.ir import dtypes
from anygpu.ir.graph import Kind, Value
from anygpu.ops import convolution, elementwise, indexing, matrix, reductions, sampling, scans

_PRODUCTS = (*matrix.MATMULS, convolution.CONV)
_GATHERS = (indexing.TAKE, indexing.TAKE_ALONG, sampling.GRID_SAMPLE)
_SUMS = (reductions.REDUCE, scans.CUMULATIVE)
_PRODUCTS_BEHIND_A_COORDINATE = 2  # the layers before those are like any others
_SMALL_ANGLE = 16  # below it, float16 is off by less than a two-hundredth of a radian


def _behind(roots: Iterable[Value], products: int) -> set[Value]:
    """What the roots are computed from, through so many products at most.

    Of a further one, only the result is among them.
    """
    left: dict[Value, int] = {}
    stack = [(root, products) for root in roots]
    while stack:
        value, allowed = stack.pop()
        if value.dtype == dtypes.bool_ or left.get(value, -1) >= allowed:
            continue
        left[value] = allowed
        if value.op in _PRODUCTS:
            stack += [(x, allowed - 1) for x in value.inputs if allowed]
        elif value.op.kind is not Kind.KERNEL or value.op in _SUMS:
            stack += [(x, allowed) for x in value.inputs]
    return set(left)


def _angles(order: Sequence[Value], sizes: Mapping[Value, float]) -> Iterator[Value]:
    """Those that may be large: by the estimate, or since no layer has tamed their inputs."""
    layers: dict[Value, int] = {}
    for value in order:
        before = max((layers[x] for x in value.inputs), default=0)
        layers[value] = before + (value.op in _PRODUCTS)
        is_periodic = value.op in (elementwise.sin.op, elementwise.cos.op)
        if is_periodic and (before <= 1 or sizes[value.inputs[0]] > _SMALL_ANGLE):
            yield value.inputs[0]


def delicate(order: Sequence[Value], inputs: Mapping[str, float]) -> set[Value]:
    """Angles, coordinates, and what would vanish. The arguments are those of `magnitudes`."""
    sizes = magnitudes(order, inputs)
    places = [x.inputs[1] for x in order if x.op in _GATHERS]
    found = {value for value, size in sizes.items() if 0 < size < SMALLEST_NORMAL}
    found |= _behind(_angles(order, sizes), 1) | _behind(places, 0)
    # A float16 model's own products keep their matrix units.
    further = _behind(places, _PRODUCTS_BEHIND_A_COORDINATE)
    found |= {value for value in further if value.dtype == dtypes.float32}
    return {value for value in found if value.dtype in (dtypes.float16, dtypes.float32)}
