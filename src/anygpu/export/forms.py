"""What is known of a value before any run: its type, its shape and, if it is small, its elements.

Elements that follow from data become axes of their own. Those that follow from them, such as a
shape that holds a computed length, stay expressions, so that their relations are kept.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from anygpu.export.points import Axis, Points
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import Array, DType
from anygpu.ir.graph import Kind, Source, Value, walk
from anygpu.ir.rewrite import with_inputs
from anygpu.ir.sizes import Shape, Size
from anygpu.ops import reductions
from anygpu.ops.known import LARGEST, known_sizes


class Form(NamedTuple):
    dtype: DType
    shape: Shape
    elements: Callable[[], Sequence[Size]] | None  # None unless they are a few integers


class Leaf(NamedTuple):
    """One way through a block."""

    results: list[Form]
    points: Points


def _count(dtype: DType, shape: Shape) -> int | None:
    fixed = [size for size in shape if isinstance(size, int)]
    is_few = len(fixed) == len(shape) and math.prod(fixed) <= LARGEST
    return math.prod(fixed) if is_few and dtype not in dtypes.FLOATS else None


def _drawn(dtype: DType, count: int) -> list[Size]:
    return [Axis.of_data(dtype == dtypes.bool_) for _ in range(count)]


def of_data(dtype: DType, shape: Shape) -> Form:
    count = _count(dtype, shape)
    draw = None if count is None else functools.cache(functools.partial(_drawn, dtype, count))
    return Form(dtype, shape, draw)


def of_constant(array: Array) -> Form:
    is_few = _count(array.dtype, array.shape) is not None
    return Form(array.dtype, array.shape, (lambda: [*map(int, array.flat)]) if is_few else None)


def _is_of_data(size: Size) -> bool:
    return any(isinstance(x, Axis) and x.is_data for x in sizes.symbols_of(size))


def _follows_from_inputs(value: Value) -> bool:
    is_plain = value.op.kind in (Kind.VIEW, Kind.POINTWISE) or value.op is reductions.REDUCE
    return is_plain and all(
        x.source < Source.INPUTS or _count(x.dtype, x.shape) is not None for x in value.inputs
    )


class StageForms:
    """The forms of the values of one graph, given those of its inputs."""

    def __init__(self, inputs: Mapping[Value, Form]) -> None:
        self._inputs = inputs
        self._elements: dict[Value, Sequence[Size]] = {}

    def of(self, value: Value) -> Form:
        is_few = _count(value.dtype, value.shape) is not None
        return Form(value.dtype, value.shape, (lambda: self._of(value)) if is_few else None)

    def _of(self, value: Value) -> Sequence[Size]:
        def is_leaf(x: Value) -> bool:
            return x in self._elements or x.source < Source.INPUTS or not _follows_from_inputs(x)

        for x in walk([value], stop=is_leaf):
            if x not in self._elements and (x is value or x.source is Source.INPUTS):
                self._elements[x] = self._derived(x)
        return self._elements[value]

    def _stand_in(self, value: Value) -> Value:
        if value.source < Source.INPUTS:
            return value
        shape = [*map(value.graph.guards.fix, value.shape)]
        return value.graph.size_tensor(self._elements[value], shape, value.dtype)

    def _derived(self, value: Value) -> Sequence[Size]:
        if (given := self._inputs.get(value)) and given.elements:
            return given.elements()
        found = None
        if value.source < Source.INPUTS:
            found = known_sizes(value)
        elif _follows_from_inputs(value):
            found = known_sizes(with_inputs(value, map(self._stand_in, value.inputs)))
        if found is None:
            return _drawn(value.dtype, value.graph.guards.fix(value.size))
        if value.dtype != dtypes.bool_:
            return [*np.ravel(found)]
        # Drawn numbers would seldom pass a test such as `rate == 16000`.
        return [Axis.of_data(True) if _is_of_data(x) else x for x in np.ravel(found)]
