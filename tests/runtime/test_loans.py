"""Large outputs lie in memory that the device downloaded them to, and are still the caller's."""

import dataclasses
import gc
import os

import numpy as np
import pytest

import anygpu
from anygpu.backends.vulkan.adapter import adapters
from anygpu.backends.vulkan.backend import VulkanBackend
from anygpu.errors import DeviceError
from anygpu.runtime.device import opening
from tests import tested

pytestmark = pytest.mark.skipif(not tested.is_native(), reason="only Vulkan pins memory")

X = np.arange(1 << 19, dtype=np.float32)


@pytest.fixture
def discrete():
    backend = VulkanBackend(adapters()[0])
    backend.info = dataclasses.replace(backend.info, kind="discrete")
    yield anygpu.Device._of(opening.trusting(backend))
    backend.close()


@pytest.fixture
def shifted(discrete):
    if not discrete._queue.backend.device.adapter.can_pin():
        pytest.skip("the driver cannot import the host's memory")
    graph = anygpu.Graph()
    y = graph.input("x", ("n",), "float32") + graph.input("by", (), "float32")
    program = discrete.compile(graph, {"y": y, "first": y[:1]})
    program(x=X, by=np.float32(0))
    return lambda by, x=X: program(x=x, by=np.float32(by))


def test_a_loop_takes_turns_between_two_buffers(shifted):
    places = set()
    for by in range(6):
        results = shifted(by)
        np.testing.assert_array_equal(results["y"], X + by)
        assert results["first"] == by and results["first"].flags.owndata
        assert not results["y"].flags.owndata and results["y"].flags.writeable
        places.add(results["y"].ctypes.data)
    assert len(places) == 2


def test_a_view_keeps_its_result_from_later_runs(shifted):
    kept = [shifted(by, X[by:])["y"][::-2].view(np.int32) for by in range(5)]
    gc.collect()
    for by, view in enumerate(kept):
        np.testing.assert_array_equal(view.view(np.float32), (X[by:] + by)[::-2])


def test_a_result_outlives_its_device(discrete, shifted):
    y = shifted(1)["y"]
    discrete._queue.backend.close()
    np.testing.assert_array_equal(y, X + 1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_process_has_its_own_results(shifted):
    y, (wait, go) = shifted(1)["y"], os.pipe()
    if not (child := os.fork()):
        os.read(wait, 1)
        os._exit(int(not np.array_equal(y, X + 1)))
    y[:] = 0
    del y
    later = shifted(2)["y"]
    os.write(go, b".")
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(later, X + 2)


def test_results_are_copied_where_the_driver_refuses_to_pin(shifted, monkeypatch):
    def refuse(*_):
        raise DeviceError("vkAllocateMemory failed")

    monkeypatch.setattr("anygpu.backends.vulkan.pinned.create", refuse)
    y = shifted(1)["y"]
    assert y.flags.owndata
    np.testing.assert_array_equal(y, X + 1)
