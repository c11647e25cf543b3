"""The `EPContext` nodes of a model from `ModelCompiler`, or from `ep.context_enable`.

Such a file goes to other machines and outlives this version, so it holds no compiled code: the
cache has that. Format 1 is a `ModelProto` in `ep_cache_context`, with the group's nodes and with 1
as its `model_version`. Its inputs and outputs are the node's, in order, and include the weights.
"""

import ctypes
from collections.abc import Callable

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from anygpu.errors import ModelError
from anygpu.ort.capi import graphs
from anygpu.ort.capi.api import NAME, api
from anygpu.ort.capi.graphs import Node
from anygpu.version import __version__

FORMAT = 1
_DOMAIN, _OPERATOR = "com.microsoft", "EPContext"
_INT, _STRING = 1, 5  # of `OrtOpAttrType`


def is_ours(node: Node) -> bool:
    return (
        (node.domain, node.op) == (_DOMAIN, _OPERATOR)
        and "source" in node.attributes
        and graphs.attribute_of("source", node.attributes["source"]).s == NAME.encode()
    )


def _attribute(name: str, value: int | bytes) -> int:
    if isinstance(value, bytes):
        return api.get(api.CreateOpAttr, name.encode(), value, len(value), _STRING)
    return api.get(api.CreateOpAttr, name.encode(), ctypes.byref(ctypes.c_int64(value)), 1, _INT)


def node_for(graph: int, fused: int, read_weight: graphs.WeightReader) -> int:
    """ONNX Runtime owns the result."""
    node = graphs.node_of(fused)
    model = graphs.model_of(graph, node.inputs, node.outputs, read_weight)
    expand(model)
    model.model_version = FORMAT
    values: dict[str, int | bytes] = {
        "source": NAME.encode(),
        "ep_sdk_version": __version__.encode(),
        "embed_mode": 1,
        "ep_cache_context": model.SerializeToString(),
    }
    attributes = (ctypes.c_size_t * len(values))(*map(_attribute, values, values.values()))
    inputs, outputs = (
        (ctypes.c_char_p * len(side))(*(x.name.encode() for x in side))
        for side in (model.graph.input, model.graph.output)
    )
    names = (x.encode() for x in (_OPERATOR, _DOMAIN, node.name))
    lists = inputs, len(inputs), outputs, len(outputs), attributes, len(attributes)
    try:
        return api.get(api.CreateNode, *names, *lists)
    finally:
        for attribute in filter(None, attributes):  # it clears those that it has released
            api.ReleaseOpAttr(attribute)


def _rename(graph: onnx.GraphProto, new: Callable[[str], str]) -> None:
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = new(value.name)
    for node in graph.node:
        for side in (node.input, node.output):
            side[:] = [name and new(name) for name in side]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, new)


def _contents(node: onnx.NodeProto) -> onnx.ModelProto:
    """Under the names that the node's values have now, which ONNX Runtime may have changed."""
    attributes = {x.name: x.s for x in node.attribute}
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(attributes.get("ep_cache_context", b""))
    except DecodeError:
        model = onnx.ModelProto()
    if model.model_version > FORMAT:
        raise ModelError(f"the compiled node {node.name!r} needs a later anygpu than {__version__}")
    ends = [x.name for x in (*model.graph.input, *model.graph.output)]
    if model.model_version != FORMAT or len(ends) != len(node.input) + len(node.output):
        raise ModelError(f"the compiled node {node.name!r} is damaged; compile the model again")
    outer = dict(zip(ends, (*node.input, *node.output), strict=True))
    _rename(model.graph, lambda name: outer.get(name) or f"{node.output[0]}/{name}")
    return model


def expand(model: onnx.ModelProto) -> None:
    """Put the nodes that each of ours stands for in its place."""
    opsets = {x.domain: x.version for x in model.opset_import}

    def within(graph: onnx.GraphProto) -> None:
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            if node.op_type == _OPERATOR:
                inner = _contents(node)
                nodes += inner.graph.node
                graph.initializer.extend(inner.graph.initializer)
                opsets.update((x.domain, x.version) for x in inner.opset_import)
                continue
            nodes.append(node)
            for body in (x.g for x in node.attribute if x.HasField("g")):
                within(body)
        if any(node.op_type == _OPERATOR for node in graph.node):
            graph.ClearField("node")
            graph.node.extend(nodes)

    within(model.graph)
    model.ClearField("opset_import")
    model.opset_import.extend(onnx.helper.make_opsetid(*x) for x in sorted(opsets.items()))
