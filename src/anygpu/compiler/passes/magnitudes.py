"""Estimates how large each value's elements typically are, from the constants that lead to it.

It is to tell 1e-8 from 1, and no more. What it cannot follow counts as 1.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from anygpu.compiler.constants import parts_of
from anygpu.compiler.passes.algebra import DIVIDE, MULTIPLY
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import CONSTANT, INPUT, Kind, Value
from anygpu.ops import attend, convolution, elementwise, matrix, norms, reductions, sampling

SMALLEST_NORMAL = 2.0**-14  # of float16, which has fewer and fewer bits below it

_SAMPLES = 61
_A_BYTE = 64.0
_MOST = 1e30
_LIKE_THE_LARGEST = {"add", "subtract", "where", "negative", "absolute", "cast", "narrow", "pack"}
_LINEAR_NEAR_ZERO = {"tanh", "sin", "erf", "expm1", "log1p"}


def typical(constant: Value) -> float:
    """The largest of some elements, or of all if those are too small for float16."""

    def largest(elements: Array) -> float:
        found = np.abs(elements.astype(np.float64))
        return float(found.max(initial=0, where=np.isfinite(found)))

    parts = parts_of(constant)
    sample = max(largest(x.flat[:: x.size // _SAMPLES + 1]) for x in parts)
    return max(map(largest, parts)) if 0 < sample < SMALLEST_NORMAL else sample


def _of_product(value: Value, a: float, b: float) -> float:
    first, second = value.inputs[:2]
    depth = first.shape[-1] if value.op in matrix.MATMULS else sizes.product(second.shape[1:])
    return a * b * math.sqrt(depth if isinstance(depth, int) else 1)


def _of_bound(value: Value, operands: list[float]) -> float:
    """A maximum or a minimum. With a number, it is the other operand until that reaches it."""
    for x, own in zip(value.inputs[::-1], operands, strict=True):
        if (number := elementwise.constant_number(x)) is not None:
            inwards = number if value.op is elementwise.maximum.op else -number
            return max(own, inwards) if inwards >= 0 else min(own, -inwards)
    return max(operands)


def _estimate(value: Value, operands: list[float]) -> float:
    op = value.op
    if op is CONSTANT:
        return typical(value)
    if value.dtype in dtypes.INTEGERS and value.dtype.itemsize == 1:
        return _A_BYTE
    if op in (*matrix.MATMULS, convolution.CONV):
        return _of_product(value, *operands[:2])
    if op is attend.ATTENTION:
        return operands[2]
    if op is sampling.GRID_SAMPLE:
        return operands[0]
    if op is norms.NORMALIZE:
        return operands[0] and operands[0] / math.sqrt(operands[0] ** 2 + value.attrs["epsilon"])
    if op is MULTIPLY:
        return operands[0] * operands[1]
    if op is DIVIDE:
        return operands[0] / operands[1] if operands[1] else 1
    if op is elementwise.sqrt.op:
        return math.sqrt(operands[0])
    if op in (elementwise.maximum.op, elementwise.minimum.op):
        return _of_bound(value, operands)
    if op.name in _LINEAR_NEAR_ZERO:
        return min(operands[0], 1)
    if op.kind is Kind.VIEW or op is reductions.REDUCE or op.name in _LIKE_THE_LARGEST:
        pairs = zip(value.inputs, operands, strict=True)
        return max([own for x, own in pairs if x.dtype == value.dtype] or operands)
    return 1


def magnitudes(order: Sequence[Value], inputs: Mapping[str, float]) -> dict[Value, float]:
    """`order` has each value after its inputs. `inputs` has those that are known to be small."""
    found: dict[Value, float] = {}
    for value in order:
        if value.op is INPUT and value.attrs["name"] in inputs:
            found[value] = inputs[value.attrs["name"]]
        else:
            found[value] = min(_estimate(value, [found[x] for x in value.inputs]), _MOST)
    return found
