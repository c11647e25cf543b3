"""The contenders, and what each must offer. Only a contender's own process imports its library."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.models import Array, Inputs
from benchmarks.prepare import Files
from benchmarks.workloads import Training


@dataclass(frozen=True)
class Model:
    """A loaded model. `run` goes from host arrays to a host array that the caller may keep."""

    run: Callable[[Inputs], Array]
    details: dict[str, Any] = field(default_factory=dict)
    note: str = ""


@dataclass(frozen=True)
class Kernel:
    """`seconds` repeats the kernel so many times, and returns the device's time for each."""

    result: Array
    seconds: Callable[[int], float]


@dataclass(frozen=True)
class Trainer:
    """`step` returns the loss. `check` comes first, and gives the first step's relative error."""

    step: Callable[[], float]
    check: Callable[[], float]


class Contender:
    def __init__(self, device: str) -> None:
        """Raise if the contender cannot run here. `device` is in anygpu's spelling."""

    def describe(self) -> dict[str, Any]:
        """Return the versions and the device in use."""
        raise NotImplementedError

    def load(self, files: Files, example: Inputs) -> Model:
        """Others are using the GPU, so any choice by timing must wait for the first run."""
        raise NotImplementedError

    def decoder(self, files: Files, examples: list[Inputs]) -> Model:
        """Like `load`, but the model keeps its cache. A call that has the past starts it anew."""
        raise NotImplementedError

    def trainer(self, training: Training, folder: Path) -> Trainer:
        raise NotImplementedError

    def kernel(self, operation: str, operands: list[Array]) -> Kernel:
        raise NotImplementedError

    def memory(self, files: Files, inputs: Inputs) -> tuple[Array, dict[str, int]]:
        """Run a process's only model. Return its output, and the `bytes` that it needed."""
        raise NotImplementedError

    def attention_scratch(self, length: int) -> int:
        raise NotImplementedError

    def precompile(self, files: Files, shaders: Path) -> None:
        raise NotImplementedError

    def first_result(
        self, files: Files, inputs: Inputs, caches: Path, shaders: Path | None = None
    ) -> tuple[float, Array]:
        """Return the seconds from a new process's start to its first output, and that output."""
        raise NotImplementedError


@dataclass(frozen=True)
class Entry:
    title: str
    location: str
    reads_onnx: bool = False
    cuda: bool = False
    slow_to_load: bool = False
    shares_with: str | None = None  # the contender in whose processes it runs
    default: bool = True
    device: str | None = None  # in place of the run's

    def open(self, device: str) -> Contender:
        module, name = self.location.split(".")
        kind = getattr(import_module(f"{__name__}.{module}"), name)
        contender: Contender = kind(self.device or device)
        return contender


CONTENDERS = {
    "anygpu": Entry("anygpu", "ours.AnyGpu", reads_onnx=True),
    "portable": Entry("anygpu, portable", "ours.Portable", reads_onnx=True),
    **{
        api: Entry(f"anygpu, {api}", "ours.AnyGpu", reads_onnx=True, slow_to_load=True, device=api)
        for api in ("slangpy-vulkan", "cuda")
    },
    "provider": Entry("anygpu in ONNX Runtime", "ort.AnyGpu", reads_onnx=True),
    "torch-eager": Entry("anygpu, eager", "training.Eager", slow_to_load=True),
    "torch-compiled": Entry("anygpu, compiled", "training.Compiled", slow_to_load=True),
    "webgpu": Entry("WebGPU", "ort.WebGpu", reads_onnx=True),
    "eager": Entry("Eager", "pytorch.Eager", cuda=True),
    "cuda-graph": Entry("CUDA graph", "pytorch.CudaGraph", cuda=True, shares_with="eager"),
    "compile": Entry("torch.compile", "pytorch.Compiled", cuda=True, slow_to_load=True),
    "compile-graph": Entry(
        "Graph of torch.compile",
        "pytorch.CompiledGraph",
        cuda=True,
        slow_to_load=True,
        shares_with="compile",
    ),
    "tf32": Entry("CUDA graph, TF32", "pytorch.Tf32"),
    "cpu": Entry("CPU provider", "ort.Cpu", reads_onnx=True, default=False),
}
