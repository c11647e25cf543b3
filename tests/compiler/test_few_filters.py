"""A convolution with few filters has its taps as filters."""

import pytest

from anygpu import ops
from anygpu.compiler.passes import layout
from tests.checking import check, kernels, random


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("sides", "window", "settings"),
    [
        ((9, 11), (3, 3), {"padding": 1}),
        ((9, 20), (5, 5), {"padding": [(1, 0), (7, 2)], "dilation": (1, 3), "stride": (2, 1)}),
        ((40,), (3,), {}),
    ],
)
def test_the_result_is_the_same(device, monkeypatch, dtype, sides, window, settings):
    monkeypatch.setattr(layout, "FEWEST_POSITIONS", 0)
    weights, bias = random(3, 40, *window, dtype=dtype) / 16, random(3, dtype=dtype)

    def layer(x):
        return ops.conv(x, x.graph.constant(weights), x.graph.constant(bias), **settings)

    *_, product, total = kernels(check(device, layer, random(2, 40, *sides, dtype=dtype)))
    assert product.endswith("_product") and total == "elementwise"
