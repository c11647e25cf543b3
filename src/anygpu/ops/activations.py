"""Activation functions. Each reaches its limits at ±infinity without overflowing on the way."""

import math

from anygpu.ir.graph import Operand, Value
from anygpu.ops.elementwise import (
    absolute,
    clip,
    exp,
    expm1,
    log1p,
    maximum,
    normal_cdf,
    tanh,
    where,
)


def relu(x: Value) -> Value:
    return maximum(x, 0)


def leaky_relu(x: Value, slope: Operand = 0.01) -> Value:
    return where(x < 0, x * slope, x)


def elu(x: Value, alpha: float = 1.0) -> Value:
    return where(x < 0, alpha * expm1(x), x)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def silu(x: Value) -> Value:
    return x * sigmoid(x)


def hard_sigmoid(x: Value, alpha: float = 1 / 6, beta: float = 0.5) -> Value:
    return clip(x * alpha + beta, 0, 1)


def softplus(x: Value) -> Value:
    return relu(x) + log1p(exp(-absolute(x)))


def gelu(x: Value, *, approximate: bool = False) -> Value:
    """`approximate` chooses the tanh form."""
    if approximate:
        return x * (0.5 + 0.5 * tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x * normal_cdf(x)
