"""Reads ONNX Runtime's graphs back into ONNX."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, helper

from anygpu.ort.capi import values
from anygpu.ort.capi.api import api, text

_TENSOR_TYPE = 1
_IR_VERSION = 10
# By `OrtOpAttrType`. Its graphs, 7, come from the node instead.
_ATTRIBUTE_TYPES = {
    1: AttributeProto.INT,
    2: AttributeProto.INTS,
    3: AttributeProto.FLOAT,
    4: AttributeProto.FLOATS,
    5: AttributeProto.STRING,
    6: AttributeProto.STRINGS,
    8: AttributeProto.TENSOR,
}

# Given a graph and a constant that it reads, fills in the tensor.
WeightReader = Callable[[int, int, onnx.TensorProto], None]


def name_of(value: int) -> str:
    return api.get_text(api.GetValueInfoName, value) if value else ""


def is_constant(value: int) -> bool:
    return bool(api.get(api.ValueInfo_IsConstantInitializer, value))


def _tensor_type(value: int) -> int:
    """0 if it is no tensor."""
    type = api.get(api.GetValueInfoTypeInfo, value)
    is_tensor = type and api.get(api.GetOnnxTypeFromTypeInfo, type) == _TENSOR_TYPE
    return api.get(api.CastTypeInfoToTensorInfo, type) if is_tensor else 0


def element_type(value: int) -> int:
    """ONNX's number for it, or 0 if the value is no tensor of a type that we know."""
    tensor = _tensor_type(value)
    return tensor and values.ONNX_TYPES.get(api.get(api.GetTensorElementType, tensor), 0)


def declaration(value: int) -> onnx.ValueInfoProto:
    tensor, shape = _tensor_type(value), None
    if api.TensorTypeAndShape_HasShape(tensor):
        rank = api.get(api.GetDimensionsCount, tensor)
        sizes, names = (ctypes.c_int64 * rank)(), (ctypes.c_char_p * rank)()
        api.check(api.GetDimensions(tensor, sizes, rank))
        api.check(api.GetSymbolicDimensions(tensor, names, rank))
        shape = [n if n >= 0 else text(name) or None for n, name in zip(sizes, names, strict=True)]
    return helper.make_tensor_value_info(name_of(value), element_type(value), shape)


def opsets_of(graph: int) -> dict[str, int]:
    count = api.get(api.Graph_GetNumOperatorSets, graph)
    domains, versions = (ctypes.c_char_p * count)(), (ctypes.c_int64 * count)()
    api.check(api.Graph_GetOperatorSets(graph, domains, versions, count))
    return {_domain(text(name)): version for name, version in zip(domains, versions, strict=True)}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class Node(NamedTuple):
    """Values and attributes are ONNX Runtime's handles."""

    handle: int
    name: str
    domain: str
    op: str
    inputs: list[int]
    outputs: list[int]
    captured: list[int]  # what its subgraphs read from around them
    attributes: dict[str, int]
    subgraphs: dict[str, int]

    @property
    def reads(self) -> list[int]:
        return [x for x in (*self.inputs, *self.captured) if x]


def node_of(handle: int) -> Node:
    getters = api.Node_GetName, api.Node_GetDomain, api.Node_GetOperatorType
    name, domain, op = (api.get_text(getter, handle) for getter in getters)
    inputs, outputs, captured, attributes = (
        api.get_all("Node", what, handle)
        for what in ("Inputs", "Outputs", "ImplicitInputs", "Attributes")
    )
    count = api.get(api.Node_GetNumSubgraphs, handle)
    graphs, names = (ctypes.c_size_t * count)(), (ctypes.c_char_p * count)()
    if count:
        api.check(api.Node_GetSubgraphs(handle, graphs, count, names))
    subgraphs = dict(zip(map(text, names), graphs, strict=True))
    named = {api.get_text(api.OpAttr_GetName, attribute): attribute for attribute in attributes}
    named = {key: attribute for key, attribute in named.items() if key not in subgraphs}
    return Node(handle, name, _domain(domain), op, inputs, outputs, captured, named, subgraphs)


def nodes_of(graph: int) -> list[Node]:
    """In an order in which they can run."""
    return [node_of(handle) for handle in api.get_all("Graph", "Nodes", graph)]


def _bytes_of(attribute: int, type: int) -> bytes:
    size = ctypes.c_size_t()
    if status := api.ReadOpAttr(attribute, type, None, 0, ctypes.byref(size)):
        api.ReleaseStatus(status)  # it complains of the room, and says how much it needs
    buffer = ctypes.create_string_buffer(size.value)
    if size.value:
        api.check(api.ReadOpAttr(attribute, type, buffer, size.value, ctypes.byref(size)))
    return buffer.raw


def attribute_of(name: str, handle: int) -> AttributeProto:
    type = api.get(api.OpAttr_GetType, handle)
    proto = AttributeProto(name=name, type=_ATTRIBUTE_TYPES[type])
    if proto.type == AttributeProto.TENSOR:
        with api.owned("Value", api.OpAttr_GetTensorAttributeAsOrtValue, handle) as tensor:
            values.copy_to_proto(tensor, proto.t)
        return proto
    raw = _bytes_of(handle, type)
    match proto.type:
        case AttributeProto.INT:
            proto.i = np.frombuffer(raw, np.int64).item()
        case AttributeProto.INTS:
            proto.ints.extend(np.frombuffer(raw, np.int64).tolist())
        case AttributeProto.FLOAT:
            proto.f = np.frombuffer(raw, np.float32).item()
        case AttributeProto.FLOATS:
            proto.floats.extend(np.frombuffer(raw, np.float32).tolist())
        case AttributeProto.STRING:
            proto.s = raw
        case AttributeProto.STRINGS:
            proto.strings.extend(raw.split(b"\0")[:-1])
    return proto


def _write(
    proto: onnx.GraphProto,
    graph: int,
    inputs: Iterable[int],
    outputs: Sequence[int],
    around: frozenset[str],
    read_weight: WeightReader,
) -> None:
    """Whatever it reads that is neither computed in it nor `around` it is a constant."""
    nodes = nodes_of(graph)
    proto.input.extend(map(declaration, inputs))
    proto.output.extend(map(declaration, outputs))
    known = {"", *(x.name for x in proto.input)}
    known.update(name_of(x) for node in nodes for x in node.outputs)
    for value in (*(x for node in nodes for x in node.reads), *outputs):
        name = name_of(value)
        if name in known or (name in around and api.get(api.ValueInfo_IsFromOuterScope, value)):
            continue
        known.add(name)
        read_weight(graph, value, proto.initializer.add(name=name))

    for node in nodes:
        names = (map(name_of, side) for side in (node.inputs, node.outputs))
        written = proto.node.add(name=node.name, domain=node.domain, op_type=node.op)
        for field, side in zip((written.input, written.output), names, strict=True):
            field.extend(side)
        written.attribute.extend(attribute_of(*pair) for pair in node.attributes.items())
        for name, inner in node.subgraphs.items():
            body = written.attribute.add(name=name, type=AttributeProto.GRAPH).g
            ends = (api.get_all("Graph", side, inner) for side in ("Inputs", "Outputs"))
            _write(body, inner, next(ends), next(ends), around | known, read_weight)


def model_of(
    graph: int, inputs: Iterable[int], outputs: Sequence[int], read_weight: WeightReader
) -> onnx.ModelProto:
    model = onnx.ModelProto(ir_version=_IR_VERSION)
    model.opset_import.extend(helper.make_opsetid(*pair) for pair in opsets_of(graph).items())
    _write(model.graph, graph, inputs, outputs, frozenset(), read_weight)
    return model
