"""The order in which each value's axes would best lie in memory.

Any order is correct, since kernels address through strides. A convolution's result is
channels-last, and every other value follows its operands, so no transposes appear.
"""

import collections
from collections.abc import Iterator, Mapping

from anygpu.ir import sizes
from anygpu.ir.graph import Kind, Source, Value, walk
from anygpu.ir.sizes import Bindings, Expr, Shape, Size
from anygpu.kernels.problem import PACK, Order
from anygpu.ops import attend, convolution, indexing, norms, reductions, sampling, scans, views

# Stands in for every symbol where only the relative size of strides matters.
_TYPICAL_SIZE = 192

_ORDER_KEEPING = (
    *(views.BROADCAST, views.SLICE, views.PAD, views.CONCAT),
    *(indexing.UPDATE_SLICE, indexing.TAKE_ALONG, scans.CUMULATIVE),
    *(reductions.REDUCE, reductions.ARG_REDUCE, norms.SOFTMAX, norms.NORMALIZE),
)


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def same_layout(shape: Shape, a: Order, b: Order) -> bool:
    return [axis for axis in a if shape[axis] != 1] == [axis for axis in b if shape[axis] != 1]


class Orders(Mapping[Value, Order]):
    """Computed on demand, so it also answers for values that are made later."""

    def __init__(self) -> None:
        self._known: dict[Value, Order] = {}
        self._evaluated: dict[Expr, int] = {}

    def __getitem__(self, value: Value) -> Order:
        if value not in self._known:
            for x in walk([value], stop=self._known.__contains__):
                if x not in self._known:
                    self._known[x] = self._choose(x)
        return self._known[value]

    def __iter__(self) -> Iterator[Value]:
        return iter(self._known)

    def __len__(self) -> int:
        return len(self._known)

    def _is_row_major(self, value: Value) -> bool:
        return same_layout(value.shape, self._known[value], row_major(value.rank))

    def _typical(self, size: Size) -> int:
        bindings: Bindings = collections.defaultdict(lambda: _TYPICAL_SIZE)
        return max(sizes.evaluate(size, bindings, self._evaluated), 1)

    def _reshaped(self, value: Value, order: Order) -> Order:
        """Sort the new axes by how far one step along each moves in memory."""
        source, target = (tuple(map(self._typical, x.shape)) for x in (value.inputs[0], value))
        strides = sizes.dense_strides(source, order)

        def distance(axis: int) -> float:
            step = sizes.unravel(sizes.product(target[axis + 1 :]), source)
            moved = sizes.total(i * stride for i, stride in zip(step, strides, strict=True))
            return float("inf") if value.shape[axis] == 1 else self._typical(moved)

        return tuple(sorted(range(value.rank), key=distance, reverse=True))

    def _choose(self, value: Value) -> Order:
        op, rank = value.op, value.rank
        first = self._known[value.inputs[0]] if value.inputs else ()
        if op is PACK:
            return tuple(value.attrs["order"])
        if op is convolution.CONV:
            return channels_last(rank)
        if op is attend.ATTENTION:  # as the queries, whose heads are usually side by side
            return (*(axis for axis in first if axis != rank - 1), rank - 1)
        if op is sampling.GRID_SAMPLE:
            return channels_last(rank) if first[-1] == 1 else row_major(rank)
        if op is views.TRANSPOSE:
            return tuple(value.attrs["order"].index(axis) for axis in first)
        if op is views.RESHAPE and not self._is_row_major(value.inputs[0]):
            return self._reshaped(value, first)
        if op is views.WINDOWS:
            return (*range(len(first), rank), *first)
        if op is indexing.TAKE and rank == len(first):
            return first
        if op.kind is Kind.POINTWISE or op in _ORDER_KEEPING:
            leader = max(
                value.inputs,
                key=lambda x: (
                    x.op is not views.BROADCAST and x.source is Source.INPUTS,
                    not self._is_row_major(x),
                ),
            )
            return self._known[leader]
        return row_major(rank)
