"""Sorting, order statistics, running extremes and binary search."""

import functools
import math

from anygpu import ops
from anygpu.errors import UnsupportedError
from anygpu.ir import dtypes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.ops.creation import positions
from anygpu.ops.indexing import take_along
from anygpu.ops.scans import cumulative_max
from anygpu.ops.sorting import sort_order
from anygpu.ops.views import move_axis
from anygpu.torch.lowerings.operands import (
    Operand,
    as_value,
    checked_index,
    demand,
    doublings,
    filled,
    flat,
    is_nan,
    promote,
    wide,
    with_axis,
)
from anygpu.torch.lowerings.pointwise import logaddexp
from anygpu.torch.lowerings.reductions import ordered
from anygpu.torch.lowerings.registry import aten, lowering

_MOST_COMPARED = 64
_FEWEST_GROUPED, _SHARE = 2048, 32


@lowering(aten.sort.stable)
def stable_sort(
    x: Value, *, stable: bool | None, dim: int = -1, descending: bool = False
) -> tuple[Value, Value]:
    rows = with_axis(x)
    order = ops.argsort(ordered(rows), dim, descending=descending)
    values = take_along(rows, ops.cast(order, dtypes.int32), dim % rows.rank)
    return ops.reshape(values, x.shape), ops.reshape(order, x.shape)


@lowering(aten.sort.default)
def sort(x: Value, dim: int = -1, descending: bool = False) -> tuple[Value, Value]:
    return stable_sort(x, stable=True, dim=dim, descending=descending)


@lowering(aten.topk)
def topk(
    x: Value, k: Size, dim: int = -1, largest: bool = True, sort: bool = True
) -> tuple[Value, Value]:
    """`ops.top_k` sorts whole rows unless its sizes are fixed, so these are rounded up."""
    if not x.rank:
        return stable_sort(x, stable=True)
    guards, rows = x.graph.guards, move_axis(x, dim, -1)
    length = rows.shape[-1]
    is_few = guards.at_most(_FEWEST_GROUPED, length) and guards.at_most(_SHARE * k, length)
    if not is_few or guards.at_most(k, 1):
        return ops.top_k(x, k, dim, largest=largest)
    most, room = (1 << doublings(x.graph, size) for size in (k, length))
    last = math.nan if x.dtype in dtypes.FLOATS else dtypes.highest(x.dtype)
    rows = ops.pad(rows, [(0, room - length)], dtypes.lowest(x.dtype) if largest else last)
    values, places = ops.top_k(rows, most, largest=largest)
    return move_axis(values[..., :k], -1, dim), move_axis(places[..., :k], -1, dim)


class _Sorted:
    """The rows of `x` along `dim`, with that axis last."""

    def __init__(self, x: Value, dim: int, keepdim: bool) -> None:
        self.rows = move_axis(with_axis(ordered(x)), dim, -1)
        self.length = self.rows.shape[-1]
        x.graph.guards.require_at_most(1, self.length, "the axis is empty")
        self.order = sort_order(self.rows)
        self._dim, self._keeps = dim, keepdim and x.rank > 0

    def at(self, place: Value | Size) -> tuple[Value, Value]:
        """The element at this place of each sorted row, and its index."""
        index = take_along(
            self.order, filled(self.order, place, (*self.order.shape[:-1], 1)), self.order.rank - 1
        )
        found = take_along(self.rows, index, self.rows.rank - 1), index
        value, index = (move_axis(x, -1, self._dim) if self._keeps else x[..., 0] for x in found)
        return value, index

    def numbers(self) -> Value:
        """How many in each row are not NaN, which sorts last."""
        return ops.reduce_sum(ops.cast(~is_nan(self.rows), dtypes.int32), -1, keepdims=True)


@lowering(aten.kthvalue.default)
def kthvalue(x: Value, k: Size, dim: int = -1, keepdim: bool = False) -> tuple[Value, Value]:
    rows = _Sorted(x, dim, keepdim)
    x.graph.guards.require_at_most(1, k, "k is out of range")
    x.graph.guards.require_at_most(k, rows.length, "k is out of range")
    return rows.at(k - 1)


@lowering(aten.median.dim)
def median(x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    """The lower of two middle elements, or the first NaN."""
    rows = _Sorted(x, dim, keepdim)
    numbers = rows.numbers()
    return rows.at(ops.where(numbers < rows.length, numbers, (rows.length - 1) // 2))


@lowering(aten.nanmedian.dim)
def nanmedian(x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    rows = _Sorted(x, dim, keepdim)
    return rows.at(ops.maximum(rows.numbers() - 1, 0) / 2)


@lowering(aten.median.default)
def median_of_all(x: Value, skip_nan: bool = False) -> Value:
    if x.graph.guards.equal(x.size, 0):
        return filled(x, math.nan, ())
    return (nanmedian if skip_nan else median)(flat(x), 0)[0]


lowering(aten.nanmedian.default)(functools.partial(median_of_all, skip_nan=True))


@lowering(aten.mode.default)
def mode(x: Value, dim: int = -1, keepdim: bool = False) -> tuple[Value, Value]:
    """The smallest of the commonest values, where it comes last."""
    rows = _Sorted(x, dim, keepdim)
    values = take_along(rows.rows, rows.order, rows.rows.rank - 1)
    place, starts = positions(values, -1), ops.not_equal(values, ops.pad(values, [(1, -1)]))
    run = place - cumulative_max(ops.where(starts, place, 0), -1)
    return rows.at(ops.argmax(run, -1, keepdims=True))


@lowering(aten.cummax.default)
def cummax(x: Value, dim: int) -> tuple[Value, Value]:
    """Of equal elements, or of NaNs, the latest gives the index."""
    rows = with_axis(ordered(x))
    peaks = cumulative_max(rows, dim)
    leads = ops.equal(rows, peaks) | is_nan(rows)
    index = cumulative_max(ops.where(leads, positions(rows, dim), 0), dim)
    return ops.reshape(peaks, x.shape), ops.reshape(index, x.shape)


@lowering(aten.cummin.default)
def cummin(x: Value, dim: int) -> tuple[Value, Value]:
    reverse = ops.negative if x.dtype in dtypes.FLOATS else ops.invert
    peaks, index = cummax(reverse(x), dim)
    return reverse(ops.cast(peaks, x.dtype)), index


@lowering(aten.logcumsumexp.default, aten._logcumsumexp)
def logcumsumexp(x: Value, dim: int) -> Value:
    """The scan of Hillis and Steele (1986). One shift for a whole row would underflow."""
    demand(x.dtype in dtypes.FLOATS, "it takes floats")
    rows = move_axis(with_axis(wide(x)), dim, -1)
    for step in range(doublings(x.graph, rows.shape[-1])):
        rows = logaddexp(rows, ops.pad(rows, [(2**step, -(2**step))], -math.inf))
    return ops.reshape(move_axis(rows, -1, dim), x.shape)


def search(rows: Value, x: Value, *, right: bool) -> Value:
    """Where each of `x` belongs in its sorted row, as int32. NaN belongs at the end."""
    length = rows.shape[-1]
    low, high = (filled(positions(x, -1), end, x.shape) for end in (0, length))
    for _ in range(doublings(x.graph, length + 1)):
        middle = low + ops.shift_right(high - low, 1)
        found = take_along(rows, ops.minimum(middle, length - 1), rows.rank - 1)
        before = (found > x if right else found >= x) | (low >= high)
        low, high = ops.where(before, low, middle + 1), ops.where(before, middle, high)
    return low


@lowering(aten.searchsorted, varying=["self"])
def searchsorted(
    rows: Value,
    x: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    demand(side in (None, "right") or (side == "left" and not right), "its side is not valid")
    demand(rows.rank > 0, "its boundaries have no axis")
    dtype = promote(rows, x)
    rows, x = ordered(ops.cast(rows, dtype)), ordered(as_value(rows.graph, x, dtype))
    if sorter is not None:
        demand(sorter.dtype == dtypes.int64 and sorter.shape == rows.shape, "its sorter differs")
        rows = take_along(rows, checked_index(sorter, rows.shape[-1]), rows.rank - 1)
    demand(rows.rank == 1 or rows.shape[:-1] == x.shape[:-1], "the leading sizes differ")
    found = search(rows, flat(x) if rows.rank == 1 else x, right=right or side == "right")
    return ops.cast(ops.reshape(found, x.shape), dtypes.int32 if out_int32 else dtypes.int64)


@lowering(aten.bucketize, varying=["self"])
def bucketize(x: Operand, edges: Value, *, out_int32: bool = False, right: bool = False) -> Value:
    demand(edges.rank == 1, "its boundaries are no vector")
    return searchsorted(edges, x, out_int32=out_int32, right=right)


@lowering(aten.isin.Tensor_Tensor)
def isin(x: Value, among: Value, *, assume_unique: bool = False, invert: bool = False) -> Value:
    guards = x.graph.guards
    is_few = guards.at_most(1, among.size) and guards.at_most(among.size, _MOST_COMPARED)
    if not is_few or dtypes.bool_ in (x.dtype, among.dtype):
        raise UnsupportedError("PyTorch's decomposition sorts them")
    x, among = (ops.cast(each, promote(x, among)) for each in (x, among))
    found = ops.reduce_max(ops.equal(x[..., None], flat(among)), -1)
    return ~found if invert else found
