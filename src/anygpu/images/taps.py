"""Which pixels of a picture make each pixel of a model's input, along one axis.

The filters are Pillow's, so a model sees what it was trained on. They widen as a picture shrinks.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from anygpu.images.placement import Placement
from anygpu.ir.dtypes import Array


def _cubic(x: Array) -> Array:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


# Each has its reach, and its weight at a distance within that.
_FILTERS: dict[str, tuple[int, Callable[[Array], Array]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _cubic),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


class Taps(NamedTuple):
    first: Array  # [length]: where each run of taps starts; the bars repeat the target's edge
    weights: Array  # [length, taps]
    inside: Array  # [length]: 1 in the target, 0 in a letterbox's bars


@functools.lru_cache(256)
def _taps(
    size: int, source: tuple[float, float], target: tuple[int, int], length: int, filter: str
) -> Taps:
    step = (source[1] - source[0]) / (target[1] - target[0])
    places = np.arange(length)
    within = places.clip(target[0], target[1] - 1)
    centres = (source[0] + (within - target[0] + 0.5) * step)[:, None]

    if filter == "nearest" or (step == 1 and source[0] % 1 == 0):
        first, weights = np.floor(centres).clip(0, size - 1), np.ones_like(centres)
    else:
        (reach, weight), stretch = _FILTERS[filter], max(step, 1)
        count = min(int(np.ceil(2 * reach * stretch)), size)
        first = np.floor(centres - reach * stretch + 0.5).clip(0, size - count)
        distances = np.abs(first + np.arange(count) + 0.5 - centres) / stretch
        weights = np.where(distances < reach, weight(distances), 0)
        weights /= weights.sum(axis=1, keepdims=True)
    return Taps(
        first[:, 0].astype(np.int32),
        weights.astype(np.float32),
        (places == within).astype(np.float32),
    )


def taps_of(placement: Placement, axis: int, filter: str) -> Taps:
    """`axis` is 0 across and 1 down."""
    source, target = (part[axis::2] for part in (placement.source, placement.target))
    return _taps(placement.picture_size[axis], source, target, placement.input_size[axis], filter)
