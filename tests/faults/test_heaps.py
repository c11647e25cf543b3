"""Laptops' memory, and addresses with the top bit set, planted between us and the driver."""

import collections
import contextlib
import dataclasses
import re

import numpy as np
import pytest

import anygpu
from anygpu import ops
from anygpu.backends.vulkan import constants as c
from anygpu.backends.vulkan import structures as s
from anygpu.backends.vulkan.adapter import adapters
from anygpu.backends.vulkan.backend import VulkanBackend
from anygpu.runtime.batch import Operation
from anygpu.runtime.device import opening
from anygpu.runtime.stream import Stream
from tests.checking import build, check, random
from tests.faults import driver

MIB = 1 << 20
LOCAL, SHARED = 0, 1  # the heaps, each with the type of its number
_MAPPED = c.MEMORY_PROPERTY_HOST_VISIBLE_BIT | c.MEMORY_PROPERTY_HOST_COHERENT_BIT


@contextlib.contextmanager
def laptop(kind, *, budget=None, really=512 * MIB):
    """It has 512 MiB of its own beside 8 GiB. Also gives the bytes taken from each heap."""
    adapter, taken = adapters()[0], collections.Counter()
    flags = [x.propertyFlags for x in adapter.memory_types]
    real_type = next(i for i, x in enumerate(flags) if x & _MAPPED == _MAPPED)
    adapter.memory_heaps = [
        s.MemoryHeap(size=512 * MIB, flags=c.MEMORY_HEAP_DEVICE_LOCAL_BIT),
        s.MemoryHeap(size=8192 * MIB),
    ]
    adapter.memory_types = [
        s.MemoryType(propertyFlags=c.MEMORY_PROPERTY_DEVICE_LOCAL_BIT | _MAPPED, heapIndex=LOCAL),
        s.MemoryType(propertyFlags=_MAPPED, heapIndex=SHARED),
    ]
    adapter._kind = lambda: kind
    adapter.budgets = lambda: budget and [budget - taken[LOCAL], 8192 * MIB]
    adapter.info = adapter._describe(0)
    device = anygpu.Device._of(opening.trusting(VulkanBackend(adapter)))

    def requirements(real, handle, buffer, answer):
        real(handle, buffer, answer)
        s.MemoryRequirements.from_address(answer).memoryTypeBits = 0b11

    def allocate(real, handle, request, *others):
        info = s.MemoryAllocateInfo.from_address(request)
        heap, info.memoryTypeIndex = info.memoryTypeIndex, real_type
        if heap == LOCAL and taken[LOCAL] + info.allocationSize > really:
            return driver.NO_DEVICE_MEMORY
        taken[heap] += info.allocationSize
        return real(handle, request, *others)

    with (
        driver.intercepted(device, "GetBufferMemoryRequirements", requirements),
        driver.intercepted(device, "AllocateMemory", allocate),
    ):
        yield device, taken


def run_with_weights_of_544_mib(device):
    graph, rows = anygpu.Graph(), np.array([0, 69_631, 5])
    tables = [np.arange(n, n + 68 * MIB, dtype=np.int32).reshape(-1, 1024) for n in (0, 7)]
    index = graph.input("rows", rows.shape, rows.dtype)
    first, second = (ops.gather(graph.constant(table), index, 0) for table in tables)
    result = device.compile(graph, {"y": first + second})(rows=rows)["y"]
    np.testing.assert_array_equal(result, tables[0][rows] + tables[1][rows])


@pytest.mark.parametrize(
    ("settings", "local"),
    [({}, True), ({"budget": 200 * MIB}, False), ({"really": 256 * MIB}, False)],
    ids=["by its size", "by its budget", "by the driver's refusal"],
)
def test_an_integrated_gpu_goes_on_into_shared_memory_and_stages_nothing(settings, local):
    with laptop("integrated", **settings) as (device, taken):
        with driver.counting(device, "CmdCopyBuffer") as counts:
            run_with_weights_of_544_mib(device)
            tensor = device.tensor(data := random(1000))
        assert not counts and np.array_equal(tensor.numpy(), data)
    assert device.info.memory == (512 + 8192) * MIB
    assert taken[SHARED] >= 272 * MIB and (taken[LOCAL] >= 272 * MIB) == local


def test_a_discrete_gpu_reports_exhaustion_where_the_driver_would_page():
    with laptop("discrete", budget=400 * MIB, really=2**40) as (device, taken):
        with pytest.raises(anygpu.OutOfMemoryError, match=r"the device has [\d,]+ left"):
            run_with_weights_of_544_mib(device)
        assert taken[LOCAL] <= 400 * MIB
        check(device, lambda x: x + x, random(5))


def test_the_drivers_budget_is_read():
    adapter = adapters()[0]
    if (budgets := adapter.budgets()) is None:
        assert "VK_EXT_memory_budget" not in adapter._extensions
    else:
        assert 0 < budgets[0] <= adapter.memory_heaps[0].size


def test_a_buffer_is_bounded_by_both_of_the_drivers_limits(monkeypatch):
    kind = type(adapters()[0])
    real = kind.property
    monkeypatch.setattr(kind, "property", lambda *x: MIB if x[1] == "maxBufferSize" else real(*x))
    device = anygpu.Device._of(opening.trusting(VulkanBackend(adapters()[0])))
    with pytest.raises(anygpu.OutOfMemoryError, match="at once, and the device allows"):
        device.buffer(2 * MIB)


class HighAddresses(VulkanBackend):
    """As on RADV. Its shaders take the bits off again, so they fail if those get lost."""

    BITS = 0xFFFF8 << 44

    def __init__(self):
        super().__init__(adapters()[0])
        real = self.device.vk.GetBufferDeviceAddress
        self.device.vk.GetBufferDeviceAddress = lambda *arguments: real(*arguments) ^ self.BITS

    def pipelines(self, shaders):
        lowered = f"((Unit*)(uint64_t(parameters.slot) ^ {self.BITS:#x}ull))"
        sources = (re.sub(r"parameters\.slot(?=\[| \+)", lowered, x.source) for x in shaders)
        pairs = zip(shaders, sources, strict=True)
        return super().pipelines([dataclasses.replace(x, source=text) for x, text in pairs])


def test_addresses_with_the_top_bit_set_in_every_way_to_launch():
    def layers(x):
        return ops.softmax(x @ x.graph.constant(random(40, 40))) * 2

    device, x = anygpu.Device._of(opening.trusting(HighAddresses())), random(9, 40)
    check(device, layers, x)
    program, source = device.compile(*build(layers, [x])), device.tensor(x)
    expected, (listed, streamed) = program(x0=x)["y0"], (device.empty(x.shape) for _ in range(2))
    assert source._buffer.address < 0

    commands = device.commands()
    commands.dispatch(program, {"x0": source}, {"y0": listed})
    device.queue.submit(commands).wait()
    stream, plan = Stream(device._queue), program.bind({"x0": source}, {"y0": streamed})
    stream.add(Operation(plan, [x.nbytes] * 2), [source._buffer, streamed._buffer], [0, 0], [])
    stream.wait()
    assert np.array_equal(listed.numpy(), expected) and np.array_equal(streamed.numpy(), expected)
