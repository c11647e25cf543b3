"""Bessel functions of orders 0 and 1, and Airy's: a polynomial near 0, asymptotic forms beyond."""

import functools
import math
from collections.abc import Callable

from anygpu import ops
from anygpu.ir.graph import Value
from anygpu.torch.lowerings import fits
from anygpu.torch.lowerings.fits import polynomial
from anygpu.torch.lowerings.registry import aten, prims
from anygpu.torch.lowerings.special import special

# Each has the fits of orders 0 and 1.
_I_NEAR, _I_FAR = (fits.I_NEAR_0, fits.I_NEAR_1), (fits.I_FAR_0, fits.I_FAR_1)
_K_NEAR, _K_FAR = (fits.K_NEAR_0, fits.K_NEAR_1), (fits.K_FAR_0, fits.K_FAR_1)
_J_NEAR, _Y_NEAR = (fits.J_NEAR_0, fits.J_NEAR_1), (fits.Y_NEAR_0, fits.Y_NEAR_1)
_HANKEL = (
    (fits.HANKEL_REAL_0, fits.HANKEL_IMAGINARY_0),
    (fits.HANKEL_REAL_1, fits.HANKEL_IMAGINARY_1),
)
_AIRY_WAVE = fits.AIRY_REAL, fits.AIRY_IMAGINARY

Fit = tuple[float, ...]


def _series(order: int, fit: Fit, x: Value) -> Value:
    """A function of the first kind, near 0."""
    return polynomial((0.5, *fit), x * x) * x if order else polynomial((1, *fit), x * x)


def _with_parity(order: int, x: Value, y: Value) -> Value:
    return ops.where(x < 0, -y, y) if order else y


def _wave(amplitude: tuple[Fit, Fit], phase: Value, *, imaginary: bool = False) -> Value:
    """One part of `amplitude * exp(i * phase)`. Adding a shift to a large phase would round it."""
    a, b = (polynomial(fit, 1 / phase) for fit in amplitude)
    sine, cosine = ops.sin(phase), ops.cos(phase)
    return a * sine + b * cosine if imaginary else a * cosine - b * sine


def bessel_i(order: int, x: Value, *, scaled: bool = False) -> Value:
    size = ops.absolute(x)
    near = _series(order, _I_NEAR[order], x)
    far = polynomial(_I_FAR[order], 1 / size) / ops.sqrt(size)
    if scaled:
        near = near * ops.exp(-size)
    else:
        root = ops.exp(0.5 * size)  # the whole exponential overflows before the function does
        far = ops.where(ops.equal(size, math.inf), size, far * root * root)
    return ops.where(size < 6, near, _with_parity(order, x, far))


def bessel_k(order: int, x: Value, *, scaled: bool = False) -> Value:
    regular, singular = polynomial(_K_NEAR[order], x * x), _series(order, _I_NEAR[order], x)
    singular = singular * ops.log(x)
    near = regular / x + singular if order else regular - singular
    far = polynomial(_K_FAR[order], 1 / (1 + x)) / ops.sqrt(x)
    near, far = (near * ops.exp(x), far) if scaled else (near, far * ops.exp(-x))
    return ops.where(ops.equal(x, 0), math.inf, ops.where(x < 1, near, far))


def bessel_j(order: int, x: Value) -> Value:
    size = ops.absolute(x)
    far = _with_parity(order, x, _wave(_HANKEL[order], size) / ops.sqrt(size))
    return ops.where(size < 3, _series(order, _J_NEAR[order], x), far)


def bessel_y(order: int, x: Value) -> Value:
    regular, singular = polynomial(_Y_NEAR[order], x * x), _series(order, _J_NEAR[order], x)
    singular = singular * ops.log(x)
    if order:
        regular, singular = regular * x, singular - 1 / x
    far = _wave(_HANKEL[order], x, imaginary=True) / ops.sqrt(x)
    y = ops.where(x < 3, regular + 2 / math.pi * singular, far)
    return ops.where(ops.equal(x, 0), -math.inf, y)


def _register(function: Callable[..., Value], *names: str, **options: bool) -> None:
    """Each name has a place for the order. PyTorch lacks some of them, such as `aten.i1`."""
    for order in (0, 1):
        spelled = [name.format(order) for name in names]
        found = [getattr(space, x) for space in (aten, prims) for x in spelled if hasattr(space, x)]
        special(*found)(functools.partial(function, order, **options))


_register(bessel_i, "i{}", "special_i{}", "special_modified_bessel_i{}", "bessel_i{}")
_register(bessel_i, "special_i{}e", "bessel_i{}e", scaled=True)
_register(bessel_k, "special_modified_bessel_k{}")
_register(bessel_k, "special_scaled_modified_bessel_k{}", scaled=True)
_register(bessel_j, "special_bessel_j{}", "bessel_j{}")
_register(bessel_y, "special_bessel_y{}")


@special(aten.special_spherical_bessel_j0, prims.spherical_bessel_j0)
def spherical_bessel_j0(x: Value) -> Value:
    size = ops.absolute(x)
    return ops.where(size < 1e-4, 1, ops.where(ops.equal(size, math.inf), 0, ops.sin(x) / x))


@special(aten.special_airy_ai)
def airy_ai(x: Value) -> Value:
    root = ops.sqrt(ops.absolute(x))
    zeta = 2 / 3 * ops.absolute(x) * root
    decay = polynomial(fits.AIRY_DECAY, 1 / (1 + zeta)) * ops.exp(-zeta)
    far = ops.where(x > 0, decay, _wave(_AIRY_WAVE, zeta)) / ops.sqrt(root)
    return ops.where(ops.absolute(x + 0.5) < 1.5, polynomial(fits.AIRY_NEAR, x + 0.5), far)
