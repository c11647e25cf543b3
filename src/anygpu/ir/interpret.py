"""Evaluates a graph with the NumPy definition of each operation."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from anygpu import limits
from anygpu.errors import InputError, OutOfMemoryError
from anygpu.ir import sizes
from anygpu.ir.dtypes import Array, widened
from anygpu.ir.graph import Value, walk
from anygpu.ir.sizes import Bindings, Expr


def _concrete(thing: Any, bindings: Bindings, known: dict[Expr, int]) -> Any:
    if type(thing) is tuple:
        return tuple(_concrete(item, bindings, known) for item in thing)
    return sizes.evaluate(thing, bindings, known) if isinstance(thing, Expr) else thing


def _check_sizes(values: Iterable[Value], bindings: Bindings, known: dict[Expr, int]) -> None:
    """Before any is computed, since a system may grant memory that it does not have."""
    for shape, value in {value.shape: value for value in values}.items():
        if (count := math.prod(_concrete(shape, bindings, known))) > limits.MOST_HOST_ELEMENTS:
            raise OutOfMemoryError(
                f"{describe(value)}: a tensor of {count:,} elements is too large for the CPU: "
                f"the limit is {limits.MOST_HOST_ELEMENTS:,}"
            )


def interpret(
    outputs: Sequence[Value],
    given: Mapping[Value, Array],
    bindings: Bindings,
    *,
    rounded: bool = True,
) -> list[Array]:
    """The arrays of `outputs`, which may be views of constants or of what was given.

    As on a GPU, 16-bit floats are computed in float32. Only casts round, and the outputs if
    they are `rounded`.
    """
    order = walk(outputs, stop=given.__contains__)
    uses = Counter(x for value in order if value not in given for x in value.inputs)
    uses.update(outputs)
    known: dict[Expr, int] = {}
    _check_sizes((value for value in order if value not in given), bindings, known)
    arrays: dict[Value, Array] = {}

    with np.errstate(all="ignore"):
        for value in order:
            if value in given:
                arrays[value] = np.asarray(given[value], widened(value.dtype))
                continue
            attrs = {name: _concrete(attr, bindings, known) for name, attr in value.attrs.items()}
            try:
                result = value.op.numpy(*(arrays[x] for x in value.inputs), **attrs)
                arrays[value] = np.asarray(result).astype(widened(value.dtype), copy=False)
            except IndexError as error:
                raise InputError(f"{describe(value)}: {error}") from None
            except MemoryError as error:
                raise OutOfMemoryError(f"{describe(value)} is out of memory: {error}") from None
            for x in value.inputs:
                uses[x] -= 1
                if not uses[x]:
                    del arrays[x]
        return [arrays[x].astype(x.dtype, copy=False) if rounded else arrays[x] for x in outputs]


def describe(value: Value) -> str:
    """Names a value in an error message."""
    return f"node {value.origin[-1]!r}" if value.origin else value.op.name
