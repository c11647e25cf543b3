"""The NumPy definitions and the compositions of `ops`, against PyTorch and plain NumPy."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from anygpu import ops
from anygpu.ir import sizes
from anygpu.ir.graph import Graph
from anygpu.ir.interpret import interpret
from anygpu.ir.sizes import Symbol
from anygpu.ops.random import random_bits


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


def evaluate(function, *arrays):
    """Every size is a symbol, and the inferred shape must be the real one."""
    graph, given = Graph(), {}
    examples = graph.guards.examples
    for i, array in enumerate(arrays):
        shape = [Symbol(f"x{i}_{axis}") for axis in range(array.ndim)]
        examples.update(zip(shape, array.shape, strict=True))
        given[graph.input(f"x{i}", shape, array.dtype)] = array
    y = function(*given)
    (result,) = interpret([y], given, examples)
    assert result.shape == tuple(sizes.evaluate(size, examples) for size in y.shape)
    return result


X, IMAGE, VOLUME = normal(3, 4, 5), normal(2, 4, 9, 11), normal(1, 2, 5, 6, 7)
TIED = np.random.default_rng(0).integers(0, 4, (3, 20))
INDICES = np.random.default_rng(0).integers(0, 4, (3, 6, 5))
QKV = normal(2, 4, 5, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 8, seed=1)
CONV = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
POOL = {"stride": 2, "padding": 1, "ceil_mode": True}

# Ours, PyTorch's, and their inputs.
AGAINST_TORCH = {
    "conv": (
        lambda x, w: ops.conv(x, w, **CONV),
        lambda x, w: F.conv2d(x, w, **CONV),
        IMAGE,
        normal(6, 2, 3, 2),
    ),
    "conv_transpose": (
        lambda x, w: ops.conv_transpose(x, w, output_padding=(1, 0), **CONV),
        lambda x, w: F.conv_transpose2d(x, w, output_padding=(1, 0), **CONV),
        IMAGE,
        normal(4, 3, 3, 2),
    ),
    "max_pool": (
        lambda x: ops.max_pool(x, 3, **POOL),
        lambda x: F.max_pool3d(x, 3, **POOL),
        VOLUME,
    ),
    "average_pool": (
        lambda x: ops.average_pool(x, 3, count_padding=True, **POOL),
        lambda x: F.avg_pool3d(x, 3, **POOL),
        VOLUME,
    ),
    "trilinear": (
        lambda x: ops.resize(x, (8, 3, 9)),
        lambda x: F.interpolate(x, (8, 3, 9), mode="trilinear"),
        VOLUME,
    ),
    "bicubic": (
        lambda x: ops.resize(x, scales=(2.5, 0.5), mode="cubic"),
        lambda x: F.interpolate(x, scale_factor=(2.5, 0.5), mode="bicubic"),
        IMAGE,
    ),
    "antialias": (
        lambda x: ops.resize(x, (4, 3), antialias=True, exclude_outside=True),
        lambda x: F.interpolate(x, (4, 3), mode="bilinear", antialias=True),
        IMAGE,
    ),
    "grid_sample": (
        lambda x, grid: ops.grid_sample(x, grid, padding="reflection", align_corners=True),
        lambda x, grid: F.grid_sample(x, grid, padding_mode="reflection", align_corners=True),
        IMAGE,
        3 * normal(2, 5, 6, 2),
    ),
    "attention": (
        lambda *qkv: ops.attention(*qkv, causal=True),
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
        *QKV,
    ),
    "group_norm": (lambda x: ops.group_norm(x, 2), lambda x: F.group_norm(x, 2), IMAGE),
    "gelu": (ops.gelu, F.gelu, 5 * X),
    "log_sum_exp": (lambda x: ops.reduce_log_sum_exp(x, 1), lambda x: x.logsumexp(1), 1000 * X),
    "cumulative_max": (lambda x: ops.cumulative_max(x, 1), lambda x: x.cummax(1).values, X),
    "argsort": (
        lambda x: ops.argsort(x, descending=True),
        lambda x: x.argsort(descending=True, stable=True),
        TIED,
    ),
    "top_k": (lambda x: ops.top_k(x, 2, 1)[0], lambda x: x.topk(2, 1).values, X),
    "scatter_mean": (
        lambda x, i, u: ops.scatter_elements(x, i, u, 1, reduction="mean"),
        lambda x, i, u: x.scatter_reduce(1, i, u, "mean"),
        X,
        INDICES,
        normal(3, 6, 5),
    ),
    "determinant": (ops.determinant, torch.linalg.det, normal(4, 5, 5)),
    "singular": (ops.determinant, torch.linalg.det, np.ones((3, 3), "float32")),
    "floor_divide": (lambda x: (x - 2) // -3, lambda x: (x - 2) // -3, TIED),
}


@pytest.mark.parametrize("name", AGAINST_TORCH)
def test_against_torch(name):
    ours, theirs, *arrays = AGAINST_TORCH[name]
    expected = theirs(*map(torch.from_numpy, arrays)).numpy()
    np.testing.assert_allclose(evaluate(ours, *arrays), expected, rtol=1e-5, atol=1e-5)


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
