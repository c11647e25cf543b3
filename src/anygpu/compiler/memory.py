"""Lays intermediate tensors out in scratch memory, reusing what is no longer needed.

Tensors whose lives do not overlap share a shelf, which is as large as the largest of them. Those
whose sizes are a fixed fraction of the shelf's first may also lie side by side on it. Who shares is
decided once, from example sizes, and stays right for any sizes. So the barriers of a recording
never depend on the sizes.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from anygpu.backends.base import ALIGNMENT
from anygpu.ir import sizes
from anygpu.ir.guards import Guards
from anygpu.ir.sizes import Size
from anygpu.kernels.problem import Stored


@dataclass
class Life:
    """Of tensors of one size, each of which overwrites the one before."""

    tensors: list[Stored]
    first: int  # levels
    last: int

    @property
    def size(self) -> Size:
        return byte_size(self.tensors[0])


class _Place(NamedTuple):
    life: Life
    start: int  # in the shelf's units
    end: int


def byte_size(tensor: Stored) -> Size:
    return sizes.product(tensor.shape) * tensor.dtype.itemsize


def _factored(size: Size) -> tuple[int, Size]:
    """A count and a unit, such that sizes in a fixed proportion have the same unit."""
    count = math.gcd(*sizes.terms_of(size).values())
    return count, size // count


@dataclass
class _Shelf:
    count: int
    unit: Size
    places: list[_Place] = field(default_factory=list)

    def take(self, life: Life) -> bool:
        count, unit = _factored(life.size)
        if unit != self.unit:
            count = self.count
        start = 0
        meeting = (
            x for x in self.places if x.life.first <= life.last and life.first <= x.life.last
        )
        for other in sorted(meeting, key=lambda place: place.start):
            if start + count <= other.start:
                break
            start = max(start, -(-other.end // ALIGNMENT) * ALIGNMENT)
        fits = start == 0 or start + count <= self.count
        if fits:
            self.places.append(_Place(life, start, start + count))
        return fits


def plan_scratch(lives: Sequence[Life], guards: Guards) -> tuple[dict[Stored, Size], Size]:
    """Each tensor's offset, and the size of the whole."""
    offsets: dict[Stored, Size] = {x: 0 for life in lives if life.size == 0 for x in life.tensors}
    shelves: list[_Shelf] = []
    for life in sorted(lives, key=lambda life: -(guards.example(life.size) or 0)):
        if life.size != 0 and not any(shelf.take(life) for shelf in shelves):
            shelves.append(_Shelf(*_factored(life.size)))
            shelves[-1].take(life)

    end: Size = 0
    for shelf in shelves:
        for life, start, _ in shelf.places:
            offsets.update(dict.fromkeys(life.tensors, end + start * shelf.unit))
        distinct = dict.fromkeys(place.life.size for place in shelf.places)
        end = end + sizes.round_up(functools.reduce(sizes.maximum, distinct), ALIGNMENT)
    return offsets, end
