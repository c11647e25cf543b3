"""Definitions that need more than a row: accuracy over a whole domain, and random numbers."""

import numpy as np
import pytest

from anygpu import ops
from anygpu.ir.graph import Graph
from anygpu.ir.interpret import interpret
from anygpu.ops.known import known_sizes
from anygpu.ops.random import random_bits
from tests.ops.evaluation import evaluate
from tests.ops.rows.row import normal


@pytest.mark.parametrize(
    "name", ["tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"]
)
def test_composed_functions_are_accurate_everywhere(name):
    near_one = 1 + np.array([-1e-7, -1e-4, 0, 1e-7, 1e-4])
    magnitudes = np.concatenate([np.logspace(-30, 30, 121), near_one, [0, np.inf]])
    x = np.concatenate([magnitudes, -magnitudes]).astype("float32")
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype("float64")).astype("float32")
    np.testing.assert_allclose(evaluate(getattr(ops, name), x), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iji->j", [(3, 4, 3)]),
        ("...ij,...jk", [(5, 1, 2, 3), (4, 3, 2)]),
        ("i,j", [(2,), (3,)]),
        ("bA,bc->b", [(2, 3), (2, 4)]),
        ("ij,j->i", [(2, 3), (1,)]),
        (",ii", [(), (3, 3)]),
    ],
)
def test_einsum(equation, shapes):
    arrays = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    actual = evaluate(lambda *operands: ops.einsum(equation, *operands), *arrays)
    np.testing.assert_allclose(actual, np.einsum(equation, *arrays), atol=1e-5)


@pytest.mark.parametrize("length", [1, 7, 12, 1031, 4096])
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_dft(name, length):
    x = normal(2, 900, 1 if name == "rfft" else 2)
    signal = x[..., 0] if name == "rfft" else x[..., 0] + 1j * x[..., 1]
    expected = getattr(np.fft, name)(signal, length)
    y = evaluate(lambda x: ops.dft(x, length, inverse="i" in name, onesided="r" in name), x)
    actual = y[..., 0] if name == "irfft" else y[..., 0] + 1j * y[..., 1]
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


def test_resize_places_every_pixel_of_a_long_axis_exactly():
    x = np.arange(70_001, dtype="int32")
    y = evaluate(
        lambda x: ops.resize(
            x, [99_991], mode="nearest", coordinates="asymmetric", rounding="floor"
        ),
        x,
    )
    np.testing.assert_array_equal(y, np.arange(99_991) * 70_001 // 99_991)


def test_the_generator_is_threefry():
    graph = Graph()
    words = interpret(random_bits(graph.constant([0, 0], "uint32"), ()), {}, {})
    assert [int(word) for word in words] == [0x6B200159, 0x99BA4EFE]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_uniform_numbers_stay_below_one(dtype):
    key = Graph().constant([1, 2], "uint32")
    (y,) = interpret([ops.random_uniform(key, [100_000], dtype)], {}, {})
    assert 0 <= y.min() < 0.001 and 0.999 < y.max() < 1


def test_normal_numbers_have_the_standard_moments():
    (y,) = interpret([ops.random_normal(Graph().constant([1, 2], "uint32"), [100_000])], {}, {})
    np.testing.assert_allclose([y.mean(), y.var(), (y**4).mean() / 3], [0, 1, 1], atol=0.03)


def test_philox_gives_the_published_numbers():
    bits = evaluate(lambda state: ops.philox(state, [4])[0], np.zeros(6, "uint32"))
    assert bits.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_arithmetic_on_a_fixed_size_stays_fixed():
    graph = Graph()
    x = graph.input("x", ("batch", 30))
    width = graph.size_tensor(x.shape, [2], np.dtype("int64"))[1]
    windows = ops.cast(ops.ceil(ops.cast(width, "float32") / 4), "int64") + width % 4
    assert known_sizes(windows).item() == 10
