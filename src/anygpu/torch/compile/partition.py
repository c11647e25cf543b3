"""Cuts a graph into segments, with eager calls between them for what cannot be lowered.

Even stages are eager and odd ones are segments, and a node takes the first stage that it can.
Views and arithmetic on sizes belong to none: each side that needs one computes it for itself.
"""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import SymInt
from torch.fx import Graph, GraphModule, Node

from anygpu.errors import UnsupportedError
from anygpu.kernels.problem import Order
from anygpu.torch.compile import nodes
from anygpu.torch.compile.segment import Segment, in_order
from anygpu.torch.tracing.trace import order_of

aten = torch.ops.aten

# Their operands are stored in any case, so a cut before one costs little.
_PRODUCTS = {aten.mm.default, aten.bmm.default, aten.convolution_backward.default}
_RELEASES, _SMALLEST_RELEASE = 4, 16 << 20


def traced_order(node: Node) -> Order:
    """That of the axes in memory, as PyTorch assumed it when it made the graph."""
    return order_of([nodes.hint(stride) for stride in nodes.example_value(node).stride()])


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def _is_size_arithmetic(node: Node) -> bool:
    if node.op != "call_function" or node.target not in nodes.ON_SIZES:
        return False
    likes = [nodes.example_value(x) for x in (node, *node.all_input_nodes)]
    return all(isinstance(x, int | SymInt) or nodes.is_on_device(x) for x in likes)


def _writes(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _base(node: Node) -> Node:
    return _base(node.all_input_nodes[0]) if _is_view(node) else node


def _bytes(node: Node) -> int:
    like = nodes.example_value(node)
    try:
        is_tensor = nodes.is_on_device(like)
        return math.prod(map(nodes.hint, like.shape)) * like.itemsize if is_tensor else 0
    except UnsupportedError:
        return 0


def releasing_cuts(backward: Graph, activations: Collection[str]) -> set[Node]:
    """Where to start new segments, so that gradients can take the memory of spent activations."""
    readers = (x for x in backward.nodes if not _is_view(x))
    last_readers = {_base(x): node for node in readers for x in node.all_input_nodes}
    spent = dict.fromkeys(backward.nodes, 0)
    for x, reader in last_readers.items():
        spent[reader] += _bytes(x) if x.op == "placeholder" and x.name in activations else 0
    share, waiting, cuts = max(sum(spent.values()) / _RELEASES, _SMALLEST_RELEASE), 0, set()
    for node, size in spent.items():
        if waiting >= share and node.target in _PRODUCTS:
            cuts.add(node)
            waiting = 0
        waiting += size
    return cuts


class _Partition:
    def __init__(
        self, graph: Graph, orders: Mapping[int, Order | None], cuts: Collection[Node]
    ) -> None:
        self._nodes: list[Node] = list(graph.nodes)
        self._output = self._nodes.pop()
        self._free: set[Node] = set()
        self._stage: dict[Node, int] = {}
        earliest = 0
        for node in self._nodes:
            if node in cuts:
                earliest = max(self._stage.values()) + 1
            self._place(node, earliest)
        self._place_writes()
        self._eager = {x for x in self._nodes if x not in self._free and self._stage[x] % 2 == 0}
        self._bodies = {
            stage: self._with_free_inputs(x for x in self._nodes if self._is_in(x, stage))
            for stage in set(self._stage.values())
            if stage % 2
        }
        self._eager = self._with_free_inputs([*self._eager, self._output], eager=True)

        self._orders: dict[Node, Order | None] = {}
        returned: Any = self._output.args[0]
        for number, node in enumerate(returned):
            if isinstance(node, Node) and nodes.is_on_device(nodes.example_value(node)):
                wanted = orders[number] if number in orders else self._traced(node)
                self._orders[node] = self._orders.get(node) or wanted

    def _place(self, node: Node, earliest: int) -> None:
        inputs = node.all_input_nodes
        latest = max((self._stage[x] for x in inputs), default=0)
        if node.target is operator.getitem:
            is_free, is_lowered = inputs[0] in self._free, latest % 2 == 1
        else:
            is_lowered = not _writes(node) and nodes.can_lower(node)
            is_free = (is_lowered and _is_view(node)) or _is_size_arithmetic(node)
        if is_free:
            self._free.add(node)
        elif node.target is not operator.getitem:
            latest = max(latest, earliest)
        self._stage[node] = latest if is_free else latest + (latest % 2 != is_lowered)

    def _place_writes(self) -> None:
        """Inputs change last of all: in the last segment, unless an eager call still reads them."""
        latest = max(self._stage.values(), default=0)
        fused = (x for node, x in self._stage.items() if x % 2 and node not in self._free)
        last = max(fused, default=0)
        writes = [x for x in self._nodes if _writes(x)]
        copies = {x for x in writes if last and self._can_fuse_copy(x, last)}
        later = (
            node
            for node in self._nodes
            if node not in copies and (_writes(node) or self._stage[node] > last)
        )
        read_later = {_base(x) for node in later for x in node.all_input_nodes}
        for node in writes:
            is_fused = node in copies and node.args[0] not in read_later
            if is_fused:
                node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
            self._stage[node] = last if is_fused else latest + latest % 2
        for node in self._nodes:  # what uses the result of a write follows it
            if any(self._stage[x] > self._stage[node] for x in node.all_input_nodes):
                self._stage[node] = latest + latest % 2

    def _can_fuse_copy(self, node: Node, last: int) -> bool:
        if node.target is not aten.copy_.default or len(node.all_input_nodes) != 2:
            return False
        target, source = node.all_input_nodes
        return (
            target.op == "placeholder"
            and self._stage[source] == last
            and nodes.is_on_device(nodes.example_value(target))
        )

    def _is_in(self, node: Node, stage: int) -> bool:
        """A segment also gives the sizes of its own tensors, so that they need not be stored."""
        is_own = node not in self._free or node.target in nodes.SIZES_OF_TENSORS
        return is_own and self._stage[node] == stage

    def _with_free_inputs(self, roots: Iterable[Node], *, eager: bool = False) -> set[Node]:
        found, waiting = set(), list(roots)
        while waiting:
            found.add(node := waiting.pop())
            waiting += [
                x
                for x in node.all_input_nodes
                if x in self._free
                and x not in found
                and not (eager and self._stage[x] % 2 and x.target in nodes.SIZES_OF_TENSORS)
            ]
        return found

    @staticmethod
    def _traced(node: Node) -> Order | None:
        try:
            return traced_order(node)
        except UnsupportedError:
            return None

    def _segment(self, stage: int) -> tuple[list[Node], list[Node], Segment]:
        members = self._bodies[stage]
        body = [x for x in self._nodes if x in members]
        inputs = list({x: None for node in body for x in node.all_input_nodes if x not in members})
        elsewhere = self._eager.union(*(x for k, x in self._bodies.items() if k != stage))
        results: dict[Node, Order | None] = {}
        lengths = []
        for node in (x for x in body if self._is_in(x, stage)):
            users = elsewhere.intersection(node.users)
            if node in self._free:
                lengths += [node] * bool(users & self._eager)
            elif users & self._eager - {self._output}:
                results[node] = self._traced(node)
            elif users:
                results[node] = self._orders.get(node)
        return inputs, [*results, *lengths], Segment(body, inputs, results, lengths)

    def _as_traced(self, graph: Graph, node: Node, new: Node) -> Node:
        """A view rests on the strides that were traced, which an input or a result may lack."""
        like = nodes.example_value(node)
        is_viewed = any(x in self._eager and _is_view(x) for x in node.users)
        if not is_viewed or _is_view(node) or not nodes.is_on_device(like):
            return new
        if not torch._prims_common.is_non_overlapping_and_dense_or_false(like):
            return new
        order = self._traced(node)
        return new if order is None else graph.call_function(in_order, (new, order))

    def rebuilt(self) -> Graph:
        graph, known = Graph(), dict[Node, Node]()
        given = graph.placeholder("given")
        for number, node in enumerate(x for x in self._nodes if x.op == "placeholder"):
            known[node] = graph.call_function(operator.getitem, (given, number))
        graph.call_method("clear", (given,))
        for stage in range(max(self._stage.values(), default=0) + 1):
            if stage % 2 and self._bodies.get(stage):
                inputs, outputs, segment = self._segment(stage)
                call = graph.call_function(_calling(segment), tuple(known[x] for x in inputs))
                for number, node in enumerate(outputs):
                    known[node] = graph.call_function(operator.getitem, (call, number))
            for node in self._nodes:
                if node in self._eager and self._stage[node] == stage:
                    new = known.get(node) or graph.node_copy(node, known.__getitem__)
                    known[node] = self._as_traced(graph, node, new)
        graph.node_copy(self._output, known.__getitem__)
        return graph


def _calling(segment: Segment) -> Any:
    def run_segment(*args: Any) -> Any:  # a graph's generated code can only name functions
        return segment.run(*args)

    return run_segment


def partitioned(
    module: GraphModule, orders: Mapping[int, Order | None], cuts: Collection[Node] = ()
) -> Callable[[list[Any]], Any]:
    """A function that empties its list of inputs, so that each is freed after its last use.

    `orders` has the outputs that need not lie as they were traced. None is for any order.
    """
    rebuilt = GraphModule(module, _Partition(module.graph, orders, cuts).rebuilt())
    call: Any = functools.partial(rebuilt.forward)
    call._boxed_call = True
    return call  # type: ignore[no-any-return]
