"""Rewrites a float16 model to compute in float32. Only its explicit casts still round."""

import onnx
from onnx import TensorProto, helper

from anygpu.qualify.subject import subgraphs

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_NARROW = "::narrow"


def _cast(name: str) -> onnx.NodeProto:
    return helper.make_node("Cast", [name + _NARROW], [name], to=TensorProto.FLOAT)


def _makes_halves(node: onnx.NodeProto) -> bool:
    return any(
        x.t.data_type in _HALVES or (x.name in ("to", "dtype", "output_dtype") and x.i in _HALVES)
        for x in node.attribute
    )


def widen(graph: onnx.GraphProto) -> None:
    """In place. Its float16 inputs and outputs become float32."""
    weights = {x.name: x for x in graph.initializer if x.data_type in _HALVES}
    nodes = [_cast(name) for name in weights]
    for tensor in weights.values():
        tensor.name += _NARROW
    for value in (*graph.input, *graph.output):
        if value.name in weights and value in graph.input:
            value.name += _NARROW
        elif value.type.tensor_type.elem_type in _HALVES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for node in graph.node:
        for inner in subgraphs(node):
            widen(inner)
        nodes.append(node)
        if _makes_halves(node):
            nodes.append(_cast(node.output[0]))
            node.output[0] += _NARROW
    widened = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.ClearField("value_info")
    graph.node.extend(widened.node)
