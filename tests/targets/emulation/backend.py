"""A backend that does its work in `submit`, on memory of the host."""

import threading
import time
import weakref
from dataclasses import dataclass, field

from anygpu.backends.base import Copy, DeviceInfo, Dispatch, Timestamp
from anygpu.backends.idle import IdleBackend, bytes_of
from tests.targets.emulation.kernels import Kernel
from tests.targets.profiles import PROFILES

_UNWRITTEN = 0xFF  # NaN as any float, so that a kernel cannot count on zeros


@dataclass
class _Recording:
    commands: list
    times: list = field(default_factory=list)

    def timestamps(self):
        return self.times


class EmulatedBackend(IdleBackend):
    def __init__(self, profile):
        features = tuple(sorted(PROFILES[profile].features))
        info = DeviceInfo("none:0", "", profile, "", "none", "software", "", 0, features)
        super().__init__(info, PROFILES[profile])
        self._target, self._kernels, self._buffers = profile, {}, weakref.WeakSet()
        self._ticket, self._lock = 0, threading.Lock()

    def pipelines(self, shaders):
        for shader in shaders:
            if shader not in self._kernels:
                self._kernels[shader] = Kernel(shader, self._target)
        return [self._kernels[shader] for shader in shaders]

    def allocate(self, size, memory):
        self._buffers.add(buffer := super().allocate(size, memory))
        buffer.bytes[:] = _UNWRITTEN
        return buffer

    def allocated(self):
        return sum(buffer.size for buffer in self._buffers)

    def locate(self, span):
        return span.buffer, span.offset

    def record(self, commands):
        return _Recording(list(commands))

    def submit(self, recording):
        with self._lock:
            recording.times = []
            for command in recording.commands:
                if isinstance(command, Dispatch):
                    buffers = (buffer.bytes for buffer in command.bindings)
                    command.pipeline(command.grid, [bytes_of(command.parameters), *buffers])
                elif isinstance(command, Copy):
                    bytes_of(command.target)[:] = bytes_of(command.source)
                elif isinstance(command, Timestamp):
                    recording.times.append(time.perf_counter())
            self._ticket += 1
            return self._ticket

    def completed(self):
        return self._ticket
