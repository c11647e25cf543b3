"""Scattering, with many updates for one element."""

import numpy as np
import pytest

from anygpu import InputError, ops
from tests.checking import build, check, random


def indices(size, *shape):
    return np.random.default_rng(0).integers(-size, size, shape, np.int32)


def scatter(reduction):
    return lambda x, at, updates: ops.scatter_elements(x, at, updates, reduction=reduction)


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8", "bool"])
def test_the_last_update_wins(any_device, dtype):
    x, updates = random(301, 3, dtype=dtype), random(517, 3, dtype=dtype)
    check(any_device, scatter("replace"), x, indices(301, 517, 3), updates)


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_reductions(any_device, reduction, dtype):
    x, updates = random(301, 3, dtype=dtype), random(517, 3, dtype=dtype)
    check(any_device, scatter(reduction), x, indices(301, 517, 3), updates)


@pytest.mark.parametrize("reduction", ["replace", "add", "max"])
def test_very_many_updates_of_few_elements_in_64_bits(device, reduction):
    updates = random(200_003, dtype="int64") << 35
    check(device, scatter(reduction), random(3, dtype="int64"), indices(3, 200_003), updates)


@pytest.mark.parametrize("reduction", ["replace", "add"])
@pytest.mark.parametrize("count", [0, 9, 2500])
def test_symbolic_sizes(any_device, reduction, count):
    x, updates = random(77, dtype="int32"), random(count, dtype="int32")
    check(any_device, scatter(reduction), x, indices(77, count), updates, symbolic=[0])


@pytest.mark.parametrize("reduction", ["replace", "add"])
@pytest.mark.parametrize("size", [0, 5])
def test_an_index_out_of_range_is_an_error(device, reduction, size):
    arrays = [random(size), np.int32([0, 5]), random(2)]
    graph, outputs = build(scatter(reduction), arrays, [0])
    with pytest.raises(InputError, match=r"out of range|empty"):
        device.compile(graph, outputs).run(dict(zip(graph.inputs, arrays, strict=True)))


def test_operands_that_would_fill_every_buffer(any_device):
    def function(at, *parts):
        base = ops.full(at.graph, [9], 0.0, "float32")
        return scatter("replace")(base, at, sum(parts[1:], parts[0]))

    check(any_device, function, indices(9, 20), *(random(20, seed=n) for n in range(5)))


@pytest.mark.parametrize("reduction", ["replace", "add", "max"])
@pytest.mark.parametrize(("dtype", "width"), [("float16", 16), ("bfloat16", 5), ("int32", 6)])
def test_whole_rows(any_device, reduction, dtype, width):
    def function(x, at, updates):
        return ops.scatter_nd(x, at, updates, reduction=reduction)

    x, updates = random(40, width, dtype=dtype), random(1100, width, dtype=dtype)
    check(any_device, function, x, indices(33, 1100, 1) // 2, updates)


def test_an_index_that_is_broadcast_along_rows_is_sorted_once(device):
    def function(x, at, updates):
        at = ops.broadcast_to(at, updates.shape)
        return ops.scatter_elements(x, at, updates, 1, reduction="add")

    x, at, updates = random(2, 9, 64), indices(9, 1, 300, 1), random(2, 300, 64)
    assert len(check(device, function, x, at, updates)) < 7
    graph, outputs = build(function, [x, at, updates])
    result = device.compile(graph, outputs).run({"x0": x, "x1": at, "x2": updates})["y0"]
    np.add.at(x, (slice(None), at.ravel()), updates)
    np.testing.assert_allclose(result, x, atol=1e-4)


def added(device, x, at, updates, symbolic=()):
    dispatches = check(device, scatter("add"), x, at, updates, symbolic=symbolic)
    assert any("atomic" in str(each) for each in dispatches)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "uint8"])
@pytest.mark.parametrize(("size", "symbolic"), [(3, ()), (9001, [0])])
def test_many_elements_are_added_by_atomics(any_device, dtype, size, symbolic):
    x, updates = random(size, dtype=dtype), random(5003, dtype=dtype, seed=1)
    added(any_device, x, indices(size, 5003), updates, symbolic)


def test_short_rows_are_added_by_atomics(device):
    def function(x, at, updates):
        return ops.scatter_nd(x, at, updates, reduction="add")

    dispatches = check(device, function, random(700, 3), indices(700, 5003, 1), random(5003, 3))
    assert any("atomic" in str(each) for each in dispatches)


def test_atomic_sums_are_rounded_once_at_any_scale(device):
    scales = np.float32([1e-30, 1e-9, 1, 1e12, 1e34])
    at = np.arange(100_000, dtype=np.int32) % len(scales)
    updates = (random(len(at)) + 0.1) * scales[at]
    odd = {5: [np.inf, 1], 6: [-np.inf, -np.inf], 7: [np.inf, -np.inf], 8: [np.nan, 1]}
    odd |= {9: [3e38, 3e38], 10: [1e9, 1, -1e9], 11: [-0.3], 12: [5, -5]}
    at = np.int32([*at, *(i for i, x in odd.items() for _ in x)])
    updates = np.float32([*updates, *(y for x in odd.values() for y in x)])
    arrays = [np.zeros(14, np.float32), at, updates]
    graph, outputs = build(scatter("add"), arrays)
    result = device.compile(graph, outputs).run(dict(zip(graph.inputs, arrays, strict=True)))["y0"]
    with np.errstate(all="ignore"):
        np.add.at(exact := np.zeros(14), at, updates.astype(float))
        np.testing.assert_allclose(result, exact.astype(np.float32), rtol=1.3e-7)


@pytest.mark.parametrize(("reduction", "count"), [("replace", 9), ("add", 9), ("add", 1400)])
def test_in_place(any_device, reduction, count):
    arrays = [
        random(7, 3, dtype="float16"),
        indices(7, count, 3),
        random(count, 3, dtype="float16"),
    ]
    graph, outputs = build(scatter(reduction), arrays)
    inputs = dict(zip(graph.inputs, arrays, strict=True))
    expected = any_device.compile(graph, outputs).run(inputs)["y0"]
    base = any_device.tensor(arrays[0])
    any_device.compile(graph, outputs, aliases={"y0": "x0"}).run(inputs | {"x0": base})
    np.testing.assert_array_equal(base.numpy(), expected)
