"""Masks that give each query a range of keys."""

import numpy as np
import pytest

from anygpu import ops
from anygpu.compiler.passes.key_ranges import find_key_ranges
from anygpu.ir.graph import walk
from anygpu.ops.attend import ATTENTION
from anygpu.ops.attend_training import TrainedAttention
from tests.checking import build, check, random

LENGTH = 520
DISTANCE = np.arange(LENGTH)[:, None] - np.arange(LENGTH)
LOWEST = np.finfo(np.float32).min


def added(visible):
    return lambda q, _: [q.graph.constant(np.where(visible, 0, LOWEST), "float32")]


def window(q, _):
    key = ops.iota(q.graph, LENGTH)
    return [(key <= key[:, None]) & (key > key[:, None] - 70)]


def causal_and_padded(q, real):
    key = ops.iota(q.graph, LENGTH)
    return [ops.where((key <= key[:, None]) & real, ops.cast(real, "float32") * 0, LOWEST)]


# The masks, whether they give ranges, and how many steps are left with the scale.
MASKS = {
    "a constant window": (added(abs(DISTANCE) < 40), True, 1),
    "with holes": (added((DISTANCE >= 0) & (DISTANCE != 7)), True, 2),
    "rows that see nothing": (added(DISTANCE > 9), True, 2),
    "compared": (window, True, 1),
    "from data": (causal_and_padded, True, 2),
    "a bias": (lambda q, _: [q.graph.constant(-abs(DISTANCE) / 8, "float32")], False, 2),
    "one of two": (lambda q, real: [*added(DISTANCE >= 0)(q, real), real], False, 3),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks(device, name):
    masks, is_ranged, steps = MASKS[name]

    def attention(q, k, v, real):
        return ops.attention(q, k, v, *masks(q, real))

    arrays = [*(random(2, LENGTH, 8, seed=seed) for seed in range(3)), np.arange(LENGTH) > 75]
    (y,) = find_key_ranges(list(build(attention, arrays)[1].values()), 24)
    assert (y.attrs.get("ranged", False), len(y.attrs["steps"])) == (is_ranged, steps)
    check(device, attention, *arrays)


def test_a_condition_that_is_given_has_ranges_also_in_the_gradients(device):
    def both(q, k, v, grad, mask):
        return ops.attention(q, k, v, mask), *TrainedAttention(q, k, v, [mask], 0.3).gradients(grad)

    padded = (DISTANCE >= 0) & (DISTANCE != 7) & (np.arange(LENGTH) > 135)
    arrays = [*(random(2, LENGTH, 8, seed=seed) for seed in range(4)), padded]
    values = walk(find_key_ranges(list(build(both, arrays)[1].values()), 24))
    assert [x.attrs.get("ranged") for x in values if x.op is ATTENTION] == [True] * 5
    check(device, both, *arrays)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("queries", "keys"), [(150, 70), (70, 150), (2, 90)])
def test_causal_attention_of_any_lengths(any_device, dtype, queries, keys):
    def attention(q, k, v):
        return ops.attention(q, k, v, causal=True)

    q, k, v = (random(2, n, 16, dtype=dtype, seed=i) for i, n in enumerate((queries, keys, keys)))
    check(any_device, attention, q, k, v, symbolic=(1,))
