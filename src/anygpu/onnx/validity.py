"""Checks a model's structure before anything is built from it.

ONNX's own checker refuses much that exporters write and runtimes accept, and sets no limits.
"""

import graphlib
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import onnx
import onnx_ir
from onnx import AttributeProto, TensorProto, helper

from anygpu import limits
from anygpu.errors import ModelError, UnsupportedError

Name = tuple[str, str, str]  # of a function: its domain, its name and its overload

_NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5}  # that the operators were written for
_SPARSE = (AttributeProto.SPARSE_TENSOR, AttributeProto.SPARSE_TENSORS)
_ITEM_FIELDS = [
    f"{kind}_data" for kind in ("float", "double", "int32", "int64", "uint64", "string")
]
_LONGEST_CYCLE = 8  # nodes that a message lists
# The operators that are not functions of the registry, which checks the attributes of the others.
_CONTROL_FLOW = {"If", "Loop", "Scan"}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _label(node: onnx.NodeProto) -> str:
    if node.name or not node.output:
        return f"node {node.name!r}"
    return f"the node that computes {node.output[0]!r}"


def _check_tensor(tensor: TensorProto, what: str) -> None:
    shape, kind = list(tensor.dims), tensor.data_type
    if kind == TensorProto.UNDEFINED or kind not in TensorProto.DataType.values():
        raise ModelError(f"{what} has the unknown type {kind}")
    if len(shape) > limits.MOST_RANK:
        raise ModelError(f"{what} has {len(shape)} axes, but the limit is {limits.MOST_RANK}")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > limits.MOST_ELEMENTS:
        raise ModelError(f"{what} has the impossible shape {shape}")

    dtype, count = onnx_ir.DataType(kind), math.prod(shape)
    is_raw = tensor.HasField("raw_data") or tensor.data_location == TensorProto.EXTERNAL
    if kind == TensorProto.STRING and is_raw:
        raise ModelError(f"{what} has strings, which cannot be stored as raw bytes")
    if tensor.data_location == TensorProto.EXTERNAL:
        for entry in tensor.external_data:
            _check_text([entry.key, entry.value])
            if entry.key in ("offset", "length") and not re.fullmatch(r"\d{1,30}", entry.value):
                raise ModelError(f"{what} has the impossible {entry.key} {entry.value!r}")
        return
    if is_raw:
        has, needs, unit = len(tensor.raw_data), -(-count * dtype.bitwidth // 8), "bytes"
    else:
        own = helper.tensor_dtype_to_field(kind)
        if stray := [name for name in _ITEM_FIELDS if name != own and getattr(tensor, name)]:
            raise ModelError(f"{what} is of type {dtype}, but has {stray[0]}")
        has, needs, unit = len(getattr(tensor, own)), count, "items"
        if kind in (TensorProto.COMPLEX64, TensorProto.COMPLEX128):
            needs = 2 * count
        elif kind != TensorProto.STRING and dtype.bitwidth in (2, 4):
            needs = -(-count * dtype.bitwidth // 8)
    if has != needs:
        raise ModelError(f"{what} has {has:,} {unit}, but {dtype}{shape} needs {needs:,}")


def _check_text(names: Iterable[str | bytes]) -> None:
    """Protocol Buffers gives bytes for a string that is not UTF-8."""
    for name in names:
        if isinstance(name, bytes):
            raise ModelError(f"the name {name!r} is not UTF-8")


def _check_distinct(names: Sequence[str], message: str) -> None:
    if len(set(names)) != len(names):
        raise ModelError(message.format(repr(Counter(names).most_common(1)[0][0])))


def _check_opsets(opsets: Iterable[onnx.OperatorSetIdProto]) -> set[str]:
    """Returns their domains."""
    installed = {
        "": onnx.defs.onnx_opset_version(),
        "ai.onnx.ml": onnx.defs.onnx_ml_opset_version(),
    }
    versions = {_domain(opset.domain): opset.version for opset in opsets}
    _check_text(versions)
    for domain in versions.keys() & _NEWEST_OPSETS.keys():
        newest = max(_NEWEST_OPSETS[domain], installed[domain])
        if not 1 <= versions[domain] <= newest:
            raise ModelError(
                f"it has the unknown opset {versions[domain]} of {domain or 'ai.onnx'}, "
                f"where the known ones are 1 to {newest}"
            )
    return set(versions)


def _check_control_flow(node: onnx.NodeProto) -> None:
    for x in node.attribute:
        is_graph = x.name in ("body", "then_branch", "else_branch")
        others = AttributeProto.INT if x.name == "num_scan_inputs" else AttributeProto.INTS
        if x.type != (kind := AttributeProto.GRAPH if is_graph else others):
            raise ModelError(
                f"the attribute {x.name!r} of {_label(node)} must be of type "
                f"{AttributeProto.AttributeType.Name(kind)}"
            )


class _Call(NamedTuple):
    function: Name
    nesting: int


class _Body:
    """The model's graph or a function, with all its subgraphs."""

    def __init__(self, domains: Collection[str], functions: Collection[Name], own: bool) -> None:
        self._domains, self._functions, self._own = domains, functions, own
        self.nodes = self.nesting = 0
        self.calls: Counter[_Call] = Counter()

    def check_graph(self, graph: onnx.GraphProto, nesting: int) -> dict[str, onnx.NodeProto]:
        """Returns the names that it reads from around it, each with a reader."""
        if nesting > limits.MOST_NESTING:
            raise ModelError(f"its subgraphs are nested more than {limits.MOST_NESTING} deep")
        self.nesting = max(self.nesting, nesting)
        if graph.sparse_initializer:
            raise UnsupportedError(
                f"the sparse weights {graph.sparse_initializer[0].values.name!r}"
            )
        for weight in graph.initializer:
            _check_tensor(weight, f"the weight {weight.name!r}")
        inputs, outputs = ([x.name for x in side] for side in (graph.input, graph.output))
        _check_text([*inputs, *outputs])
        _check_distinct(inputs, "it has two inputs named {}")
        given = {*inputs, *(weight.name for weight in graph.initializer)}
        return self.check_nodes(graph.node, given, outputs, nesting)

    def check_nodes(
        self, nodes: Sequence[onnx.NodeProto], given: set[str], outputs: list[str], nesting: int
    ) -> dict[str, onnx.NodeProto]:
        self.nodes += len(nodes)
        makers: dict[str, int] = {}
        reads = []
        for number, node in enumerate(nodes):
            reads.append(dict.fromkeys(filter(None, node.input), node) | self._node(node, nesting))
            for name in filter(None, node.output):
                if name in given or name in makers:
                    raise ModelError(f"the value {name!r} is defined twice")
                makers[name] = number
        for name in outputs:
            if not name or (name not in given and name not in makers):
                raise ModelError(f"nothing computes the output {name!r}")

        sources = {n: [makers[x] for x in names if x in makers] for n, names in enumerate(reads)}
        if any(source >= n for n, each in sources.items() for source in each):
            try:
                graphlib.TopologicalSorter(sources).prepare()
            except graphlib.CycleError as error:
                cycle = [_label(nodes[number]) for number in error.args[1][:-1]]
                listed = ", ".join(cycle[:_LONGEST_CYCLE]) + ", ..." * (len(cycle) > _LONGEST_CYCLE)
                raise ModelError(f"it has a cycle, through {listed}") from None
        outer = ((name, node) for names in reads for name, node in names.items())
        return {name: node for name, node in outer if name not in given and name not in makers}

    def _node(self, node: onnx.NodeProto, nesting: int) -> dict[str, onnx.NodeProto]:
        """Returns what its subgraphs read from around them."""
        domain, operator, attributes = _domain(node.domain), node.op_type, node.attribute
        names = [x.name for x in attributes]
        _check_text([domain, operator, *names])
        if (domain, operator, node.overload) in self._functions:
            self.calls[_Call((domain, operator, node.overload), nesting)] += 1
        elif domain not in self._domains:
            raise ModelError(f"it imports no opset for the domain {domain!r} of {_label(node)}")
        elif not domain and operator in _CONTROL_FLOW:
            _check_control_flow(node)
        if len(names) > 1:
            _check_distinct(names, "a node has two attributes named {}")

        reads: dict[str, onnx.NodeProto] = {}
        for x in attributes:
            if x.ref_attr_name:
                if not self._own:
                    raise ModelError(f"{_label(node)} refers to an attribute of no function")
            elif x.type in _SPARSE:
                raise UnsupportedError(f"a sparse tensor in {_label(node)}")
            elif x.type in (AttributeProto.TENSOR, AttributeProto.TENSORS):
                for tensor in [x.t] if x.type == AttributeProto.TENSOR else x.tensors:
                    _check_tensor(tensor, f"the attribute {x.name!r} of {_label(node)}")
            elif x.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
                for graph in [x.g] if x.type == AttributeProto.GRAPH else x.graphs:
                    reads |= self.check_graph(graph, nesting + 1)
        return reads


def _check_closed(reads: dict[str, onnx.NodeProto]) -> None:
    for name, node in reads.items():
        raise ModelError(f"{_label(node)} reads {name!r}, which nothing computes")


def _check_expansion(main: _Body, functions: dict[Name, _Body]) -> None:
    """Count what inlining would make, from the functions that call no other upwards."""
    callees = {name: [call.function for call in body.calls] for name, body in functions.items()}
    try:
        order = list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as error:
        raise ModelError(
            f"it has a cycle: the function {error.args[1][0][1]!r} calls itself"
        ) from None

    depths: dict[_Body, int] = {}
    for body in (*map(functions.__getitem__, order), main):
        depths[body] = 0
        for (name, nesting), count in body.calls.items():
            callee = functions[name]
            body.nodes = min(body.nodes + count * callee.nodes, limits.MOST_NODES + 1)
            body.nesting = max(body.nesting, nesting + callee.nesting)
            depths[body] = max(depths[body], depths[callee] + 1)
        if depths[body] > limits.MOST_CALL_DEPTH:
            raise ModelError(f"its functions call each other over {limits.MOST_CALL_DEPTH} deep")
        if body.nesting > limits.MOST_NESTING:
            raise ModelError(f"its subgraphs are nested more than {limits.MOST_NESTING} deep")
    # The inliner also expands the calls within functions that nothing calls.
    called = {call.function for body in depths for call in body.calls}
    unused = (body.nodes for name, body in functions.items() if name not in called)
    if main.nodes + sum(unused) > limits.MOST_NODES:
        inlined = " once its functions are inlined" * bool(functions)
        raise ModelError(f"it has more than {limits.MOST_NODES:,} nodes{inlined}")


def check(proto: onnx.ModelProto, label: str) -> None:
    """Raises ModelError for what is wrong or beyond the limits."""
    names = {(_domain(x.domain), x.name, x.overload): x for x in proto.functions}
    try:
        domains = _check_opsets(proto.opset_import)
        # Inlining adds the functions' opsets to the model's.
        domains = domains.union(*(_check_opsets(x.opset_import) for x in proto.functions))
        functions = {name: _Body(domains, names, True) for name in names}
        for name, x in names.items():
            _check_closed(functions[name].check_nodes(x.node, {*x.input}, [*x.output], 0))
            for default in x.attribute_proto:
                if default.type == AttributeProto.TENSOR:
                    _check_tensor(default.t, f"the attribute {default.name!r} of {x.name!r}")
        main = _Body(domains, names, False)
        _check_closed(main.check_graph(proto.graph, 0))
        _check_expansion(main, functions)
    except ModelError as fault:
        raise ModelError(f"{label} is not valid: {fault}") from None
    except UnsupportedError as what:
        raise UnsupportedError(f"{label} has {what}; only dense ones are supported") from None
