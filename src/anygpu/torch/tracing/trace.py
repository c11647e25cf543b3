"""A graph that stands for one call on PyTorch's tensors, and knows how they lie in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from anygpu import ops
from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Graph, Value
from anygpu.ir.sizes import Size, Symbol
from anygpu.kernels.problem import Order
from anygpu.runtime.memory import tensor
from anygpu.torch.dtypes import ours
from anygpu.torch.runtime import memory


def order_of(strides: Sequence[int]) -> Order:
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def inverse(order: Order) -> Order:
    return tuple(order.index(axis) for axis in range(len(order)))


class Layout(NamedTuple):
    """A tensor with its axes in the order of memory, and size 1 where it is broadcast."""

    order: Order
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None if it is dense
    offset: int  # the elements between the boundary that a kernel is given and its first

    @classmethod
    def of(cls, x: Tensor) -> "Layout":
        dtype, given = ours(x.dtype), tuple(x.size())
        offset = memory.misalignment(x) // dtype.itemsize
        if x.is_contiguous():
            return cls(tuple(range(len(given))), dtype, given, None, offset)
        order = order_of(strides := x.stride())
        shape = tuple([given[axis] if strides[axis] else 1 for axis in order])
        dense = tensor.dense_strides(shape)
        steps = tuple(
            strides[axis] if size > 1 else usual
            for axis, size, usual in zip(order, shape, dense, strict=True)
        )
        return cls(order, dtype, shape, None if steps == dense else steps, offset)

    @property
    def extent(self) -> int:
        """In bytes, from that boundary."""
        shape, strides = self.shape, self.strides
        count = math.prod(shape) if strides is None else memory.reach(shape, strides)
        return count and (self.offset + count) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Number:
    """A number of the host that may change from call to call with no new plan."""

    graph: "CallTrace"
    index: int  # among the call's numbers
    dtype: DType
    is_tensor: bool  # a CPU tensor with no axes, which counts for more in type promotion

    def to(self, dtype: DType) -> Value:
        """Converted by the host. A 16-bit float keeps float32's precision until it is cast."""
        wide = dtypes.widened(dtype)
        wide = wide if wide.itemsize >= 4 else dtypes.int32
        words = self.graph.words((self.index, dtypes.widened(dtype)), wide.itemsize // 4)
        bits = words[0]
        if wide.itemsize == 8:
            low, high = (ops.cast(word, dtypes.uint64) for word in words)
            bits = low | ops.shift_left(high, 32)
        return ops.cast(ops.bitcast(bits, wide), dtype)


# What a call's variable words hold: one of its numbers as some type, or None for a random key.
Variable = tuple[int, DType] | None


class CallTrace(Graph):
    def __init__(self) -> None:
        super().__init__()
        self.orders: list[Order] = []
        self.variables: dict[Variable, list[Symbol]] = {}
        self.overwritten: dict[int, Value] = {}  # the new elements of tensors, by their number
        self.tensors: list[Value] = []
        self._numbers: dict[int, int] = {}
        self._draws = 0

    def tensor(self, layout: Layout, shape: Sequence[Size]) -> Value:
        """The call's next tensor. Each size of its `shape` is a number or a symbol."""
        pairs = zip(layout.order, layout.shape, strict=True)
        stored = [1 if size == 1 else shape[axis] for axis, size in pairs]
        value = self.input(f"in{len(self.orders)}", stored, layout.dtype)
        value = ops.broadcast_to(ops.transpose(value, inverse(layout.order)), shape)
        self._numbers[id(value)] = len(self.orders)
        self.tensors.append(value)
        self.orders.append(layout.order)
        return value

    def overwrite(self, x: Value, new: Value) -> Value:
        """Have the call store `new` in the tensor that `x` is."""
        if x.op is ops.views.BROADCAST:
            raise RuntimeError(
                "unsupported operation: more than one element of the written-to tensor refers to "
                "a single memory location. Please clone() the tensor before performing the "
                "operation."
            )
        self.overwritten[self._numbers[id(x)]] = ops.broadcast_to(ops.cast(new, x.dtype), x.shape)
        return x

    def latest(self, x: Value) -> Value:
        """What the tensor that `x` is holds after the writes so far."""
        return self.overwritten.get(self._numbers[id(x)], x)

    def words(self, variable: Variable, count: int) -> list[Value]:
        fresh = [Symbol(f"word{len(self.variables)}_{i}", nonnegative=False) for i in range(count)]
        symbols = self.variables.setdefault(variable, fresh)
        return [self.add(ops.creation.WORD, (), dtypes.uint32, (), symbol=x) for x in symbols]

    def random_key(self) -> Value:
        """Another for each use in the graph, and for each call."""
        self._draws += 1
        low, high = self.words(None, 2)
        return ops.stack([low, high + self._draws])


def trace_of(x: Value | Graph) -> CallTrace:
    graph = x.graph if isinstance(x, Value) else x
    assert isinstance(graph, CallTrace)
    return graph
