"""Stable sorting."""

import numpy as np
import pytest

from anygpu import ops
from tests.checking import assert_close, build, check, random


@pytest.mark.parametrize("shape", [(1,), (301, 3), (2, 5, 77), (3, 1025), (9001,), (0, 9), (4, 0)])
def test_ties_keep_their_order(any_device, shape):
    check(any_device, ops.sorting.sort_order, random(*shape, dtype="int32"))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_special_values(device, dtype):
    tiny = np.finfo(dtype).smallest_subnormal
    special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, tiny, -tiny]
    x = np.concatenate([special, random(1500), special]).astype(dtype)
    check(device, lambda x: [ops.argsort(x), ops.argsort(x, descending=True)], x)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint32", "int64", "uint64"])
def test_the_whole_range_of_integers(device, dtype):
    info = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(info.min, info.max, (1100, 2), dtype)
    x[:3], x[-3:] = info.max, info.min
    check(device, lambda x: ops.top_k(x, 1099, 0), x)


def test_a_vocabulary(device):
    check(device, lambda x: ops.top_k(x, 50), random(2, 151_936))


def test_one_program_takes_any_length(any_device):
    graph, outputs = build(ops.sorting.sort_order, [random(3, 5)], [0, 1])
    program = any_device.compile(graph, outputs)
    for shape in [(3, 5), (2, 0), (70, 100), (2, 1024), (2, 3001), (3, 4096)]:
        x = random(*shape)
        expected = x.argsort(kind="stable").astype(np.int32)
        assert_close(program.run({"x0": x})["y0"], expected)


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "float32", "int8", "uint32"])
@pytest.mark.parametrize(("length", "k"), [(1100, 7), (70_001, 300)])
def test_ties_among_the_first_few(device, dtype, largest, length, k):
    if np.dtype(dtype).kind == "f":
        ascending = [-np.inf, -1, 0, np.finfo(dtype).smallest_subnormal, np.inf, np.nan]
    else:
        ascending = [np.iinfo(dtype).min, 1, 2, 3, 4, np.iinfo(dtype).max]
    ranks = np.random.default_rng(0).choice(6, (3, length), p=[0.002, 0.002, 0.99, *[0.002] * 3])
    ranks[1], ranks[2] = 0, 5
    ranks[1:, -2] = 4
    x = np.array(ascending, dtype)[ranks]
    graph, outputs = build(lambda x: ops.top_k(x, k, largest=largest)[1], [x])
    check(device, lambda x: ops.top_k(x, k, largest=largest)[1], x)
    expected = np.argsort(-ranks if largest else ranks, kind="stable")[:, :k]
    assert_close(device.compile(graph, outputs).run({"x0": x})["y0"], expected)


@pytest.mark.parametrize("dtype", ["float64", "uint64"])
def test_the_first_few_in_64_bits(device, dtype):
    for largest in (False, True):
        test_ties_among_the_first_few(device, dtype, largest, 1100, 7)
