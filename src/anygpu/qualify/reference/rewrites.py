"""Rewrites a model so that ONNX Runtime's CPU provider computes it accurately."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from anygpu.qualify.reference.subject import subgraphs

# The places among a node's inputs of each operand and its zero point. None is the node's output.
INTEGER_PRODUCTS: dict[str, dict[int | None, int]] = {
    "QLinearConv": {0: 2, 3: 5, None: 7},
    "QLinearMatMul": {0: 2, 3: 5, None: 7},
    "QGemm": {0: 2, 3: 5, None: 8},
    "ConvInteger": {0: 2, 1: 3},
    "MatMulInteger": {0: 2, 1: 3},
    "MatMulIntegerToFloat": {0: 4, 1: 5},
    "DynamicQuantizeMatMul": {1: 3},
    "QAttention": {0: 6, 1: 7},
}
_SHIFT = 128
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_NARROW = "::narrow"


def _constant(name: str, value: np.generic) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value)))


def _shifted(source: str, target: str, shift: int) -> list[onnx.NodeProto]:
    wide, amount, moved = (f"{target}::{part}" for part in ("wide", "amount", "moved"))
    kind = TensorProto.UINT8 if shift > 0 else TensorProto.INT8
    return [
        helper.make_node("Cast", [source], [wide], to=TensorProto.INT32),
        _constant(amount, np.int32(shift)),
        helper.make_node("Add", [wide, amount], [moved]),
        helper.make_node("Cast", [moved], [target], to=kind),
    ]


def _as_uint8(node: onnx.NodeProto, signed: Collection[str]) -> list[onnx.NodeProto]:
    before, after, result = [], [], node.output[0]
    for operand, zero in INTEGER_PRODUCTS[node.op_type].items():
        places = [zero] if operand is None else [operand, zero]
        if not any(x < len(node.input) and node.input[x] in signed for x in places):
            continue
        node.input.extend([""] * (zero + 1 - len(node.input)))
        for place in places:
            source, target = node.input[place], f"{result}::unsigned{place}"
            node.input[place] = target
            before += (
                _shifted(source, target, _SHIFT)
                if source
                else [_constant(target, np.uint8(_SHIFT))]
            )
        if operand is None:
            node.output[0] = f"{result}::unsigned"
            after = _shifted(node.output[0], result, -_SHIFT)
    return [*before, node, *after]


def int8_to_uint8(graph: onnx.GraphProto, outer: Collection[str] = ()) -> None:
    """Rewrite products of int8, in place, as products of uint8 with the same exact result.

    On x86 processors without VNNI, ONNX Runtime's products of signed bytes saturate at 16 bits.
    An operand is known to be signed if it or its zero point is declared so.
    """
    signed = {*outer, *(x.name for x in graph.initializer if x.data_type == TensorProto.INT8)}
    signed.update(x.name for x in graph.input if x.type.tensor_type.elem_type == TensorProto.INT8)
    rewritten = onnx.GraphProto()
    for node in graph.node:
        for inner in subgraphs(node):
            int8_to_uint8(inner, signed)
        if any(x.name == "value" and x.t.data_type == TensorProto.INT8 for x in node.attribute):
            signed.update(node.output)
        rewritten.node.extend(
            _as_uint8(node, signed) if node.op_type in INTEGER_PRODUCTS else [node]
        )
    graph.ClearField("node")
    graph.node.extend(rewritten.node)


def _cast(name: str) -> onnx.NodeProto:
    return helper.make_node("Cast", [name + _NARROW], [name], to=TensorProto.FLOAT)


def _makes_halves(node: onnx.NodeProto) -> bool:
    return any(
        x.t.data_type in _HALVES or (x.name in ("to", "dtype", "output_dtype") and x.i in _HALVES)
        for x in node.attribute
    )


def upcast_to_float32(graph: onnx.GraphProto) -> None:
    """Rewrite a float16 graph, in place, to compute in float32. Only explicit casts still round.

    Its float16 inputs and outputs become float32.
    """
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
            upcast_to_float32(inner)
        nodes.append(node)
        if _makes_halves(node):
            nodes.append(_cast(node.output[0]))
            node.output[0] += _NARROW
    widened = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.ClearField("value_info")
    graph.node.extend(widened.node)
