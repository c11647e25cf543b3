"""Reductions, pooling, softmax and normalisation."""

import numpy as np
import pytest

from anygpu import ops
from tests.checking import check, kernels, random


@pytest.mark.parametrize("team", [1, 8, 32, 256])
@pytest.mark.parametrize("axis", [0, 1])
def test_each_team_size(any_device, team, axis):
    def reductions(x):
        return [ops.reduce_sum(x, axis), ops.reduce_max(x, axis)]

    dispatches = check(any_device, reductions, random(333, 300), prefer=f"reduce team{team}")
    assert {dispatch.kernel for dispatch in dispatches} == {f"reduce team{team}"}


@pytest.mark.parametrize("dtype", ["float16", "int32", "uint8"])
def test_types_and_scattered_axes(any_device, dtype):
    def reductions(x):
        return [ops.reduce_min(x, (0, 2)), ops.reduce_mean(x, (1, 2)), ops.reduce_prod(x, 0)]

    check(any_device, reductions, random(3, 7, 5, 8, dtype=dtype), symbolic=(1,))


def test_arg_reductions_take_the_first_tie_and_nan(device):
    x = random(70, 300, dtype="int32").astype(np.float32)
    x[5, 17:19] = x[9, 200] = np.nan
    check(device, lambda x: [ops.argmax(x, 1), ops.argmin(x, 0), ops.argmax(x, 1, last=True)], x)


def test_reducing_nothing_gives_the_identity(any_device):
    check(any_device, lambda x: [ops.reduce_sum(x, 1), ops.reduce_max(x, 1)], random(3, 0))


def test_a_long_float16_sum_neither_stalls_nor_overflows(any_device):
    check(any_device, ops.reduce_mean, np.full(300_001, 100, np.float16))


@pytest.mark.parametrize(("dtype", "symbolic"), [("float32", (0, 1)), ("float16", ())])
def test_few_long_rows_are_reduced_in_two_stages(any_device, dtype, symbolic):
    def reductions(x):
        return [ops.reduce_mean(x * x, (0, 1)) + 1, ops.reduce_max(x - 9, (1, 2))]

    dispatches = check(any_device, reductions, random(2, 9001, 4, dtype=dtype), symbolic=symbolic)
    assert [dispatch.kernel for dispatch in dispatches] == ["reduce parts16"] * 4


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_pooling(any_device, dtype):
    def pools(x):
        return [
            ops.max_pool(x, 3, stride=2, padding=1, ceil_mode=True),
            ops.average_pool(x, (3, 2), stride=1, padding=1),
        ]

    check(any_device, pools, random(2, 8, 11, 10, dtype=dtype), symbolic=(2, 3))


@pytest.mark.parametrize("team", [1, 16, 32, 256])
def test_rows_with_each_team_size(any_device, team):
    def rows(x):
        return [ops.softmax(x * 300), ops.layer_norm(x + 50)]

    dispatches = check(any_device, rows, random(7, 388), prefer=f"rows team{team}", tolerance=1e-4)
    assert {dispatch.kernel for dispatch in dispatches} == {f"rows team{team}"}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_rows_along_any_axes_with_fused_neighbours(any_device, dtype):
    def rows(x, scale):
        return [
            ops.softmax(x, 1, log=True),
            ops.relu(ops.rms_norm(x + x[:1], scale)),
            ops.group_norm(x, 3),
        ]

    arrays = random(2, 6, 37, dtype=dtype), random(37, dtype=dtype)
    assert kernels(check(any_device, rows, *arrays, symbolic=(-1,))) == ["rows"] * 3


def test_tall_columns_are_summed_in_slices(device):
    dispatches = check(device, lambda x: ops.reduce_mean(x * x, 0), random(65_539, 16))
    assert len(dispatches) == 2 and "parts" in dispatches[0].kernel


def test_a_loop_may_read_narrow_elements_backwards(device):
    x = random(3, 33, 17, dtype="float16")
    check(device, lambda x: ops.argmax(x, last=True), x, symbolic=(0, 1, 2), prefer="reduce team1")


def channels_last(x):
    return ops.move_axis(x, -1, 1)


def exported_group_norm(x, groups):
    merged = ops.reshape(x, (x.shape[0], groups, -1))
    return ops.reshape(ops.normalize(merged), x.shape)


SPREAD_ROWS = {
    "groups across runs": (
        lambda x: ops.silu(ops.group_norm(channels_last(x), 4)),
        (2, 23, 21, 40),
    ),
    "as exported": (lambda x: exported_group_norm(channels_last(x), 2), (1, 31, 29, 16)),
    "instances": (lambda x: ops.group_norm(channels_last(x), 3), (1, 70, 61, 3)),
    "one long row": (lambda x: ops.rms_norm(x) + x, (2, 20_001)),
    "softmax along": (lambda x: ops.softmax(x * 9, log=True), (3, 17_000)),
    "softmax across": (lambda x: ops.softmax(x, 0), (4_100, 10)),
}


@pytest.mark.parametrize("name", SPREAD_ROWS)
@pytest.mark.parametrize(("dtype", "symbolic"), [("float32", (0, 1)), ("float16", ())])
def test_few_long_rows_are_spread_over_the_device(any_device, name, dtype, symbolic):
    function, shape = SPREAD_ROWS[name]
    dispatches = check(any_device, function, random(*shape, dtype=dtype), symbolic=symbolic)
    assert "spread_rows" in kernels(dispatches)


def test_spread_rows_keep_their_accuracy_and_their_special_values(device):
    x = random(5, 20_000)
    x[0] += 300
    x[1, 0] = 1e4
    x[2] = 7
    x[3, 9_000] = np.nan
    check(device, ops.normalize, x, tolerance=1e-4)
    x[2, :15_000], x[4] = -np.inf, -np.inf
    check(device, lambda x: [ops.softmax(x), ops.softmax(x, log=True)], x, tolerance=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "int32"])
def test_a_long_argmax_takes_two_stages(any_device, dtype):
    """Small integers tie often, and the first must win."""
    x = random(2, 3, 20_001, dtype=dtype)
    x[1, 2] = -np.inf if dtype == "float16" else np.iinfo(dtype).min
    if dtype == "float16":
        x[0, 1, [19_000, 7_000]] = np.nan
    dispatches = check(any_device, lambda x: ops.argmax(x, 2) * 2, x, symbolic=(0,))
    assert "parts" in dispatches[0].kernel
    check(any_device, lambda x: ops.argmin(x, 2, last=True), x)
    columns = np.tile(x.reshape(-1, 6), (3, 4))
    assert "parts" in check(any_device, lambda x: ops.argmin(x, 0), columns)[0].kernel
