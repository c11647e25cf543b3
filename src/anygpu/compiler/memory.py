"""Lays intermediate tensors out in scratch memory, reusing what is no longer needed.

Tensors whose lives do not overlap share a shelf, which is as large as the largest of them. Which
ones share is decided once, from example sizes, and stays right for any sizes. So the barriers of a
recording never depend on the sizes.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from anygpu.backends.base import ALIGNMENT
from anygpu.ir import sizes
from anygpu.ir.guards import Guards
from anygpu.ir.sizes import Size
from anygpu.kernels.problem import Stored


@dataclass
class Life:
    tensor: Stored
    first: int  # levels
    last: int


@dataclass
class _Shelf:
    levels: int = 0  # a bit for each level in which it is taken
    tensors: list[Stored] = field(default_factory=list)


def byte_size(tensor: Stored) -> Size:
    return sizes.product(tensor.shape) * tensor.dtype.itemsize


def plan_scratch(lives: Sequence[Life], guards: Guards) -> tuple[dict[Stored, Size], Size]:
    """Each tensor's offset, and the size of the whole."""
    shelves: list[_Shelf] = []
    for life in sorted(lives, key=lambda life: -(guards.example(byte_size(life.tensor)) or 0)):
        levels = (1 << life.last + 1) - (1 << life.first)
        shelf = next((shelf for shelf in reversed(shelves) if not shelf.levels & levels), None)
        if shelf is None:
            shelves.append(shelf := _Shelf())
        shelf.levels |= levels
        shelf.tensors.append(life.tensor)

    offsets: dict[Stored, Size] = {}
    end: Size = 0
    for shelf in shelves:
        offsets.update(dict.fromkeys(shelf.tensors, end))
        distinct = dict.fromkeys(map(byte_size, shelf.tensors))
        end = end + sizes.round_up(functools.reduce(sizes.maximum, distinct), ALIGNMENT)
    return offsets, end
