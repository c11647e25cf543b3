"""Where top-k and top-p sampling cut a distribution off, found without sorting it."""

import numpy as np

from anygpu.ir import dtypes
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Kind, Op, Value
from anygpu.ops import views

WIDEST_GAP = 32  # beyond it, a token is 10¹⁴ times less likely than the best
KEY_BITS = 24  # so gaps that differ by less than 2e-6 may count as equal


def _cutoff(gaps: Array, amount: Array, by_mass: bool) -> Array:
    ordered, step = np.sort(gaps.astype(np.float64)), WIDEST_GAP / 2**KEY_BITS
    counts = ordered < WIDEST_GAP
    totals = np.cumsum(np.where(counts, np.exp(-ordered) if by_mass else 1, 0), -1)
    is_enough = counts & (totals >= amount * (totals[:, -1:] if by_mass else 1))
    last = np.take_along_axis(ordered, is_enough.argmax(-1, keepdims=True), -1)
    return np.where(is_enough.any(-1, keepdims=True), (last // step + 1) * step, WIDEST_GAP)


CUTOFF = Op("cutoff", Kind.KERNEL, _cutoff)


def cutoff(gaps: Value, amount: Value, *, by_mass: bool) -> Value:
    """The bound below which lie `amount` of each row's gaps, or else that share of their mass.

    A gap is the largest logit less a token's own, and its mass is `exp(-gap)`. Ties stay together.
    """
    amount = views.broadcast_to(amount, (gaps.shape[0], 1))
    return gaps.graph.add(CUTOFF, [gaps, amount], dtypes.float32, amount.shape, by_mass=by_mass)
