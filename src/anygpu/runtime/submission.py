"""The mapped memory and the recordings of one submission, which is used again once it has ended."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from anygpu.backends.base import (
    ALIGNMENT,
    Backend,
    Barrier,
    Buffer,
    Command,
    Copy,
    Feature,
    Memory,
    Recording,
    Span,
)
from anygpu.copying import SMALLEST_SHARED, copy_into, copy_of
from anygpu.ir.dtypes import Array
from anygpu.lru import LruCache
from anygpu.runtime.encoding import Invocation, Work, encode, in_order, parameter_bytes
from anygpu.runtime.fence import error_of
from anygpu.runtime.memory.loans import Loan, Loans
from anygpu.runtime.memory.tensor import TENSOR_ALIGNMENT
from anygpu.runtime.plan import WORD, BoundPlan, Levels, LoadedPlan
from anygpu.runtime.queue import for_upload, mapped, with_headroom

_MOST_RECORDINGS = 128
# Kernels write outputs up to this size straight to host memory. For larger ones a copy is faster.
_LARGEST_DIRECT_OUTPUT = 64 << 10
_SMALLEST_LOAN = 1 << 20  # a smaller output is copied, and so keeps no larger one's memory alive


class _Updated(NamedTuple):
    """The run that the parameters are for. It keeps none of that run's buffers alive."""

    plan: BoundPlan
    scratch: weakref.ref[Buffer]
    places: list[object]  # of the caller's tensors
    recording: Recording
    inputs: dict[str, Array]
    outputs: dict[str, Array]
    left: int  # bytes of outputs that the recording does not download, since they may be lent


class Submission:
    """Parameters and inputs go up in one buffer, and status words and outputs come down in another.

    It holds either one run with arrays, which `start` replaces, or a fixed sequence from `of`.
    """

    def __init__(self, backend: Backend, input_bytes: int, output_bytes: int) -> None:
        self._backend = backend
        self.input_bytes, self.output_bytes = (
            with_headroom(input_bytes),
            with_headroom(output_bytes),
        )
        self._upload, self._inputs = for_upload(backend, self.input_bytes)
        self._parameters = self._upload if backend.emulates_mapping else self._inputs
        self._readback = backend.allocate(self.output_bytes, Memory.READBACK)
        self._outputs: Buffer | None = None
        self._loans = Loans(backend, self.output_bytes)
        self._status = mapped(self._readback).data.cast("I")
        self._status[0] = 0

        self._words = mapped(self._upload).view(np.int32)
        self._written: tuple[Array, Array] | None = None
        self._recordings: LruCache[Recording] = LruCache(_MOST_RECORDINGS)
        self._updated: _Updated | None = None
        self._ticket: int | None = None  # until it is known to have ended
        self._loan: Loan | None = None
        self._plans: dict[int, LoadedPlan] = {}  # by their places in the sequence

    @classmethod
    def of(
        cls,
        backend: Backend,
        works: Sequence[Work],
        waits: Sequence[bool] | None = None,
        arrange: Callable[[Levels], list[Command]] = in_order,
    ) -> tuple["Submission", Recording]:
        """It does not keep the works' buffers alive."""
        size, count = parameter_bytes(works), len(works)
        self = cls(backend, size, max(count, 1) * TENSOR_ALIGNMENT)
        self._plans = {n: x.plan.loaded for n, x in enumerate(works) if isinstance(x, Invocation)}
        mapped(self._readback)[:] = 0
        statuses = (Span(self._readback, n * TENSOR_ALIGNMENT, WORD) for n in range(count))
        levels, mapped(self._upload)[:size] = encode(
            works, Span(self._parameters, 0, size), statuses, waits
        )
        uploaded = 0 if self._parameters is self._upload else size
        return self, backend.record(self._commands(arrange(levels), uploaded))

    def take_failure(self) -> str | None:
        """The message of the first check in the sequence that has failed. It must have ended."""
        statuses = np.asarray(self._status)[:: TENSOR_ALIGNMENT // WORD]
        if not statuses.any():
            return None
        number = int(statuses.nonzero()[0][0])
        status, statuses[:] = int(statuses[number]), 0
        return self._plans[number].failure(status)

    def write(self, targets: Array, words: Array) -> None:
        """Set words of the parameters. Only those that change are written: they may cross a bus."""
        last, self._written = self._written, None
        if last is not None and last[0] is targets:
            stale = (last[1] != words).nonzero()[0]
            self._words[targets[stale]] = words[stale]
        else:
            self._words[targets] = words
        self._written = targets, words

    def _commands(
        self, commands: list[Command], uploaded: int, downloaded: int = 0
    ) -> list[Command]:
        if uploaded:
            source, target = (Span(x, 0, uploaded) for x in (self._upload, self._inputs))
            commands = [Copy(source, target), Barrier(), *commands]
        if downloaded:
            commands += [Barrier(), self._download(downloaded, self._readback)]
        return commands

    def _download(self, size: int, target: Buffer) -> Copy:
        assert self._outputs is not None
        return Copy(Span(self._outputs, ALIGNMENT, size), Span(target, ALIGNMENT, size))

    def _output_buffer(self, plan: BoundPlan) -> Buffer:
        backend = self._backend
        maps = not backend.emulates_mapping
        if not plan.outputs or (maps and backend.info.kind in ("integrated", "software")):
            return self._readback
        # Without narrow stores, kernels use atomics, which need not work across the bus.
        stores = maps and {Feature.INT8, Feature.INT16} <= backend.capabilities.features
        is_read = any(x.argument in plan.loaded.plan.read for x in plan.outputs.values())
        if stores and plan.output_bytes <= _LARGEST_DIRECT_OUTPUT and not is_read:
            return self._readback
        self._outputs = self._outputs or backend.allocate(self.output_bytes, Memory.DEVICE)
        return self._outputs

    def _update(
        self, plan: BoundPlan, tensors: Mapping[int, Span], scratch: Buffer, places: list[object]
    ) -> _Updated:
        """Write the parameters, and find the recording."""
        self._updated, arguments, results = None, dict(tensors), self._output_buffer(plan)
        inputs, outputs = {}, {}
        for name, (argument, offset, size, dtype, shape) in plan.inputs.items():
            arguments[argument] = Span(self._inputs, offset, size)
            inputs[name] = np.ndarray(shape, dtype, self._upload.mapped, offset)
        largest = 0
        for name, (argument, offset, size, dtype, shape) in plan.outputs.items():
            arguments[argument], largest = Span(results, offset, size), max(largest, size)
            outputs[name] = np.ndarray(shape, dtype, self._readback.mapped, offset)
        status = Span(self._readback, 0, WORD)
        words, descriptors = plan.parameters(arguments, Span(scratch, 0, 0), status)

        download = 0 if results is self._readback else with_headroom(plan.output_bytes) - ALIGNMENT
        left = download if largest >= _SMALLEST_LOAN else 0
        upload = 0 if self._inputs is self._upload else with_headroom(plan.input_bytes)
        key = plan.shape, descriptors, upload, download - left
        if (recording := self._recordings.get(key)) is None:
            commands = in_order(plan.encode(descriptors, Span(self._parameters, 0, 0)))
            recording = self._backend.record(self._commands(commands, upload, download - left))
            self._recordings.put(key, recording)
        self.write(plan.loaded.targets, words)
        self._updated = _Updated(
            plan, weakref.ref(scratch), places, recording, inputs, outputs, left
        )
        return self._updated

    def start(
        self,
        plan: BoundPlan,
        arrays: Mapping[str, Any],
        tensors: Mapping[int, Span],
        scratch: Buffer,
        lends: bool,
    ) -> None:
        """Submit a run, without waiting. If it `lends`, large outputs may need no copy."""
        backend, updated = self._backend, self._updated
        backend.check()  # before it writes to memory that is no longer mapped
        places: list[object] = [*map(backend.locate, tensors.values())]
        is_same = updated is not None and updated.plan is plan and updated.scratch() is scratch
        if updated is None or not is_same or updated.places != places:
            updated = self._update(plan, tensors, scratch, places)
        for name, target in updated.inputs.items():
            if target.nbytes < SMALLEST_SHARED:
                target[...] = arrays[name]
            else:
                copy_into(target, arrays[name])
        if plan.loaded.blocks:
            self._ticket = backend.submit(updated.recording)
        self._loan = loan = self._loans.available() if lends and updated.left else None
        if updated.left:
            # Each size of run has its own download, since the wait for that learns the run's pace.
            known, key = loan.downloads if loan else self._recordings, (plan.shape, updated.left)
            if (recording := known.get(key)) is None:
                copy = self._download(updated.left, loan.buffer if loan else self._readback)
                recording = known.put(key, backend.record([copy]))
            self._ticket = backend.submit(recording)

    def finish(self) -> None:
        """Wait, and so for all earlier submissions too."""
        if self._ticket is not None:
            self._backend.wait(self._ticket)

    def wait(self, owned: bool = True, has_ended: bool = False) -> dict[str, Array]:
        """The run's arrays. Unless they are `owned`, they last only until the next `start`."""
        assert self._updated is not None
        plan, outputs = self._updated.plan, self._updated.outputs
        if self._ticket is not None and not has_ended:
            self._backend.wait(self._ticket)
        self._ticket = None
        if failed := self._status[0]:
            self._status[0] = 0
            raise error_of(plan.loaded.plan.checks[failed - 1])
        if not owned:
            return outputs
        memory, results = self._loan.lend() if self._loan else None, {}
        for name, array in outputs.items():
            if memory is None:
                results[name] = array.copy() if array.nbytes < SMALLEST_SHARED else copy_of(array)
            else:
                array = np.ndarray(array.shape, array.dtype, memory, plan.outputs[name].offset)
                results[name] = array if array.nbytes >= _SMALLEST_LOAN else array.copy()
        return results
