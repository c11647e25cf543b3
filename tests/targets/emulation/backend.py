"""A backend that does its work in `submit`, on memory of the host."""

import threading
import time
import weakref
from dataclasses import dataclass, field

import numpy as np

from anygpu.backends.base import ALIGNMENT, Copy, DeviceInfo, Dispatch, Memory, Timestamp
from tests.targets.emulation.kernels import Kernel
from tests.targets.profiles import PROFILES

_UNWRITTEN = 0xFF  # NaN as any float, so that a kernel cannot count on zeros


class _Buffer:
    def __init__(self, size, memory):
        self.size = max(-(-size // ALIGNMENT), 1) * ALIGNMENT
        self.bytes = np.full(self.size, _UNWRITTEN, np.uint8)
        self.mapped = None if memory is Memory.DEVICE else self.bytes


@dataclass
class _Recording:
    commands: list
    times: list = field(default_factory=list)

    def timestamps(self):
        return self.times


def _bytes(span):
    return span.buffer.bytes[span.offset : span.offset + span.size]


class EmulatedBackend:
    emulates_mapping, precompiled = False, None

    def __init__(self, profile):
        self.capabilities = PROFILES[profile]
        features = tuple(sorted(self.capabilities.features))
        self.info = DeviceInfo("none:0", "", profile, "", "none", "software", "", 0, features)
        self._target, self._kernels, self._buffers = profile, {}, weakref.WeakSet()
        self._ticket, self._lock = 0, threading.Lock()

    def pipelines(self, shaders):
        for shader in shaders:
            if shader not in self._kernels:
                self._kernels[shader] = Kernel(shader, self._target)
        return [self._kernels[shader] for shader in shaders]

    def allocate(self, size, memory):
        self._buffers.add(buffer := _Buffer(size, memory))
        return buffer

    def allocated(self):
        return sum(buffer.size for buffer in self._buffers)

    def locate(self, span):
        return span.buffer, span.offset

    def statistics(self, shader):
        return {}

    def record(self, commands):
        return _Recording(list(commands))

    def submit(self, recording):
        with self._lock:
            recording.times = []
            for command in recording.commands:
                if isinstance(command, Dispatch):
                    buffers = (buffer.bytes for buffer in command.bindings)
                    command.pipeline(command.grid, [_bytes(command.parameters), *buffers])
                elif isinstance(command, Copy):
                    _bytes(command.target)[:] = _bytes(command.source)
                elif isinstance(command, Timestamp):
                    recording.times.append(time.perf_counter())
            self._ticket += 1
            return self._ticket

    def completed(self):
        return self._ticket

    def wait(self, ticket, timeout=0.0):
        pass
