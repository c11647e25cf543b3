"""Fixtures for every test. Without a Vulkan driver the GPU tests fail; they never skip."""

import signal

import pytest

import anygpu
from anygpu.backends.base import Feature
from anygpu.backends.vulkan.instance import validation_messages
from anygpu.runtime.frame import Frame
from anygpu.runtime.queue import Queue

# A job in the background inherits an ignored Ctrl-C, and would hand that on to the tests' programs.
signal.signal(signal.SIGINT, signal.default_int_handler)

# What each class of device lacks. The floor has only what every portable kernel may rely on.
MASKS = {
    "full": (),
    "bound": (Feature.DEVICE_ADDRESSES, Feature.MAPPED_DEVICE_MEMORY),
    "floor": tuple(Feature),
}


@pytest.fixture(scope="session")
def device():
    return anygpu.Device("vulkan")


@pytest.fixture(scope="session", params=MASKS)
def any_device(request):
    """The device as it is, with bound buffers in place of addresses, and masked to the floor."""
    return anygpu.Device("vulkan", without=MASKS[request.param])


@pytest.fixture(autouse=True)
def validation_layer_is_silent():
    yield
    messages = validation_messages.copy()
    validation_messages.clear()
    assert not messages


@pytest.fixture
def transfers(monkeypatch):
    """The bytes that go up and down, by the only two ways that there are."""
    moved, start, download = {"up": 0, "down": 0}, Frame.start, Queue.download

    def counted_start(frame, call, *others):
        moved["up"] += sum(each.size for each in call.inputs.values())
        moved["down"] += sum(each.size for each in call.outputs.values())
        return start(frame, call, *others)

    def counted_download(queue, span):
        moved["down"] += span.size
        return download(queue, span)

    monkeypatch.setattr(Frame, "start", counted_start)
    monkeypatch.setattr(Queue, "download", counted_download)
    return moved
