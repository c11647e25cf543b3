"""Functions are accurate over the whole range of their type, and arithmetic is not rearranged."""

import math

import numpy as np
import pytest

from anygpu import ops
from tests.checking import build

FUNCTIONS = {
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{x}": getattr(np, f"arc{x}") for x in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "sqrt")},
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(0, x),
    **{"power": np.power, "atan2": np.arctan2, "fmod": np.fmod, "divide": np.divide},
}
OF_TWO = ("power", "atan2", "fmod", "divide")
# In float32, their error is what one rounding of an exponent of up to 89 makes of the result.
EXPONENTIAL = ("exp", "expm1", "sinh", "cosh", "sigmoid", "softplus", "power")


def everywhere(dtype):
    generator, limits = np.random.default_rng(0), np.finfo(dtype)
    sizes = [
        2 ** generator.uniform(limits.minexp, limits.maxexp - 0.01, 900),
        2 ** generator.uniform(-12, 10, 900),
        1 + generator.uniform(-1, 1, 200) * 2 ** generator.uniform(-20, 0, 200),
        [2e5, 1e7, 1e8, 8191.9, 8192, math.log(limits.max) + 0.5, 0, np.inf, np.nan],
    ]
    x = np.concatenate(sizes).astype(dtype)
    return np.concatenate([x, -x])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_over_the_whole_range(device, name, dtype):
    x, limits = everywhere(dtype), np.finfo(dtype)
    arrays = [x, np.random.default_rng(1).permutation(x)] if name in OF_TWO else [x]
    inputs = {f"x{number}": array for number, array in enumerate(arrays)}
    result = device.compile(*build(getattr(ops, name), arrays)).run(inputs)["y0"]
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name](*(array.astype(np.float64) for array in arrays)).astype(dtype)
    is_exponential = name == "power" or (name in EXPONENTIAL and dtype == "float32")
    units = 2 * math.log(limits.max) if is_exponential else 8
    np.testing.assert_allclose(result, expected, rtol=units * limits.eps, atol=4 * limits.tiny)


IDENTITIES_THAT_DO_NOT_HOLD = [
    *(lambda x, y: x - x, lambda x, y: x + -x, lambda x, y: x / x, lambda x, y: x * 0),
    *(lambda x, y: x <= x, lambda x, y: ~(x < y), lambda x, y: y + x - x),
    *(lambda x, y: y - x + x, lambda x, y: y + x + -x, lambda x, y: x * y - x * y),
    lambda x, y: y + 12582912.0 + -12582912.0,  # which rounds to an integer
]


def test_nothing_cancels(any_device):
    def all_of_them(x, y):
        return [function(x, y) for function in IDENTITIES_THAT_DO_NOT_HOLD]

    x, y = np.float32([[np.nan, np.inf, 0, -np.inf, 1e30, 3], [1, np.nan, np.inf, 2, 1.25, np.inf]])
    results = any_device.compile(*build(all_of_them, [x, y]))(x0=x, x1=y)
    with np.errstate(all="ignore"):
        for result, expected in zip(results.values(), all_of_them(x, y), strict=True):
            np.testing.assert_array_equal(result, expected)
