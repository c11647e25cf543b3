import gc

import pytest

import anygpu
from anygpu.backends import cache
from anygpu.runtime import opening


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


@pytest.fixture
def first_use(monkeypatch, tmp_path):
    """Devices are opened as on a new machine, but for the shaders that Slang has compiled."""
    (shaders := cache.directory() / "shaders").mkdir(parents=True, exist_ok=True)
    (tmp_path / "shaders").symlink_to(shaders)
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(opening, "_opened", {})
    monkeypatch.setattr(opening, "_verdicts", {})
