"""An open device."""

import os
import threading
import warnings
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from anygpu.backends.base import DeviceInfo, Feature
from anygpu.backends.vulkan.adapter import Adapter
from anygpu.backends.vulkan.backend import VulkanBackend
from anygpu.compiler.optimise import Options
from anygpu.errors import FallbackWarning, InputError
from anygpu.ir.dtypes import as_dtype
from anygpu.ir.graph import Graph, Value
from anygpu.kernels import support
from anygpu.runtime import choice, tensor
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.program import NumpyProgram, Program
from anygpu.runtime.queue import Queue
from anygpu.runtime.tensor import Tensor
from anygpu.runtime.trust import Trust

_lock = threading.Lock()
_opened: dict[tuple[str, frozenset[Feature]], tuple[Queue, Trust]] = {}


def _masked(names: Collection[str]) -> frozenset[Feature]:
    names = [*names, *os.environ.get("ANYGPU_WITHOUT", "").replace(",", " ").split()]
    if unknown := set(names) - set(Feature):
        raise InputError(f"unknown features {sorted(unknown)}; they are {', '.join(Feature)}")
    return frozenset(map(Feature, names))


def _open(adapter: Adapter, without: frozenset[Feature]) -> tuple[Queue, Trust]:
    """A device is opened once, and stays open, so that all who name it share its memory."""
    with _lock:
        key = (adapter.info.id, without)
        if key not in _opened:
            queue = Queue(VulkanBackend(adapter, without))
            _opened[key] = queue, Trust(queue)
        return _opened[key]


class Device:
    """A GPU, or the CPU.

    `spec` is a policy (`auto`, `high-performance`, `min-power`), `cpu`, or an API with an optional
    index (`vulkan`, `vulkan:1`). A policy that finds no GPU gives the CPU, with a warning.
    `without` names features of `info.features` to leave unused.
    """

    def __init__(self, spec: str = "auto", *, without: Collection[str] = ()) -> None:
        try:
            adapter = choice.choose(spec)
        except choice.NoGpu as reason:
            warnings.warn(f"running on the CPU: {reason}", FallbackWarning, stacklevel=2)
            adapter = None
        self._gpu = None if adapter is None else _open(adapter, _masked(without))
        self._queue = self._gpu[0] if self._gpu else None
        self.info: DeviceInfo = self._queue.backend.info if self._queue else choice.CPU

    def __repr__(self) -> str:
        return f"<Device {self.info.id}: {self.info.name}>"

    def tensor(self, array: ArrayLike) -> Tensor:
        """A copy of `array` in the device's memory."""
        data = np.asarray(array)
        as_dtype(data.dtype)
        return tensor.from_array(self._queue, data)

    def empty(self, shape: Sequence[int], dtype: DTypeLike = "float32") -> Tensor:
        if min(shape, default=0) < 0:
            raise InputError(f"{list(shape)} is not a shape")
        return tensor.empty(self._queue, tuple(map(int, shape)), as_dtype(dtype))

    def compile(
        self,
        graph: Graph,
        outputs: Mapping[str, Value],
        *,
        aliases: Mapping[str, str] | None = None,
        precision: str = "model",
        metacommands: bool = True,
        prefer: str | None = None,
    ) -> Program:
        """Optimise a graph and upload its constants.

        `aliases` maps an output's name to that of an input which it overwrites. `prefer` is a
        pattern for the names of kernels to use wherever they apply.
        """
        options = Options(precision, metacommands, prefer or os.environ.get("ANYGPU_PREFER"))
        if self._gpu is None:
            return NumpyProgram(graph, outputs, aliases or {})
        queue, trust = self._gpu
        return GpuProgram(queue, graph, outputs, aliases or {}, options, trust)

    def _obstacle(self, value: Value) -> str | None:
        return support.obstacle(value, self._queue.backend.capabilities) if self._queue else None
