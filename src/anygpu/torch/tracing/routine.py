"""A compiled trace, and its calls: allocate the results, and add one operation to the stream."""

import collections
import dataclasses
import math
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from anygpu import ops
from anygpu.backends.base import Buffer, Span
from anygpu.errors import UnsupportedError
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Bindings
from anygpu.kernels.problem import Order
from anygpu.runtime.device.device import options_of
from anygpu.runtime.memory.pool import Lease, size_class
from anygpu.runtime.memory.tensor import TENSOR_ALIGNMENT
from anygpu.runtime.stream import Operation, Stream
from anygpu.torch.dtypes import THEIRS
from anygpu.torch.runtime import context, memory
from anygpu.torch.runtime.random import KEYS
from anygpu.torch.tracing.trace import CallTrace, Layout, placeholder

_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the smallest number that rounds to infinity
_ONE_WORD, _TWO_WORDS = struct.Struct("<i"), struct.Struct("<ii")
_watch = operator.attrgetter("watch")


def _encoder(dtype: DType) -> Callable[[Any], Sequence[int]]:
    """Turns a number into the int32 words of `dtype`, or of int32 if that is narrower."""

    def single(x: float) -> Sequence[int]:
        x = math.copysign(math.inf, x) if abs(x) >= _FLOAT32_OVERFLOW else x
        return _ONE_WORD.unpack(struct.pack("<f", x))

    def integer(x: float) -> Sequence[int]:
        return _TWO_WORDS.unpack(struct.pack("<Q", int(x) % 2**64))[: 1 + dtype.itemsize // 8]

    if dtype == dtypes.float64:
        return lambda x: _TWO_WORDS.unpack(struct.pack("<d", x))
    if dtype == dtypes.bool_:
        return lambda x: (int(x != 0),)
    return single if dtype in dtypes.FLOATS else integer


class Overlap(Exception):
    """A call would write memory that another of its tensors has. Nothing has run."""


class Compiled:
    """A trace's program, for all the sizes that its symbols can take."""

    def __init__(
        self, trace: CallTrace, results: Sequence[tuple[Value, Order]], *, specialised: bool
    ) -> None:
        device = context.current().device
        if device._gpu is None:
            raise UnsupportedError("there is no GPU")
        self.results = [(x.dtype, x.shape, order) for x, order in results]
        self.variables, self.written = trace.variables, list(trace.overwritten)
        outputs = {f"out{i}": ops.transpose(x, order) for i, (x, order) in enumerate(results)}
        aliases = {f"new{i}": f"in{i}" for i in self.written}
        for i, new in trace.overwritten.items():
            outputs[f"new{i}"] = ops.transpose(new, trace.orders[i])
        options = dataclasses.replace(
            options_of("model", True), specialised=specialised, guards_float16=False
        )
        compilation = device._compilation(trace, outputs, aliases, options)
        self.program, self.names = device._program(compilation), compilation.names


class Routine:
    """A compiled trace for tensors of these layouts. Raises Mismatch if it does not fit them."""

    def __init__(
        self,
        compiled: Compiled,
        layouts: Sequence[Layout],
        known: Bindings,
        strides: Sequence[tuple[int, ...]] | None = None,
        *,
        refuses_overlap: bool = False,
    ) -> None:
        """`strides` are dense ones for the results, which may differ for axes of size 1."""
        here = context.current()
        assert isinstance(here.stream, Stream)
        self._stream, self._pool = here.stream, here.pool
        inputs = {f"in{i}": layout.stored for i, layout in enumerate(layouts)}
        symbols = [symbol for words in compiled.variables.values() for symbol in words]
        named = compiled.names.named({**known, **dict.fromkeys(symbols, 0)})
        bindings = compiled.names.resolved(compiled.program._check(inputs, {}, named)[0])

        self._specs, outputs = [], {}
        for i, (dtype, symbolic, order) in enumerate(compiled.results):
            shape = tuple(sizes.evaluate(size, bindings) for size in symbolic)
            usual = sizes.dense_strides(tuple(max(size, 1) for size in shape), order)
            steps = strides[i] if strides else tuple(sizes.evaluate(x, {}) for x in usual)
            self._specs.append(
                memory.TensorSpec(THEIRS[dtype], shape, steps, math.prod(shape) * dtype.itemsize)
            )
            outputs[f"out{i}"] = placeholder(dtype, tuple(shape[axis] for axis in order))

        plan = compiled.program.bind(inputs, outputs, (), named)
        plan.variables = [*map(compiled.names.of, symbols)]
        self.operation = Operation(plan, [*inputs.values(), *outputs.values()])
        self._itemsizes = [layout.stored.dtype.itemsize for layout in layouts]
        self._classes = [size_class(spec.size) for spec in self._specs]
        self._written, self._refuses_overlap = set(compiled.written), refuses_overlap
        self._variables = [
            (None, _encoder(dtypes.int64)) if x is None else (x[0], _encoder(x[1]))
            for x in compiled.variables
        ]

    def __call__(
        self,
        tensors: Sequence[Tensor],
        numbers: Sequence[Any],
        generator: torch.Generator | None = None,
    ) -> list[Tensor]:
        leases = memory.leases_of(tensors)
        buffers = [lease.buffer for lease in leases]
        offsets: list[Any] = [
            lease.start + (x.storage_offset() * itemsize & -TENSOR_ALIGNMENT)
            for lease, x, itemsize in zip(leases, tensors, self._itemsizes, strict=True)
        ]
        if self._written and len(set(buffers)) < len(buffers):
            leases += self._set_apart(tensors, buffers, offsets)

        results = []
        if self._specs:
            fresh = self._pool.leases(self._classes)
            results = memory.tensors_on(fresh, self._specs)
            buffers += [lease.buffer for lease in fresh]
            offsets += [0] * len(fresh)

        words: list[int] = []
        for index, encode in self._variables:
            words += encode(KEYS.draw(generator) if index is None else numbers[index])
        if self.operation.plan.loaded.infos:
            self._stream.add(self.operation, buffers, offsets, words)
            # A session may use shared memory next, and knows nothing of the stream.
            if None in map(_watch, leases):
                self._stream.flush()
        return results

    def _overlapping(self, tensors: Sequence[Tensor], buffers: list[Buffer]) -> set[int]:
        """The tensors that share memory with another one that the operation writes."""
        counts, by_buffer = collections.Counter(buffers), collections.defaultdict(list)
        shared = {buffers[i] for i in self._written if counts[buffers[i]] > 1}
        for i, buffer in enumerate(buffers if shared else ()):
            if buffer in shared and (span := memory.range_of(tensors[i])).size:
                by_buffer[buffer].append((span.offset, span.offset + span.size, i))
        found: set[int] = set()
        for ranges in (sorted(x) for x in by_buffer.values() if len(x) > 1):
            mirrored = [(-end, -start, i) for start, end, i in reversed(ranges)]
            found.update(self._after_writers(ranges), self._after_writers(mirrored))
        return found

    def _after_writers(self, ranges: list[tuple[int, int, int]]) -> Iterator[int]:
        """Those that start before the end of a written one earlier in the list."""
        reach = -math.inf
        for start, end, i in ranges:
            if start < reach:
                yield i
            if i in self._written:
                reach = max(reach, end)

    def _set_apart(
        self, tensors: Sequence[Tensor], buffers: list[Buffer], offsets: list[int]
    ) -> list[Lease]:
        """Have the operation read copies of the tensors that it would overwrite."""
        overlapping, copies = self._overlapping(tensors, buffers), []
        if overlapping and self._refuses_overlap:
            raise Overlap
        for i in sorted(overlapping - self._written):
            copies.append(lease := self._pool.lease(size := self.operation.extents[i]))
            self._stream.copy(Span(buffers[i], offsets[i], size), Span(lease.buffer, 0, size))
            buffers[i], offsets[i] = lease.buffer, 0
        return copies
