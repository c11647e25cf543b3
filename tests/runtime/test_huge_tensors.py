"""Tensors of up to 2³¹ elements and 8 GiB. They are made and judged on the device."""

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.runtime.counts import MOST_ELEMENTS
from tests import masks
from tests.checking import assert_close, build

pytestmark = pytest.mark.slow

COLUMNS = 256
ROWS = MOST_ELEMENTS // COLUMNS
# Either side of 2 and 4 GiB in float32 and float16, and both ends.
SAMPLED = np.array([0, *(2**n + i for n in (21, 22) for i in (-1, 0)), ROWS - 2, ROWS - 1])


@pytest.fixture(autouse=True)
def has_the_memory(device):
    if device.info.kind == "software" or device.info.memory < 40e9:
        pytest.skip("it needs a GPU with 40 GB")


def pattern(rows, columns, dtype):
    """Small integers that repeat at no power of two."""
    number = (rows[:, None] % 61) * (columns % 7 + 1) % 13
    return number.astype(dtype) if isinstance(number, np.ndarray) else ops.cast(number, dtype)


def run(device, function, *tensors, shape, dtype):
    graph, outputs = build(function, tensors)
    result = device.empty(shape, dtype)
    device.compile(graph, outputs).run(
        dict(zip(graph.inputs, tensors, strict=True)), {"y0": result}
    )
    return result


def filled(device, rows, dtype):
    axes = [device.tensor(np.arange(n, dtype=np.int32)) for n in (rows, COLUMNS)]
    return run(device, lambda *x: pattern(*x, dtype), *axes, shape=(rows, COLUMNS), dtype=dtype)


def sampled(tensor):
    """By copies, whose offsets owe nothing to a kernel's."""
    width = tensor.shape[1]
    return np.stack([tensor.view((width,), offset=row * width).numpy() for row in SAMPLED.tolist()])


def weights(x):
    return x.graph.constant(pattern(np.arange(COLUMNS), np.arange(COLUMNS), x.dtype) / 64)


OPERATIONS = {
    "element-wise": lambda x: x[:, ::-1] * 2 + x,
    "reduction": lambda x: ops.reduce_max(ops.reshape(x, (-1, 64, 4)), 2),
    "softmax": ops.softmax,
    "product": lambda x: x @ weights(x),
    "convolution": lambda x: ops.conv(x[..., None, None], weights(x)[..., None, None])[..., 0, 0],
    "scan": lambda x: ops.cumulative_sum(x, 1),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_every_part_of_the_largest_tensor_is_right(device, operation, dtype):
    rows = pattern(SAMPLED, np.arange(COLUMNS), dtype)
    expected = anygpu.Device("cpu").compile(*build(operation, [rows]))(x0=rows)["y0"]
    x = filled(device, ROWS, dtype)
    assert_close(sampled(x), rows)
    y = run(device, operation, x, shape=(ROWS, expected.shape[1]), dtype=dtype)
    assert_close(sampled(y), expected)


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_indices_and_sums_reach_all_of_it(device, dtype):
    def summary(x, indices):
        total = ops.reduce_sum(ops.cast(x, "int64"))
        return ops.concat(
            [total[None], ops.cast(ops.gather(ops.reshape(x, (-1,)), indices), "int64")]
        )

    columns, x = np.arange(COLUMNS), filled(device, ROWS, dtype)
    indices = device.tensor(SAMPLED * COLUMNS + COLUMNS - 1)
    result = run(device, summary, x, indices, shape=(1 + len(SAMPLED),), dtype="int64").numpy()
    total = pattern(np.arange(61), columns, "int64").sum(1)[np.arange(ROWS) % 61].sum()
    assert result.tolist() == [total, *pattern(SAMPLED, columns, dtype)[:, -1].tolist()]


def test_a_view_has_more_elements(device):
    a = np.random.default_rng(0).standard_normal(100_000, np.float32)
    nearest = device.compile(
        *build(lambda a: ops.reduce_min(ops.absolute(a[:, None] - a - 9), 1), [a])
    )
    ends = np.abs(a[[0, -1], None] - a - 9).min(1)
    assert_close(nearest(x0=a)["y0"][[0, -1]], ends)


def test_one_more_row_is_refused(device):
    with pytest.raises(anygpu.UnsupportedError, match="too large"):
        filled(device, ROWS + 1, "uint8")


def test_bound_buffers_work_up_to_their_range():
    device = masks.opened("bound")
    rows = min(device.capabilities.binding_range, 2**31) // (4 * COLUMNS) - 1
    last = filled(device, rows, "float32").view((COLUMNS,), offset=(rows - 1) * COLUMNS).numpy()
    assert_close(last, pattern(np.array([rows - 1]), np.arange(COLUMNS), "float32")[0])
    with pytest.raises(anygpu.UnsupportedError, match="too large"):
        filled(device, rows + 2, "float32")
