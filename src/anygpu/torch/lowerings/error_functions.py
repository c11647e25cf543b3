"""The tails and the inverses of the error function and of the normal distribution."""

import math

from anygpu import ops
from anygpu.ir.graph import Value
from anygpu.torch.lowerings import fits
from anygpu.torch.lowerings.fits import polynomial
from anygpu.torch.lowerings.registry import aten, prims
from anygpu.torch.lowerings.special import special


def positive_erfcx(x: Value) -> Value:
    return polynomial(fits.ERFCX, 1 - 4 / (x + 2)) / (x + 0.5)


@special(aten.special_erfcx, prims.erfcx)
def erfcx(x: Value) -> Value:
    tail = positive_erfcx(ops.absolute(x))
    return ops.where(x < 0, 2 * ops.exp(x * x) - tail, tail)


@special(aten.special_log_ndtr)
def log_ndtr(x: Value) -> Value:
    scaled, exponent = 0.5 * positive_erfcx(ops.absolute(x) * math.sqrt(0.5)), -0.5 * x * x
    return ops.where(x < 0, ops.log(scaled) + exponent, ops.log1p(-scaled * ops.exp(exponent)))


def _erfinv(y: Value, rest: Value) -> Value:
    """`rest` is 1 - y², which the caller knows more exactly.

    The variables are those of Giles, "Approximating the erfinv function" (2010).
    """
    w = -ops.log(rest)
    root = ops.sqrt(w)
    tail = root * polynomial(fits.ERFINV_TAIL, 1 / root - 0.25)
    return y * ops.where(w < 5, polynomial(fits.ERFINV_CENTRE, w - 2.5), tail)


@special(aten.erfinv, prims.erf_inv)
def erfinv(y: Value) -> Value:
    return _erfinv(y, (1 - y) * (1 + y))


@special(aten.special_ndtri, prims.ndtri)
def ndtri(chance: Value) -> Value:
    return math.sqrt(2) * _erfinv(2 * chance - 1, 4 * chance * (1 - chance))
