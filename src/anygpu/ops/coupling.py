"""Probabilities of classes from those of their pairs: Wu, Lin and Weng's second method (2004).

It minimises pᵀQp over the p that sum to 1, one coordinate at a time. It stops early and where
LIBSVM does, since the exact minimum differs from scikit-learn's result in the third digit.
"""

import numpy as np

from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Kind, Op, Value

SWEEPS = 100
TOLERANCE = 0.005  # divided by the number of classes


def _couple(pairs: Array, classes: int) -> Array:
    first, second = np.triu_indices(classes, 1)
    wins = np.zeros((len(pairs), classes, classes))
    wins[:, first, second], wins[:, second, first] = pairs, 1 - pairs
    q = np.eye(classes) * (wins**2).sum(1, keepdims=True) - wins * wins.swapaxes(1, 2)
    p = np.full((len(pairs), classes), 1 / classes)

    def slopes() -> Array:
        pulls = np.einsum("nij,nj->ni", q, p)
        return np.asarray(pulls - (p * pulls).sum(1, keepdims=True))

    for _ in range(SWEEPS):
        moving = ~(np.abs(slopes()).max(1) < TOLERANCE / classes)
        if not moving.any():
            break
        for i in range(classes):
            p[:, i] -= np.where(moving, slopes()[:, i] / q[:, i, i], 0)
            p /= p.sum(1, keepdims=True)
    return p


COUPLE = Op("couple", Kind.KERNEL, _couple)


def couple(pairs: Value, classes: int) -> Value:
    """Each float32 row has the probability that i beats j, for each i < j in row-major order."""
    return pairs.graph.add(COUPLE, [pairs], pairs.dtype, (pairs.shape[0], classes), classes=classes)
