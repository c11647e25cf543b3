"""The largest tensors that a GPU takes. They are made and judged on the device."""

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.module.plan import MOST_ELEMENTS
from tests import masks
from tests.checking import assert_close, build

pytestmark = pytest.mark.slow

COLUMNS = 256


@pytest.fixture(autouse=True)
def has_the_memory(device):
    if device.info.kind == "software" or device.info.memory < 40e9:
        pytest.skip("it needs a GPU with 40 GB")


def most_rows(device, dtype):
    allocation = device.capabilities.binding_range - 2**20
    return min(MOST_ELEMENTS, allocation // np.dtype(dtype).itemsize) // COLUMNS


def some_of(rows):
    """Both ends, and either side of where the bytes reach a power of two."""
    starts = [n * 2**20 for n in (1, 2, 4) if n * 2**20 < rows]
    return np.array([0, *(start + i for start in starts for i in (-1, 0)), rows - 2, rows - 1])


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
    rows, width = tensor.shape
    return np.stack([tensor.view((width,), offset=row * width).numpy() for row in some_of(rows)])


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


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, dtype) for name in OPERATIONS for dtype in ("float32", "float16")),
        *((name, "uint8") for name in ("element-wise", "reduction")),
    ],
)
def test_every_part_of_the_largest_tensor_is_right(device, name, dtype):
    operation, count = OPERATIONS[name], most_rows(device, dtype)
    rows = pattern(some_of(count), np.arange(COLUMNS), dtype)
    expected = anygpu.Device("cpu").compile(*build(operation, [rows]))(x0=rows)["y0"]
    x = filled(device, count, dtype)
    assert_close(sampled(x), rows)
    y = run(device, operation, x, shape=(count, expected.shape[1]), dtype=dtype)
    assert_close(sampled(y), expected)


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_indices_and_sums_reach_all_of_it(device, dtype):
    def summary(x, indices):
        total = ops.reduce_sum(ops.cast(x, "int64"))
        return ops.concat(
            [total[None], ops.cast(ops.gather(ops.reshape(x, (-1,)), indices), "int64")]
        )

    count, columns = most_rows(device, dtype), np.arange(COLUMNS)
    x, rows = filled(device, count, dtype), some_of(count)
    indices = device.tensor(rows * COLUMNS + COLUMNS - 1)
    result = run(device, summary, x, indices, shape=(1 + len(rows),), dtype="int64").numpy()
    total = pattern(np.arange(61), columns, "int64").sum(1)[np.arange(count) % 61].sum()
    assert result.tolist() == [total, *pattern(rows, columns, dtype)[:, -1].tolist()]


def test_a_view_has_more_elements(device):
    a = np.random.default_rng(0).standard_normal(100_000, np.float32)
    nearest = device.compile(
        *build(lambda a: ops.reduce_min(ops.absolute(a[:, None] - a - 9), 1), [a])
    )
    ends = np.abs(a[[0, -1], None] - a - 9).min(1)
    assert_close(nearest(x0=a)["y0"][[0, -1]], ends)


def test_one_more_row_is_refused(device):
    with pytest.raises(anygpu.UnsupportedError, match="too large"):
        filled(device, MOST_ELEMENTS // COLUMNS + 1, "uint8")


def test_bound_buffers_work_up_to_their_range():
    device = masks.opened("bound")
    rows = min(device.capabilities.binding_range, 2**31) // (4 * COLUMNS) - 1
    last = filled(device, rows, "float32").view((COLUMNS,), offset=(rows - 1) * COLUMNS).numpy()
    assert_close(last, pattern(np.array([rows - 1]), np.arange(COLUMNS), "float32")[0])
    with pytest.raises(anygpu.UnsupportedError, match="too large"):
        filled(device, rows + 2, "float32")
