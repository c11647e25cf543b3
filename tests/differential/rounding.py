"""How far a device's element-wise result may lie from the NumPy definition's.

Each element has a radius. It is 0 where the result must be exact, and infinite where nothing can be
said, as when a comparison's operands may lie either way.
"""

import itertools
from typing import NamedTuple

import ml_dtypes
import numpy as np

from anygpu.ir import dtypes
from anygpu.kernels.codegen.overflow import MEANT_AS_INFINITY


class Arithmetic(NamedTuple):
    ulp: float
    tiny: float  # smaller numbers may be flushed to zero
    huge: float


SINGLE = Arithmetic(2.0**-23, 2.0**-126, 1e38)
# Two units, since the reference and the bounds themselves are no more exact than the device.
DOUBLE = Arithmetic(2.0**-51, 2.0**-1022, 1e307)


def arithmetic(array):
    return DOUBLE if array.dtype == dtypes.float64 else SINGLE


class Ball(NamedTuple):
    centre: np.ndarray
    radius: np.ndarray

    @property
    def unknown(self):
        return np.isinf(self.radius)

    @property
    def wide(self):
        return self.centre.astype(np.float64)

    def ends(self):
        radius = np.where(self.unknown, 0, self.radius)
        return self.wide - radius, self.wide + radius


def distance(a, b):
    """NaN equals NaN, and is infinitely far from all else."""
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    apart = np.abs(a - b)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.where(np.isnan(apart), np.inf, apart))


def unless(unknown, radius):
    return np.where(unknown | np.isnan(radius), np.inf, radius)


def stored(ball, dtype):
    """The radius of a value that may or may not be rounded to `dtype`, in either direction.

    What overflows float16 is kept in float32.
    """
    centre, info, tiny = ball.wide, ml_dtypes.finfo(dtype), arithmetic(ball.centre).tiny
    finite, radius = np.isfinite(centre), ball.radius
    if dtype.itemsize < 4:
        for end, outwards in zip(ball.ends(), (np.floor, np.ceil), strict=True):
            step = np.ldexp(1.0, np.maximum(np.frexp(end)[1] - 1, info.minexp) - info.nmant)
            radius = np.maximum(
                radius, np.where(finite, abs(outwards(end / step) * step - centre), 0)
            )
    radius = radius + tiny * ((centre != 0) & (abs(centre) < tiny))
    most = MEANT_AS_INFINITY if dtype == dtypes.float16 else float(info.max)
    return unless(finite & (abs(centre) + radius > most), radius)


# In units of the last place, from Vulkan's table of precisions and the formulas of math.slang.
_RELATIVE = {
    "add": lambda a, b: 1,
    "subtract": lambda a, b: 1,
    "multiply": lambda a, b: 1,
    "divide": lambda a, b: 3,
    "divide_exact": lambda a, b: 1,
    "sqrt": lambda x: 5,
    "exp": lambda x: 3 + 2 * abs(x),
    "expm1": lambda x: 16 + 2 * np.maximum(x, 0),
    "log": lambda x: 16,
    "log1p": lambda x: 20,
    "tanh": lambda x: 24,
    "power": lambda a, b: 40 + 20 * abs(b * np.log(abs(a))),
}
# In units of the last place of 1.
_ABSOLUTE = {
    "erf": lambda x: 6,
    "normal_cdf": lambda x: 4,
    "sin": lambda x: 4,
    "cos": lambda x: 4,
    "atan2": lambda a, b: 16,
}
# These give the exact result if float32 can hold it.
_CORRECTLY_ROUNDED = {"add", "subtract", "multiply", "divide", "divide_exact"}


def _may_be_zero(x):
    return abs(x.wide) <= x.radius


def _is_huge(array):
    """Whether its reciprocal may be flushed to zero."""
    return np.isfinite(array) & (abs(array) > 1 / arithmetic(array).tiny)


def _inexact(*operands):
    return sum(x.radius for x in operands) > 0


# Where the values at the corners of the operands' ranges do not bound the others. The sign of a
# zero is not promised, and algebra may take 0 * x and 0 / x for 0 whatever x is.
_UNBOUNDED = {
    "divide": lambda a, b: _may_be_zero(b) | _may_be_zero(a) & np.isnan(b.wide),
    "multiply": lambda a, b: (
        _may_be_zero(a) & ~np.isfinite(b.wide) | _may_be_zero(b) & ~np.isfinite(a.wide)
    ),
    "power": lambda a, b: (
        _may_be_zero(a) | (a.wide < 0) & _inexact(b) | _is_huge(a.centre**b.centre)
    ),
    "fmod": _inexact,
    "atan2": lambda a, b: _may_be_zero(a) & (b.wide <= b.radius) | _may_be_zero(b) & _inexact(a, b),
    "equal": lambda a, b: _inexact(a, b) & (abs(a.wide - b.wide) <= a.radius + b.radius),
}
_UNBOUNDED["divide_exact"] = _UNBOUNDED["divide"]


def spread(function, centre, operands):
    """For a function that is monotonic in each of its operands."""
    corners = itertools.product(*(x.ends() if x.radius.any() else [x.wide] for x in operands))
    return np.max([distance(function(*corner), centre) for corner in corners], 0)


def _cast(op, centre, x, dtype):
    if x.centre.dtype not in dtypes.FLOATS:
        if dtype not in dtypes.FLOATS:
            return x.radius
        ulp = arithmetic(centre).ulp
        x = Ball(x.centre, x.radius + ulp * abs(x.wide) * (abs(x.wide) > 2 / ulp))
    if dtype == dtypes.bool_:
        return unless(_inexact(x) & _may_be_zero(x), np.zeros(centre.shape))
    if dtype in dtypes.FLOATS:
        radius = spread(lambda end: end.astype(centre.dtype).astype(dtype), centre, [x])
        keeps_its_size = (dtype == dtypes.float16) & np.isinf(centre) & np.isfinite(x.wide)
        return unless(x.unknown | keeps_its_size, radius)
    through = dtype if dtype.itemsize >= 4 else dtypes.int32
    low, high = map(np.trunc, x.ends())
    fits = (dtypes.lowest(through) <= low) & (high < dtypes.highest(through))
    return unless(x.unknown | ~fits | (low != high), np.zeros(centre.shape))


def pointwise(op, centre, operands, attrs):
    """The radius of `centre`, which is `op` of the centres of `operands`."""
    if op.name == "where":
        condition, a, b = operands
        return unless(condition.unknown, np.where(condition.centre, a.radius, b.radius))
    if op.name == "cast":
        return _cast(op, centre, *operands, attrs["dtype"])
    unknown = np.any([x.unknown for x in operands], 0)
    if operands[0].centre.dtype not in dtypes.FLOATS:
        return unless(unknown, np.zeros(centre.shape))
    if op.name == "bitcast":
        (x,) = operands
        return unless(_inexact(x) | (x.centre == 0) | np.isnan(x.centre), np.zeros(centre.shape))

    if op.name in _UNBOUNDED:
        unknown = unknown | _UNBOUNDED[op.name](*operands)
    radius, wide = spread(op.numpy, centre, operands), [x.wide for x in operands]
    if centre.dtype == dtypes.bool_:
        return unless(unknown | (radius > 0), radius)
    if op.name in ("sin", "cos"):
        radius = radius + operands[0].radius
    error, (ulp, tiny, _) = 0, arithmetic(centre)
    if op.name in _RELATIVE:
        error = np.nan_to_num(ulp * _RELATIVE[op.name](*wide) * (abs(centre) + radius)) + tiny
    elif op.name in _ABSOLUTE:
        error = ulp * _ABSOLUTE[op.name](*wide)
    exact = (radius == 0) & (op.name in _CORRECTLY_ROUNDED)
    for x in (centre, *wide):  # else float64 cannot tell
        exact = exact & (x == x.astype(np.float32))
    return unless(unknown, radius + np.where(exact | ~np.isfinite(centre), 0, error))
