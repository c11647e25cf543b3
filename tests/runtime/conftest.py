"""Fixtures for the low-level API, which is the same with and without a GPU."""

import pytest

import anygpu
from tests import masks


@pytest.fixture(scope="session", params=[*masks.names(), "cpu"])
def gpu_or_cpu(request):
    """Each of `any_device`, and the CPU."""
    if request.param == "cpu":
        return anygpu.Device("cpu")
    return masks.opened(request.param)
