"""A compiled trace, and its calls: allocate the results, and add one operation to the stream."""

import collections
import dataclasses
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from anygpu import ops
from anygpu.backends.base import Buffer, Span
from anygpu.compiler.emit import SymbolNames
from anygpu.errors import OutOfMemoryError, UnsupportedError
from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Value
from anygpu.kernels.problem import Order
from anygpu.module.expressions import Bindings
from anygpu.runtime.batch import Operation
from anygpu.runtime.device.device import options_of
from anygpu.runtime.gpu_program import strided_layout
from anygpu.runtime.memory.pool import Lease, size_class
from anygpu.runtime.memory.tensor import TENSOR_ALIGNMENT, dense_strides
from anygpu.runtime.program import Mismatch, bind_symbols, checked_sizes
from anygpu.runtime.stream import Stream
from anygpu.torch.dtypes import THEIRS
from anygpu.torch.runtime import context, memory
from anygpu.torch.runtime.memory import TensorSpec
from anygpu.torch.runtime.random import KEYS
from anygpu.torch.tracing.trace import CallTrace, Layout

_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the smallest number that rounds to infinity
_ONE_WORD, _TWO_WORDS = struct.Struct("<i"), struct.Struct("<ii")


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
        self,
        trace: CallTrace,
        results: Sequence[tuple[Value, Order]],
        *,
        specialised: bool,
        size_bits: int | None = None,
    ) -> None:
        device = context.current().device
        if device._gpu is None:
            raise UnsupportedError("there is no GPU")
        self.results = [(THEIRS[x.dtype], x.rank, order) for x, order in results]
        self.written = frozenset(trace.overwritten)
        outputs = {f"out{i}": ops.transpose(x, order) for i, (x, order) in enumerate(results)}
        aliases = {f"new{i}": f"in{i}" for i in trace.overwritten}
        for i, new in trace.overwritten.items():
            outputs[f"new{i}"] = ops.transpose(new, trace.orders[i])
        options = dataclasses.replace(
            options_of("model", True),
            specialised=specialised,
            size_bits=size_bits,
            guards_float16=False,
        )
        self.names = SymbolNames()
        self.names.named(trace.guards.examples)  # some are in no shape
        compilation = device._compilation(trace, outputs, aliases, options, names=self.names)
        self.program, self.signature = device._program(compilation), compilation.signature
        self.words = [self.names.of(x) for words in trace.variables.values() for x in words]
        self.encoders = [
            (None, _encoder(dtypes.int64)) if x is None else (x[0], _encoder(x[1]))
            for x in trace.variables
        ]

    def check(self, layouts: Sequence[Layout], known: Bindings) -> None:
        """Raises Mismatch for tensors of other types or shapes."""
        given: Any = {f"in{number}": x for number, x in enumerate(layouts)}
        bind_symbols(self.signature.inputs, given, known)

    def specs(self, sizes: Sequence[int]) -> Iterator[TensorSpec]:
        """Of the results, given the values of the signature's sizes."""
        outputs = self.signature.outputs.values()
        for (dtype, rank, order), output in zip(self.results, outputs, strict=False):
            shape, strides, stride = [0] * rank, [0] * rank, 1
            for axis, place in zip(order[::-1], output.shape[::-1], strict=True):
                shape[axis], strides[axis] = sizes[place], stride
                stride *= sizes[place] or 1
            yield TensorSpec(dtype, tuple(shape), tuple(strides), math.prod(shape) * dtype.itemsize)


class Routine:
    """A compiled trace for tensors of these layouts. Raises Mismatch if it does not fit them."""

    def __init__(
        self,
        compiled: Compiled,
        layouts: Sequence[Layout],
        known: Bindings,
        likes: Sequence[tuple[Sequence[int], tuple[int, ...]]] | None = None,
        *,
        refuses_overlap: bool = False,
    ) -> None:
        """`known` has every symbol. `likes` are the shapes and strides that PyTorch expects."""
        here = context.current()
        assert isinstance(here.stream, Stream)
        self._stream, self._pool = here.stream, here.pool
        bindings = {**known, **dict.fromkeys(compiled.words, 0)}
        self._specs = specs = [*compiled.specs(checked_sizes(compiled.signature, bindings))]
        for number, (shape, strides) in enumerate(likes or ()):
            if shape != specs[number].shape:
                raise Mismatch(f"a result has the shape {specs[number].shape}, and not {shape}")
            specs[number] = specs[number]._replace(strides=strides)
        strided = tuple(
            strided_layout(n, x.dtype, x.strides or dense_strides(x.shape), x.offset, bindings)
            for n, x in enumerate(layouts)
            if x.strides or x.offset
        )
        plan = compiled.program.bind_sizes(bindings, strided)
        extents = [*(x.extent for x in layouts), *(x.size for x in specs)]
        self.operation = Operation(plan, extents, compiled.words)
        self._has_work = bool(plan.loaded.infos)
        self._classes = [size_class(spec.size) for spec in specs]
        self._written, self._refuses_overlap = compiled.written, refuses_overlap
        self._encoders = compiled.encoders

    def __call__(
        self,
        tensors: Sequence[Tensor],
        numbers: Sequence[Any],
        generator: torch.Generator | None = None,
    ) -> list[Tensor]:
        """Every eager call passes here, so it is written for speed."""
        buffers, offsets, is_shared = [], [], False
        for x in tensors:
            lease = getattr(x.untyped_storage(), "lease", None) or memory.lease_of(x)
            buffers.append(lease.buffer)
            first: Any = x.storage_offset()
            offsets.append(lease.start + (first and first * x.itemsize & -TENSOR_ALIGNMENT))
            is_shared = is_shared or lease.watch is None
        copies = None
        if self._written and len(set(buffers)) < len(buffers):
            copies = self._set_apart(tensors, buffers, offsets)

        results = []
        for size, spec in zip(self._classes, self._specs):  # noqa: B905
            lease = self._pool.of_class(size)
            results.append(memory.new_tensor(lease, spec))
            buffers.append(lease.buffer)
            offsets.append(0)

        words: list[int] = []
        for index, encode in self._encoders:
            words += encode(KEYS.draw(generator) if index is None else numbers[index])
        if self._has_work:
            try:
                self._stream.add(self.operation, buffers, offsets, words)
            except OutOfMemoryError as error:  # for scratch
                raise context.OutOfMemoryError.of(error) from None
            if is_shared:  # a session may use that memory next, and knows nothing of the stream
                self._stream.flush()
        del copies  # only now may the pool hand them out again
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
