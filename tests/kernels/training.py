"""Attention with dropout and its gradients, for the tests of each kernel."""

import numpy as np

from anygpu import ops
from anygpu.ops.attend_training import TrainedAttention
from tests.checking import random


def trained(q, k, v, grad, key, bias=None):
    """Causal, with grouped heads. The first query sees no key."""
    earlier = ops.iota(q.graph, k.shape[-2]) < ops.iota(q.graph, q.shape[-2])[:, None]
    attention = TrainedAttention(q, k, v, [earlier if bias is None else bias], 0.25, 0.25, key)
    return [attention.result(), *attention.gradients(grad)]


def operands(dtype, length=70):
    shapes = (2, length, 20), (1, length + 5, 20), (1, length + 5, 24), (2, length, 24)
    arrays = [random(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    return *arrays, np.array([7, 11], np.uint32)
