"""The contenders, and what each must offer. Only a contender's own process imports its library."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from benchmarks.prepare import Files
from benchmarks.workloads import Array, Inputs


@dataclass(frozen=True)
class Model:
    """A loaded model. `run` goes from host arrays to a host array that the caller may keep."""

    run: Callable[[Inputs], Array]
    details: dict[str, Any] = field(default_factory=dict)
    note: str = ""


@dataclass(frozen=True)
class Product:
    """`seconds` repeats the product so many times, and returns the device's time for each."""

    result: Array
    seconds: Callable[[int], float]


class Contender:
    def __init__(self, device: str) -> None:
        """Raise if the contender cannot run here. `device` is in anygpu's spelling."""

    def describe(self) -> dict[str, Any]:
        """Return the versions and the device in use."""
        raise NotImplementedError

    def load(self, files: Files, example: Inputs) -> Model:
        raise NotImplementedError

    def matmul(self, a: Array, b: Array) -> Product:
        raise NotImplementedError


@dataclass(frozen=True)
class Entry:
    title: str
    location: str
    reads_onnx: bool = False
    cuda: bool = False
    matmul_title: str | None = None
    default: bool = True

    def open(self, device: str) -> Contender:
        module, name = self.location.split(".")
        contender: Contender = getattr(import_module(f"{__name__}.{module}"), name)(device)
        return contender


CONTENDERS = {
    "anygpu": Entry("anygpu", "ours.AnyGpu", reads_onnx=True, matmul_title="anygpu"),
    "webgpu": Entry("WebGPU", "ort.WebGpu", reads_onnx=True),
    "eager": Entry("Eager", "pytorch.Eager", cuda=True, matmul_title="cuBLAS"),
    "cuda-graph": Entry("CUDA graph", "pytorch.CudaGraph", cuda=True),
    "compile": Entry("torch.compile", "pytorch.Compiled", cuda=True),
    "cpu": Entry("CPU provider", "ort.Cpu", reads_onnx=True, default=False),
}
