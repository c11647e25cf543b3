"""Integer expressions over a run's sizes, as a list of steps that any language can evaluate."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from msgspec import Struct

from anygpu.ir import sizes

Bindings: TypeAlias = Mapping[str, int]  # the value of each symbol
Place: TypeAlias = int  # in the list of values that `Expressions` computes

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "quotient": sizes.quotient,
    "min": min,
    "max": max,
    "next_power_of_two": lambda n, _: sizes.next_power_of_two(n),
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
}
# The same, for arrays of sizes.
_OF_ARRAYS: dict[str, Callable[[Any, Any], Any]] = {
    **{name: _OPERATIONS[name] for name in ("add", "multiply", "==", "!=", ">=")},
    "quotient": lambda a, b: np.where(b == 0, 0, a // np.where(b == 0, 1, b)),
    "min": np.minimum,
    "max": np.maximum,
    "next_power_of_two": lambda n, _: np.int64(1) << np.frexp(np.maximum(n, 1) - 1)[1],
}


def operation_named(name: str) -> Callable[[Any, Any], Any]:
    if name in _OPERATIONS:
        return _OPERATIONS[name]
    from anygpu.ops.scalars import scalar_function  # few models need the operators to start

    return scalar_function(name)


def _of_distinct(name: str, *operands: Any) -> Any:
    """A scalar function is slow, so it meets each pair of operands once."""
    a, b = np.broadcast_arrays(*operands)
    first, second = (np.unique(x.ravel(), return_inverse=True)[1] for x in (a, b))
    _, some, places = np.unique(first * a.size + second, return_index=True, return_inverse=True)
    results = map(operation_named(name), a.flat[some].tolist(), b.flat[some].tolist())
    return np.array([*results], np.int64)[places].reshape(a.shape)


class Expressions(Struct, array_like=True, dict=True):
    """Each step applies an operation to the values at two places, and writes a third."""

    numbers: tuple[int, ...]  # all places, of which the constants' are filled in
    symbols: dict[str, Place]
    steps: tuple[tuple[str, Place, Place, Place], ...]

    @functools.cached_property
    def _steps(self) -> list[tuple[Callable[[int, int], int], Place, Place, Place]]:
        named = {name: operation_named(name) for name in {step[0] for step in self.steps}}
        return [(named[name], a, b, result) for name, a, b, result in self.steps]

    def evaluate(self, bindings: Bindings) -> list[int]:
        values = list(self.numbers)
        for name, place in self.symbols.items():
            values[place] = bindings[name]
        for operation, a, b, result in self._steps:
            values[result] = operation(values[a], values[b])
        return values

    def evaluate_each(self, bindings: Mapping[str, Any]) -> list[Any]:
        """The same, where symbols may stand for arrays of sizes."""
        values: list[Any] = list(self.numbers)
        for name, place in self.symbols.items():
            values[place] = bindings[name]
        for name, a, b, result in self.steps:
            operation = _OF_ARRAYS.get(name) or functools.partial(_of_distinct, name)
            values[result] = operation(values[a], values[b])
        return values


class Conditions(Struct, array_like=True):
    """What must hold of some sizes: none of the `tests` may be 0."""

    sizes: Expressions
    tests: tuple[Place, ...]

    def hold(self, bindings: Bindings) -> bool:
        return all(map(self.sizes.evaluate(bindings).__getitem__, self.tests))

    def each(self, bindings: Mapping[str, Any]) -> list[Any]:
        """Whether each test holds, where symbols may stand for arrays of sizes."""
        values = self.sizes.evaluate_each(bindings)
        return [np.asarray(values[place], bool) for place in self.tests]
