"""Operator inputs that are consumed on the host, as shapes or as attributes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import numpy as np
import onnx_ir

from anygpu.errors import InputError, ModelError, UnsupportedError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array, DType
from anygpu.ir.graph import CONSTANT, Source, Value, walk
from anygpu.ir.interpret import interpret
from anygpu.ir.sizes import Shape, Size
from anygpu.ops.known import is_foldable, known_sizes, symbols_in

T = TypeVar("T")


class NeedsValue(Exception):
    """An operator needs the elements of a value that depends on the graph's inputs.

    The tracer answers by importing the node again with that input known, in a later stage if it
    has to be read back first.
    """

    def __init__(self, value: Value) -> None:
        self.value = value


_answers: ContextVar[Mapping[Value, Value]] = ContextVar("answers")


@contextmanager
def answering(answers: Mapping[Value, Value]) -> Iterator[None]:
    """In this block, the elements of each key are those of its value, which needs no input."""
    token = _answers.set(answers)
    try:
        yield
    finally:
        _answers.reset(token)


def _known(value: Value) -> Value:
    value = _answers.get({}).get(value, value)
    if value.source is Source.INPUTS:
        raise NeedsValue(value)
    return value


def sizes_of(value: Value) -> Shape:
    """The elements of an integer tensor, flattened. They may be symbolic."""
    value = _known(value)
    items = known_sizes(value)
    if items is None and is_foldable(value):  # to fix its symbols would import it for each size
        raise NeedsValue(value)
    return tuple(int(item) for item in array_of(value).flat) if items is None else tuple(items.flat)


def ints_of(value: Value) -> tuple[int, ...]:
    """The elements of an integer tensor, flattened. The graph is specialised on them."""
    return tuple(map(value.graph.guards.fix, sizes_of(value)))


def array_of(value: Value) -> Array:
    """The elements of any tensor. The graph is specialised on them."""
    value = _known(value)
    if value.op is CONSTANT and value.attrs["array"].dtype == value.dtype:
        return np.asarray(value.attrs["array"])  # with no copy, so that it is found in its file
    symbols = symbols_in(walk([value]))
    return interpret([value], {}, {symbol: value.graph.guards.fix(symbol) for symbol in symbols})[0]


def size_of(value: Value) -> Size:
    """The one element of an integer tensor. It may be symbolic."""
    return _only(sizes_of(value))


def int_of(value: Value) -> int:
    """The one element of an integer tensor. The graph is specialised on it."""
    return _only(ints_of(value))


def _only(items: Sequence[T]) -> T:
    if len(items) != 1:
        raise InputError(f"expected one number, but got {len(items)}")
    return items[0]


def constant_of(value: Value) -> float | None:
    """The one element of a constant, or None for any other value."""
    if value.source is Source.CONSTANTS and value.size == 1:
        number: float = array_of(value).item()
        return number
    return None


def dtype_of(code: int) -> DType:
    """The type that a `TensorProto.DataType` number stands for."""
    try:
        declared = onnx_ir.DataType(code)
    except ValueError:
        raise ModelError(f"{code} is not an ONNX type") from None
    if declared is onnx_ir.DataType.UNDEFINED or declared.numpy() not in dtypes.ALL:
        raise UnsupportedError(f"tensors of type {declared.name} are not supported")
    return declared.numpy()
