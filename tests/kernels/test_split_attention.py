"""Attention with few queries, in one pass and split over the keys."""

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.kernels.attention import split
from anygpu.kernels.attention.split import Tiling
from anygpu.ops import attend
from tests.checking import assert_close, check, kernels, random


def heads(queries, keys, depth, value_depth, dtype="float32"):
    shapes = (2, 6, queries, depth), (2, 2, keys, depth), (2, 2, keys, value_depth)
    return [random(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def force(monkeypatch, tiling):
    def tilings(work, device, sharing):
        assert sharing % tiling.heads == 0
        return [tiling]

    monkeypatch.setattr(split._Work, "tilings", tilings)
    return ["split_attention"] * (1 + (tiling.splits > 1))


WHOLE = Tiling(heads=1, splits=1, strips=2, threads=128, keys=64)
SPLIT = Tiling(heads=3, splits=4, strips=1, threads=128, keys=32)


@pytest.mark.parametrize(("tiling", "dtype"), [(WHOLE, "float16"), (SPLIT, "float32")], ids=str)
def test_masks_and_an_epilogue_with_symbolic_lengths(any_device, monkeypatch, tiling, dtype):
    def layer(q, k, v, mask):
        y = ops.attention(q, k, v, mask, causal=True, softcap=5)
        return ops.relu(ops.transpose(y, (0, 2, 1, 3)))

    expected = force(monkeypatch, tiling)
    mask = np.arange(157) < np.array([157, 5])[:, None, None, None]
    dispatches = check(any_device, layer, *heads(3, 157, 40, 28, dtype), mask, symbolic=(0, -2))
    assert [name for name in kernels(dispatches) if name != "elementwise"] == expected


@pytest.mark.parametrize("tiling", [WHOLE, SPLIT], ids=str)
@pytest.mark.parametrize("zero_masked", [True, False])
def test_large_scores_and_rows_that_are_masked_whole(device, monkeypatch, tiling, zero_masked):
    def layer(q, k, v, bias):
        k, v = (attend.share_heads(x, 6) for x in (k, v))
        steps = attend.score_steps(q, [bias], None, 0)
        return attend.attention_with_steps(q, k, v, *steps, zero_masked=zero_masked)

    expected, bias = force(monkeypatch, tiling), random(6, 2, 130) * 300
    bias[3, 0], bias[4, 1, :100] = -np.inf, -np.inf
    arrays = heads(2, 130, 15, 7)
    assert kernels(check(device, layer, *arrays, bias, tolerance=2e-4)) == expected


@pytest.mark.parametrize(("depth", "value_depth"), [(255, 256), (4, 255)])
def test_the_usual_choice_fits_each_device(any_device, depth, value_depth):
    arrays = heads(1, 70, depth, value_depth, "float16")
    assert set(kernels(check(any_device, ops.attention, *arrays))) == {"split_attention"}


def test_a_growing_context_keeps_its_shaders_and_a_long_one_is_split(device):
    graph = anygpu.Graph()
    q, k = graph.input("q", (2, 1, 16)), graph.input("k", (1, "keys", 16))
    outputs = {"y": ops.attention(q, k, k)}
    program, reference = (x.compile(graph, outputs) for x in (device, anygpu.Device("cpu")))
    chosen = {}
    for keys in (0, 1, 255, 4097, 5000):
        inputs = {"q": random(2, 1, 16), "k": random(1, keys, 16)}
        outcome = program.execute(inputs, {}, (), {})
        assert_close(outcome.outputs["y"], reference.run(inputs)["y"])
        chosen[keys] = [dispatch.kernel for dispatch in outcome.dispatches]
    assert chosen[0] == chosen[1] == chosen[255] and chosen[4097] == chosen[5000]
    assert (len(chosen[255]), len(chosen[5000])) == (1, 2)
