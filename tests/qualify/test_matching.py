"""What counts as the same result."""

import numpy as np
import pytest

from anygpu.qualify.reference.matching import Tolerance

SINGLE, HALF, DYNAMIC = Tolerance(False, False), Tolerance(True, False), Tolerance(False, True)
X = np.random.default_rng(0).standard_normal(1000, np.float32)
NOISE = np.random.default_rng(1).standard_normal(1000, np.float32)
ODD = np.float32([np.nan, np.inf, 1])


def mask(width, edge=0.0):
    image = np.zeros((1, 1, 200, 200), np.float32)
    image[..., :width], image[..., width] = 1, edge
    return image


@pytest.mark.parametrize(
    ("tolerance", "actual", "expected", "good"),
    [
        (SINGLE, X + 5e-4 * NOISE, X, True),
        (SINGLE, X + 2e-3 * NOISE, X, False),
        (HALF, X + 1e-2 * NOISE, X, True),
        (HALF, X + 3e-2 * NOISE, X, False),
        (DYNAMIC, X + 0.1 * NOISE, X, True),
        (DYNAMIC, X + 0.17 * NOISE, X, False),
        (DYNAMIC, X * 2, X, False),
        (HALF, mask(80, 0.25), mask(80), True),
        (HALF, mask(77), mask(80), False),
        (SINGLE, mask(80, 0.25), mask(80), False),
        (SINGLE, ODD, ODD, True),
        (SINGLE, ODD[::-1], ODD, False),
        (SINGLE, ODD, np.ones(3, np.float32), False),
        (SINGLE, np.ones(3, np.float32), ODD, False),
        (SINGLE, ODD * np.float32([1, -1, 1]), ODD, False),
        (SINGLE, np.float64([2e300]), np.float64([1e300]), False),
        (SINGLE, X * 0, X * 0, True),
        (SINGLE, X * 1e-4, X * 0, False),
        (SINGLE, X[None], X, False),
        (SINGLE, X.astype(np.float64), X, False),
        (HALF, np.int64([2**60 + 1]), np.int64([2**60]), False),
        (SINGLE, np.array(["a"], object), np.array(["a"]), True),
        (SINGLE, np.array(["a"], object), np.array(["b"], object), False),
        (SINGLE, [X, X], [X, X], True),
        (SINGLE, [X, NOISE], [X, X], False),
        (SINGLE, [X], [X, X], False),
        (SINGLE, [{"a": 0.25, "b": 0.75}], [{"b": 0.75001, "a": 0.25}], True),
        (SINGLE, [{"a": 0.25, "b": 0.75}], [{"a": 0.75, "b": 0.25}], False),
        (SINGLE, [{"a": 1.0}], [{"b": 1.0}], False),
        (SINGLE, None, X, False),
    ],
)
def test_match(tolerance, actual, expected, good):
    assert tolerance.compare(actual, expected).good == good


def test_the_tail_of_a_sigmoid_is_no_evidence_either_way():
    match = SINGLE.compare(np.float32([1.1e-6, 2e-6]), np.float32([1e-6, 2e-6]))
    assert match.good and not match.conclusive
    assert not SINGLE.compare(np.float32([0, 0]), np.float32([1e-7, 2e-7])).good


@pytest.mark.parametrize("expected", [ODD[:1], X[:0]])
def test_nothing_to_compare_is_no_evidence(expected):
    assert not SINGLE.compare(expected, expected).conclusive
