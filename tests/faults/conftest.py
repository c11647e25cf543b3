import gc

import pytest

import anygpu


@pytest.fixture
def open_device():
    """Opens one that no other test shares, since its arguments differ. It holds no memory."""

    def opened(name="vulkan", memory_limit="99G"):
        device = anygpu.Device(name, memory_limit=memory_limit)
        if device.memory_used:
            gc.collect()
            device._queue.trim()
        assert device.memory_used == 0
        return device

    return opened


@pytest.fixture
def own(open_device):
    return open_device()
