"""Forward substitution."""

import numpy as np
import pytest

from anygpu.ops.triangular import substitute
from tests.checking import check, kernels, random


@pytest.mark.parametrize(
    ("rows", "columns", "unit"), [(3, 1, False), (32, 70, True), (19, 5, False)]
)
def test_substitution_reads_only_the_triangle(any_device, rows, columns, unit):
    a = random(5, rows, rows) / rows + 2 * np.eye(rows, dtype=np.float32)
    a[:, *np.triu_indices(rows, 0 if unit else 1)] = np.nan
    b = random(5, rows, columns)
    dispatches = check(any_device, lambda a, b: substitute(a, b, unit=unit), a, b, symbolic=[0])
    assert kernels(dispatches) == ["substitute"]
