"""Opens the device on Vulkan, which no policy would choose where the driver is in software."""

import pytest

import anygpu.torch
from tests import tested


@pytest.fixture(scope="session", autouse=True)
def torch_device():
    anygpu.torch.use(tested.name())


@pytest.fixture(autouse=True)
def no_fallbacks_yet(torch_device):
    anygpu.torch.fallbacks(reset=True)
