"""The layout of scratch memory."""

import itertools

import numpy as np
import pytest

from anygpu import ops
from anygpu.backends.base import ALIGNMENT
from anygpu.compiler.memory import Life, plan_scratch
from anygpu.ir import dtypes, sizes
from anygpu.ir.guards import Guards
from anygpu.kernels.problem import Stored
from tests.checking import build, check, random


def life(size, first, last):
    return Life([Stored.dense(dtypes.uint8, (size,))], first, last)


@pytest.mark.parametrize("seed", range(20))
def test_living_tensors_never_meet_at_any_sizes(seed):
    generator, n, m = np.random.default_rng(seed), sizes.Symbol("n"), sizes.Symbol("m")
    units = [1, n, n, n * m, (n + 1) // 2, 2 * n + 6]
    lives = [
        life(units[unit] * [0, 3, 300, 512, 2048][count], first, first + length)
        for unit, count, first, length in generator.integers(0, [6, 5, 12, 4], (40, 4)).tolist()
    ]
    offsets, total = plan_scratch(lives, Guards({n: seed % 4, m: 3}))
    for bindings in ({n: 1, m: 50}, {n: 77, m: 1}, {n: 0, m: 2}):
        ranges = []
        for each in lives:
            start = sizes.evaluate(offsets[each.tensors[0]], bindings)
            ranges.append((each, start, start + sizes.evaluate(each.size, bindings)))
            assert start % ALIGNMENT == 0 and ranges[-1][2] <= sizes.evaluate(total, bindings)
        for (a, a_start, a_end), (b, b_start, b_end) in itertools.combinations(ranges, 2):
            if a.first <= b.last and b.first <= a.last:
                assert min(a_end, b_end) <= max(a_start, b_start)


def test_two_halves_take_the_place_of_a_whole():
    n = sizes.Symbol("n")
    lives = [life(1024 * n, 0, 1), life(512 * n, 2, 3), life(512 * n, 3, 4)]
    assert plan_scratch(lives, Guards({n: 5}))[1] == 1024 * n


def residual_blocks(x, *, keep_first=False):
    first = x = ops.softmax(x)
    for seed in range(3):
        narrow, widen = (x.graph.constant(random(*s, seed=seed)) for s in ((64, 8), (8, 64)))
        x = x + x @ narrow @ widen / 16
    return ops.reduce_sum(x * first if keep_first else x * x, 0)


def test_a_sum_overwrites_its_residual(device):
    x = random(32, 64)
    graph, outputs = build(residual_blocks, [x])
    assert device.compile(graph, outputs).scratch_size({"x0": x.shape}) == 32 * (64 + 8) * 4
    check(device, residual_blocks, x, tolerance=1e-4)


def test_a_residual_that_is_read_later_is_kept(device):
    check(device, lambda x: residual_blocks(x, keep_first=True), random(32, 64), tolerance=1e-4)
