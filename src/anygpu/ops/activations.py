"""Activation functions. Each reaches its limits at ±infinity without overflowing on the way."""

import math

from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Operand, Value
from anygpu.ops import creation, views
from anygpu.ops._checks import Axes, axes_of
from anygpu.ops.elementwise import (
    absolute,
    cast,
    clip,
    equal,
    exp,
    expm1,
    in_floats,
    log1p,
    maximum,
    normal_cdf,
    tanh,
    where,
)
from anygpu.ops.reductions import argmax


def relu(x: Value) -> Value:
    return maximum(x, 0)


def leaky_relu(x: Value, slope: Operand = 0.01) -> Value:
    """With a tensor for its `slope`, this is PReLU."""
    return where(x < 0, x * slope, x)


def thresholded_relu(x: Value, threshold: float = 1.0) -> Value:
    """`x` above the threshold, else 0."""
    return where(x > threshold, x, 0)


def shrink(x: Value, threshold: float = 0.5, bias: float = 0.0) -> Value:
    """0 within the threshold on either side. Beyond it, `x` moves `bias` towards 0."""
    return in_floats(
        lambda v: where(v < -threshold, v + bias, where(v > threshold, v - bias, 0)), x
    )


def elu(x: Value, alpha: float = 1.0) -> Value:
    return where(x < 0, alpha * expm1(x), x)


def celu(x: Value, alpha: float = 1.0) -> Value:
    return where(x < 0, alpha * expm1(x / alpha), x)


def selu(x: Value, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Value:
    """`gamma * elu(x, alpha)`."""
    return gamma * elu(x, alpha)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def silu(x: Value, alpha: float = 1.0) -> Value:
    """`x * sigmoid(alpha * x)`, also called swish."""
    return x * sigmoid(x if alpha == 1 else alpha * x)


def hard_sigmoid(x: Value, alpha: float = 1 / 6, beta: float = 0.5) -> Value:
    """`clip(alpha * x + beta, 0, 1)`."""
    return clip(x * alpha + beta, 0, 1)


def hard_swish(x: Value, alpha: float = 1 / 6, beta: float = 0.5) -> Value:
    """`x * hard_sigmoid(x, alpha, beta)`."""
    return x * hard_sigmoid(x, alpha, beta)


def softplus(x: Value, steepness: float = 1.0) -> Value:
    """`log(1 + exp(steepness * x)) / steepness`."""
    if steepness != 1:
        return scaled_softplus(x, 1 / steepness, steepness)
    return relu(x) + log1p(exp(-absolute(x)))


def scaled_softplus(x: Value, alpha: float, beta: float) -> Value:
    """`alpha * softplus(beta * x)`."""
    return alpha * softplus(beta * x)


def scaled_tanh(x: Value, alpha: float, beta: float) -> Value:
    """`alpha * tanh(beta * x)`."""
    return alpha * tanh(beta * x)


def softsign(x: Value) -> Value:
    return where(absolute(x) < math.inf, x / (1 + absolute(x)), clip(x, -1, 1))


def gelu(x: Value, *, approximate: bool = False) -> Value:
    """`approximate` chooses the tanh form."""
    if approximate:
        return x * (0.5 + 0.5 * tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x * normal_cdf(x)


def hardmax(x: Value, axes: Axes = -1) -> Value:
    """1 at the first largest element over `axes`, and 0 elsewhere."""
    axes = axes_of(axes, x.rank)
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    places = views.reshape(creation.iota(x.graph, sizes.product(shape)), shape)
    return cast(equal(places, cast(argmax(x, axes, keepdims=True), dtypes.int32)), x.dtype)
