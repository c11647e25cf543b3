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


def test_quotients_are_rounded_to_nearest(any_device):
    """Also where the driver splits `fma`, as lavapipe does."""
    generator = np.random.default_rng(0)
    a, b = (2 ** generator.uniform(-40, 40, 4000)).astype(np.float32).reshape(2, -1)
    whole = np.arange(1, 2001, dtype=np.float32)
    a, b = np.concatenate([a, whole * 49]), np.concatenate([b, whole])
    quotients = any_device.compile(*build(lambda a, b: a / b, [a, b]))(x0=a, x1=b)["y0"]
    assert (quotients[2000:] == 49).all() and np.mean(quotients == a / b) > 0.998


def test_subnormal_float16_is_read_and_written(any_device):
    x = np.arange(1, 1024, dtype=np.uint16).view(np.float16)
    results = any_device.compile(*build(lambda x: (-x, x * 1024), [x]))(x0=x)
    assert np.array_equal(results["y0"], -x) and np.array_equal(results["y1"], x * 1024)
