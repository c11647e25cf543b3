"""An open device."""

import operator
import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike, DTypeLike

from anygpu.backends.base import DeviceInfo, Span
from anygpu.backends.precompiled import Folder, Location
from anygpu.backends.vulkan.backend import VulkanBackend
from anygpu.compiler.emit import SymbolNames
from anygpu.compiler.options import Options
from anygpu.errors import FallbackWarning, InputError, UnsupportedError
from anygpu.ir.dtypes import as_dtype, native
from anygpu.ir.graph import Graph, Value, walk
from anygpu.kernels import support
from anygpu.kernels.custom.call import call_of
from anygpu.kernels.custom.metacommand import Metacommand
from anygpu.module.function import Files
from anygpu.module.plan import DispatchInfo
from anygpu.runtime.commands import CommandList, CommandQueue
from anygpu.runtime.device import choice, opening, query
from anygpu.runtime.device.examination import Gpu
from anygpu.runtime.device.query import Operand, Support
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.memory import tensor
from anygpu.runtime.memory.buffer import Buffer
from anygpu.runtime.memory.tensor import MemoryName, Tensor
from anygpu.runtime.plans import Owner
from anygpu.runtime.program import NumpyProgram, Program

if TYPE_CHECKING:
    from anygpu.compiler.compilation import Compilation


def options_of(
    precision: str, metacommands: bool | Sequence[Metacommand], prefer: str | None = None
) -> Options:
    prefer = prefer or os.environ.get("ANYGPU_PREFER")
    if isinstance(metacommands, bool):
        return Options(precision, metacommands, prefer)
    if not isinstance(metacommands, Sequence) or not all(
        isinstance(x, Metacommand) for x in metacommands
    ):
        raise InputError(f"metacommands is a bool or a list of Metacommands, not {metacommands!r}")
    return Options(precision, True, prefer, tuple(x._implementation for x in metacommands))


class Device:
    """A GPU, or the CPU. Devices opened with the same arguments share their memory.

    Args:
        spec: `"auto"`, `"high-performance"` or `"min-power"`, which give the CPU and a warning if
            there is no GPU; `"cpu"`; or an API with an optional index: `"vulkan"`, `"vulkan:1"`,
            `"d3d12"`, `"metal"`, `"cuda"`, `"slangpy-vulkan"`.
        without: Names from `info.features` to leave unused.
        shaders: A folder from `anygpu precompile`.
        priority: `"low"` asks the driver to put other programs first, and stops waits from polling.
            By default `ANYGPU_PRIORITY`.
        memory_limit: A cap on `memory_used`, in bytes or like `"2G"`. By default
            `ANYGPU_MEMORY_LIMIT`.

    Attributes:
        info: Its `DeviceInfo`.
        capabilities: The limits that custom kernels must keep to, or None for the CPU.
        queue: Its `CommandQueue`.
    """

    # What opens it again, here or in another process. An application's device has none.
    _arguments: Mapping[str, Any] | None = None

    def __init__(
        self,
        spec: str = "auto",
        *,
        without: Collection[str] = (),
        shaders: Location | None = None,
        priority: str | None = None,
        memory_limit: int | str | None = None,
    ) -> None:
        wished = opening.wishes(without, shaders, priority, memory_limit)
        self._arguments = {
            "spec": spec,
            "without": [str(name) for name in without],
            "shaders": shaders and os.path.abspath(shaders),
            "priority": priority,
            "memory_limit": memory_limit,
        }
        try:
            adapter = choice.choose(spec, wished)
        except choice.NoGpu as reason:
            warnings.warn(f"running on the CPU: {reason}", FallbackWarning, stacklevel=2)
            adapter = None
        self._attach(None if adapter is None else opening.shared(adapter, wished))

    @classmethod
    def _of(cls, gpu: Gpu) -> "Device":
        """On any backend, as it is: no policy chooses it, and no self-test is run."""
        device = cls.__new__(cls)
        device._attach(gpu)
        return device

    def _attach(self, gpu: Gpu | None) -> None:
        self._gpu = gpu
        self._queue = gpu[0] if gpu else None
        self.info: DeviceInfo = self._queue.backend.info if self._queue else choice.CPU
        self.capabilities = self._queue.backend.capabilities if self._queue else None
        self.queue = CommandQueue(self._queue)

    def __repr__(self) -> str:
        return f"<Device {self.info.id}: {self.info.name}>"

    @property
    def has_low_priority(self) -> bool:
        """Whether the driver granted low priority. Only Vulkan drivers can."""
        backend = self._queue and self._queue.backend
        return isinstance(backend, VulkanBackend) and backend.device.has_low_priority

    @property
    def is_lost(self) -> bool:
        """Whether the driver has reset the device. A new `Device` reopens the GPU."""
        return self._queue is not None and self._queue.backend.is_lost

    @property
    def memory_used(self) -> int:
        """The bytes that anygpu holds from the driver: for weights, tensors, scratch and copies."""
        return 0 if self._queue is None else self._queue.backend.allocated()

    def buffer(self, size: int, memory: MemoryName = "device") -> Buffer:
        """`size` bytes that are not initialised.

        Kernels work fastest on `device` memory. The host can map `upload` and `readback` memory.
        """
        if (size := operator.index(size)) < 0:
            raise InputError(f"a buffer cannot have {size} bytes")
        return Buffer(
            self._queue, Span(tensor.allocate(self._queue, size, memory), 0, size), memory
        )

    def tensor(self, array: ArrayLike, memory: MemoryName = "device") -> Tensor:
        """A copy of `array`, in a buffer of its own."""
        data = native(array)
        if self._queue is not None and memory == "device":
            buffer = self._queue.filled_by_host(data.nbytes)
            result = Tensor(self._queue, buffer, memory, as_dtype(data.dtype), data.shape)
        else:
            result = self.empty(data.shape, data.dtype, memory)
        result._fill(data)
        return result

    def empty(
        self, shape: Sequence[int], dtype: DTypeLike = "float32", memory: MemoryName = "device"
    ) -> Tensor:
        """A tensor in a buffer of its own, which is not initialised."""
        return tensor.empty(self._queue, tensor.layout(shape, None)[0], as_dtype(dtype), memory)

    def commands(self) -> CommandList:
        """An empty list, for `queue.submit`."""
        return CommandList(self._queue, self.compile)

    def compile(
        self,
        graph: Graph,
        outputs: Mapping[str, Value],
        *,
        aliases: Mapping[str, str] | None = None,
        precision: str = "model",
        metacommands: bool | Sequence[Metacommand] = True,
        prefer: str | None = None,
    ) -> Program:
        """Optimise a graph, and upload its constants.

        Args:
            outputs: The values to compute, by name.
            aliases: Maps an output's name to that of an input which it overwrites.
            precision: `"model"`, or `"fp16"` to use float16 where that is safe.
            metacommands: False allows only the portable kernels. A list adds your own.
            prefer: A pattern for the names of kernels to use wherever they apply.
        """
        options = options_of(precision, metacommands, prefer)
        if self._gpu is None:
            return NumpyProgram(graph, outputs, aliases or {})
        return self._program(self._compilation(graph, outputs, aliases or {}, options))

    def _compilation(
        self,
        graph: Graph,
        outputs: Mapping[str, Value],
        aliases: Mapping[str, str],
        options: Options,
        files: Files | None = None,
        names: SymbolNames | None = None,
    ) -> "Compilation":
        from anygpu.compiler.compilation import Compilation  # a warm start does without it

        assert self._gpu is not None
        target = self._gpu[1].target(options)
        return Compilation(target, graph, outputs, aliases, options, files, names)

    def _program(self, compilation: "Compilation", owner: Owner | None = None) -> GpuProgram:
        assert self._queue is not None
        return GpuProgram.of(self._queue, compilation, owner)

    def _identity(self) -> str | None:
        """All that a module depends on of this device. None if its modules are not to be kept."""
        if self._queue is None:
            return None
        backend = self._queue.backend
        capabilities = {
            **vars(backend.capabilities),
            "features": sorted(backend.capabilities.features),
        }
        folder = sorted(x.digests) if isinstance(x := backend.precompiled, Folder) else None
        return repr((self.info, capabilities, folder, sorted(self._queue.tuned.known.items())))

    def query(
        self,
        operation: Callable[..., Value | Sequence[Value]],
        *operands: Operand,
        precision: str = "model",
        metacommands: bool | Sequence[Metacommand] = True,
    ) -> Support:
        """Whether `operation` can run on such operands, and its kernels. No shader is compiled.

        An operand is a (shape, type), or an array for a constant. A meta-command that this device
        has not been tested on yet is taken to pass.
        """
        options, values = options_of(precision, metacommands), query.operands_of(operands)
        try:
            results = operation(*values)
            results = [results] if isinstance(results, Value) else results
            if self._gpu is None:
                reason = next(filter(None, map(self._obstacle, walk(results))), None)
                return Support(() if reason else (DispatchInfo("numpy", False, ()),), reason)
            queue, trust = self._gpu
            outputs = {str(number): value for number, value in enumerate(results)}
            capabilities = queue.backend.capabilities
            return Support(query.dispatches(outputs, capabilities, options, trust.presumed))
        except (InputError, UnsupportedError) as error:
            return Support(reason=str(error))

    def _obstacle(self, value: Value) -> str | None:
        if self.capabilities is not None:
            return support.obstacle(value, self.capabilities)
        return call.obstacle(None) if (call := call_of(value)) else None
