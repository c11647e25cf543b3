"""Receptive fields along one axis."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction


@dataclass(frozen=True)
class Field:
    """How one axis of a value lies over the input's. All lengths are in the input's elements."""

    rank: int
    axis: int
    step: Fraction = Fraction(1)  # from one of its elements to the next
    reach: Fraction = Fraction(0)  # how far to either side an element can see
    extra: int = 0  # its own elements beyond those that cover the input, as after padding
    period: int = 1  # a shift of the input by a multiple of this only shifts the value

    def seeing(self, elements: int, added: int = 0) -> "Field":
        return replace(self, reach=self.reach + elements * self.step, extra=self.extra + added)

    def scaled(self, factor: Fraction, extra: int) -> "Field":
        step = self.step / factor
        return replace(self, step=step, extra=extra, period=math.lcm(self.period, step.numerator))
