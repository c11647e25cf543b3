"""The memory and the recordings that one run leases, so that runs can overlap."""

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
from anygpu.runtime.executable import Executable, Key, Numbers
from anygpu.runtime.fence import FailedCheck
from anygpu.runtime.queue import mapped, with_headroom
from anygpu.runtime.recent import Recent
from anygpu.runtime.replay import in_order

_MOST_RECORDINGS = 32
# Kernels write outputs up to this size straight to host memory. For larger ones a copy is faster.
_LARGEST_DIRECT_OUTPUT = 64 << 10


class Staged(NamedTuple):
    """Where an array lies in a frame's memory."""

    offset: int
    size: int
    dtype: DType
    shape: tuple[int, ...]

    def over(self, buffer: Buffer) -> Array:
        return np.ndarray(self.shape, self.dtype, mapped(buffer), self.offset)


def stage(
    arrays: Mapping[str, tuple[DType, tuple[int, ...]]], start: int
) -> tuple[dict[str, Staged], int]:
    staged = {}
    for name, (dtype, shape) in arrays.items():
        staged[name] = Staged(start, size := int(np.prod(shape)) * dtype.itemsize, dtype, shape)
        start += -(-size // ALIGNMENT) * ALIGNMENT
    return staged, start


@dataclass(frozen=True, eq=False)
class Call:
    """An executable with its sizes. Inputs follow the parameters; outputs follow the status."""

    executable: Executable
    scratch: int
    numbers: list[Numbers]
    inputs: dict[str, Staged]
    outputs: dict[str, Staged]
    input_bytes: int
    output_bytes: int


class _Encoded(NamedTuple):
    parameters: Array
    recording: Recording
    inputs: dict[str, Array]
    outputs: dict[str, Array]


class Frame:
    def __init__(self, backend: Backend, input_bytes: int, output_bytes: int) -> None:
        self._backend = backend
        features = backend.capabilities.features
        self._shared_memory = backend.info.kind in ("integrated", "software")
        # Without narrow stores, kernels use atomics, which need not work across the bus.
        self._direct_stores = {Feature.INT8, Feature.INT16} <= features

        self.input_bytes, self.output_bytes = (
            with_headroom(input_bytes),
            with_headroom(output_bytes),
        )
        direct = Feature.MAPPED_DEVICE_MEMORY in features
        self._upload = backend.allocate(
            self.input_bytes, Memory.MAPPED_DEVICE if direct else Memory.UPLOAD
        )
        self._inputs = self._upload if direct else backend.allocate(self.input_bytes, Memory.DEVICE)
        self._readback = backend.allocate(self.output_bytes, Memory.READBACK)
        self._outputs: Buffer | None = None
        self._status = mapped(self._readback)[:4].view(np.uint32)
        self._status[0] = 0

        self._recordings: Recent[Recording] = Recent(_MOST_RECORDINGS)
        self._encoded: Recent[_Encoded] = Recent(_MOST_RECORDINGS)
        self._current: _Encoded | None = None

    def fits(self, call: Call) -> bool:
        return call.input_bytes <= self.input_bytes and call.output_bytes <= self.output_bytes

    def _output_buffer(self, call: Call) -> Buffer:
        reread = any((Area.OUTPUT, name) in call.executable.read for name in call.outputs)
        small = call.output_bytes <= _LARGEST_DIRECT_OUTPUT and self._direct_stores
        if self._shared_memory or (small and not reread) or not call.outputs:
            return self._readback
        self._outputs = self._outputs or self._backend.allocate(self.output_bytes, Memory.DEVICE)
        return self._outputs

    def commands(self, call: Call, spans: Mapping[Key, Span]) -> tuple[list[Command], Array]:
        """The commands of a run, and the contents of its parameter buffer."""
        outputs = self._output_buffer(call)
        spans = {
            **spans,
            **{
                (Area.INPUT, k): Span(self._inputs, at, n) for k, (at, n, *_) in call.inputs.items()
            },
            **{(Area.OUTPUT, k): Span(outputs, at, n) for k, (at, n, *_) in call.outputs.items()},
            (Area.STATUS, None): Span(self._readback, 0, 4),
        }
        commands: list[Command] = []
        if self._inputs is not self._upload and (size := with_headroom(call.input_bytes)):
            commands += [Copy(Span(self._upload, 0, size), Span(self._inputs, 0, size)), Barrier()]

        levels, parameters = call.executable.encode(call.numbers, spans, Span(self._inputs, 0, 0))
        commands += in_order(levels)

        if outputs is not self._readback and (size := with_headroom(call.output_bytes) - ALIGNMENT):
            source, target = (Span(buffer, ALIGNMENT, size) for buffer in (outputs, self._readback))
            commands += [Barrier(), Copy(source, target)]
        return commands, parameters

    def _encode(self, call: Call, spans: Mapping[Key, Span]) -> _Encoded:
        commands, parameters = self.commands(call, spans)
        key = tuple(commands)
        recording = self._recordings.get(key) or self._recordings.put(
            key, self._backend.record(key)
        )
        inputs = {name: staged.over(self._upload) for name, staged in call.inputs.items()}
        outputs = {name: staged.over(self._readback) for name, staged in call.outputs.items()}
        return _Encoded(parameters, recording, inputs, outputs)

    def load(
        self,
        call: Call,
        arrays: Mapping[str, Any],
        weights: Mapping[Key, Span],
        others: Mapping[Key, Span],
    ) -> _Encoded:
        """Write a run's parameters and inputs. `others` is the scratch and the caller's tensors."""
        key = (call, *map(self._backend.locate, (s._replace(size=0) for s in others.values())))
        encoded = self._encoded.get(key)
        if encoded is None:
            encoded = self._encoded.put(key, self._encode(call, {**weights, **others}))
        if encoded is not self._current:
            self._current = None
            mapped(self._upload)[: encoded.parameters.size] = encoded.parameters
            self._current = encoded
        for name, target in encoded.inputs.items():
            np.copyto(target, arrays[name])
        return encoded

    def finish(self, call: Call, encoded: _Encoded) -> dict[str, Array]:
        """Submit what was loaded, and return copies of the outputs."""
        if call.numbers:
            self._backend.wait(self._backend.submit(encoded.recording))
        if failed := int(self._status[0]):
            self._status[0] = 0
            raise FailedCheck(call.executable.checks[failed - 1].message)
        return {name: array.copy() for name, array in encoded.outputs.items()}
