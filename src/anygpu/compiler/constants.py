"""Constants that were folded from others, and remember how.

A weight is rebuilt on the GPU from its `derivation`, so the host need not keep a large one.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import CONSTANT, Kind, Value, walk
from anygpu.ir.interpret import interpret
from anygpu.ir.rewrite import rebuild
from anygpu.kernels.problem import PLAIN_VIEWS
from anygpu.ops import views

_LARGEST_KEPT = 1 << 14  # elements
_DEEPEST = 64  # folds that a derivation goes back through


class Derivation(NamedTuple):
    value: Value  # over constants that have none
    depth: int


def _computed(value: Value) -> Array:
    """Views keep their operands' type, which saves widening them, and often a copy."""
    if value.op is CONSTANT:
        return np.asarray(value.attrs["array"])
    if (value.op in PLAIN_VIEWS or value.op is views.CONCAT) and len(walk([value])) <= _DEEPEST:
        return np.asarray(value.op.numpy(*map(_computed, value.inputs), **value.attrs))
    return interpret([value], {}, {}, rounded=False)[0]


class Deferred:
    """Stands in for an array, which is computed each time that it is asked for."""

    def __init__(self, value: Value) -> None:
        self._value = value
        self.shape = tuple(map(value.graph.guards.fix, value.shape))
        self.size = math.prod(self.shape)
        self.dtype = dtypes.widened(value.dtype)
        self.nbytes = self.size * value.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(_computed(self._value), dtype)

    def parts(self) -> list[Array]:
        """Arrays that have its elements between them, apart from zeros."""
        order = walk([self._value])
        moves = (x.op.kind is Kind.VIEW and not x.attrs.get("value") for x in order if x.inputs)
        leaves = [x for x in order if not x.inputs]
        if all(moves) and all(x.op is CONSTANT and x.dtype == self._value.dtype for x in leaves):
            return [x.attrs["array"] for x in leaves]
        return [np.asarray(self)]


def parts_of(constant: Value) -> list[Array]:
    """For statistics of its elements."""
    array = constant.attrs["array"]
    return array.parts() if isinstance(array, Deferred) else [array]


def derivation_of(value: Value) -> Value:
    derivation = value.attrs.get("derivation")
    return value if derivation is None else derivation.value


def folded(value: Value) -> Value:
    """A constant in place of a value that depends only on constants."""
    earlier = (x.attrs.get("derivation") for x in walk([value]))
    depth = 1 + max((x.depth for x in earlier if x is not None), default=0)
    if depth > _DEEPEST:
        return value.graph.unrounded(_computed(value), value.dtype)
    (whole,) = rebuild([value], lambda _, new: derivation_of(new))
    is_large = value.graph.guards.fix(value.size) > _LARGEST_KEPT
    array = Deferred(whole) if is_large else _computed(value)
    return value.graph.unrounded(array, value.dtype, derivation=Derivation(whole, depth))
