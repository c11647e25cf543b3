"""The least and the greatest value of an output, as far as a model's last nodes show them."""

import functools
import math
import operator

import onnx_ir

from anygpu.onnx.tasks import constant_of

Span = tuple[float, float]

_ANY = (-math.inf, math.inf)
_DEEPEST = 32  # nodes
_SQUASHING = {
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "Softmax", "Hardmax"), (0, 1)),
    **dict.fromkeys(("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"), (0, 1)),
    **dict.fromkeys(("And", "Or", "Xor", "Not"), (0, 1)),
    **dict.fromkeys(("Tanh", "Softsign"), (-1, 1)),
}
# These move, pick, round or average the elements of their first input.
_KEEPING = {
    *("Identity", "Cast", "Dropout", "Round", "QuantizeLinear", "DequantizeLinear"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Slice", "Split", "Gather", "DepthToSpace", "Resize", "Upsample", "GridSample"),
    *("MaxPool", "AveragePool", "ReduceMax", "ReduceMin", "ReduceMean"),
}
_ARITHMETIC = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
}


def span_of(output: onnx_ir.Value) -> Span:
    """Either end is infinite if it is not known."""

    @functools.cache
    def span(value: onnx_ir.Value | None, depth: int) -> Span:
        if value is None or depth > _DEEPEST:
            return _ANY
        if (constant := constant_of(value)) is not None:
            return (float(constant.min()), float(constant.max())) if constant.size else _ANY
        node = value.producer()
        if node is None or node.domain:
            return _ANY
        if node.op_type in _SQUASHING:
            return _SQUASHING[node.op_type]
        return _of_node(node, [span(x, depth + 1) for x in node.inputs])

    low, high = span(output, 0)
    return round(low, 4), round(high, 4)  # 1 / 255 in float32 is not quite that


def _of_node(node: onnx_ir.Node, inputs: list[Span]) -> Span:
    name = node.op_type
    if name in _KEEPING and inputs:
        return inputs[0]
    if name == "Clip" and inputs:
        (low, high), (floor, _), (_, ceiling) = [*inputs, _ANY, _ANY][:3]
        floor = node.attributes.get_float("min", floor)
        ceiling = node.attributes.get_float("max", ceiling)
        return min(max(low, floor), ceiling), min(max(high, floor), ceiling)
    if name in _ARITHMETIC and len(inputs) == 2:
        (a, b), is_known = inputs, all(math.isfinite(end) for x in inputs for end in x)
        if is_known and not (name == "Div" and b[0] <= 0 <= b[1]):
            ends = [_ARITHMETIC[name](x, y) for x in a for y in b]
            return min(ends), max(ends)
    if name in ("Concat", "Mean", "Where") and (parts := inputs[name == "Where" :]):
        return min(low for low, _ in parts), max(high for _, high in parts)
    if name in ("Min", "Max") and inputs:
        pick = min if name == "Min" else max
        return pick(low for low, _ in inputs), pick(high for _, high in inputs)
    return _ANY
