"""How far a model looks along one axis of an input, which decides whether that can be cut up."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

import onnx_ir

from anygpu.onnx.fields import Field
from anygpu.onnx.tasks import Operand, constant_of, tasks_of

_ELEMENTWISE = {
    *("Abs", "Neg", "Sign", "Ceil", "Floor", "Round", "Sqrt", "Reciprocal", "Exp", "Log", "Erf"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "IsNaN", "IsInf"),
    *("Relu", "LeakyRelu", "PRelu", "ThresholdedRelu", "Elu", "Selu", "Celu", "Gelu", "Mish"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Swish", "Softplus", "Softsign", "Shrink", "Clip"),
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Sum", "Mean", "Min", "Max", "Where"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "And", "Or", "Xor", "Not"),
    *("Identity", "Cast", "CastLike", "QuantizeLinear", "DequantizeLinear"),
}
_RANDOM = ("Random", "Bernoulli", "Multinomial")


class _Mixes(Exception):
    """A node joins, picks or reorders elements along the whole axis."""


# The field of a node's outputs, from that of its first input and the opset. None if not known.
Rule = Callable[[onnx_ir.Node, Field, int], Field | None]
_RULES: dict[str, Rule] = {}


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _listed(node: onnx_ir.Node, name: str, position: int) -> list[float] | None:
    """An attribute that later opsets have as an input. None if it is computed."""
    if name in node.attributes:
        return list(node.attributes[name].value)
    if len(node.inputs) <= position or node.inputs[position] is None:
        return []
    constant = constant_of(node.inputs[position])
    return None if constant is None else constant.ravel().tolist()


def _apart_from(x: Field, axes: Collection[float]) -> Field:
    if x.axis in (axis % x.rank for axis in axes):
        raise _Mixes
    return x


def _without(x: Field, axes: Collection[float]) -> Field:
    before = sum(axis % x.rank < x.axis for axis in axes)
    return replace(_apart_from(x, axes), rank=x.rank - len(axes), axis=x.axis - before)


@_rule("Concat", "Split")
def _on_one_axis(node: onnx_ir.Node, x: Field, opset: int) -> Field:
    return _apart_from(x, [node.attributes.get_int("axis", 0)])


@_rule("Softmax", "LogSoftmax", "Hardmax", "LpNormalization")
def _softmax(node: onnx_ir.Node, x: Field, opset: int) -> Field:
    if opset >= 13 or node.op_type == "LpNormalization":
        return _apart_from(x, [node.attributes.get_int("axis", -1)])
    return _apart_from(x, range(node.attributes.get_int("axis", 1) % x.rank, x.rank))


@_rule("LayerNormalization", "RMSNormalization")
def _layer_norm(node: onnx_ir.Node, x: Field, opset: int) -> Field:
    return _apart_from(x, range(node.attributes.get_int("axis", -1) % x.rank, x.rank))


@_rule("InstanceNormalization", "GroupNormalization", "GlobalAveragePool", "GlobalMaxPool")
def _of_each_picture(node: onnx_ir.Node, x: Field, opset: int) -> Field:
    return _apart_from(x, range(1, x.rank))


@_rule("BatchNormalization", "LRN")
def _of_each_channel(node: onnx_ir.Node, x: Field, opset: int) -> Field:
    return _apart_from(x, range(x.rank) if node.attributes.get_int("training_mode", 0) else [1])


@_rule("Dropout")
def _dropout(node: onnx_ir.Node, x: Field, opset: int) -> Field | None:
    return x if _listed(node, "training_mode", 2) in ([], [False]) else None


@_rule("MatMul")
def _matmul(node: onnx_ir.Node, x: Field, opset: int) -> Field | None:
    return _apart_from(x, [-1]) if len(_weight_shape(node)) == 2 else None


@_rule("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2")
@_rule("ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp", "ArgMax", "ArgMin")
def _reduce(node: onnx_ir.Node, x: Field, opset: int) -> Field | None:
    is_arg = node.op_type.startswith("Arg")
    axes = [node.attributes.get_int("axis", 0)] if is_arg else _listed(node, "axes", 1)
    if axes is None:
        return None
    keeps = node.attributes.get_int("keepdims", 1)
    return (_apart_from if keeps else _without)(x, axes or range(x.rank))


@_rule("CumSum")
def _cumulative(node: onnx_ir.Node, x: Field, opset: int) -> Field | None:
    return _apart_from(x, axes) if (axes := _listed(node, "axis", 1)) else None


@_rule("Squeeze")
def _squeeze(node: onnx_ir.Node, x: Field, opset: int) -> Field | None:
    return _without(x, axes) if (axes := _listed(node, "axes", 1)) else None


@_rule("Unsqueeze")
def _unsqueeze(node: onnx_ir.Node, x: Field, opset: int) -> Field | None:
    if not (axes := _listed(node, "axes", 1)):
        return None
    rank = x.rank + len(axes)
    old = sorted(set(range(rank)) - {axis % rank for axis in axes})
    return replace(x, rank=rank, axis=old[x.axis])


@_rule("Transpose")
def _transpose(node: onnx_ir.Node, x: Field, opset: int) -> Field:
    order = node.attributes.get_ints("perm", range(x.rank)[::-1])
    return replace(x, axis=list(order).index(x.axis))


@_rule("Slice")
def _slice(node: onnx_ir.Node, x: Field, opset: int) -> Field | None:
    axes = _listed(node, "axes", 3)
    if axes == []:
        axes = list(range(len(_listed(node, "starts", 1) or ())))
    return _apart_from(x, axes) if axes else None


@_rule("Gather")
def _gather(node: onnx_ir.Node, x: Field, opset: int) -> Field | None:
    axes, indices = [node.attributes.get_int("axis", 0)], constant_of(node.inputs[1])
    _apart_from(x, axes)
    if indices is None or indices.ndim > 1:
        return None
    return x if indices.ndim else _without(x, axes)


@_rule("Pad")
def _pad(node: onnx_ir.Node, x: Field, opset: int) -> Field | None:
    pads = _listed(node, "pads", 1)
    wraps = node.attributes.get_string("mode", "") == "wrap"
    if not pads or len(pads) != 2 * x.rank or _listed(node, "axes", 3) != []:
        return None
    before, after = map(int, pads[x.axis :: x.rank])
    if wraps and (before or after):
        raise _Mixes
    return x.seeing(max(abs(before), abs(after)), before + after)


def _weight_shape(node: onnx_ir.Node) -> Sequence[int]:
    weight = node.inputs[1] if len(node.inputs) > 1 else None
    maker = None if weight is None else weight.producer()
    if maker is not None and maker.op_type in ("DequantizeLinear", "Cast", "Identity"):
        weight = maker.inputs[0]
    return () if weight is None or weight.const_value is None else weight.const_value.shape.numpy()


@_rule("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool")
def _window(node: onnx_ir.Node, x: Field, opset: int) -> Field | None:
    attributes, count, side = node.attributes, x.rank - 2, x.axis - 2
    if side < 0:
        return _apart_from(x, [1])
    kernel = attributes.get_ints("kernel_shape", _weight_shape(node)[2:])
    if not kernel or len(node.outputs) > 1 or "output_shape" in attributes:
        return None
    stride, gap = (attributes.get_ints(k, [1] * count)[side] for k in ("strides", "dilations"))
    before, after = attributes.get_ints("pads", [0] * 2 * count)[side::count]
    span = (kernel[side] - 1) * gap + 1
    is_same = attributes.get_string("auto_pad", "").startswith("SAME")
    if node.op_type == "ConvTranspose":
        more = attributes.get_ints("output_padding", [0] * count)[side]
        added = 0 if is_same else span + more - stride - before - after
        return x.seeing(1).scaled(Fraction(stride), x.extra * stride + added).seeing(span + more)
    if is_same:
        seen, extra = span // 2 + stride - 1, -(-x.extra // stride)
    else:
        rounded = math.ceil if attributes.get_int("ceil_mode", 0) else math.floor
        seen = max(before, span - 1 - before)
        extra = rounded(Fraction(x.extra + before + after - span, stride)) + 1
    return x.seeing(seen).scaled(Fraction(1, stride), extra)


def _resized(x: Field, factor: Fraction, seen: int) -> Field | None:
    extra = x.extra * factor
    return x.seeing(seen).scaled(factor, int(extra)) if extra.denominator == 1 else None


@_rule("DepthToSpace", "SpaceToDepth")
def _blocks(node: onnx_ir.Node, x: Field, opset: int) -> Field | None:
    if x.axis < 2:
        return _apart_from(x, [1])
    size = node.attributes.get_int("blocksize", 1)
    if node.op_type == "DepthToSpace":
        return _resized(x, Fraction(size), 1)
    return _resized(x, Fraction(1, size), size)


@_rule("Resize", "Upsample")
def _resize(node: onnx_ir.Node, x: Field, opset: int) -> Field | None:
    scales = _listed(node, "scales", 1 if opset < 11 else 2)
    if not scales or len(scales) != x.rank or "axes" in node.attributes:
        return None
    mode = node.attributes.get_string("coordinate_transformation_mode", "half_pixel")
    factor = Fraction(scales[x.axis])
    if mode == "tf_crop_and_resize" or 1 not in (factor.numerator, factor.denominator):
        return None
    if factor == 1:
        return x
    # Aligned corners stretch by a ratio that depends on the length.
    return None if mode == "align_corners" else _resized(x, factor, 2 * factor.denominator + 1)


def _joined(fields: Sequence[Field], rank: int) -> Field | None:
    """Of operands that are broadcast to `rank`."""
    if len({(x.axis - x.rank, x.step, x.extra) for x in fields}) > 1:
        return None
    first, reach = fields[0], max(x.reach for x in fields)
    axis, period = first.axis - first.rank + rank, math.lcm(*(x.period for x in fields))
    return replace(first, rank=rank, axis=axis, reach=reach, period=period)


def _through(
    node: onnx_ir.Node, fields: Mapping[Operand, Field | None], opset: int
) -> Field | None:
    given = [fields[x] for x in node.inputs if x is not None and x in fields]
    known = [x for x in given if x is not None]
    if node.domain or not known or len(known) < len(given):
        return None
    if node.op_type in _ELEMENTWISE or node.op_type == "Concat":
        ranks = [len(x.shape) for x in node.inputs if x is not None and x.shape is not None]
        x = _joined(known, max([*ranks, *(x.rank for x in known)]))
    else:
        x = known[0] if len(known) == 1 and node.inputs[0] in fields else None
    if x is None or node.op_type in _ELEMENTWISE:
        return x
    return _RULES[node.op_type](node, x, opset) if node.op_type in _RULES else None


def fields_of(
    graph: onnx_ir.Graph, source: Operand, start: Field, custom: Collection[tuple[str, str]]
) -> list[Field | None] | None:
    """The field of each output, or None for one that is not known to have any.

    In place of the list, None says that the model is known to mix elements along the whole axis.
    Nothing is known of the `custom` operators.
    """
    opset = graph.opset_imports.get("", graph.opset_imports.get("ai.onnx", 0))
    fields: dict[Operand, Field | None] = {source: start}
    for node, reads, writes in tasks_of(graph):
        assert node is not None
        if node.op_type.startswith(_RANDOM) or (node.domain, node.op_type) in custom:
            fields |= dict.fromkeys(writes)
        elif any(x in fields for x in reads):
            try:
                fields |= dict.fromkeys(writes, _through(node, fields, opset))
            except _Mixes:
                return None
            except (LookupError, TypeError, ValueError, ArithmeticError):  # a run will report it
                fields |= dict.fromkeys(writes)
    return [fields.get(x) for x in graph.outputs]
