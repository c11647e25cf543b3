"""The gamma function's logarithm, its derivatives and its incomplete forms, and Hurwitz's zeta.

Sections are those of NIST's Digital Library of Mathematical Functions (DLMF).
"""

import functools
import math

from anygpu import ops
from anygpu.errors import UnsupportedError
from anygpu.ir.graph import Value
from anygpu.torch.lowerings import fits
from anygpu.torch.lowerings.error_functions import positive_erfcx
from anygpu.torch.lowerings.fits import polynomial
from anygpu.torch.lowerings.operands import filled
from anygpu.torch.lowerings.registry import aten, lowering, prims
from anygpu.torch.lowerings.special import for_each, shader, single, special

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30)  # B2, B4, ...
_LARGEST_FACTORIAL = 34  # that float32 holds
_LEAST_STIRLING = 2.5
_SUMMED = 6  # terms of digamma and zeta, after which their asymptotic series take over

_INCOMPLETE = shader("incomplete_gamma")
_SMALL_SHAPE = 0.5  # below it, the upper function is too small to take from the lower one
_LARGE_SHAPE = 1000  # from here on, the sums would be long
# The first two coefficients of Temme's expansion, as series in eta (DLMF 8.12).
_TEMME = ((-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835), (-1 / 540, -1 / 288, 1 / 378))


def _stirling(x: Value) -> Value:
    """What Stirling's formula leaves of lgamma(x)."""
    return polynomial(fits.STIRLING, 1 / (x * x)) / x


def _lgamma_near_2(t: Value) -> Value:
    return t * polynomial(fits.LGAMMA_NEAR_2, t)


def _positive_lgamma(x: Value) -> Value:
    whole = ops.rint(x)
    steps = ops.where(whole < 1, x * (x + 1), ops.where(whole < 2, x, 1))
    near = _lgamma_near_2(x - whole) - ops.log(steps)
    far = (x - 0.5) * (ops.log(x) - 1) + (_stirling(x) + (math.log(2 * math.pi) - 1) / 2)
    return ops.where(x < _LEAST_STIRLING, near, far)


@special(aten.lgamma, prims.lgamma)
def lgamma(x: Value) -> Value:
    size = ops.absolute(x)
    positive = _positive_lgamma(size)
    sine = ops.sin(ops.absolute(x - ops.rint(x)) * math.pi) / math.pi
    reflected = -ops.log(sine) - (ops.log(size) + positive)
    return ops.where(ops.equal(size, math.inf), size, ops.where(x < 0, reflected, positive))


@special(aten.digamma, prims.digamma)
def digamma(x: Value) -> Value:
    y = ops.where(x < 0, 1 - x, x)
    far = y + _SUMMED
    inverse = 1 / (far * far)
    series = polynomial([b / (2 * k) for k, b in enumerate(_BERNOULLI[:3], 1)], inverse)
    total = ops.log(far) - 0.5 / far - inverse * series
    for k in reversed(range(_SUMMED)):
        total = total - 1 / (y + k if k else y)
    angle = (x - ops.rint(x)) * math.pi
    reflected = ops.where(ops.equal(angle, 0), math.nan, total - math.pi / ops.tan(angle))
    return ops.where(x < 0, reflected, total)


def _positive_zeta(s: Value, q: Value) -> Value:
    """By Euler and Maclaurin's summation (DLMF 25.11)."""
    far = q + _SUMMED
    factors = [b / math.factorial(2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    series = filled(far, factors[-1], ())
    for k in reversed(range(1, len(factors))):
        series = factors[k - 1] + series * ((s + (2 * k - 1)) * (s + 2 * k) / (far * far))
    lead = far ** (1 - s)
    total = ops.where(lead <= 0, 0, lead * (1 / (s - 1) + (0.5 + series * s / far) / far))
    for k in reversed(range(_SUMMED)):
        total = total + (q + k) ** -s
    return total


@special(aten.special_zeta, prims.zeta)
def zeta(s: Value, q: Value) -> Value:
    """The terms with negative bases are the difference of two more series."""
    shape = ops.views.broadcast_shape(s, q.shape)
    s, q = ops.broadcast_to(s, shape), ops.broadcast_to(q, shape)
    below, above = ops.floor(q), ops.ceil(q)
    starts = ops.stack([ops.where(q > 0, q, q - below), above - q, 1 - q])
    sums = _positive_zeta(s, starts)
    sign = 1 - 2 * ops.fmod(s, 2)
    mirrored = ops.where(ops.equal(s, ops.floor(s)), sums[0] + sign * (sums[1] - sums[2]), math.nan)
    total = ops.where(q > 0, sums[0], ops.where(ops.equal(q, below), math.inf, mirrored))
    return ops.where(s > 1, total, ops.where(ops.equal(s, 1), filled(s, math.inf, ()), math.nan))


@lowering(aten.polygamma.default)
def polygamma(order: int, x: Value) -> Value:
    x = ops.cast(x, single(x.dtype))
    if order == 0:
        return digamma(x)
    if not 0 < order <= _LARGEST_FACTORIAL:
        raise UnsupportedError(f"float32 does not hold the factorial of {order}")
    return zeta(filled(x, order + 1, ()), x) * float((-1) ** (order + 1) * math.factorial(order))


def _deviation(a: Value, x: Value) -> Value:
    """x/a - 1 - log(x/a), which would cancel near its zero."""
    excess = (x - a) / a
    s = excess / (2 + excess)
    near = s * (excess - 2 * s * s * polynomial([1 / k for k in range(3, 17, 2)], s * s))
    far = ops.where(excess < math.inf, excess - ops.log(x / a), excess)
    return ops.where(ops.absolute(excess) < 0.5, near, far)


def _incomplete_gamma(upper: bool, a: Value, x: Value) -> Value:
    """Regularised. Whichever tail is the smaller is computed, so it keeps its relative accuracy."""
    deviation = _deviation(a, x)
    peak = ops.exp(-a * deviation) / ops.sqrt(2 * math.pi * a)
    # The logarithm of x^a / Γ(a + 1), for the shapes that are too small for Stirling's formula.
    whole = ops.rint(a)
    rise = ops.where(whole < 1, -ops.log1p(a), ops.where(whole < 2, 0, ops.log(a)))
    exponent = a * ops.log(x) - (_lgamma_near_2(a - whole) + rise)
    weight = ops.where(a < _LEAST_STIRLING, ops.exp(exponent - x), peak * ops.exp(-_stirling(a)))

    total = for_each(_INCOMPLETE, a, x, small=_SMALL_SHAPE, large=_LARGE_SHAPE)
    is_upper = (x >= a + 1) | (a < _SMALL_SHAPE)
    is_alternating = (x < a + 1) & (a < _SMALL_SHAPE)
    tail = ops.where(
        is_alternating, -ops.expm1(exponent) - ops.exp(exponent) * total, weight * total
    )

    side = ops.where(x < a, filled(a, -1, ()), 1)
    eta = side * ops.sqrt(ops.minimum(2 * deviation, 1))
    bend = polynomial(_TEMME[0], eta) + polynomial(_TEMME[1], eta) / a
    normal = 0.5 * positive_erfcx(ops.sqrt(a * deviation)) * ops.exp(-a * deviation)
    tail = ops.where(a < _LARGE_SHAPE, tail, normal + side * peak * bend)
    is_upper = ops.where(a < _LARGE_SHAPE, is_upper, x >= a)

    y = ops.where(is_upper if upper else ~is_upper, tail, 1 - tail)
    if not upper:
        y = ops.where(is_alternating, ops.exp(exponent) * (1 + total), y)
    is_all, is_none = ((u <= 0) | ops.equal(v, math.inf) for u, v in ((a, x), (x, a)))
    y = ops.where(is_all, float(not upper), ops.where(is_none, float(upper), y))
    return ops.where((a >= 0) & (x >= 0) & ~(is_all & is_none), y, math.nan)


special(aten.igamma, prims.igamma)(functools.partial(_incomplete_gamma, False))
special(aten.igammac, prims.igammac)(functools.partial(_incomplete_gamma, True))
