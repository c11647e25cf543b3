"""Non-maximum suppression."""

import numpy as np
import pytest

from anygpu.ops.sorting import suppress_sorted
from tests.checking import check


def scene(rows, count, side):
    """Small boxes on whole pixels, many of which meet a round threshold exactly."""
    generator = np.random.default_rng(count)
    low = generator.integers(0, side, (rows, count, 2))
    boxes = np.concatenate([low, low + generator.integers(0, 11, low.shape)], -1)
    return boxes.astype(np.float32), generator.random((rows, count)) < 0.9


def scalars(threshold, limit):
    return np.array(threshold, np.float32), np.array(limit, np.int32)


@pytest.mark.parametrize(("rows", "count"), [(1, 1), (3, 77), (2, 2101), (0, 5), (2, 0)])
@pytest.mark.parametrize("symbolic", [(), (1,)])
def test_sizes(any_device, rows, count, symbolic):
    arrays = (*scene(rows, count, 40), *scalars(0.3, 9999))
    check(any_device, suppress_sorted, *arrays, symbolic=symbolic)


@pytest.mark.parametrize("threshold", [0, 0.1, 0.2, 1 / 3, 0.5, 0.6, 0.7, 1])
def test_thresholds_are_met_exactly(device, threshold):
    check(device, suppress_sorted, *scene(2, 2101, 12), *scalars(threshold, 9999))


@pytest.mark.parametrize("limit", [0, 1, 1200])
def test_the_limit(device, limit):
    check(device, suppress_sorted, *scene(2, 2101, 200), *scalars(0.5, limit))


def test_thousands_of_boxes_are_kept(device):
    check(device, suppress_sorted, *scene(1, 8400, 600), *scalars(0.45, 9999))
