"""Tensors made from nothing but sizes and numbers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from anygpu.errors import InputError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Graph, Kind, Op, Value
from anygpu.ir.sizes import Size
from anygpu.ops import views

IOTA = Op("iota", Kind.LEAF, lambda length: np.arange(length))
# The bits of an int32 symbol that is data and no size, so that nothing is computed from it early.
WORD = Op("word", Kind.LEAF, lambda symbol: np.int32(symbol).view(np.uint32), foldable=False)


def iota(graph: Graph, length: Size, dtype: DTypeLike = "int32") -> Value:
    """0, 1, ... up to `length`."""
    return graph.add(IOTA, (), dtypes.as_dtype(dtype), (length,), length=length)


def positions(x: Value, axis: int, dtype: DTypeLike = "int32") -> Value:
    """The index along one axis of `x`, shaped to broadcast against it."""
    shape: list[Size] = [1] * x.rank
    shape[axis] = x.shape[axis]
    return views.reshape(iota(x.graph, x.shape[axis], dtype), shape)


def scalar(graph: Graph, number: float, dtype: DType) -> Value:
    """A Python number as an operand of type `dtype`. It keeps float32's precision at least."""
    if dtype not in dtypes.FLOATS and not (
        dtypes.lowest(dtype) <= number <= dtypes.highest(dtype) and number == int(number)
    ):
        raise InputError(f"{number} is not a value of {dtype}")
    with np.errstate(over="ignore"):
        return graph.unrounded(np.array(number, dtypes.widened(dtype)), dtype)


def full(graph: Graph, shape: Sequence[Size], value: float, dtype: DTypeLike = "float32") -> Value:
    return views.broadcast_to(scalar(graph, value, dtypes.as_dtype(dtype)), shape)
