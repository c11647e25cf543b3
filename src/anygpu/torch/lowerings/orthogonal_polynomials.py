"""Chebyshev's, Hermite's, Laguerre's and Legendre's polynomials, with a degree for each element."""

import functools
from dataclasses import asdict, dataclass

from anygpu.ir.graph import Value
from anygpu.torch.lowerings.elementwise_losses import required
from anygpu.torch.lowerings.registry import aten
from anygpu.torch.lowerings.special import for_each, shader, special

_RECURRENCE = shader("orthogonal_polynomials")
_MOST_DEGREES = 1 << 15  # a driver may cut a longer loop short, or take the GPU for hung


@dataclass(frozen=True)
class _Family:
    """The coefficients of its recurrence (DLMF 18.9), which the shader spells out."""

    first_slope: float
    first_shift: float = 0
    slope: float = 2
    slope_rise: float = 0
    shift: float = 0
    shift_rise: float = 0
    drag: float = 1
    drag_rise: float = 0
    divisor_rise: float = 0


_CHEBYSHEV = {"t": _Family(1), "u": _Family(2), "v": _Family(2, -1), "w": _Family(2, 1)}
_FAMILIES = {
    **{f"chebyshev_polynomial_{kind}": family for kind, family in _CHEBYSHEV.items()},
    "hermite_polynomial_h": _Family(2, drag=0, drag_rise=2),
    "hermite_polynomial_he": _Family(1, slope=1, drag=0, drag_rise=1),
    "laguerre_polynomial_l": _Family(
        -1, 1, slope=-1, shift=1, shift_rise=2, drag=0, drag_rise=1, divisor_rise=1
    ),
    "legendre_polynomial_p": _Family(1, slope=1, slope_rise=2, drag=0, drag_rise=1, divisor_rise=1),
}


def _evaluate(family: _Family, x: Value, degree: Value) -> Value:
    """As in PyTorch, a degree is truncated, and a negative one gives 0."""
    y = for_each(_RECURRENCE, x, degree, most=_MOST_DEGREES, **asdict(family))
    fault = f"the degree of a polynomial on the anygpu device is at most {_MOST_DEGREES}"
    return required(y, ~(degree > _MOST_DEGREES), fault)


def _shifted(family: _Family, x: Value, degree: Value) -> Value:
    return _evaluate(family, 2 * x - 1, degree)


for _name, _family in _FAMILIES.items():
    special(getattr(aten, f"special_{_name}"))(functools.partial(_evaluate, _family))
for _kind, _family in _CHEBYSHEV.items():
    _op = getattr(aten, f"special_shifted_chebyshev_polynomial_{_kind}")
    special(_op)(functools.partial(_shifted, _family))
