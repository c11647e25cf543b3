"""Pointwise primitives, views and types, with sizes that fill no workgroup."""

import numpy as np
import pytest

from anygpu import ops
from anygpu.ir import dtypes
from anygpu.ops import indexing
from tests.checking import check, kernels, random

EDGES = [0.0, -0.0, 1e-6, -1e-3, 0.3, -0.5, 0.5, 1, -1, 1.5, 2.5, -3.5, 9, -20, 80, 1000, -1000]
SPECIAL = [np.inf, -np.inf, np.nan]


def usable(device, dtype):
    return np.dtype(dtype) != np.float64 or "float64" in device.info.features


def test_functions_of_one_float(any_device):
    x = np.array(EDGES + SPECIAL + list(random(81) * 3), np.float32)
    functions = (ops.exp, ops.expm1, ops.log, ops.log1p, ops.sqrt, ops.tanh, ops.erf, ops.floor)
    functions += (ops.ceil, ops.sign, ops.sigmoid, ops.softplus, ops.relu, ops.elu)
    check(any_device, lambda x: [f(x) for f in functions], x)


def test_halves_round_to_even(any_device):
    check(any_device, ops.rint, np.array(EDGES + SPECIAL + list(random(81) * 3), np.float32))


def test_periodic_functions_far_from_zero(any_device):
    check(any_device, lambda x: [ops.sin(x), ops.cos(x)], random(333) * 3000)


def test_gelu_reaches_its_limits(any_device):
    x = np.array(EDGES + list(random(80) * 2), np.float32)
    check(any_device, lambda x: [ops.gelu(x), ops.gelu(x, approximate=True)], x)


def test_functions_of_two_floats(any_device):
    a, b = (x.astype(np.float32) for x in np.meshgrid(EDGES[2:-2], EDGES[2:-3]))
    functions = (ops.divide, ops.fmod, ops.mod, ops.atan2, ops.minimum, ops.less, ops.equal)
    check(any_device, lambda a, b: [f(a, b) for f in functions], a, b)
    check(any_device, ops.power, a, b / 4)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_choice_by_comparison_is_no_extreme(any_device, dtype):
    """A driver that may ignore NaN takes these for its own maximum and minimum."""
    values = np.array([*SPECIAL, 0, -1, 2], dtype)

    def choices(a, b):
        return [ops.where(a < b, b, a), ops.where(a < b, a, b), ops.where(a < 0, 0, a)]

    check(any_device, choices, values.repeat(len(values)), np.tile(values, len(values)))


def test_a_constant_zero_is_divided_like_any_number(any_device):
    check(any_device, lambda x: [0 / x, 1 / (0 / x)], np.array(EDGES + SPECIAL, np.float32))


def test_extremes_keep_nan(any_device):
    a, b = (x.astype(np.float32) for x in np.meshgrid([1, *SPECIAL], [2, *SPECIAL]))
    check(any_device, lambda a, b: [ops.maximum(a, b), ops.minimum(a, b), ops.is_nan(a)], a, b)


def test_exact_quotients_do_not_fall_below_their_integer(any_device):
    b = np.arange(1, 2000, dtype=np.float32)
    check(any_device, lambda a, b: ops.cast(a / b, "int32"), b * (b % 7 + 1), b)


@pytest.mark.parametrize("dtype", sorted(map(str, dtypes.INTEGERS)))
def test_integer_arithmetic_wraps_in_its_own_width(any_device, dtype):
    dtype = dtype if usable(any_device, dtype) else "int32"
    limits = np.iinfo(dtype)
    a = np.random.default_rng(0).integers(limits.min + 1, limits.max, 67, dtype)
    b = random(67, dtype=dtype)
    functions = (ops.multiply, ops.divide, ops.mod, ops.maximum, ops.bitwise_xor, ops.less)
    check(any_device, lambda a, b: [f(a + b, b | 1) for f in functions], a, b)
    check(any_device, lambda a, b: [ops.shift_left(a, b & 7), ops.shift_right(a, b & 7)], a, b)


@pytest.mark.parametrize("length", [35, 40])
def test_every_type_is_loaded_and_stored(any_device, length):
    types = [t for t in sorted(dtypes.ALL, key=str) if usable(any_device, t)]
    arrays = [np.abs(random(length) * 20).astype(t) for t in types]

    def rotate(*values):
        return [ops.cast(x, t) for x, t in zip(values, types[1:] + types[:1], strict=True)]

    check(any_device, rotate, *arrays)


@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16])
def test_an_explicit_cast_rounds_to_even(any_device, dtype):
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 65519, 65520, 6e-8, 2e-8, 3e-5]
    x = np.array(ties + SPECIAL + list(random(52)), np.float32)
    check(any_device, lambda x: ops.cast(ops.cast(x, dtype), "float32"), x, tolerance=1e-30)


VIEWS = {
    "transpose": lambda x: ops.transpose(x, (2, 0, 1)),
    "reshape of transpose": lambda x: ops.reshape(ops.transpose(x), (-1, 4)),
    "reversed slice": lambda x: ops.reshape(x[::-1, 1::2, -3:0:-2], (-1,)),
    "pad and crop": lambda x: ops.pad(x + 1, [(2, -1), (8, 3)], 7),
    "reflect": lambda x: indexing.pad_from_inside(x, [(2, 1), (3, 3)], "reflect"),
    "concat": lambda x: ops.concat([x, -x[..., :8], x[..., 3:4]], 2),
    "tile": lambda x: ops.tile(x, (2, 1, 3)),
    "broadcast": lambda x: x[:, 0, None] * x[0, :, :1],
    "update": lambda x: ops.update_slice(x, x[:2, :2, :8] * 2, (1, 1, 8)),
    "iota": lambda x: x + ops.iota(x.graph, x.shape[1], x.dtype)[:, None] / x.shape[0],
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize(("dtype", "symbolic"), [("float16", ()), ("float32", (0, 1))])
def test_views_need_no_kernel_of_their_own(any_device, name, dtype, symbolic):
    dispatches = check(any_device, VIEWS[name], random(3, 5, 24, dtype=dtype), symbolic=symbolic)
    assert len(dispatches) == 1 or name == "reflect"


def test_gathers(any_device):
    x, indices = random(7, 5, 8), np.array([[0, -1, 3], [4, 2, -5]], np.int32)

    def gathers(x, i):
        return [ops.gather(x, i, 0), ops.gather(x, i, 2), ops.gather_elements(x[0], i, 0)]

    assert set(kernels(check(any_device, gathers, x, indices))) == {"elementwise"}
    check(any_device, ops.gather_nd, x, indices)


def test_more_inputs_than_buffers(any_device):
    arrays = [random(2, 3, seed=seed) for seed in range(32)]
    check(any_device, lambda *xs: [ops.concat(xs, 1), sum(xs[1:], xs[0])], *arrays)


def test_empty_tensors(any_device):
    arrays = random(2, 0, 4), random(2, 5, 4)
    check(any_device, lambda a, b: [ops.concat([a, b], 1), a + 1], *arrays, symbolic=(1,))


def test_more_workgroups_than_one_axis_holds(device):
    x = np.arange(256 * 33001 + 1, dtype=np.int32)
    check(device, lambda x: x + 1, x)


@pytest.mark.parametrize("dtype", ["float16", "float32", "uint8"])
@pytest.mark.parametrize("shape", [(3, 256, 264), (2, 130, 515)])
def test_operands_that_lie_across_each_other(any_device, dtype, shape):
    a, b = random(*shape, dtype=dtype), random(shape[0], shape[2], shape[1], dtype=dtype, seed=1)
    check(any_device, lambda a, b: ops.transpose(a, (0, 2, 1)) + b, a, b)


def test_halves_of_float64_round_to_even(device):
    if usable(device, "float64"):
        check(device, ops.rint, np.arange(-20, 20) / 2)
    else:
        pytest.skip("the device has no float64")
