"""Computes now what depends only on constants or sizes, and drops what changes nothing."""

import math
from collections.abc import Sequence

from anygpu.compiler.constants import folded
from anygpu.compiler.passes.algebra import ADD, DIVIDE, MULTIPLY, SUBTRACT, with_number
from anygpu.ir import dtypes
from anygpu.ir.graph import CONSTANT, Kind, Source, Value, walk
from anygpu.ir.rewrite import rewrite
from anygpu.kernels.problem import PACK
from anygpu.ops import creation, elementwise, known, views
from anygpu.ops.elementwise import constant_number

# A result is folded if it has at most this many elements, or is not far larger than its operands.
_ALWAYS_FOLDED = 4096
_MOST_GROWTH = 4
# The same for the values on the way to it, which the host would store and a kernel need not.
_LARGEST_STEP = 2**24
_MOST_STEP_GROWTH = 64
_DEEPEST = 64  # steps that were not folded; each further one would look through them all again


def _constant(value: Value) -> Value | None:
    if value.op in (CONSTANT, views.BROADCAST, views.WINDOWS):
        return None
    parts = walk([value])
    if any(x.op is PACK for x in parts):  # that is folded as it is uploaded, and must stay as it is
        return None
    size = value.graph.guards.fix(value.size)
    held = sum(x.attrs["array"].size for x in parts if x.op is CONSTANT)
    if size > max(_ALWAYS_FOLDED, _MOST_GROWTH * held):
        return None
    if any(x.graph.guards.fix(x.size) > _LARGEST_STEP + _MOST_STEP_GROWTH * held for x in parts):
        return None

    constant = folded(value)
    array = constant.attrs["array"]
    if 1 < size <= _ALWAYS_FOLDED and array.tobytes() == array.flat[:1].tobytes() * size:
        return views.broadcast_to(value.graph.unrounded(array.flat[:1], value.dtype), value.shape)
    return constant


def _sizes(value: Value) -> Value | None:
    if value.source is not Source.SIZES or value.op.kind is Kind.LEAF:
        return None
    if value.dtype in (dtypes.uint32, dtypes.uint64):  # sizes reach kernels as int32
        return None
    items = known.known_sizes(value)
    if items is None:
        return None
    return value.graph.size_tensor(list(items.flat), items.shape, value.dtype)


def _view_of_number(value: Value) -> Value | None:
    if value.op in (views.RESHAPE, views.TRANSPOSE, views.SLICE, views.WINDOWS) and value.size != 1:
        number = constant_number(value.inputs[0])
        if number is not None:
            return creation.full(value.graph, value.shape, number, value.dtype)
    return None


def _identity(value: Value) -> Value | None:
    if value.op in (ADD, MULTIPLY):
        found = with_number(value, value.op)
        return found[0] if found and found[1] == (value.op is MULTIPLY) else None
    if value.op in (SUBTRACT, DIVIDE) and constant_number(value.inputs[1]) == (value.op is DIVIDE):
        return value.inputs[0]
    if (
        value.op is elementwise.WHERE
        and (condition := constant_number(value.inputs[0])) is not None
    ):
        return value.inputs[1 if condition else 2]
    if value.op is elementwise.bitwise_and.op and value.dtype == dtypes.bool_:
        found = with_number(value, value.op)
        return found[0] if found and found[1] else None
    return None


def _scaled_twice(value: Value) -> Value | None:
    """(x * a) * b, where a power of two makes the regrouping exact."""
    outer = with_number(value, MULTIPLY) if value.op is MULTIPLY else None
    inner = with_number(outer[0], MULTIPLY) if outer and value.dtype in dtypes.FLOATS else None
    if not outer or not inner or inner[1] not in (0.5, 2) or not math.isfinite(outer[1]):
        return None
    factor = inner[1] * outer[1]
    return views.broadcast_to(inner[0] if factor == 1 else inner[0] * factor, value.shape)


def _broadcast_last(value: Value) -> Value | None:
    """Folding exposes broadcasts, and what follows one is cheaper before it."""
    if value.op.kind is Kind.POINTWISE and all(x.op is views.BROADCAST for x in value.inputs):
        return elementwise.apply(value.op, value.dtype, list(value.inputs), **value.attrs)
    return None


def fold(outputs: Sequence[Value]) -> list[Value]:
    depths: dict[Value, int] = {}

    def constant(value: Value) -> Value | None:
        if value.source is not Source.CONSTANTS:
            return None
        depth = 1 + max((depths.get(x, 0) for x in value.inputs), default=0)
        result = _constant(value) if depth <= _DEEPEST else None
        if result is None:
            depths[value] = depth
        return result

    return rewrite(
        outputs, _view_of_number, constant, _sizes, _identity, _scaled_twice, _broadcast_last
    )
