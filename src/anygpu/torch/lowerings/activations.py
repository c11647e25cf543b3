"""Activation functions and their gradients."""

import math

from anygpu import ops
from anygpu.ir.graph import Value
from anygpu.torch.lowerings.operands import demand, filled, floating, wide
from anygpu.torch.lowerings.promotion import pointwise
from anygpu.torch.lowerings.registry import aten, lowering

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


@pointwise(aten.threshold, operands=1)
def threshold(x: Value, limit: float, value: float) -> Value:
    return ops.where(x <= filled(x, limit, ()), filled(x, value, ()), x)


@pointwise(aten.elu, types=floating, operands=1)
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return ops.where(x > 0, x * scale, ops.expm1(x * input_scale) * (alpha * scale))


@pointwise(aten.celu, types=floating, operands=1)
def celu(x: Value, alpha: float = 1) -> Value:
    demand(alpha != 0, "its alpha is 0")
    return elu(x, alpha, 1, 1 / alpha)


@lowering(aten.elu_backward)
def elu_backward(
    grad: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value
) -> Value:
    demand(alpha >= 0 or not is_result, "the result does not tell the sign of the input")
    x = wide(x)
    below = x + alpha * scale if is_result else ops.exp(x * input_scale) * (alpha * scale)
    return wide(grad) * ops.where(x <= 0, below * input_scale, scale)


@pointwise(aten.softplus, types=floating, operands=1)
def softplus(x: Value, beta: float = 1, linear_from: float = 20) -> Value:
    return ops.where(x * beta > linear_from, x, ops.softplus(x * beta) / beta)


@pointwise(aten.softplus_backward, types=floating, operands=2)
def softplus_backward(grad: Value, x: Value, beta: float, linear_from: float) -> Value:
    return ops.where(x * beta > linear_from, grad, grad * ops.sigmoid(x * beta))


@pointwise(aten.log_sigmoid_forward, types=floating)
def log_sigmoid_forward(x: Value) -> tuple[Value, Value]:
    """The second result is a buffer that only the CPU's gradient reads."""
    return -ops.softplus(-x), filled(x, 0, [0])


@pointwise(aten.log_sigmoid_backward, types=floating, operands=2)
def log_sigmoid_backward(grad: Value, x: Value, buffer: Value) -> Value:
    return grad * ops.sigmoid(-x)
