"""Which nodes the provider takes, and in which groups."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from onnx import TensorProto, helper

from anygpu.ir import dtypes
from anygpu.onnx.nodes import attribute_obstacle
from anygpu.onnx.registry import entry_of
from anygpu.onnx.support import CONTROL_FLOW
from anygpu.ort.capi import graphs
from anygpu.ort.capi.api import api
from anygpu.ort.capi.graphs import Node
from anygpu.ort.provider import compiled
from anygpu.ort.provider.weights import Weights
from anygpu.session.report import Fallback

# Before this, ONNX Runtime does not give a fused node what only its subgraphs read.
_PASSES_CAPTURED_VALUES = (1, 27)
_ELEMENT_TYPES = frozenset(map(helper.np_dtype_to_tensor_dtype, dtypes.ALL))


def _has_usable_type(value: int) -> bool:
    """A constant may also have one of the types that only pack weights."""
    element = graphs.element_type(value)
    if element in _ELEMENT_TYPES:
        return True
    return element not in (TensorProto.UNDEFINED, TensorProto.STRING) and graphs.is_constant(value)


def _is_numbers(value: int) -> bool:
    return graphs.element_type(value) not in (TensorProto.UNDEFINED, TensorProto.STRING)


def _computes_numbers(node: Node) -> bool:
    inputs, outputs = (filter(None, side) for side in (node.inputs, node.outputs))
    return all(map(_is_numbers, inputs)) and any(map(_is_numbers, outputs))


def _obstacle(node: Node, opsets: Mapping[str, int], weights: Weights) -> str | None:
    key = (node.domain, node.op)
    if key not in CONTROL_FLOW and not compiled.is_ours(node):
        entry = entry_of(key, opsets.get(node.domain, 0))
        if entry is None:
            return "the operator is not implemented"
        if reason := attribute_obstacle(entry.signature, [*node.attributes, *node.subgraphs]):
            return reason
    if not all(_has_usable_type(x) for x in (*node.reads, *node.outputs) if x):
        return "a type is not supported"
    return next(filter(None, map(weights.obstacle, node.reads)), None)


def _with_inner(node: Node) -> Iterator[Node]:
    yield node
    for graph in node.subgraphs.values():
        for inner in graphs.nodes_of(graph):
            yield from _with_inner(inner)


def _is_assigned(node: Node) -> bool:
    return bool(api.get_text(api.Node_GetEpName, node.handle))


def can_take(node: Node, opsets: Mapping[str, int], weights: Weights) -> bool:
    if node.captured and api.release < _PASSES_CAPTURED_VALUES:
        return False  # it then runs the node itself, and offers us the nodes within
    return not any(_is_assigned(x) or _obstacle(x, opsets, weights) for x in _with_inner(node))


def fallbacks(node: Node, opsets: Mapping[str, int], weights: Weights) -> Iterator[Fallback]:
    """What we lack, in it or within it. Strings, sequences and maps are no work for a GPU."""
    for each in _with_inner(node):
        if (
            not _is_assigned(each)
            and _computes_numbers(each)
            and (reason := _obstacle(each, opsets, weights))
        ):
            yield Fallback(each.name or each.op, each.op, reason)


def groups_of(nodes: Sequence[Node], taken: Sequence[bool]) -> list[list[Node]]:
    """As few as can be. A value starts a later group only by passing through another's node."""
    made_by: dict[str, tuple[int, bool]] = {}  # each value's group or the next, and if it is ours
    groups: dict[int, list[Node]] = defaultdict(list)
    for node, ours in zip(nodes, taken, strict=True):
        names = map(graphs.name_of, node.reads)
        sources = [made_by[name] for name in names if name in made_by]
        number = max((n + (was_ours and not ours) for n, was_ours in sources), default=0)
        made_by.update((graphs.name_of(x), (number, ours)) for x in node.outputs if x)
        if ours:
            groups[number].append(node)
    return [groups[number] for number in sorted(groups)]
