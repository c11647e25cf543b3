"""Lets a carried value that is only ever appended to, such as a key-value cache, grow in place.

The program takes the whole capacity in place of the past, and its output aliases that. Readers
see a slice of it. A run writes only beyond the old length, so one that fails loses nothing.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from anygpu.compiler.algebra import MULTIPLY, is_widening
from anygpu.compiler.precision import matrix_operands
from anygpu.errors import InputError
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import Array, DType
from anygpu.ir.graph import Graph, Source, Value, walk
from anygpu.ir.rewrite import rebuild, users
from anygpu.ir.sizes import Bindings, Size, Symbol
from anygpu.kernels.problem import base_of
from anygpu.onnx.trace import as_array
from anygpu.ops import elementwise, indexing, views
from anygpu.runtime import tensor
from anygpu.runtime.device import Device
from anygpu.runtime.program import Data, NumpyProgram
from anygpu.runtime.tensor import Tensor

# A new cache has room for this much, so that a short one does not move again and again.
_FEWEST_BYTES = 64 << 10

T = TypeVar("T")


def _resized(shape: Sequence[T], axis: int, size: T) -> tuple[T, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


class Growth(NamedTuple):
    """How a program's output grows from one of its inputs."""

    source: str
    axis: int
    before: Size
    after: Size
    capacity: Symbol  # shared by all that grow alike
    declared: DType
    computed: DType  # it differs where the model casts the past and the present
    stored: DType


class Cache(Tensor):
    """The first `length` entries of `whole`."""

    def __init__(self, whole: Tensor, growth: Growth, length: int) -> None:
        shape = _resized(whole.shape, growth.axis, length)
        memory = (whole._queue, whole._buffer, whole.memory)
        super().__init__(*memory, growth.declared, shape, whole.strides, 0, whole._stored)
        self.whole, self.growth = whole, growth


def _appending(present: Value, past: Value, readers: Mapping[Value, list[Value | None]]) -> Value:
    """What lies between the casts, if the model narrows the past and widens the present."""
    if is_widening(present) and (inner := present.inputs[0]).op is views.CONCAT:
        first = inner.inputs[0]
        if first.op is elementwise.CAST and readers[past] == [first]:
            return inner if past.dtype == present.dtype else present
    return present


def _multiplied(outputs: Sequence[Value]) -> set[Value]:
    """The values that products and attention read, perhaps with a scale."""
    found = {base_of(x) for value in walk(outputs) for x in matrix_operands(value)}
    for value in [x for x in found if x.op is MULTIPLY]:
        varying = [x for x in value.inputs if x.source is Source.INPUTS]
        found.update(map(base_of, varying) if len(varying) == 1 else ())
    return found


class Caches:
    """Rewrites a stage's graph. `outputs` are its new outputs, and `growths` those that grow."""

    def __init__(
        self, graph: Graph, outputs: Mapping[str, Value], carried: Mapping[str, str], fp16: bool
    ) -> None:
        """`carried` has the input that each carried output becomes."""
        self._graph = graph
        self._declared = NumpyProgram(graph, {}, {})  # checks arguments as the model has them
        self.growths: dict[str, Growth] = {}
        self._capacities: dict[tuple[Size, Size], Symbol] = {}

        values = list(outputs.values())
        readers, halved = users(values), _multiplied(values) if fp16 else set()
        pasts: dict[Value, Growth] = {}
        presents: dict[Value, Growth] = {}
        joins: dict[str, Value] = {}
        for name, source in carried.items():
            past = graph.inputs[source]
            join = _appending(outputs[name], past, readers)
            if join.op is views.CONCAT and (join is not outputs[name] or join.inputs[0] is past):
                narrowed = join in halved and join.dtype == dtypes.float32
                growth = self._add(past, join, dtypes.float16 if narrowed else join.dtype)
                self.growths[name] = pasts[past] = presents[join] = growth
                joins[name] = join

        updated: dict[Value, Value] = {}

        def rule(old: Value, new: Value) -> Value | None:
            if growth := pasts.get(old):
                whole = graph.inputs[growth.source]
                return elementwise.cast(
                    views.narrow(whole, growth.axis, 0, growth.before), old.dtype
                )
            if growth := presents.get(old):
                entries = views.concat(new.inputs[1:], growth.axis)
                starts = _resized([0] * old.rank, growth.axis, growth.before)
                updated[old] = indexing.update_slice(graph.inputs[growth.source], entries, starts)
                return views.narrow(updated[old], growth.axis, 0, growth.after)
            return None

        self.outputs = dict(zip(outputs, rebuild(values, rule), strict=True))
        self.outputs |= {name: updated[join] for name, join in joins.items()}

    def _add(self, past: Value, join: Value, stored: DType) -> Growth:
        graph, name, axis = self._graph, past.attrs["name"], join.attrs["axis"]
        lengths = past.shape[axis], join.shape[axis]
        capacity = self._capacities.setdefault(lengths, Symbol("capacity"))
        graph.guards.examples[capacity] = 2 * (graph.guards.example(lengths[1]) or 1)
        del graph.inputs[name]
        graph.input(name, _resized(past.shape, axis, capacity), join.dtype)
        return Growth(name, axis, *lengths, capacity, past.dtype, join.dtype, stored)

    def reserve(
        self, device: Device, inputs: Mapping[str, Data], known: Bindings
    ) -> tuple[dict[str, Data], dict[Symbol, int]]:
        """The program's arguments, with room in each cache. Raises Mismatch before any work."""
        bindings, arguments = self._declared._bind(inputs, {}, known), dict(inputs)
        alike: dict[Symbol, list[Growth]] = defaultdict(list)
        for growth in self.growths.values():
            alike[growth.capacity].append(growth)

        moves: list[tuple[Data, Tensor]] = []
        for growths in alike.values():
            needed = sizes.evaluate(growths[0].after, bindings)
            capacity = _capacity([(inputs[x.source], x) for x in growths], needed)
            for growth in growths:
                past = inputs[growth.source]
                if isinstance(past, Cache) and _room(past, growth) == capacity:
                    arguments[growth.source] = past.whole
                    continue
                shape = _resized(past.shape, growth.axis, capacity)
                buffer = tensor.empty(device._queue, shape, growth.stored)._buffer
                whole = arguments[growth.source] = Tensor(
                    device._queue, buffer, "device", growth.computed, shape, stored=growth.stored
                )
                if 0 not in past.shape:
                    moves.append((past, whole.view(past.shape, whole.strides)))
        if moves:
            _move(device, moves)
        return arguments, bindings


def _room(past: Data, growth: Growth) -> int:
    """The capacity of `past`, if it is a cache that can serve as it is."""
    if isinstance(past, Cache):
        own = past.growth
        if (own.axis, own.computed, own.stored) == (growth.axis, growth.computed, growth.stored):
            return past.whole.shape[growth.axis]
    return 0


def _capacity(pasts: Sequence[tuple[Data, Growth]], needed: int) -> int:
    if (room := max(_room(past, growth) for past, growth in pasts)) >= max(needed, 1):
        return room
    entry = max(math.prod(_resized(x.shape, g.axis, g.stored.itemsize)) for x, g in pasts)
    return 1 << max(needed, _FEWEST_BYTES // max(entry, 1) - 1, 1).bit_length()


def _as_stored(x: Tensor) -> Tensor:
    return Tensor(x._queue, x._buffer, x.memory, x._stored, x.shape, x.strides, x._first_byte)


def _move(device: Device, moves: Sequence[tuple[Data, Tensor]]) -> None:
    commands = device.commands()
    for source, target in moves:
        if not isinstance(source, Tensor) or source._stored != target._stored:
            source = device.tensor(_converted(as_array(source), target))
        commands.copy(_as_stored(source), _as_stored(target))
    device.queue.submit(commands).wait()


def _converted(array: Array, target: Tensor) -> Array:
    with np.errstate(over="ignore"):
        converted = array.astype(target._stored, copy=False)
    if target._stored != target.dtype and (np.isinf(converted) != np.isinf(array)).any():
        raise InputError("a carried input has values beyond float16's range; use precision='model'")
    return converted
