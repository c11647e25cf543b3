"""Sampling a picture at computed places."""

import pytest

from anygpu import ops
from tests.checking import check, kernels, random


@pytest.mark.parametrize(("mode", "channels"), [("nearest", 3), ("linear", 8)])
@pytest.mark.parametrize("padding", ["zeros", "reflection"])
def test_one_kernel_samples_and_finishes(any_device, mode, channels, padding):
    def function(x, grid):
        return ops.relu(ops.grid_sample(ops.move_axis(x, -1, 1), grid, mode=mode, padding=padding))

    dispatches = check(any_device, function, random(2, 9, 7, channels), random(2, 5, 6, 2))
    assert kernels(dispatches) == ["sample"]
