"""What it means for a result to match the reference's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from anygpu.ir.dtypes import Array

Values = dict[str, Any]

_SINGLE, _HALF = 1e-3, 2e-2  # relative L2 errors
_SINGLE_STEP, _HALF_STEP = 1e-4, 5e-3  # of one kernel on the reference's own operands
_COSINE, _OVERLAP = 0.99, 0.98
GROSS = 0.2  # neither a cosine nor an overlap sees a wrong scale
_ZERO = 1e-6  # stands in for the size of a reference that is all zeros
_MASK_LEVEL = 0.3
_RARE = 0.01


class Match(NamedTuple):
    good: bool
    error: float  # relative for floats, and otherwise the part of the elements that differ
    detail: str
    conclusive: bool = True  # false if a wrong result would have passed too


_SAME = Match(True, 0.0, "is identical")


def is_float(array: Any) -> bool:
    return isinstance(array, np.ndarray) and "float" in array.dtype.name


def worst(matches: Mapping[str, Match]) -> tuple[str, Match]:
    return max(matches.items(), key=lambda item: (not item[1].good, item[1].error))


def _unlike(detail: str) -> Match:
    return Match(False, math.inf, detail)


def _cosine(a: Array, b: Array) -> float:
    return float(a @ b / max(float(np.linalg.norm(a) * np.linalg.norm(b)), math.ulp(0)))


def _is_mask(array: Array) -> bool:
    one_channel = array.ndim == 4 and 1 in (array.shape[1], array.shape[3])
    pixels = sum(size >= 16 for size in array.shape[1:]) == 2
    return one_channel and pixels and bool(array.min() >= 0 and array.max() <= 1)


@dataclass(frozen=True)
class Tolerance:
    half: bool  # some values are stored in 16 bits or fewer
    dynamic: bool  # the model quantises by the range that it finds
    step: bool = False  # for one kernel, whose operands the reference shares
    off_by_one: bool = False  # integers are rounded from floats inside the node

    @property
    def limit(self) -> float:
        if self.step:
            return _HALF_STEP if self.half else _SINGLE_STEP
        return _HALF if self.half else _SINGLE

    def for_a_step(self, rounds: bool) -> "Tolerance":
        return replace(self, half=self.half or rounds, dynamic=False, step=True, off_by_one=rounds)

    def compare_all(self, actual: Values, expected: Values) -> dict[str, Match]:
        return {
            name: self.compare(actual[name], value) if name in actual else _unlike("is missing")
            for name, value in expected.items()
        }

    def compare(self, actual: Any, expected: Any) -> Match:
        if actual is None or expected is None:
            return _SAME if actual is expected else _unlike("is absent on one side only")
        if isinstance(expected, Mapping):
            if not isinstance(actual, Mapping) or actual.keys() != expected.keys():
                return _unlike("has other keys")
            ordered = [actual[key] for key in expected]
            return self.compare(np.array(ordered), np.array(list(expected.values())))
        if isinstance(expected, list | tuple):
            if not isinstance(actual, list | tuple) or len(actual) != len(expected):
                return _unlike(f"is not a sequence of {len(expected)}")
            items = {str(i): self.compare(actual[i], x) for i, x in enumerate(expected)}
            return worst(items)[1] if items else _SAME
        return self._tensors(np.asarray(actual), np.asarray(expected))

    def _tensors(self, actual: Array, expected: Array) -> Match:
        if actual.shape != expected.shape:
            return _unlike(f"has shape {list(actual.shape)}, not {list(expected.shape)}")
        if actual.dtype.kind in "OUS" and expected.dtype.kind in "OUS":
            return self._exact(actual.astype(str), expected.astype(str))
        if actual.dtype != expected.dtype:
            return _unlike(f"is {actual.dtype}, not {expected.dtype}")
        if not actual.size:
            return Match(True, 0.0, "is empty", conclusive=False)
        if not is_float(expected):
            return self._exact(actual, expected)
        with np.errstate(all="ignore"):
            return self._floats(actual.astype(np.float64), expected.astype(np.float64))

    def _exact(self, actual: Array, expected: Array) -> Match:
        count = int(np.count_nonzero(actual != expected))
        if not count:
            return _SAME
        excused = self.off_by_one and count <= max(1, _RARE * actual.size)
        if excused := excused and actual.dtype.kind in "iu":
            excused = np.abs(actual.astype(np.int64) - expected.astype(np.int64)).max() <= 1
        detail = f"differs in {count:,} of {actual.size:,} elements"
        return Match(bool(excused), count / actual.size, detail)

    def _floats(self, actual: Array, expected: Array) -> Match:
        finite = np.isfinite(expected)
        if count := np.count_nonzero(finite & ~np.isfinite(actual)):
            return _unlike(f"has {count:,} NaNs or infinities where the reference has numbers")
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return _unlike("lacks the reference's NaNs or infinities")
        if not finite.any():
            return Match(True, 0.0, "has no finite element, like the reference", conclusive=False)

        scale = np.abs(expected[finite]).max()  # so that squares cannot overflow
        a, b = actual[finite] / (scale or 1), expected[finite] / (scale or 1)
        size = np.linalg.norm(b) if scale else math.sqrt(b.size) * _ZERO / self.limit
        error = float(np.linalg.norm(a - b) / size)
        if error < self.limit:
            return Match(True, error, f"has a relative error of {error:.1e}")
        # A sigmoid's error is absolute, so its tail has few right digits in any runtime.
        if b.min() >= 0 and np.abs(a - b).max() * scale < _ZERO and scale and error < GROSS:
            return Match(True, error, "is too near zero to compare", conclusive=False)
        if self.dynamic:
            cosine = _cosine(a, b)
            detail = f"has a cosine similarity of {cosine:.4f} and a relative error of {error:.1e}"
            return Match(cosine >= _COSINE and error < GROSS, error, detail)
        if self.half and not self.step and _is_mask(expected):
            ours, theirs = actual > _MASK_LEVEL, expected > _MASK_LEVEL
            union = int(np.count_nonzero(ours | theirs))
            if not union and np.abs(actual - expected).max() < self.limit and scale < self.limit:
                return Match(True, error, "is an empty mask, like the reference", conclusive=False)
            overlap = np.count_nonzero(ours & theirs) / max(union, 1)
            if overlap >= _OVERLAP and error < GROSS and np.mean(theirs) < 0.5:
                return Match(True, error, f"is a mask with an IoU of {overlap:.3f}")
        return Match(False, error, f"has a relative error of {error:.1e}, above {self.limit:.0e}")
