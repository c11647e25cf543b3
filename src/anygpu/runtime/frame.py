"""The memory and the recordings that one run leases, so that runs can overlap."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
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
from anygpu.compiler.plan import Area
from anygpu.ir.dtypes import Array, DType
from anygpu.runtime.copying import copy_into, copy_of
from anygpu.runtime.executable import STATUS, Executable, Key, Located, Numbers, Table
from anygpu.runtime.fence import error_of
from anygpu.runtime.loans import Loan, Loans
from anygpu.runtime.queue import for_upload, mapped, with_headroom
from anygpu.runtime.recent import Recent
from anygpu.runtime.replay import in_order

_MOST_RECORDINGS = 128
# Kernels write outputs up to this size straight to host memory. For larger ones a copy is faster.
_LARGEST_DIRECT_OUTPUT = 64 << 10
_SMALLEST_LOAN = 1 << 20  # a smaller output is copied, and so keeps no larger one's memory alive


class Staged(NamedTuple):
    """Where an array lies in a frame's memory."""

    offset: int
    size: int
    dtype: DType
    shape: tuple[int, ...]


def stage(
    arrays: Mapping[str, tuple[DType, tuple[int, ...]]], start: int
) -> tuple[dict[str, Staged], int]:
    staged = {}
    for name, (dtype, shape) in arrays.items():
        staged[name] = Staged(start, size := math.prod(shape) * dtype.itemsize, dtype, shape)
        start += -(-size // ALIGNMENT) * ALIGNMENT
    return staged, start


@dataclass(eq=False, slots=True)
class Call:
    """An executable with its sizes. Inputs follow the parameters; outputs follow the status."""

    executable: Executable
    numbers: Numbers
    fixed: Located
    inputs: dict[str, Staged]
    outputs: dict[str, Staged]
    input_bytes: int
    output_bytes: int


class _Loaded(NamedTuple):
    """The run that a frame's parameters are for."""

    call: Call
    places: tuple[object, ...]  # of the scratch and the caller's tensors
    table: Table
    recording: Recording
    inputs: dict[str, Array]
    outputs: dict[str, Array]
    left: int  # bytes of outputs that the recording does not download, since they may be lent


class Frame:
    def __init__(self, backend: Backend, input_bytes: int, output_bytes: int) -> None:
        self._backend = backend
        features = backend.capabilities.features
        maps = not backend.emulates_mapping
        self._shared_memory = maps and backend.info.kind in ("integrated", "software")
        # Without narrow stores, kernels use atomics, which need not work across the bus.
        self._direct_stores = maps and {Feature.INT8, Feature.INT16} <= features

        self.input_bytes, self.output_bytes = (
            with_headroom(input_bytes),
            with_headroom(output_bytes),
        )
        self._upload, self._inputs = for_upload(backend, self.input_bytes)
        self._readback = backend.allocate(self.output_bytes, Memory.READBACK)
        self._outputs: Buffer | None = None
        self._loans = Loans(backend, self.output_bytes)
        self._status = mapped(self._readback).data.cast("I")
        self._status[0] = 0

        self._recordings: Recent[Recording] = Recent(_MOST_RECORDINGS)
        self._words = mapped(self._upload).view(np.int32)
        self._loaded: _Loaded | None = None
        self._submission: int | None = None  # until it is known to have ended

    def fits(self, call: Call) -> bool:
        return call.input_bytes <= self.input_bytes and call.output_bytes <= self.output_bytes

    def _output_buffer(self, call: Call) -> Buffer:
        if self._shared_memory or not call.outputs:
            return self._readback
        small = call.output_bytes <= _LARGEST_DIRECT_OUTPUT and self._direct_stores
        if small and not any((Area.OUTPUT, name) in call.executable.read for name in call.outputs):
            return self._readback
        self._outputs = self._outputs or self._backend.allocate(self.output_bytes, Memory.DEVICE)
        return self._outputs

    def _commands(self, call: Call, table: Table, uploaded: int, downloaded: int) -> list[Command]:
        parameters = self._upload if self._backend.emulates_mapping else self._inputs
        commands = in_order(call.executable.levels(call.numbers, table, Span(parameters, 0, 0)))
        if uploaded:
            source, target = (Span(x, 0, uploaded) for x in (self._upload, self._inputs))
            commands = [Copy(source, target), Barrier(), *commands]
        if downloaded:
            commands += [Barrier(), self._download(downloaded, self._readback)]
        return commands

    def _download(self, size: int, target: Buffer) -> Copy:
        assert self._outputs is not None
        return Copy(Span(self._outputs, ALIGNMENT, size), Span(target, ALIGNMENT, size))

    def dispatches(self) -> list[Command]:
        """Those of the last run, with their barriers."""
        assert self._loaded is not None
        return self._commands(self._loaded.call, self._loaded.table, 0, 0)

    def _load(
        self, call: Call, scratch: Buffer, tensors: Mapping[Key, Span], places: tuple[object, ...]
    ) -> _Loaded:
        """Write the parameters, and find the recording."""
        executable, outputs = call.executable, self._output_buffer(call)
        spans = {**tensors, STATUS: Span(self._readback, 0, 4)}
        input_arrays, output_arrays = {}, {}
        for name, (offset, size, dtype, shape) in call.inputs.items():
            spans[Area.INPUT, name] = Span(self._inputs, offset, size)
            input_arrays[name] = np.ndarray(shape, dtype, self._upload.mapped, offset)
        for name, (offset, size, dtype, shape) in call.outputs.items():
            spans[Area.OUTPUT, name] = Span(outputs, offset, size)
            output_arrays[name] = np.ndarray(shape, dtype, self._readback.mapped, offset)
        table = executable.table(call.numbers, call.fixed, Span(scratch, 0, 0), spans)

        download = 0 if outputs is self._readback else with_headroom(call.output_bytes) - ALIGNMENT
        left = download * any(x.size >= _SMALLEST_LOAN for x in call.outputs.values())
        upload = 0 if self._inputs is self._upload else with_headroom(call.input_bytes)
        copies = upload, download - left
        key = (executable, call.numbers.groups, call.numbers.submissions, table.bindings, copies)
        recording = self._recordings.get(key) or self._recordings.put(
            key, self._backend.record(self._commands(call, table, *copies))
        )

        last, self._loaded = self._loaded, None
        if last is not None and last.call.executable is executable:
            executable.patch(self._words, last.table, table)
        else:
            mapped(self._upload)[: executable.parameter_bytes] = executable.parameters(table)
        self._loaded = _Loaded(call, places, table, recording, input_arrays, output_arrays, left)
        return self._loaded

    def run(
        self, call: Call, arrays: Mapping[str, Any], scratch: Buffer, tensors: Mapping[Key, Span]
    ) -> dict[str, Any]:
        """Returns the outputs that are not among `tensors`, as the caller's own."""
        loan = self.start(call, arrays, scratch, tensors, True)
        outputs = self.finish()
        if loan is None:
            return {name: copy_of(array) for name, array in outputs.items()}
        memory = loan.lend()
        lent = {k: np.ndarray(x.shape, x.dtype, memory, x.offset) for k, x in call.outputs.items()}
        return {name: x if x.nbytes >= _SMALLEST_LOAN else x.copy() for name, x in lent.items()}

    def _fetch(self, loaded: _Loaded, loan: Loan | None) -> None:
        """Each size of run has its own download, since the wait for that learns the run's pace."""
        known = loan.downloads if loan else self._recordings
        key = loaded.call.executable, loaded.call.numbers.groups, loaded.left
        if (recording := known.get(key)) is None:
            copy = self._download(loaded.left, loan.buffer if loan else self._readback)
            recording = known.put(key, self._backend.record([copy]))
        self._submission = self._backend.submit(recording)

    def start(
        self,
        call: Call,
        arrays: Mapping[str, Any],
        scratch: Buffer,
        tensors: Mapping[Key, Span],
        lends: bool = False,
    ) -> Loan | None:
        """The outputs will lie in the loan, if there is one, and else in the frame."""
        backend, loaded = self._backend, self._loaded
        # Places, and not the buffers themselves, which a frame must not keep alive.
        places = (backend.locate(Span(scratch, 0, 0)), *map(backend.locate, tensors.values()))
        if loaded is None or loaded.call is not call or loaded.places != places:
            loaded = self._load(call, scratch, tensors, places)
        for name, target in loaded.inputs.items():
            copy_into(target, arrays[name])
        if call.executable.steps:
            self._submission = backend.submit(loaded.recording)
        loan = self._loans.available() if lends and loaded.left else None
        if loaded.left:
            self._fetch(loaded, loan)
        return loan

    def finish(self) -> dict[str, Array]:
        """Wait for the outputs, which lie in the frame."""
        assert self._loaded is not None
        if self._submission is not None:
            self._backend.wait(self._submission)
            self._submission = None
        if failed := self._status[0]:
            self._status[0] = 0
            raise error_of(self._loaded.call.executable.checks[failed - 1])
        return self._loaded.outputs
