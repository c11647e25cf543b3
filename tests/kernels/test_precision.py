"""Results that need more than float32's arithmetic as it comes."""

import numpy as np
import pytest

from anygpu import ops
from tests.checking import build, check, kernels, random


def run(device, function, x):
    graph, outputs = build(function, [x])
    return device.compile(graph, outputs).run({"x0": x})["y0"]


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sqrt"])
def test_functions_in_float64(device, name):
    edges = [0, 1, 0.3, 0.35, 1.4142, 19.9, 20.1, 700, 709.7, 710, 800, np.inf, np.nan]
    x = np.concatenate([edges, np.logspace(-300, 300, 301), random(999, dtype="float64") * 3])
    x = np.concatenate([x, -x])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x)
    result = run(device, getattr(ops, name), x)
    np.testing.assert_allclose(result, expected, rtol=1e-15, atol=np.finfo(x.dtype).tiny)


def test_log_softmax_sees_tiny_probabilities(any_device):
    x = np.float32([[0, -18, -19], [3, 3, -40]])
    result = run(any_device, lambda x: ops.softmax(x, log=True), x)
    expected = x - np.logaddexp.reduce(x.astype(np.float64), 1, keepdims=True)
    np.testing.assert_allclose(result, expected, rtol=1e-5)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("peak_axis", [0, 1])
def test_a_softmax_that_is_spelled_out_is_one_kernel(device, log, peak_axis):
    def spelled(x):
        shifted = x - ops.reduce_max(x, peak_axis, keepdims=True)
        total = ops.reduce_sum(ops.exp(shifted), 1, keepdims=True)
        return shifted - ops.log(total) if log else ops.exp(shifted) / total

    dispatches = check(device, spelled, random(5, 37))
    assert (kernels(dispatches) == ["rows"]) == (peak_axis == 1)
