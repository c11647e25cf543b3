"""Concatenations whose parts are computed in their places."""

import numpy as np
import pytest

from anygpu import ops
from tests.checking import check, kernels, random


def conv(x, channels, seed=0):
    weights = random(channels, x.shape[1], 3, 3, seed=seed) / 8
    return ops.leaky_relu(ops.conv(x, x.graph.constant(weights), padding=1))


def products(dispatches):
    return [name.endswith("_product") for name in kernels(dispatches)]


@pytest.mark.parametrize("symbolic", [(), (0, 2)])
def test_a_dense_block_copies_nothing(any_device, symbolic):
    def block(x):
        features = [conv(x, 16)]
        for seed in range(5):
            features.append(conv(ops.concat(features, 1), 8, seed))
        return conv(ops.concat(features, 1), 16) + features[0]

    dispatches = check(any_device, block, random(2, 8, 5, 6), symbolic=symbolic)
    assert products(dispatches) == [False, *[True] * 7]  # the first puts the channels last


def test_parts_that_are_given_shared_repeated_or_odd(device):
    def layers(x):
        a, b, odd = conv(x, 8), conv(x, 8, 1), conv(x, 3)
        joined = [a, b], [b, a], [x, odd, a[:, 2:5]], [a, a], [b, x * 2]
        return [b, *(conv(ops.concat(parts, 1), 4) for parts in joined)]

    check(device, layers, random(1, 8, 5, 6))


def test_a_part_that_overflows_float16_is_widened(device, first_use):
    weights = np.eye(16, dtype=np.float32)

    def layers(x):
        constant = x.graph.constant
        parts = [x @ constant(weights * 300) @ constant(weights * 300), x @ constant(weights)]
        return ops.concat(parts, 1) @ constant(np.tile(weights, (2, 1)) / 1024)

    check(device, layers, random(9, 16), precision="fp16", tolerance=4e-3)
