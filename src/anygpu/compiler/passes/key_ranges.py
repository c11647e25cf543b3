"""Turns attention's causal and sliding-window masks into a range of keys for each query.

Kernels skip the blocks outside it. A mask that says no more than its range is dropped.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anygpu.compiler.passes.algebra import ADD, with_base
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import CONSTANT, Source, Value, walk
from anygpu.ir.interpret import interpret
from anygpu.ir.rewrite import rewrite
from anygpu.ir.sizes import Index, Shape
from anygpu.kernels.problem import base_of
from anygpu.ops import attend, creation, elementwise, reductions, views
from anygpu.ops.attend import Step
from anygpu.ops.elementwise import WHERE, cast, constant_number, where

_FEWEST_KEYS = 512  # with fewer, finding a range costs about what it saves
_MOST_EVALUATED = 1 << 26  # elements of a constant mask
# A key is hidden where its mask lies so far below its row's highest that no score makes up for it.
_FLOAT16_GAP, _GAP = 6e4, 1e8
_OTHER_BUFFERS = 5  # the queries, keys, values, result and status
_COMPARISONS = {elementwise.less.op: 0, elementwise.less_equal.op: 1}


class _Range(NamedTuple):
    first: Value
    end: Value
    rest: Value | None  # what remains of the mask


def _is_cast_of_positions(cast: Value) -> bool:
    (x,) = cast.inputs
    is_wide = min(cast.dtype.itemsize, x.dtype.itemsize) >= 4
    return is_wide and (x.op is creation.IOTA or x.op.index is not None)


def _source(value: Value) -> tuple[Value, Shape, Shape]:
    """What lies behind the views, an index of `value`, and that element's index there."""
    own: Shape = tuple(Index(f"i{axis}", size) for axis, size in enumerate(value.shape))
    index = own
    while value.op.index is not None or value.op is elementwise.CAST:
        if value.op.index is not None:
            index = value.op.index(value, index)
        elif not _is_cast_of_positions(value):
            break
        value = value.inputs[0]
    return value, own, index


def _varies(value: Value, axis: int) -> bool:
    _, own, index = _source(value)
    return any(own[axis] in sizes.variables_of(at) for at in index)


def _is_key(value: Value) -> bool:
    base, own, index = _source(value)
    return base.op is creation.IOTA and value.dtype in dtypes.SIGNED and index == own[-1:]


def _operands(view: Value) -> list[Value]:
    """Those of the pointwise operation behind a view, seen through it."""
    return [with_base(view, x) for x in base_of(view).inputs]


def _compared(condition: Value) -> _Range | None:
    """Of a condition that compares the key's number with something that no key changes."""
    graph, op, keys = condition.graph, base_of(condition).op, condition.shape[-1]
    if any(x.op is views.PAD for x in walk([condition], lambda x: x is base_of(condition))):
        return None
    zero = creation.full(graph, condition.shape, 0, dtypes.int32)

    def number(x: Value, more: int) -> Value:
        return cast(elementwise.clip(x, -1, keys) + more, dtypes.int32)

    if op in _COMPARISONS:
        a, b = _operands(condition)
        if _is_key(a) and not _varies(b, -1):
            return _Range(zero, number(b, _COMPARISONS[op]), None)
        if _is_key(b) and not _varies(a, -1):
            return _Range(number(a, 1 - _COMPARISONS[op]), zero + keys, None)
    if op is not elementwise.bitwise_and.op:
        return None
    sides = [(x, _compared(x)) for x in _operands(condition)]
    if all(found is None for _, found in sides):
        return None
    one, other = (found or _Range(zero, zero + keys, x) for x, found in sides)
    rests = [x for x in (one.rest, other.rest) if x is not None]
    rest = rests[0] & rests[1] if len(rests) == 2 else next(iter(rests), None)
    return _Range(
        elementwise.maximum(one.first, other.first), elementwise.minimum(one.end, other.end), rest
    )


def _searched(mask: Value, fill: float | None, gap: float) -> _Range | None:
    """From the elements of a mask that is added, or of a condition under which `fill` is not."""
    graph, keys = mask.graph, mask.shape[-1]
    shape = [size if _varies(mask, axis) else 1 for axis, size in enumerate(mask.shape)]
    if 1 in shape[-2:] or not all(sizes.is_nonnegative(size) for size in shape):
        return None
    own = views.strided(mask, [0] * mask.rank, [1] * mask.rank, shape)
    if fill is None:
        bias = cast(own, dtypes.float32)
    else:
        bias = where(own, creation.scalar(graph, 0, dtypes.float32), fill)
    highest = reductions.reduce_max(bias, -1, keepdims=True)
    seen = own if fill == -math.inf else ~(bias < highest - gap)
    key = creation.iota(graph, keys)
    first = reductions.reduce_min(where(seen, key, keys), -1, keepdims=True)
    end = reductions.reduce_max(where(seen, key + 1, 0), -1, keepdims=True)
    if own.source is not Source.CONSTANTS:
        is_shared = list(mask.shape) != shape
        counts = any(x.op in _COMPARISONS for x in walk([own], lambda x: x.op is CONSTANT))
        may_hide = counts or fill is not None  # any other is probably a bias
        return _Range(first, end, mask) if is_shared and may_hide else None

    if graph.guards.fix(own.size) > _MOST_EVALUATED:
        return None
    says_more = reductions.reduce_max((first <= key) & (key < end) & ~elementwise.equal(bias, 0))
    firsts, ends, is_needed = interpret([first, end, says_more], {}, {})
    if np.all(ends - firsts == keys):
        return None
    return _Range(graph.table(firsts), graph.table(ends), mask if is_needed else None)


def _is_a_mask(step: Step) -> bool:
    return step.op is ADD or (step.op is WHERE and step.position > 0)


class _Ranger:
    def __init__(self, buffers: int) -> None:
        self._buffers = buffers
        self._found: dict[object, _Range | None] = {}  # layers share their masks

    def _range(self, step: Step, operands: Sequence[Value], gap: float | None) -> _Range | None:
        """With no `gap`, other masks may hide what this one leaves, so only infinity counts."""
        mask, fill = operands[0], None
        if step.op is WHERE:
            mask, fill = mask if step.position == 1 else ~mask, constant_number(operands[1])
            if fill is None or not fill <= -(gap or math.inf):
                return None
            if fill == -math.inf and (found := _compared(mask)):
                return found
        keys = mask.shape[-1]
        if (isinstance(keys, int) and keys < _FEWEST_KEYS) or (gap is None and fill is None):
            return None
        if (key := (mask, fill, gap)) not in self._found:
            self._found[key] = _searched(mask, fill, gap or _GAP)
        return self._found[key]

    def __call__(self, value: Value) -> Value | None:
        if value.op is not attend.ATTENTION or value.attrs.get("ranged"):
            return None
        steps, rest = list(value.attrs["steps"]), list(value.inputs[3:])
        groups = [[rest.pop(0) for _ in range(step.others)] for step in steps]
        tensors = [[x for x in group if constant_number(x) is None] for group in groups]
        for number in reversed(range(len(steps))):
            if not _is_a_mask(step := steps[number]):
                return None
            is_alone = number == len(steps) - 1 and not any(tensors[:number])
            gap = _FLOAT16_GAP if value.dtype == dtypes.float16 else _GAP
            if tensors[number] and (
                found := self._range(step, groups[number], gap if is_alone else None)
            ):
                break
            if step.op is WHERE and constant_number(groups[number][1]) != -math.inf:
                return None  # it could show again what an earlier mask has hidden
        else:
            return None

        if found.rest is None:
            del steps[number], groups[number]
        elif step.op is WHERE:
            steps[number], groups[number][0] = Step(WHERE, 1, 2), found.rest
        q, k, v = value.inputs[:3]
        scores = (*q.shape[:-1], k.shape[-2])
        operands = [*(x for group in groups for x in group), found.first, found.end]
        operands = [views.broadcast_to(x, scores) for x in operands]
        loaded = sum(x.source is not Source.SIZES and constant_number(x) is None for x in operands)
        if _OTHER_BUFFERS + loaded > self._buffers:
            return None
        attrs = {**value.attrs, "steps": tuple(steps), "ranged": True}
        return value.graph.add(value.op, [q, k, v, *operands], value.dtype, value.shape, **attrs)


def find_key_ranges(outputs: Sequence[Value], buffers: int) -> list[Value]:
    return rewrite(outputs, _Ranger(buffers))
