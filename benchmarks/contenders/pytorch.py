"""PyTorch on CUDA: eager, as a captured graph, and compiled.

cuDNN and Inductor choose kernels by timing them on a network's first run. So loading never runs a
network on its real inputs: that waits until no other process is using the GPU.
"""

import contextlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import networks
from benchmarks.contenders import Contender, Kernel, Model, Trainer
from benchmarks.contenders.training import trainer
from benchmarks.models import Array, Inputs
from benchmarks.networks.decoder import StaticLlama
from benchmarks.prepare import Files
from benchmarks.workloads import Training

Step = Callable[[], Tensor]

OPERATIONS: dict[str, Callable[..., Tensor]] = {"matmul": torch.mm, "copy": torch.clone}
COMPILING_PROCESSES = 4


class Eager(Contender):
    tf32 = False

    def __init__(self, device: str) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError("PyTorch finds no CUDA device")
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = self.tf32
        torch.set_grad_enabled(False)

    def describe(self) -> dict[str, Any]:
        return {
            # Its own class of string would make the reader of the result import torch.
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
            "device": torch.cuda.get_device_name(),
        }

    def load(self, files: Files, example: Inputs) -> Model:
        return Model(self._runner(_network(files), example))

    def decoder(self, files: Files, examples: list[Inputs]) -> Model:
        network = StaticLlama(_network(files))  # type: ignore[arg-type]
        past = list(files.inference.sizes.carried.values())
        example = {name: examples[0][name] for name in ("input_ids", "position_ids")}
        decode = self._runner(network, example)

        def run(inputs: Inputs) -> Array:
            if past[0] in inputs:
                for number, name in enumerate(past):
                    array = inputs[name]
                    network.cache(number)[:, :, : array.shape[2]].copy_(torch.from_numpy(array))
            return decode(inputs)

        return Model(run)

    def trainer(self, training: Training, folder: Path) -> Trainer:
        return trainer(training, folder, "cuda")

    def memory(self, files: Files, inputs: Inputs) -> tuple[Array, dict[str, int]]:
        # cuDNN's search would add its trials' workspaces to the peak.
        torch.backends.cudnn.benchmark = False
        network = _network(files)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        output = network(*(torch.from_numpy(x).cuda() for x in inputs.values())).cpu().numpy()
        peak, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        return output, {"bytes": peak, "reserved_bytes": reserved}

    def _runner(self, network: nn.Module, example: Inputs) -> Callable[[Inputs], Array]:
        staged = {name: torch.from_numpy(array).pin_memory() for name, array in example.items()}
        resident = {name: tensor.cuda() for name, tensor in staged.items()}
        output = _rehearse(network, list(resident.values())).cpu().contiguous().pin_memory()
        step = self.step(network, list(resident.values()))
        stream = torch.cuda.current_stream()

        def run(inputs: Inputs) -> Array:
            for name, tensor in staged.items():
                tensor.copy_(torch.from_numpy(inputs[name]))
                resident[name].copy_(tensor, non_blocking=True)
            output.copy_(step(), non_blocking=True)
            stream.synchronize()
            return output.numpy().copy()

        return run

    def step(self, network: nn.Module, inputs: list[Tensor]) -> Step:
        """Return a function that runs the network on whatever these tensors then hold."""
        return lambda: network(*inputs)

    def kernel(self, operation: str, operands: list[Array]) -> Kernel:
        function, tensors = OPERATIONS[operation], [_on_gpu(x) for x in operands]
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def seconds(repeats: int) -> float:
            # With the GPU already busy, the first timed launch's latency is not counted.
            function(*tensors)
            start.record()
            for _ in range(repeats):
                function(*tensors)
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3 / repeats

        return Kernel(function(*tensors).float().cpu().numpy().astype(operands[0].dtype), seconds)


def _on_gpu(halves: Array) -> Tensor:
    """By their bits, since PyTorch does not know NumPy's bfloat16."""
    return torch.from_numpy(halves.view("int16")).view(getattr(torch, halves.dtype.name)).cuda()


class CudaGraph(Eager):
    def step(self, network: nn.Module, inputs: list[Tensor]) -> Step:
        @cache
        def captured() -> tuple[torch.cuda.CUDAGraph, Tensor]:
            # cuDNN's search and the libraries' set-up cannot be captured, so they run first.
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(3):
                    network(*inputs)
            torch.cuda.current_stream().wait_stream(side)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                output = network(*inputs)
            return graph, output

        def replay() -> Tensor:
            graph, output = captured()
            graph.replay()
            return output

        return replay


class Tf32(CudaGraph):
    """Rounds float32 operands to ten bits, so it is shown, but is not among best CUDA."""

    tf32 = True


class _NotYet(Exception):
    """Ends the call that compiles a network, before any of it runs."""


class Compiled(Eager):
    def step(self, network: nn.Module, inputs: list[Tensor]) -> Step:
        compiled = _compiled(network, inputs, "reduce-overhead")

        def replay() -> Any:
            torch.compiler.cudagraph_mark_step_begin()
            return compiled(*inputs)

        return replay


class CompiledGraph(CudaGraph):
    """Unlike `reduce-overhead`, this checks no guards when it replays."""

    def step(self, network: nn.Module, inputs: list[Tensor]) -> Step:
        return super().step(_compiled(network, inputs, "default"), inputs)


def _compiled(network: nn.Module, inputs: list[Tensor], mode: str) -> Any:
    from torch._inductor import config, list_mode_options
    from torch._inductor.compile_fx import compile_fx

    config.compile_threads = COMPILING_PROCESSES
    for tensor in (*inputs, *network.buffers()):
        # Otherwise each run would copy them once more, into the graph's own buffers.
        torch._dynamo.mark_static_address(tensor)
    loading = True

    def backend(graph: Any, examples: list[Tensor]) -> Callable[..., Any]:
        """The backend that the mode gives, which can compile and not run."""
        options = list_mode_options(mode, dynamic=False)
        function: Any = compile_fx(graph, examples, config_patches=options)

        def guarded(*arguments: Any) -> Any:
            if loading:
                raise _NotYet
            return function(*arguments)

        return guarded

    compiled = torch.compile(network, backend=backend, fullgraph=True, dynamic=False)
    with contextlib.suppress(_NotYet):
        compiled(*inputs)
    loading = False
    return compiled


def _network(files: Files) -> nn.Module:
    inference, threads = files.inference, torch.get_num_threads()
    # While the other cores are loading too, more threads would only wait for each other.
    torch.set_num_threads(1)
    network = networks.build(inference.model, inference.dtype, fused=True).cuda()
    torch.set_num_threads(threads)
    # Activations follow the weights' layout. Without tensor cores, cuDNN's own is channels-first.
    if inference.dtype == "float16" or torch.backends.cudnn.allow_tf32:
        to_channels_last(network)
    return network


def to_channels_last(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.to(memory_format=torch.channels_last)
        elif isinstance(layer, nn.Conv3d | nn.ConvTranspose3d):
            layer.to(memory_format=torch.channels_last_3d)


def _rehearse(network: nn.Module, inputs: list[Tensor]) -> Tensor:
    """Return the network's output, having made the libraries load their kernels."""
    if not any(isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) for layer in network.modules()):
        return network(*inputs)
    # cuDNN keeps its choices by shape, so those for one more row are never used.
    output: Tensor = network(*(torch.cat([x, x[:1]]) for x in inputs))[:-1]
    torch.cuda.empty_cache()
    return output
