"""Every function against its reference, by the NumPy definitions and, for some, on the device."""

import numpy as np
import pytest

from anygpu import ops
from tests.checking import check
from tests.ops.evaluation import evaluate_all
from tests.ops.rows import ROWS


@pytest.mark.parametrize("name", ROWS)
def test_definition(name):
    row = ROWS[name]
    for actual, expected in zip(evaluate_all(row.ours, *row.arrays), row.expected(), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
        else:
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if row.gpu])
def test_on_the_device(device, name):
    check(device, ROWS[name].ours, *ROWS[name].arrays, symbolic=[0])


def test_every_function_has_a_row():
    by_distribution = {"random_normal", "random_uniform"}
    tested = {name.split()[0] for name in ROWS} | by_distribution
    assert tested == set(ops.__all__) - {"Quantized"}
