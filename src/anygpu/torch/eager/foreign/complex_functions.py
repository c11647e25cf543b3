"""Element-wise functions of complex numbers, each as one kernel on their real views."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anygpu import ops
from anygpu.ir.graph import Value
from anygpu.torch.dtypes import ours
from anygpu.torch.eager import library
from anygpu.torch.lowerings.operands import filled, wide
from anygpu.torch.lowerings.registry import LOWERINGS, aten, lowering


def _real(name: str) -> Callable[..., Value]:
    """PyTorch's own function of real numbers, with its care for extreme ones."""
    return lambda *x: LOWERINGS[getattr(aten, name).default].function(*x)


_hypot, _atan2, _sinh, _cosh = map(_real, ("hypot", "atan2", "sinh", "cosh"))
_copysign = LOWERINGS[aten.copysign.Tensor].function


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    def __add__(self, other: "Complex | float") -> "Complex":
        if isinstance(other, Complex):
            return Complex(self.real + other.real, self.imag + other.imag)
        return Complex(self.real + other, self.imag)

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    def __sub__(self, other: "Complex") -> "Complex":
        return self + -other

    def __mul__(self, other: "Complex | Value | float") -> "Complex":
        if not isinstance(other, Complex):
            return Complex(self.real * other, self.imag * other)
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: "Complex") -> "Complex":
        """The divisor is scaled first, so that its square neither overflows nor vanishes."""
        size = ops.maximum(ops.absolute(other.real), ops.absolute(other.imag))
        c, d = other.real / size, other.imag / size
        top, bottom = self * Complex(c, -d), (c * c + d * d) * size
        usual = Complex(top.real / bottom, top.imag / bottom)
        return _where(ops.equal(size, 0), Complex(self.real / size, self.imag / size), usual)

    def constant(self, number: float) -> "Complex":
        return Complex(filled(self.real, number), filled(self.real, 0))

    @property
    def is_zero(self) -> Value:
        return ops.equal(self.real, 0) & ops.equal(self.imag, 0)

    @property
    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imag)

    @property
    def turned(self) -> "Complex":
        """Times i."""
        return Complex(-self.imag, self.real)


def _where(test: Value, a: Complex, b: Complex) -> Complex:
    return Complex(ops.where(test, a.real, b.real), ops.where(test, a.imag, b.imag))


def _abs(z: Complex) -> Value:
    return _hypot(z.real, z.imag)


def _angle(z: Complex) -> Value:
    return _atan2(z.imag, z.real)


def _polar(size: Value, angle: Value) -> Complex:
    return Complex(
        size * ops.cos(angle), ops.where(ops.equal(angle, 0), angle, size * ops.sin(angle))
    )


def _exp(z: Complex) -> Complex:
    return _polar(ops.exp(z.real), z.imag)


def _expm1(z: Complex) -> Complex:
    sine = ops.sin(z.imag / 2)
    return Complex(ops.expm1(z.real) * ops.cos(z.imag) - 2 * sine * sine, _exp(z).imag)


def _log(z: Complex) -> Complex:
    return Complex(ops.log(_abs(z)), _angle(z))


def _log1p(z: Complex) -> Complex:
    usual, small = _log(z + 1), ops.log1p(z.real * (2 + z.real) + z.imag * z.imag) / 2
    return Complex(ops.where(_abs(z) < 0.5, small, usual.real), usual.imag)


def _sqrt(z: Complex) -> Complex:
    larger = ops.sqrt(_abs(z) / 2 + ops.absolute(z.real) / 2)
    smaller = ops.where(z.is_zero, 0, ops.absolute(z.imag) / (2 * larger))
    root = _where(z.real >= 0, Complex(larger, smaller), Complex(smaller, larger))
    return Complex(root.real, _copysign(root.imag, z.imag))


def _power(z: Complex, exponent: Complex) -> Complex:
    of_zero = _where(exponent.real > 0, z.constant(0), z.constant(math.nan))
    usual = _where(z.is_zero, of_zero, _exp(_log(z) * exponent))
    return _where(exponent.is_zero, z.constant(1), usual)


def _hyperbolic_sine(z: Complex) -> Complex:
    return Complex(_sinh(z.real) * ops.cos(z.imag), _cosh(z.real) * ops.sin(z.imag))


def _hyperbolic_cosine(z: Complex) -> Complex:
    return Complex(_cosh(z.real) * ops.cos(z.imag), _sinh(z.real) * ops.sin(z.imag))


def _tanh(z: Complex) -> Complex:
    """Beyond the bound, the real part is 1 in any precision."""
    x, cosine = ops.clip(z.real, -40, 40), ops.cos(z.imag)
    below = _sinh(x) * _sinh(x) + cosine * cosine
    return Complex(_sinh(x) * _cosh(x) / below, ops.sin(z.imag) * cosine / below)


def _arcs(z: Complex) -> tuple[Complex, Complex]:
    """The arc sine and cosine, after Kahan's "Branch cuts for complex elementary functions"."""
    a, b = _sqrt(-z + 1), _sqrt(z + 1)
    imag = _real("asinh")((a.conjugate * b).imag)
    return Complex(_atan2(z.real, (a * b).real), imag), Complex(2 * _atan2(a.real, b.real), -imag)


def _acosh(z: Complex) -> Complex:
    arc = _arcs(z)[1]
    return Complex(ops.absolute(arc.imag), _copysign(arc.real, z.imag))


def _atanh(z: Complex) -> Complex:
    return (_log1p(z) - _log1p(-z)) * 0.5


def _sign(z: Complex) -> Complex:
    size = ops.where(z.is_zero, 1, _abs(z))
    return Complex(z.real / size, z.imag / size)


def _equal(a: Complex, b: Complex) -> Value:
    return ops.equal(a.real, b.real) & ops.equal(a.imag, b.imag)


def _turning(function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """A circular function, from the hyperbolic one or the other way."""
    return lambda z: -function(z.turned).turned


# By PyTorch's names. Each takes all its operator's operands, those with defaults too.
COMPLEX: dict[str, Callable[..., Complex]] = {
    "add": lambda a, b, alpha: a + b * alpha,
    "sub": lambda a, b, alpha: a - b * alpha,
    "rsub": lambda a, b, alpha: b - a * alpha,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "addcmul": lambda z, a, b, value: z + a * b * value,
    "addcdiv": lambda z, a, b, value: z + a / b * value,
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "neg": lambda z: -z,
    "reciprocal": lambda z: z.constant(1) / z,
    "_conj_physical": lambda z: z.conjugate,
    "conj_physical": lambda z: z.conjugate,
    "sgn": _sign,
    "sqrt": _sqrt,
    "rsqrt": lambda z: z.constant(1) / _sqrt(z),
    "pow": _power,
    "exp": _exp,
    "exp2": lambda z: _exp(z * math.log(2)),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda z: _log(z) * (1 / math.log(2)),
    "log10": lambda z: _log(z) * (1 / math.log(10)),
    "log1p": _log1p,
    "sigmoid": lambda z: z.constant(1) / (_exp(-z) + 1),
    "sinh": _hyperbolic_sine,
    "cosh": _hyperbolic_cosine,
    "tanh": _tanh,
    "sin": _turning(_hyperbolic_sine),
    "cos": lambda z: _hyperbolic_cosine(z.turned),
    "tan": _turning(_tanh),
    "asin": lambda z: _arcs(z)[0],
    "acos": lambda z: _arcs(z)[1],
    "atan": _turning(_atanh),
    "asinh": _turning(lambda z: _arcs(z)[0]),
    "acosh": _acosh,
    "atanh": _atanh,
    "tanh_backward": lambda grad, y: grad * (-(y * y) + 1).conjugate,
    "sigmoid_backward": lambda grad, y: grad * ((-y + 1) * y).conjugate,
    # These two take real numbers.
    "complex": lambda a, b: Complex(a.real, b.real),
    "polar": lambda a, b: _polar(a.real, b.real),
}
REAL: dict[str, Callable[..., Value]] = {"abs": _abs, "angle": _angle}
TESTS: dict[str, Callable[..., Value]] = {
    "eq": _equal,
    "ne": lambda a, b: ~_equal(a, b),
    "isnan": lambda z: ops.is_nan(z.real) | ops.is_nan(z.imag),
    "logical_not": lambda z: z.is_zero,
    "logical_and": lambda a, b: ~(a.is_zero | b.is_zero),
    "logical_or": lambda a, b: ~(a.is_zero & b.is_zero),
    "logical_xor": lambda a, b: a.is_zero ^ b.is_zero,
}
FUNCTIONS: dict[str, Callable[..., Any]] = COMPLEX | REAL | TESTS


def _result(name: str, parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    shape = torch.broadcast_shapes(*(x.shape[:-1] for x in parts))
    dtype = torch.bool if name in TESTS else dtype
    return parts[0].new_empty((*shape, 2) if name in COMPLEX else shape, dtype=dtype)


# Each operand has a last axis with its real part and, if it is complex, its imaginary one.
APPLY = library.define(
    "complex_function(str name, Tensor[] parts, ScalarType dtype) -> Tensor", _result
)


@lowering(APPLY)
def _apply(name: str, parts: Sequence[Value], dtype: torch.dtype) -> Value:
    def number(x: Value) -> Complex:
        x = wide(ops.cast(x, ours(dtype)))
        return Complex(x[..., 0], x[..., 1] if x.shape[-1] == 2 else filled(x[..., 0], 0))

    result = FUNCTIONS[name](*map(number, parts))
    if not isinstance(result, Complex):
        return result  # type: ignore[no-any-return]
    is_real = ops.iota(result.real.graph, 2) < 1
    return ops.where(is_real, result.real[..., None], result.imag[..., None])
