"""Fixtures for the low-level API, which is the same with and without a GPU."""

import pytest

import anygpu
from tests import tested
from tests.conftest import MASKS, tested_masks


@pytest.fixture(scope="session", params=[*tested_masks(), "cpu"])
def gpu_or_cpu(request):
    """Each of `any_device`, and the CPU."""
    if request.param == "cpu":
        return anygpu.Device("cpu")
    return anygpu.Device(tested.name(), without=MASKS[request.param])
