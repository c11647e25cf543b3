"""Lays intermediate tensors out in scratch memory, reusing what is no longer needed.

Tensors whose lives do not overlap share a shelf, which is as large as the largest of them. Those
whose sizes are a fixed fraction of the shelf's first may also lie side by side on it. Who shares is
decided once, from example sizes, and stays right for any sizes. So the barriers of a recording
never depend on the sizes.

The search for a place is bounded, so that thousands of living tensors cost no more each than a few.
"""

import bisect
import functools
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anygpu.backends.base import ALIGNMENT
from anygpu.ir import sizes
from anygpu.ir.guards import Guards
from anygpu.ir.sizes import Size
from anygpu.kernels.problem import Stored

_MOST_SEARCHED = 48  # shelves. Further ones are reused only once their last tensor has died
_MOST_NEIGHBOURS = 48  # tensors on a shelf, during the life of one more


@dataclass
class Life:
    """Of tensors of one size, each of which overwrites the one before."""

    tensors: list[Stored]
    first: int  # levels
    last: int

    @functools.cached_property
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


def _first_level(place: _Place) -> int:
    return place.life.first


class _Shelf:
    def __init__(self, life: Life, count: int, unit: Size) -> None:
        self._count, self.unit = count, unit
        self.places: list[_Place] = []
        # By a bound on the lengths of their lives, and in the order of their first levels.
        self._by_length: dict[int, list[_Place]] = defaultdict(list)
        self.put(_Place(life, 0, count))

    def _meeting(self, life: Life) -> Iterator[_Place]:
        for length, places in self._by_length.items():
            start = bisect.bisect_left(places, life.first - length, key=_first_level)
            end = bisect.bisect_right(places, life.last, key=_first_level)
            yield from (places[i] for i in range(start, end) if places[i].life.last >= life.first)

    def put(self, place: _Place) -> None:
        length = 1 << (place.life.last - place.life.first).bit_length()
        bisect.insort(self._by_length[length], place, key=_first_level)
        self.places.append(place)

    def take(self, life: Life, count: int, unit: Size) -> bool:
        count = count if unit == self.unit else self._count
        meeting = []
        for other in self._meeting(life):
            meeting.append(other)
            if other.end - other.start + count > self._count or len(meeting) > _MOST_NEIGHBOURS:
                return False
        start = 0
        for other in sorted(meeting, key=lambda place: place.start):
            if start + count <= other.start:
                break
            start = max(start, -(-other.end // ALIGNMENT) * ALIGNMENT)
        fits = start == 0 or start + count <= self._count
        if fits:
            self.put(_Place(life, start, start + count))
        return fits


def _shelves(lives: Sequence[Life]) -> list[_Shelf]:
    shelves: list[_Shelf] = []
    further: list[tuple[int, int]] = []  # a heap of their last levels and their numbers
    for life in lives:
        form = _factored(life.size)
        if any(shelf.take(life, *form) for shelf in itertools.islice(shelves, _MOST_SEARCHED)):
            continue
        if further and further[0][0] < life.first and shelves[further[0][1]].take(life, *form):
            heapq.heapreplace(further, (life.last, further[0][1]))
            continue
        if len(shelves) >= _MOST_SEARCHED:
            heapq.heappush(further, (life.last, len(shelves)))
        shelves.append(_Shelf(life, *form))
    return shelves


def plan_scratch(lives: Sequence[Life], guards: Guards) -> tuple[dict[Stored, Size], Size]:
    """Each tensor's offset, and the size of the whole."""
    offsets: dict[Stored, Size] = {x: 0 for life in lives if life.size == 0 for x in life.tensors}
    largest_first = sorted(lives, key=lambda life: -(guards.example(life.size) or 0))
    end: Size = 0
    for shelf in _shelves([life for life in largest_first if life.size != 0]):
        for life, start, _ in shelf.places:
            offsets.update(dict.fromkeys(life.tensors, end + start * shelf.unit))
        distinct = dict.fromkeys(place.life.size for place in shelf.places)
        end = end + sizes.round_up(functools.reduce(sizes.maximum, distinct), ALIGNMENT)
        end = sizes.shortened(end)
    return offsets, end
