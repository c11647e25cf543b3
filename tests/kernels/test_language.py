"""The kernels for linear attention, for experts, and for the cutoffs of sampling."""

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.ops import linear_attention as linear
from anygpu.ops.matrix import indexed_matmul
from anygpu.ops.nucleus import cutoff
from tests.checking import build, check, kernels, random


@pytest.mark.parametrize(("depth", "length"), [(128, 9), (7, 1), (20, 0)])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_linear_attention(any_device, depth, length, dtype):
    q, k = (random(2, 3, length, depth, dtype=dtype, seed=n) / depth**0.5 for n in range(2))
    v, state = random(2, 3, length, 5, dtype=dtype), random(2, 3, depth, 5)
    gates = [1 / (1 + np.exp(random(2, 3, length, 1, seed=n))) for n in range(2)]

    def layers(*x):
        return [*linear.linear_attention(*x, every=True), linear.linear_attention(*x[:4])[0]]

    check(any_device, layers, q, k, v, state, *gates, tolerance=1e-4)


def test_a_long_sequence_takes_several_dispatches(device, monkeypatch):
    monkeypatch.setattr(linear, "_MOST_STEPS", 4)
    q, k, v = (random(1, 2, 11, 8, seed=n) for n in range(3))

    def last_output(q, k, v):
        return linear.linear_attention(q, k, v, ops.full(q.graph, (), 0))[0]

    assert kernels(check(device, last_output, q, k, v)).count("linear_attention") == 3
    graph, outputs = build(last_output, (q, k, v))
    y = device.compile(graph, outputs)(x0=q, x1=k, x2=v)["y0"]
    np.testing.assert_allclose(y, np.tril(q @ k.swapaxes(2, 3)) @ v, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 3, 37])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_indexed_products(any_device, rows, dtype):
    weights, x = random(4, 40, 24, dtype=dtype), random(5, rows, 40, dtype=dtype)

    def layer(x, chosen):
        return ops.relu(indexed_matmul(x, x.graph.constant(weights), chosen))

    assert len(check(any_device, layer, x, np.int32([3, 0, 0, 2, 3]))) == 1


def kept(device, gaps, amount, by_mass):
    graph = anygpu.Graph()
    x, wanted = graph.input("gaps", ("rows", gaps.shape[1])), graph.input("amount", ())
    program = device.compile(graph, {"kept": x < cutoff(x, wanted, by_mass=by_mass)})
    return program(gaps=gaps, amount=np.float32(amount))["kept"]


@pytest.mark.parametrize("words", [5, 40_001])
def test_cutoffs_keep_what_sorting_would(any_device, words):
    logits = random(3, words) * np.float32([[0.5], [3], [12]])
    gaps = logits.max(1, keepdims=True) - logits
    gaps[:, 2] = np.inf
    ordered = np.sort(gaps).astype(np.float64)
    for k in (2, 50):
        expected = (gaps <= ordered[:, [min(k, words) - 1]]) & (gaps < 32)
        np.testing.assert_array_equal(kept(any_device, gaps, k, by_mass=False), expected)
    masses = np.exp(-gaps.astype(np.float64))
    shares = masses / masses.sum(1, keepdims=True)
    for p in (1e-9, 0.5, 0.95):
        for own, row in zip(shares, kept(any_device, gaps, p, by_mass=True), strict=True):
            assert own[row].min() >= own[~row].max()
            assert own[row].sum() >= p - 1e-5 and own[row].sum() - own[row].min() < p + 1e-4
