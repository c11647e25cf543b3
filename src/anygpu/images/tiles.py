"""Cuts a picture into overlapping tiles, and joins a model's results for them without seams.

A tile reaches `overlap` pixels beyond the part that it owns. Neighbours cross-fade within a quarter
of that from their border. So the result is exact if the model sees no further than the other three
quarters, and is smooth otherwise.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anygpu.errors import InputError
from anygpu.ir.dtypes import Array

# Tiles start at multiples of this where they can, since a strided model is only the same under
# shifts of its whole stride.
_ALIGNMENT = 32


class Stretch(NamedTuple):
    """A tile along one axis, in the picture's pixels."""

    start: int
    end: int
    kept_from: int
    faded_until: int
    kept_until: int


def stretches(length: int, tile: int, overlap: int, multiple: int) -> list[Stretch]:
    if length <= tile:
        return [Stretch(0, length, 0, 0, length)]
    room = tile - 2 * overlap
    units = (int(np.lcm(multiple, unit)) for unit in (_ALIGNMENT, 8, 2))
    step = next((room // unit * unit for unit in units if room >= unit), 0)
    if step < max(overlap // 2, 1):
        raise InputError(f"tiles of {tile} pixels are too small for an overlap of {overlap}")

    starts, fade = range(0, length - tile + step, step), overlap // 4
    borders = [start + (tile - step) // 2 for start in starts[1:]]
    froms = [(0, 0), *((border - fade, border + fade) for border in borders)]
    untils = [*(border + fade for border in borders), length]
    return [
        Stretch(start, min(start + tile, length), *faded, until)
        for start, faded, until in zip(starts, froms, untils, strict=True)
    ]


def out_of_proportion(what: str) -> InputError:
    return InputError(
        f"{what} cannot be tiled: it does not grow in proportion to the picture. "
        "If the model needs sides that are a multiple of some number, say so"
    )


def _scaled(length: int, scale: float) -> int:
    return int(np.ceil(length * scale - 1e-6))


def _is_whole(number: float) -> bool:
    return abs(number - round(number)) < 1e-6


class Mosaic:
    """One output for a whole picture. Tiles come row by row, each from left to right."""

    def __init__(self, what: str, size: tuple[int, int], axes: Sequence[int], smooth: bool) -> None:
        """`axes` are the output's for down and across. Only what is `smooth` is cross-faded."""
        self._what, self._lengths, self._axes, self._smooth = what, size[::-1], axes, smooth
        self._scales: list[float] = []
        self.whole: Array = np.empty(0)

    def add(self, result: Array, tile: Sequence[Stretch], given: Sequence[int]) -> None:
        """`tile` and the lengths that the model was `given` are both down and across."""
        result = np.moveaxis(result, self._axes, (0, 1))
        scales = [side / length for side, length in zip(result.shape, given, strict=False)]
        if not self._scales:
            self._scales = scales
            self.whole = self._blank(result)
        on_pixels = all(_is_whole(x.start * scale) for x, scale in zip(tile, scales, strict=True))
        if scales != self._scales or not on_pixels:
            raise out_of_proportion(self._what)

        down, across = (
            Stretch(*(_scaled(edge, scale) for edge in stretch))
            for stretch, scale in zip(tile, scales, strict=True)
        )
        new = result[
            tuple(slice(x.kept_from - x.start, x.kept_until - x.start) for x in (down, across))
        ]
        whole = np.moveaxis(self.whole, self._axes, (0, 1))
        old = whole[down.kept_from : down.kept_until, across.kept_from : across.kept_until]
        rows, columns = (x.faded_until - x.kept_from for x in (down, across))
        old[rows:, columns:] = new[rows:, columns:]
        for band in (np.s_[:rows, :], np.s_[rows:, :columns]):
            shares = (
                _shares(rows, new.shape[0])[band[0], None] * _shares(columns, new.shape[1])[band[1]]
            )
            old[band] = self._faded(old[band], new[band], shares)

    def _blank(self, result: Array) -> Array:
        """In the order of the model's own axes, where `result` has down and across first."""
        shape = list(np.moveaxis(result, (0, 1), self._axes).shape)
        for axis, length, scale in zip(self._axes, self._lengths, self._scales, strict=True):
            shape[axis] = _scaled(length, scale)
        return np.zeros(shape, result.dtype)

    def _faded(self, old: Array, new: Array, shares: Array) -> Array:
        shares = shares.reshape(*shares.shape, *[1] * (new.ndim - 2))
        if not self._smooth:
            return np.where(shares < 0.5, old, new)
        wide = np.float64 if new.itemsize > 2 else np.float32
        with np.errstate(invalid="ignore"):  # infinities that agree
            between = old.astype(wide) * (1 - shares) + new.astype(wide) * shares
        mixed: Array = np.where(old == new, new, between)
        return mixed.round() if new.dtype.kind in "iu" else mixed


def _shares(faded: int, length: int) -> Array:
    """How much of each row or column is the new tile's."""
    return np.minimum((np.arange(length, dtype=np.float32) + 0.5) / max(faded, 0.5), 1)
