"""Reductions over runs of differing lengths, and their gradients."""

import math

from anygpu import ops
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.ops.indexing import take_along
from anygpu.torch.lowerings.indexing import scatter_along
from anygpu.torch.lowerings.operands import demand, filled, verified, wide
from anygpu.torch.lowerings.ordering import search
from anygpu.torch.lowerings.registry import aten, lowering

_SEGMENT_RULES = {
    "sum": ("add", 0),
    "mean": ("add", 0),
    "prod": ("mul", 1),
    "max": ("max", -math.inf),
    "min": ("min", math.inf),
}


class _Segments:
    """Runs along one axis of `x`. Its elements that are in none form one more."""

    def __init__(self, x: Value, lengths: Value | None, offsets: Value | None, axis: int) -> None:
        if offsets is None:
            assert lengths is not None
            offsets = ops.pad(ops.cumulative_sum(lengths, -1), [(1, 0)])
        self.axis = axis % x.rank
        demand(offsets.shape[:-1] == x.shape[: self.axis], "its segments do not fit its data")
        fault, self.count = "a segment is out of range", offsets.shape[-1] - 1
        size = x.shape[axis]
        offsets = ops.indexing.checked_index(offsets, size + 1, fault)
        starts, ends = offsets[..., :-1], offsets[..., 1:]
        ends = verified(ends, starts <= ends, fault)
        place = ops.broadcast_to(ops.iota(x.graph, size), x.shape[: self.axis + 1])
        own = ops.where(place < offsets[..., :1], self.count, search(ends, place, right=True))
        trailing = (..., *[None] * (x.rank - self.axis - 1))
        self._own, self.lengths = (
            ops.broadcast_to(own[trailing], x.shape),
            (ends - starts)[trailing],
        )

    def reduce(self, x: Value, how: str, first: float) -> Value:
        shape = (*x.shape[: self.axis], self.count + 1, *x.shape[self.axis + 1 :])
        total = scatter_along(filled(x, first, shape), self.axis, self._own, x, how)
        return ops.views.narrow(total, self.axis, 0, self.count)

    def spread(self, y: Value) -> Value:
        """The value of each element's segment, or 0."""
        widths = [(0, 1)] + [(0, 0)] * (y.rank - self.axis - 1)
        return take_along(ops.pad(y, widths), self._own, self.axis)


@lowering(aten.segment_reduce)
def segment_reduce(
    x: Value,
    reduce: str,
    *,
    lengths: Value | None = None,
    indices: Value | None = None,
    offsets: Value | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Value:
    demand(reduce in _SEGMENT_RULES and x.dtype in dtypes.FLOATS, "its reduction is not valid")
    segments, (how, neutral) = _Segments(x, lengths, offsets, axis), _SEGMENT_RULES[reduce]
    total = segments.reduce(wide(x), how, neutral if initial is None else initial)
    if offsets is None and not unsafe:
        covered = ops.equal(ops.reduce_sum(segments.lengths, axis, keepdims=True), x.shape[axis])
        total = verified(total, covered, "the lengths do not add up to the size of the axis")
    if reduce != "mean":
        return total
    return total / ops.cast(ops.maximum(segments.lengths, int(initial is not None)), total.dtype)


@lowering(aten._segment_reduce_backward)
def segment_reduce_backward(
    grad: Value,
    y: Value,
    x: Value,
    reduce: str,
    *,
    lengths: Value | None = None,
    offsets: Value | None = None,
    axis: int = 0,
    initial: float | None = None,
) -> Value:
    segments, grad, x = _Segments(x, lengths, offsets, axis), wide(grad), wide(x)

    def tally(marked: Value) -> Value:
        return segments.spread(segments.reduce(ops.cast(marked, x.dtype), "add", 0))

    if reduce in ("max", "min"):
        leads = ops.equal(x, segments.spread(wide(y))) | ops.is_nan(x)
        return ops.where(leads, segments.spread(grad) / ops.maximum(tally(leads), 1), 0)
    if reduce == "prod":
        is_zero = ops.equal(x, 0)
        factors = ops.where(is_zero, 1, x)
        product = segments.reduce(factors, "mul", 1 if initial is None else initial)
        no_other_zero = ops.equal(tally(is_zero), ops.cast(is_zero, x.dtype))
        return ops.where(no_other_zero, segments.spread(grad * product) / factors, 0)
    return segments.spread(grad / ops.cast(segments.lengths, x.dtype) if reduce == "mean" else grad)
