"""The interface that every backend implements."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

# Every buffer and every block of parameters starts at a multiple of this, which no API exceeds.
ALIGNMENT = 256
# The most that one dispatch can read from the parameter buffer.
PARAMETER_BYTES = 2048
# Workgroups along the first axis of a grid; further ones wrap onto the second.
GRID_WIDTH = 32768


class Feature(enum.StrEnum):
    """What a device may have above the floor. Each can be masked, to test the path without it."""

    FLOAT16 = "float16"
    FLOAT64 = "float64"
    INT8 = "int8"
    INT16 = "int16"
    INT64 = "int64"
    SUBGROUPS = "subgroups"
    DEVICE_ADDRESSES = "device-addresses"
    COOPERATIVE_MATRIX = "cooperative-matrix"
    BFLOAT16_MATRIX = "bfloat16-matrix"
    INTEGER_DOT_PRODUCT = "integer-dot-product"
    MAPPED_DEVICE_MEMORY = "mapped-device-memory"


@dataclass(frozen=True)
class DeviceInfo:
    """A device that the machine has."""

    id: str  # such as "vulkan:0"; `Device` takes it
    uuid: str
    name: str
    vendor: str
    api: str
    kind: str  # discrete, integrated, virtual, software, cpu or other
    driver: str
    memory: int  # bytes
    features: tuple[str, ...]


@dataclass(frozen=True)
class MatrixShape:
    """A product of m×k by k×n that a subgroup computes in one instruction."""

    m: int
    n: int
    k: int
    operand: str  # the names of NumPy types
    accumulator: str


@dataclass(frozen=True)
class Capabilities:
    """What kernels may use. The defaults are the minimum, which every portable kernel fits."""

    features: frozenset[Feature] = frozenset()
    threads: int = 256
    shared_memory: int = 32 * 1024
    buffers: int = 8
    binding_range: int = 2**27
    subgroup: int = 0  # the size that pipelines are pinned to, where they use subgroups
    registers: int = 96  # that a thread can fill, and neither spill nor leave its core idle
    cores: int = 16  # how many busy workgroups run side by side
    matrix_shapes: tuple[MatrixShape, ...] = ()
    unrolls: bool = True  # false for software drivers, which take seconds over an unrolled loop
    # The calibration measures these two, and the cores unless the driver counts them.
    rate: float = 100e9  # float32 operations in a second, at best
    bandwidth: float = 8e9  # bytes that a copy reads and writes in a second
    counts_cores: bool = False


def stores_singly(device: Capabilities, itemsize: int) -> bool:
    """Whether kernels can store one element of this size by itself, and so without atomics."""
    return itemsize >= 4 or (Feature.INT8 if itemsize == 1 else Feature.INT16) in device.features


class Memory(enum.Enum):
    DEVICE = enum.auto()
    MAPPED_DEVICE = enum.auto()  # device memory that the host can write; an optional feature
    UPLOAD = enum.auto()
    READBACK = enum.auto()


class Buffer(Protocol):
    """Memory that is freed once it is unreferenced and the work submitted by then has ended.

    With device addresses, it also has an `address`, to which `Backend.locate` adds the offset.
    That is signed, like every parameter, so it is negative if its top bit is set.
    """

    size: int
    mapped: NDArray[np.uint8] | None  # valid only while the buffer is referenced


class Span(NamedTuple):
    buffer: Buffer
    offset: int
    size: int


@dataclass(frozen=True)
class Shader:
    """Slang source with an entry point `run`, and the values of its specialisation constants."""

    source: str
    constants: tuple[int, ...] = ()
    subgroup: int = 0  # the subgroup size that it relies on, if any
    custom: str | None = None  # the name of a user's kernel, which may exceed the device's limits


class Precompiled(Protocol):
    """Shaders that need no compiler, and so are chosen wherever there is a choice."""

    kernels: set[str]  # the names of those that they belong to

    def __contains__(self, shader: Shader) -> bool: ...


class Pipeline(Protocol):
    """A shader that is ready to run."""


class Refusal(NamedTuple):
    """The driver has failed on a valid shader."""

    reason: str


class Usage(NamedTuple):
    """What a driver reports of a pipeline's registers."""

    spills: int = 0
    waves: int | None = None  # that a SIMD holds at once
    is_starved: bool = False  # whether they are too few to hide the waits for memory


class Dispatch(NamedTuple):
    pipeline: Pipeline
    grid: tuple[int, int, int]
    parameters: Span
    bindings: tuple[object, ...]  # from `Backend.locate`
    label: str = ""
    share: float = 0  # its estimated cost, where 1 fills a submission
    # For a slice of a grid, what the last word of its parameters must be in place of 0.
    first_group: int = 0


class Copy(NamedTuple):
    source: Span
    target: Span


class Barrier(NamedTuple):
    """Everything before it ends before anything after it begins."""


class Timestamp(NamedTuple):
    """Notes the time at which everything before it has ended."""


Command = Dispatch | Copy | Barrier | Timestamp


class Recording(Protocol):
    def timestamps(self) -> list[float]:
        """In seconds, from its last submission, which must have ended."""


class Backend(Protocol):
    """One open device with one queue. Every method may be called from any thread."""

    info: DeviceInfo
    capabilities: Capabilities
    # Whether mapped memory is a host array, whose ranges in use are copied to the device with a
    # submission and back once its end is noticed. A dispatch's parameters must then be mapped.
    emulates_mapping: bool
    # Whether the host and the device share their memory, so that nothing needs to be staged.
    is_unified: bool
    precompiled: Precompiled | None
    # Called when memory runs out, to drop what is kept only for speed. The backend then retries.
    on_shortage: Callable[[], None]

    @property
    def is_lost(self) -> bool: ...

    def check(self) -> None:
        """Raise if the device is lost or closed, or belongs to the process before a fork."""

    def allocate(self, size: int, memory: Memory) -> Buffer: ...

    def pin(self, size: int) -> Buffer | None:
        """A target for copies, whose `mapped` is the process's own and outlives the device."""

    def trim(self) -> None:
        """Return unused memory to the driver. It never raises or waits, so finalisers may call."""

    def allocated(self) -> int:
        """The bytes that it holds from the driver."""

    def locate(self, span: Span) -> tuple[object, int]:
        """How a shader reaches `span`: what to bind, if anything, and the slot's parameter."""

    def pipelines(self, shaders: Sequence[Shader]) -> list[Pipeline | Refusal]: ...

    def statistics(self, shader: Shader) -> dict[str, float]:
        """The driver's figures for a compiled shader, such as its registers, if it offers any."""

    def usage(self, pipeline: Pipeline) -> Usage: ...

    def record(self, commands: Sequence[Command]) -> Recording:
        """Commands to submit any number of times, one at a time, after all earlier submissions.

        Long work reaches the driver in several parts, which no other work comes between.
        """

    def submit(self, recording: Recording) -> int:
        """Start the work, and return the ticket that `wait` takes."""

    def completed(self) -> int:
        """The ticket of the last submission that has ended."""

    def wait(self, ticket: int, timeout: float = math.inf) -> None:
        """Until that work has ended, or for `timeout` seconds."""

    def close(self) -> None:
        """Destroy all that it has made on the device. Its work must have ended."""
