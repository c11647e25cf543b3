"""Flash attention, with lengths and depths that divide no block."""

import numpy as np
import pytest

from anygpu import ops
from tests.checking import assert_close, build, check, kernels, random
from tests.kernels import training


def heads(queries, keys, depth, value_depth, dtype, key_heads=2):
    shapes = (
        (2, 2, queries, depth),
        (2, key_heads, keys, depth),
        (2, key_heads, keys, value_depth),
    )
    return [random(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def check_flash(device, dtype, function, *arrays, **options):
    """Each kind of meta-command but the one in registers, which has tests of its own."""
    cooperative = dtype == "float16" and "cooperative-matrix" in device.info.features
    name = "cooperative_attention" if cooperative else "portable_attention"
    assert kernels(check(device, function, *arrays, prefer=f"{name} *", **options)) == [name]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_padding_mask_with_symbolic_lengths(any_device, dtype):
    mask = np.arange(77) < np.array([77, 5])[:, None, None, None]
    check_flash(
        any_device, dtype, ops.attention, *heads(45, 77, 32, 32, dtype), mask, symbolic=(0, -2)
    )


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_causal_with_grouped_heads_and_odd_depths(any_device, dtype):
    arrays = heads(70, 75, 15, 20, dtype, key_heads=1)
    check_flash(any_device, dtype, lambda *qkv: ops.attention(*qkv, causal=True), *arrays)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_large_scores_and_rows_that_are_masked_whole(device, dtype):
    bias = random(33, 130, dtype=dtype) * 300
    bias[3], bias[4, :100] = -np.inf, -np.inf
    check(device, ops.attention, *heads(33, 130, 64, 64, dtype), bias, tolerance=4e-3)


@pytest.mark.parametrize(("depth", "fused"), [(128, True), (256, True), (264, False)])
def test_deep_heads(device, depth, fused):
    dispatches = check(device, ops.attention, *heads(9, 37, depth, depth, "float32"))
    assert (kernels(dispatches) == ["portable_attention"]) == fused


@pytest.mark.parametrize("keys", [0, 5])
def test_heads_of_no_depth_weigh_all_keys_alike(device, keys):
    q, k, v = heads(3, keys, 0, 4, "float32")
    y = device.compile(*build(ops.attention, [q, k, v]))(x0=q, x1=k, x2=v)["y0"]
    assert_close(y, v.sum(2, keepdims=True).repeat(3, 2) / max(keys, 1))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_dropout_and_gradients(device, dtype):
    cooperative = dtype == "float16" and "cooperative-matrix" in device.info.features
    name = "cooperative_attention" if cooperative else "portable_attention"
    options = {"prefer": f"{name} *", "tolerance": 4e-3 if dtype == "float16" else None}
    dispatches = check(device, training.trained, *training.operands(dtype), **options)
    assert kernels(dispatches).count(name) == 6


def test_gradients_with_dropout_and_a_bias_fit_eight_buffers(any_device):
    check(any_device, training.trained, *training.operands("float32", 9), random(2, 9, 14))


def test_the_gradients_take_memory_in_proportion_to_the_length(device):
    """With only eight buffers, dropout's operands leave no room, and some are stored in full."""
    drops = "device-addresses" in device.info.features

    def trained(*operands):
        return training.trained(*operands[:-1], operands[-1] if drops else None)

    program = device.compile(*build(trained, training.operands("float32"), symbolic=(1,)))

    def scratch(length):
        shapes = (x.shape for x in training.operands("float32", length))
        return program.scratch_size({f"x{i}": shape for i, shape in enumerate(shapes)})

    assert scratch(8192) < 9 * scratch(1024)
