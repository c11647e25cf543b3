"""Small kernels that no other file here reaches."""

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.kernels.peak import peak
from anygpu.ops import resampling
from tests.checking import check, kernels, random


@pytest.mark.parametrize("axis", [1, 2])
def test_resampling(device, axis):
    first = np.int32([[0, 1, 3, 4, 8], [0, 0, 2, 5, 7]])
    arrays = random(2, 9, 11, 3), first, random(2, 5, 4)
    assert kernels(check(device, lambda *x: resampling.resample(*x, axis), *arrays)) == ["resample"]


def test_random_numbers(device):
    check(device, lambda key: ops.random_normal(key, (5, 7)), np.uint32([1, 2]))


def test_the_peak_does_the_operations_that_it_counts(device):
    """With a seed of 1, each multiplication and addition adds a thread's number to its sum."""
    graph = anygpu.Graph()
    result = peak.calculate(graph.input("seed", (1,)), 2, 3, None)
    operations = 2 * 3 * peak.operations(None, 0)
    sums = device.compile(graph, {"y": result})(seed=np.ones(1, np.float32))["y"]
    np.testing.assert_array_equal(np.diff(sums), operations / 2 / sums.size)
