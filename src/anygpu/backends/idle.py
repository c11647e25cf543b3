"""A backend that exists only as capabilities: it copies in host memory, and runs no kernel."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from anygpu.backends.base import (
    ALIGNMENT,
    Buffer,
    Capabilities,
    Command,
    Copy,
    DeviceInfo,
    Memory,
    Pipeline,
    Precompiled,
    Recording,
    Refusal,
    Shader,
    Span,
    Timestamp,
    Usage,
)


class HostBuffer:
    def __init__(self, size: int, memory: Memory) -> None:
        self.size = max(-(-size // ALIGNMENT), 1) * ALIGNMENT
        self.bytes = np.zeros(self.size, np.uint8)
        self.mapped: NDArray[np.uint8] | None = None if memory is Memory.DEVICE else self.bytes


def bytes_of(span: Span) -> NDArray[np.uint8]:
    return cast(HostBuffer, span.buffer).bytes[span.offset : span.offset + span.size]


@dataclass
class _Recording:
    commands: list[Command]

    def timestamps(self) -> list[float]:
        return [0.0 for command in self.commands if isinstance(command, Timestamp)]


class IdleBackend:
    """A subclass learns from `pipelines` and `record` what a real device would be asked to run."""

    emulates_mapping = is_unified = is_lost = False
    precompiled: Precompiled | None = None

    def __init__(self, info: DeviceInfo, capabilities: Capabilities) -> None:
        self.info, self.capabilities = info, capabilities
        self.on_shortage: Callable[[], None] = lambda: None

    def check(self) -> None:
        """There is no device to fail."""

    def trim(self) -> None:
        """Python frees its memory."""

    def allocate(self, size: int, memory: Memory) -> Buffer:
        return HostBuffer(size, memory)

    def pin(self, size: int) -> Buffer | None:
        return None

    def allocated(self) -> int:
        return 0

    def locate(self, span: Span) -> tuple[object, int]:
        return None, span.offset

    def pipelines(self, shaders: Sequence[Shader]) -> list[Pipeline | Refusal]:
        return list(shaders)

    def statistics(self, shader: Shader) -> dict[str, float]:
        return {}

    def usage(self, pipeline: Pipeline) -> Usage:
        return Usage()

    def record(self, commands: Sequence[Command]) -> Recording:
        return _Recording(list(commands))

    def submit(self, recording: Recording) -> int:
        for command in cast(_Recording, recording).commands:
            if isinstance(command, Copy):
                bytes_of(command.target)[:] = bytes_of(command.source)
        return 0

    def completed(self) -> int:
        return 0

    def wait(self, ticket: int, timeout: float = math.inf) -> None:
        """All work has ended once it is submitted."""

    def close(self) -> None:
        """It has made nothing."""
