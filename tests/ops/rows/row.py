"""What rows are made of."""

from functools import partial

import numpy as np
import torch


class Row:
    """`theirs` takes torch's tensors. With `gpu`, the row also runs on the device."""

    def __init__(self, ours, theirs, *arrays, gpu=False):
        self.ours, self.theirs, self.arrays, self.gpu = ours, theirs, arrays, gpu

    def expected(self):
        results = self.theirs(*map(torch.tensor, self.arrays))
        return [each.detach().numpy() for each in listed(results)]


class NumPyRow(Row):
    """`theirs` takes arrays."""

    def expected(self):
        return [np.asarray(each) for each in listed(self.theirs(*self.arrays))]


def listed(results):
    return results if isinstance(results, tuple | list) else [results]


def alike(ours, theirs, *arrays, gpu=False, kind=Row, **options):
    """A row whose two functions name their options alike."""
    return kind(partial(ours, **options), partial(theirs, **options), *arrays, gpu=gpu)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


def integers(low, high, *shape, dtype="int64", seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, dtype, endpoint=True)


X, Y = normal(3, 4, 5), normal(4, 1)
IMAGE, VOLUME = normal(2, 4, 9, 11), normal(1, 2, 5, 6, 7)
TIED = integers(0, 3, 3, 20)
CONV = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
POOL = {"stride": 2, "padding": 1, "ceil_mode": True}
