"""What a device of low priority asks of the driver."""

import ctypes
import dataclasses

import pytest

import anygpu
from anygpu.backends.slangpy import adapter as slangpy
from anygpu.backends.vulkan import adapter as vulkan
from anygpu.backends.vulkan import structures as s
from anygpu.runtime.device import opening
from tests.checking import check, random

KHR, EXT = "VK_KHR_global_priority", "VK_EXT_global_priority"
LOW = (1000174000, 128)  # the structure's type and the priority, from the specification


@pytest.fixture
def driver(monkeypatch):
    """Gives an adapter with these extensions, and what each vkCreateDevice is then asked for."""

    def make(*extensions, refuses=False):
        adapter, asked = vulkan.adapters()[0], []
        adapter._extensions = adapter._extensions - {KHR, EXT} | set(extensions)

        def create(function, parent, info):
            queue = s.DeviceQueueCreateInfo.from_address(info.pQueueCreateInfos)
            count, chained = info.enabledExtensionCount, None
            names = (ctypes.c_char_p * count).from_address(info.ppEnabledExtensionNames)
            if queue.pNext:
                link = s.DeviceQueueGlobalPriorityCreateInfo.from_address(queue.pNext)
                chained = link.sType, link.globalPriority
            local = ctypes.c_float.from_address(queue.pQueuePriorities).value
            asked.append(({x.decode() for x in names} & {KHR, EXT}, chained, local))
            if refuses and chained:
                raise anygpu.DeviceError("not permitted")
            return 1

        monkeypatch.setattr(vulkan, "create", create)
        return adapter, asked

    return make


@pytest.mark.parametrize(("offered", "used"), [((KHR, EXT), KHR), ((EXT,), EXT)])
def test_the_global_priority_is_low_where_there_is_one(driver, offered, used):
    adapter, asked = driver(*offered)
    assert [adapter.create_device((), is_low)[1] for is_low in (True, False)] == [True, False]
    assert asked == [({used}, LOW, 0.0), (set(), None, 1.0)]


@pytest.mark.parametrize("offered", [(), (KHR,)])
def test_a_driver_that_lacks_or_refuses_it_opens_all_the_same(driver, offered):
    adapter, asked = driver(*offered, refuses=True)
    assert adapter.create_device((), True) == (1, False)
    assert asked[len(offered) :] == [(set(), None, 0.0)]


def test_it_is_a_device_of_its_own_that_computes(monkeypatch):
    monkeypatch.delenv("ANYGPU_PRIORITY", raising=False)
    normal, low = anygpu.Device("vulkan:0"), anygpu.Device("vulkan:0", priority="low")
    assert low._queue is not normal._queue
    check(low, lambda x: x + x, random(5))
    assert low.has_low_priority == bool(vulkan.adapters()[0]._extensions & {KHR, EXT})
    assert not normal.has_low_priority
    assert not anygpu.Device("cpu", priority="low").has_low_priority

    monkeypatch.setenv("ANYGPU_PRIORITY", "low")
    assert anygpu.Device("vulkan:0")._queue is low._queue
    assert anygpu.Device("vulkan:0", priority="normal")._queue is normal._queue


@pytest.mark.parametrize("priority", ["normal", "low"])
def test_only_normal_priority_polls(priority):
    wished = opening.wishes(priority=priority)
    native, other = vulkan.adapters()[0], slangpy.adapters("vulkan")[0]
    native.info = dataclasses.replace(native.info, kind="discrete")
    backend = opening.on_vulkan(native, wished, frozenset())[0].backend
    backend.close()
    other = dataclasses.replace(other, info=dataclasses.replace(other.info, kind="discrete"))
    waiters = backend._waiter, other.open((), wished.is_low)._queue.waiter
    assert [waiter.polls for waiter in waiters] == [priority == "normal"] * 2


def test_a_wrong_priority_is_named(monkeypatch):
    for wrong in ("high", 0):
        with pytest.raises(anygpu.InputError, match=f"priority must be .*'low', not {wrong!r}"):
            anygpu.Device("cpu", priority=wrong)
    monkeypatch.setenv("ANYGPU_PRIORITY", "idle")
    with pytest.raises(anygpu.InputError, match=r"ANYGPU_PRIORITY must be .* not 'idle'"):
        anygpu.Device("cpu")
