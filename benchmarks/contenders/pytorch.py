"""PyTorch on CUDA: eager, as a captured graph, and compiled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import networks
from benchmarks.contenders import Contender, Model, Product
from benchmarks.prepare import Files
from benchmarks.workloads import Array, Inputs

Step = Callable[[], Tensor]


class Eager(Contender):
    def __init__(self, device: str) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError("PyTorch finds no CUDA device")
        torch.backends.cudnn.benchmark = True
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
        network = networks.build(files.workload.model, fused_attention=True).cuda()
        # Activations follow the weights' layout, from the first convolution on.
        network.to(memory_format=torch.channels_last)
        staged = {name: torch.from_numpy(array).pin_memory() for name, array in example.items()}
        resident = {name: tensor.cuda() for name, tensor in staged.items()}
        step = self.step(network, list(resident.values()))
        output = step().cpu().contiguous().pin_memory()
        stream = torch.cuda.current_stream()

        def run(inputs: Inputs) -> Array:
            for name, array in inputs.items():
                staged[name].copy_(torch.from_numpy(array))
                resident[name].copy_(staged[name], non_blocking=True)
            output.copy_(step(), non_blocking=True)
            stream.synchronize()
            return output.numpy().copy()

        return Model(run)

    def step(self, network: nn.Module, inputs: list[Tensor]) -> Step:
        """Return a function that runs the network on whatever these tensors then hold."""
        return lambda: network(*inputs)

    def matmul(self, a: Array, b: Array) -> Product:
        left, right = torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda()
        product = left @ right
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def seconds(repeats: int) -> float:
            # With the GPU already busy, the first timed launch's latency is not counted.
            torch.mm(left, right, out=product)
            start.record()
            for _ in range(repeats):
                torch.mm(left, right, out=product)
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3 / repeats

        return Product(product.cpu().numpy(), seconds)


class CudaGraph(Eager):
    def step(self, network: nn.Module, inputs: list[Tensor]) -> Step:
        # cuDNN's search and the libraries' set-up cannot be captured, so they run first.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                network(*inputs)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output: Tensor = network(*inputs)

        # The graph holds only the weights' addresses: the default argument keeps them allocated.
        def replay(weights: nn.Module = network) -> Tensor:
            graph.replay()
            return output

        return replay


class Compiled(Eager):
    def step(self, network: nn.Module, inputs: list[Tensor]) -> Step:
        torch.compiler.reset()
        for tensor in inputs:
            # Otherwise each run would copy its inputs once more, into the graph's own buffers.
            torch._dynamo.mark_static_address(tensor)
        compiled = torch.compile(network, mode="reduce-overhead", fullgraph=True, dynamic=False)

        def replay() -> Any:
            torch.compiler.cudagraph_mark_step_begin()
            return compiled(*inputs)

        return replay
