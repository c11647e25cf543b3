"""Running sums, products and maxima."""

import numpy as np
import pytest

from anygpu import ops
from tests.checking import assert_close, build, check, random


@pytest.mark.parametrize("shape", [(1,), (301, 3), (2, 5, 77), (3, 2049), (0, 9), (4, 0)])
def test_sums(any_device, shape):
    check(any_device, lambda x: ops.cumulative_sum(x, -1), random(*shape, dtype="int32"))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8", "uint16"])
@pytest.mark.parametrize("scan", [ops.cumulative_sum, ops.cumulative_max])
def test_types(any_device, scan, dtype):
    x = np.abs(random(4501, 3, dtype=dtype))
    check(any_device, lambda x: scan(x, 0, exclusive=True, reverse=True), x)


def test_products_need_all_64_bits(device):
    check(device, lambda x: ops.cumulative_prod(x, 1), np.full((2, 39), 3, np.int64))


def test_nan_spreads_through_a_maximum(device):
    check(device, lambda x: ops.cumulative_max(x, 0), np.float32([1, 3, 2, np.nan, *range(20)]))


def test_totals_that_need_several_tiles_themselves(device):
    check(device, lambda x: ops.cumulative_sum(x, 0), random(2048 * 2050 + 5, dtype="int32"))


def test_one_program_takes_any_length(any_device):
    graph, outputs = build(lambda x: ops.cumulative_sum(x, 1), [np.zeros((3, 5), np.int32)], [0, 1])
    program = any_device.compile(graph, outputs)
    for shape in [(3, 5), (2, 0), (70, 100), (2, 2048), (2, 4096), (3, 5003)]:
        x = random(*shape, dtype="int32")
        assert_close(program.run({"x0": x})["y0"], x.cumsum(1, np.int32))


@pytest.mark.parametrize("shape", [(70_001, 8), (3, 300, 24), (5, 9000), (2, 5, 4096)])
@pytest.mark.parametrize("axis", [0, 1])
def test_any_axis_is_scanned_where_it_lies(any_device, shape, axis):
    dispatches = check(
        any_device, lambda x: ops.cumulative_sum(x, axis), random(*shape, dtype="i4")
    )
    assert {dispatch.kernel.split()[0] for dispatch in dispatches} == {"scan"}
