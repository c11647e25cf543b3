"""Evaluates a graph with the NumPy definition of each operation."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.errors import InputError
from anygpu.ir import sizes
from anygpu.ir.dtypes import Array, widened
from anygpu.ir.graph import Value, walk
from anygpu.ir.sizes import Bindings, Expr


def _concrete(thing: Any, bindings: Bindings) -> Any:
    if isinstance(thing, tuple):
        return tuple(_concrete(item, bindings) for item in thing)
    return sizes.evaluate(thing, bindings) if isinstance(thing, Expr) else thing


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
    arrays: dict[Value, Array] = {}

    with np.errstate(all="ignore"):
        for value in order:
            if value in given:
                arrays[value] = np.asarray(given[value], widened(value.dtype))
                continue
            attrs = {name: _concrete(attr, bindings) for name, attr in value.attrs.items()}
            try:
                result = value.op.numpy(*(arrays[x] for x in value.inputs), **attrs)
            except IndexError as error:
                raise InputError(f"{describe(value)}: {error}") from None
            arrays[value] = np.asarray(result).astype(widened(value.dtype), copy=False)
            for x in value.inputs:
                uses[x] -= 1
                if not uses[x]:
                    del arrays[x]
        return [arrays[x].astype(x.dtype, copy=False) if rounded else arrays[x] for x in outputs]


def describe(value: Value) -> str:
    """Names a value in an error message."""
    return f"node {value.origin[-1]!r}" if value.origin else value.op.name
