"""Activation functions and their gradients."""

import math

from anygpu import ops
from anygpu.ir.graph import Value
from anygpu.torch.lowerings.operands import floating
from anygpu.torch.lowerings.pointwise import pointwise
from anygpu.torch.lowerings.registry import aten

_GELU_CUBIC = 0.044715

pointwise(aten.relu)(ops.relu)
pointwise(aten.sigmoid, types=floating)(ops.sigmoid)
pointwise(aten.silu, types=floating)(ops.silu)
pointwise(aten.hardsigmoid, types=floating)(ops.hard_sigmoid)
pointwise(aten.hardswish, types=floating)(ops.hard_swish)
pointwise(aten.leaky_relu, types=floating)(ops.leaky_relu)


@pointwise(aten.hardtanh, operands=1)
def hardtanh(x: Value, low: float = -1, high: float = 1) -> Value:
    return ops.clip(x, low, high)


@pointwise(aten.gelu, types=floating)
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return ops.gelu(x, approximate=approximate == "tanh")


@pointwise(aten.gelu_backward, types=floating)
def gelu_backward(grad: Value, x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        factor, square = math.sqrt(2 / math.pi), x * x
        t = ops.tanh(factor * x * (1 + _GELU_CUBIC * square))
        return grad * 0.5 * (1 + t + x * (1 - t * t) * factor * (1 + 3 * _GELU_CUBIC * square))
    density = ops.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return grad * (ops.elementwise.normal_cdf(x) + x * density)


@pointwise(aten.threshold_backward, operands=2)
def threshold_backward(grad: Value, x: Value, threshold: float) -> Value:
    return ops.where(x <= threshold, 0, grad)


@pointwise(aten.hardtanh_backward, operands=2)
def hardtanh_backward(grad: Value, x: Value, low: float, high: float) -> Value:
    return ops.clip_grad(grad, x, low, high)


@pointwise(aten.leaky_relu_backward, types=floating, operands=2)
def leaky_relu_backward(grad: Value, x: Value, slope: float, x_is_result: bool) -> Value:
    return ops.where(x > 0, grad, grad * slope)


@pointwise(aten.sigmoid_backward, types=floating)
def sigmoid_backward(grad: Value, y: Value) -> Value:
    return grad * (1 - y) * y


@pointwise(aten.tanh_backward, types=floating)
def tanh_backward(grad: Value, y: Value) -> Value:
    return grad * (1 - y * y)


@pointwise(aten.silu_backward.default, types=floating)
def silu_backward(grad: Value, x: Value) -> Value:
    gate = ops.sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@pointwise(aten.hardsigmoid_backward, types=floating)
def hardsigmoid_backward(grad: Value, x: Value) -> Value:
    return ops.where(ops.absolute(x) < 3, grad / 6, 0)


@pointwise(aten.hardswish_backward, types=floating)
def hardswish_backward(grad: Value, x: Value) -> Value:
    return ops.where(x <= -3, 0, ops.where(x < 3, grad * (x / 3 + 0.5), grad))
