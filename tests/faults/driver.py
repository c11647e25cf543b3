"""Makes Vulkan's functions return its error codes."""

import collections
import contextlib
import ctypes
import itertools

from anygpu.backends.vulkan import constants as c
from anygpu.backends.vulkan.functions import Functions

LOST = c.ERROR_DEVICE_LOST
NO_DEVICE_MEMORY, NO_HOST_MEMORY = c.ERROR_OUT_OF_DEVICE_MEMORY, c.ERROR_OUT_OF_HOST_MEMORY

# All that can fail between opening a session and its result.
FALLIBLE = (
    *("CreateBuffer", "AllocateMemory", "BindBufferMemory", "MapMemory"),
    *("CreatePipelineCache", "CreateShaderModule", "CreateComputePipelines"),
    *("CreateDescriptorPool", "AllocateDescriptorSets", "CreateCommandPool"),
    *("AllocateCommandBuffers", "BeginCommandBuffer", "EndCommandBuffer"),
    *("QueueSubmit", "GetSemaphoreCounterValue"),
)


@contextlib.contextmanager
def intercepted(device, name, replacement):
    """`replacement(real, *arguments)` stands where the driver's function did."""
    vk = device._queue.backend.device.vk
    original = getattr(vk, name)
    prototype = ctypes.CFUNCTYPE(original.restype, *original.argtypes)
    real = prototype(ctypes.cast(original, ctypes.c_void_p).value)
    callback = prototype(lambda *arguments: replacement(real, *arguments))
    address = ctypes.cast(callback, ctypes.c_void_p).value
    setattr(vk, name, getattr(Functions(lambda _: address, vk._on_error), name))
    try:
        yield
    finally:
        setattr(vk, name, original)


def failing(device, name, code, calls=None):
    """`calls` are the numbers of those that fail, from 0. Without it, all do."""
    numbers = itertools.count()

    def replacement(real, *arguments):
        return code if calls is None or next(numbers) in calls else real(*arguments)

    return intercepted(device, name, replacement)


@contextlib.contextmanager
def counting(device, *names):
    counts = collections.Counter()

    def counter(name):
        return lambda real, *arguments: counts.update([name]) or real(*arguments)

    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(intercepted(device, name, counter(name)))
        yield counts


def lose(device):
    with failing(device, "QueueSubmit", LOST), contextlib.suppress(Exception):
        device._queue.run([])
    assert device.is_lost
