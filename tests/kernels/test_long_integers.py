"""64-bit integers are exact on a device that lacks them."""

import numpy as np
import pytest

import anygpu
from anygpu import ops
from tests import masks
from tests.checking import build, check, random


@pytest.fixture(scope="module")
def narrow():
    device = masks.opened("floor")
    assert "int64" not in device.info.features
    return device


def numbers(dtype, count, seed):
    """Of every length in bits, and all pairs of those at which a word carries."""
    generator = np.random.default_rng(seed)
    bits = generator.integers(0, 2**64, count, np.uint64).astype(dtype)
    edges = [0, 1, 2, 31, 32, 33, 63, 64, 2**31, 2**32 - 1, 2**32, 2**63 - 1, 2**63, 2**64 - 1]
    edges = np.array(edges, np.uint64).astype(dtype)
    pairs = np.tile(edges, len(edges)) if seed % 2 else np.repeat(edges, len(edges))
    return np.concatenate([pairs, bits >> generator.integers(0, 64, count).astype(dtype)])


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_arithmetic(narrow, dtype):
    def everything(a, b):
        results = [a + b, a - b, a * b, a // b, a % b, ops.absolute(a), ~a, a & b, a | b, a ^ b]
        results += [ops.shift_left(a, b & 127), ops.shift_right(a, b & 127), a ** (b & 7)]
        results += [ops.minimum(a, b), ops.where(a <= b, a, b), ops.where(ops.equal(a, b), a, 7)]
        return [ops.stack(results[start : start + 4]) for start in range(0, len(results), 4)]

    check(narrow, everything, numbers(dtype, 501, 0), numbers(dtype, 501, 1))


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_casts_round_once(narrow, dtype):
    ties = np.array([2**60 + 2**36, 2**60 + 2**36 + 1, 2**60 + 3 * 2**36 - 1], dtype)
    x = np.concatenate([numbers(dtype, 301, 0), ties])
    floats, words = (x // 2).astype(np.float32) * np.float32(0.37), x.astype(np.int32)
    kinds = ["float32", "int32", "uint8", "bool", "uint64" if dtype == "int64" else "int64"]

    def casts(x, *others):
        return [*(ops.cast(x, kind) for kind in kinds), *(ops.cast(y, dtype) for y in others)]

    arrays = x, floats, words, words.astype(np.uint32)
    graph, outputs = build(casts, arrays)
    results = narrow.compile(graph, outputs).run(dict(zip(graph.inputs, arrays, strict=True)))
    expected = [*(x.astype(kind) for kind in kinds), *(y.astype(dtype) for y in arrays[1:])]
    for result, right in zip(results.values(), expected, strict=True):
        np.testing.assert_array_equal(result, right, strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [ops.reduce_sum(x, 1), ops.argmax(x, 1)],
        lambda x: ops.cumulative_sum(x, 1),
        lambda x: ops.argsort(x, 1),
    ],
)
def test_kernels(narrow, function):
    check(narrow, function, numbers("int64", 104, 1).reshape(6, 50))


def test_a_product_is_refused(narrow):
    assert "no int64" in narrow.query(ops.matmul, *[((4, 4), "int64")] * 2).reason


def test_an_index_is_checked_in_all_its_bits(narrow):
    table = random(9, 4)
    check(narrow, ops.gather, table, np.array([8, -9, 0]))
    with pytest.raises(anygpu.InputError, match="out of range"):
        graph, outputs = build(ops.gather, [table, np.array([0])])
        narrow.compile(graph, outputs)(x0=table, x1=np.array([2**32 + 1]))
