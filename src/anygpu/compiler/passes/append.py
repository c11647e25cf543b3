"""Lets an output that only appends to an input, such as a key-value cache, grow in place.

The graph then takes the whole capacity in place of that input, and the output is an update of it
that can alias it. Readers see a slice. Nothing is written before the old length, so a run that
fails or is discarded loses nothing. The same holds of a sliding window that fills its spare rows.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from anygpu.compiler.passes.algebra import MULTIPLY, is_widening
from anygpu.compiler.passes.precision import matrix_operands
from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Graph, Source, Value, walk
from anygpu.ir.rewrite import rebuild, users
from anygpu.ir.sizes import Size, Symbol, resized
from anygpu.kernels.problem import base_of
from anygpu.module.module import MISPLACED
from anygpu.ops import creation, elementwise, indexing, reductions, views


class Appended(NamedTuple):
    """How an output grows from the input `source`."""

    source: str
    axis: int
    before: Size
    after: Size
    capacity: Symbol  # shared by all that grow alike
    declared: DType  # the type that the model has for it
    computed: DType  # the type of the new input and output
    stored: DType
    is_fixed: bool


class _Append(NamedTuple):
    past: Value
    join: Value  # the past with the new entries, perhaps between casts
    axis: int


def _written_axis(join: Value, past: Value) -> int | None:
    """The axis, if `join` pads `past` by as many rows as `update_rows` then writes to it."""
    if join.op is not elementwise.WHERE:
        return None
    _, written, padded = join.inputs
    if written.op is not indexing.TAKE_ALONG or padded.op is not views.PAD:
        return None
    axis: int = written.attrs["axis"]
    if (
        padded.inputs[0] is not past
        or set(padded.attrs["before"]) != {0}
        or resized(past.shape, axis, join.shape[axis]) != join.shape
    ):
        return None
    rows = written.inputs[0].shape[axis]
    return axis if join.graph.guards.equal(past.shape[axis] + rows, join.shape[axis]) else None


def _find(
    past: Value, present: Value, readers: Sequence[Value | None], fp16: bool
) -> _Append | None:
    if (axis := _written_axis(present, past)) is not None:
        return _Append(past, present, axis)
    if present.op is indexing.UPDATE_SLICE and present.inputs[0] is past:
        axes = [at for at, start in enumerate(present.attrs["starts"]) if start != 0]
        return _Append(past, present, axes[0]) if len(axes) == 1 else None
    join = present.inputs[0] if present.op is elementwise.CAST else present
    if join.op is not views.CONCAT or present.dtype != past.dtype:
        return None
    first = join.inputs[0]
    cast = first.op is elementwise.CAST and list(readers) == [first]
    # Where the model widens the past, it reads the new entries before they are rounded.
    narrow = is_widening(present) or (fp16 and past.dtype == dtypes.float16 and is_widening(first))
    return _Append(past, join, join.attrs["axis"]) if first is past or (cast and narrow) else None


def _is_misplaced(join: Value, axis: int, before: Size) -> Value:
    """The data decide where the rows go, so only a run can show that they are appended."""
    chosen, written, _ = join.inputs
    row = creation.positions(join, axis) - before
    wrong = elementwise.where(
        row >= 0, ~chosen | ~elementwise.equal(written.inputs[1], row), chosen
    )
    return reductions.reduce_max(elementwise.cast(views.unbroadcast(wrong), dtypes.int32))


def _multiplied(outputs: Sequence[Value]) -> set[Value]:
    """The values that products and attention read, perhaps with a scale."""
    found = {base_of(x) for value in walk(outputs) for x in matrix_operands(value)}
    for value in [x for x in found if x.op is MULTIPLY]:
        varying = [x for x in value.inputs if x.source is Source.INPUTS]
        found.update(map(base_of, varying) if len(varying) == 1 else ())
    return found


def _growths(appends: Sequence[_Append], outputs: Sequence[Value], fp16: bool) -> list[Appended]:
    """A kernel loads float16 as float32 at no cost, where a cast would be a copy of the whole."""
    readers, multiplied = users(outputs), _multiplied(outputs) if fp16 else set()
    capacities: dict[tuple[Size, Size], Symbol] = {}
    growths = []
    for past, join, axis in appends:
        computed = stored = join.dtype
        inside = [x for x in readers[join] if x is not None]
        if past.dtype == dtypes.float16 and inside and all(map(is_widening, inside)):
            computed = dtypes.float32
        elif join.dtype == dtypes.float32 and (past.dtype == dtypes.float16 or join in multiplied):
            stored = dtypes.float16
        lengths = past.shape[axis], join.shape[axis]
        capacity = capacities.setdefault(lengths, Symbol("capacity"))
        types, is_fixed = (past.dtype, computed, stored), join.op is indexing.UPDATE_SLICE
        growths.append(Appended(past.attrs["name"], axis, *lengths, capacity, *types, is_fixed))
    return growths


def append_in_place(
    graph: Graph, outputs: Mapping[str, Value], carried: Mapping[str, str], fp16: bool
) -> tuple[dict[str, Value], dict[str, Appended]]:
    """The new outputs, and those of them that grow. It replaces their inputs in `graph`.

    `carried` has the input that each such output becomes in the next run.
    """
    values = list(outputs.values())
    readers, appends = users(values), {}
    for name, source in carried.items():
        if append := _find(past := graph.inputs[source], outputs[name], readers[past], fp16):
            appends[name] = append
    growths = dict(zip(appends, _growths(list(appends.values()), values, fp16), strict=True))

    pasts, joins = {}, {}
    for name, growth in growths.items():
        past, join, axis = appends[name]
        pasts[past] = joins[join] = growth
        graph.guards.examples[growth.capacity] = 2 * (graph.guards.example(growth.after) or 1)
        del graph.inputs[growth.source]
        graph.input(growth.source, resized(past.shape, axis, growth.capacity), growth.computed)

    updated: dict[str, Value] = {}
    doubts: dict[Value, None] = {}

    def present(growth: Appended) -> Value:
        return views.narrow(updated[growth.source], growth.axis, 0, growth.after)

    def rule(old: Value, new: Value) -> Value | None:
        if growth := pasts.get(old):
            past = views.narrow(graph.inputs[growth.source], growth.axis, 0, growth.before)
            return elementwise.cast(past, old.dtype)
        if growth := joins.get(old):
            starts = resized([0] * old.rank, growth.axis, growth.before)
            if old.op is views.CONCAT:
                entries = views.concat(new.inputs[1:], growth.axis)
            elif growth.is_fixed:
                entries, starts = new.inputs[1], old.attrs["starts"]
            else:
                entries = new.inputs[1].inputs[0]
                doubts[_is_misplaced(new, growth.axis, growth.before)] = None
            updated[growth.source] = indexing.update_slice(
                graph.inputs[growth.source],
                elementwise.cast(entries, growth.computed),
                starts,
            )
            return elementwise.cast(present(growth), old.dtype)
        if is_widening(old) and (growth := joins.get(old.inputs[0])):
            return elementwise.cast(present(growth), old.dtype)
        return None

    results = dict(zip(outputs, rebuild(values, rule), strict=True))
    results |= {name: updated[growth.source] for name, growth in growths.items()}
    if doubts:
        results[MISPLACED] = functools.reduce(elementwise.maximum, doubts)
    return results, growths
