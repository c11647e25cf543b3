"""Has PyTorch derive the forward and the backward graph, and compiles each."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from anygpu.errors import UnsupportedError
from anygpu.kernels.problem import Order
from anygpu.torch.compile import nodes, skip_frames
from anygpu.torch.compile.partition import partitioned, releasing_cuts, traced_order
from anygpu.torch.eager.decompose import decompositions
from anygpu.torch.lowerings.registry import LOWERINGS
from anygpu.torch.patches.wrapping import around
from anygpu.torch.runtime import context

aten = torch.ops.aten

# The partitioner does not take these for views, until they are spelled as others.
_UNKNOWN_VIEWS = (aten.transpose.int, aten._unsafe_view.default, aten.detach.default)


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """Those that are known to trace. Any other operator decomposes as it runs, between segments."""
    core = core_aten_decompositions()
    return {op: core[op] for op in _UNKNOWN_VIEWS} | {
        op: function
        for op, function in decompositions().items()
        if op not in LOWERINGS and not op.is_view and (op in core or torch.Tag.pointwise in op.tags)
    }


def _outputs(module: GraphModule) -> Sequence[Any]:
    return module.graph.output_node().args[0]  # type: ignore[return-value]


def _layout(node: object) -> tuple[list[int], Order] | None:
    if not isinstance(node, Node) or not nodes.is_on_device(like := nodes.example_value(node)):
        return None
    try:
        return [nodes.hint(size) for size in like.shape], traced_order(node)
    except UnsupportedError:
        return None


class _Compilers:
    def __init__(self) -> None:
        self._inputs: list[tuple[list[int], Order] | None] = []
        self._saved = range(0)
        self._activations: set[str] = set()

    def split(self, joint: GraphModule, inputs: Any, **options: Any) -> Any:
        with config.patch(recompute_views=True):  # a saved view would cost an eager call
            forward, backward = min_cut_rematerialization_partition(joint, inputs, **options)
        self._saved = range(options["num_fwd_outputs"], len(_outputs(forward)))
        saved = _outputs(forward)[self._saved.start :]
        self._activations = {x.name for x in saved if x.op != "placeholder"}
        self._inputs = [_layout(x) for x in forward.graph.find_nodes(op="placeholder")]
        return forward, backward

    def inference(self, module: GraphModule, _: object) -> Any:
        return partitioned(module, {})

    def forward(self, module: GraphModule, _: object) -> Any:
        """Nobody sees what is saved for backward, so it may stay channels-last."""
        return partitioned(module, dict.fromkeys(self._saved))

    def backward(self, module: GraphModule, _: object) -> Any:
        """A gradient that lies as its input does needs no copy to become its `grad`."""
        pairs = enumerate(zip(self._inputs, map(_layout, _outputs(module)), strict=False))
        orders = {i: x[1] for i, (x, grad) in pairs if x and grad and x[0] == grad[0]}
        return partitioned(module, orders, releasing_cuts(module.graph, self._activations))


def compile_graph(module: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    """The modes and options of `torch.compile` are Inductor's, and mean nothing here."""
    if context.current().queue is None:
        return module.forward
    compilers = _Compilers()
    return aot_autograd(
        inference_compiler=compilers.inference,
        fw_compiler=compilers.forward,
        bw_compiler=compilers.backward,
        partition_fn=compilers.split,
        decompositions=_decompositions(),
        keep_inference_input_mutations=True,
    )(module, inputs)


def _by_default(inductor: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Inductor, which `torch.compile` takes unless told otherwise, knows nothing of the device."""
    _, module, inputs = args
    likes = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    if any(map(nodes.is_on_device, (*inputs, *likes))):
        return compile_graph(module, inputs)
    return inductor(*args, **options)


def register() -> None:
    around(torch._TorchCompileInductorWrapper, "__call__", _by_default)
    skip_frames.skip_package("anygpu.torch")
    torch._dynamo.register_backend(compile_graph, name="anygpu")
