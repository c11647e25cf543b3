"""The Vulkan functions that we use, loaded by name. One that fails raises a typed error."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

from anygpu.backends.vulkan import constants as c
from anygpu.backends.vulkan.declare import TYPES
from anygpu.errors import DeviceError, DeviceLostError, OutOfMemoryError

_CREATE = "result ptr ptr ptr ptr"
_DESTROY = "void ptr u64 ptr"

# Their callers check their results, which saves a call into Python.
_IN_EVERY_RUN = ("QueueSubmit", "GetSemaphoreCounterValue", "WaitSemaphores")

# The result, then the parameters.
_SIGNATURES = {
    "EnumerateInstanceExtensionProperties": "result ptr ptr ptr",
    "CreateInstance": "result ptr ptr ptr",
    "EnumeratePhysicalDevices": "result ptr ptr ptr",
    "EnumerateDeviceExtensionProperties": "result ptr ptr ptr ptr",
    "GetPhysicalDeviceProperties2": "void ptr ptr",
    "GetPhysicalDeviceFeatures2": "void ptr ptr",
    "GetPhysicalDeviceMemoryProperties": "void ptr ptr",
    "GetPhysicalDeviceMemoryProperties2": "void ptr ptr",
    "GetPhysicalDeviceQueueFamilyProperties": "void ptr ptr ptr",
    "GetPhysicalDeviceCooperativeMatrixPropertiesKHR": "result ptr ptr ptr",
    "GetDeviceProcAddr": "ptr ptr ptr",
    "DestroyInstance": "void ptr ptr",
    "DestroyDevice": "void ptr ptr",
    "QueueWaitIdle": "result ptr",
    "ResetCommandPool": "result ptr u64 u32",
    "ResetDescriptorPool": "result ptr u64 u32",
    "DeviceWaitIdle": "result ptr",
    "GetDeviceQueue": "void ptr u32 u32 ptr",
    "AllocateMemory": _CREATE,
    "FreeMemory": _DESTROY,
    "MapMemory": "result ptr u64 u64 u64 u32 ptr",
    "GetBufferMemoryRequirements": "void ptr u64 ptr",
    "GetMemoryHostPointerPropertiesEXT": "result ptr u32 ptr ptr",
    "BindBufferMemory": "result ptr u64 u64 u64",
    "GetBufferDeviceAddress": "u64 ptr ptr",
    "CreateComputePipelines": "result ptr u64 u32 ptr ptr ptr",
    "GetPipelineCacheData": "result ptr u64 ptr ptr",
    "GetPipelineExecutableStatisticsKHR": "result ptr ptr ptr ptr",
    "AllocateDescriptorSets": "result ptr ptr ptr",
    "UpdateDescriptorSets": "void ptr u32 ptr u32 ptr",
    "AllocateCommandBuffers": "result ptr ptr ptr",
    "BeginCommandBuffer": "result ptr ptr",
    "EndCommandBuffer": "result ptr",
    "CmdBindPipeline": "void ptr u32 u64",
    "CmdBindDescriptorSets": "void ptr u32 u64 u32 u32 ptr u32 ptr",
    "CmdDispatch": "void ptr u32 u32 u32",
    "CmdFillBuffer": "void ptr u64 u64 u64 u32",
    "CmdCopyBuffer": "void ptr u64 u64 u32 ptr",
    "CmdCopyImageToBuffer": "void ptr u64 u32 u64 u32 ptr",
    "CmdCopyBufferToImage": "void ptr u64 u64 u32 u32 ptr",
    "CmdExecuteCommands": "void ptr u32 ptr",
    "CmdPipelineBarrier": "void ptr u32 u32 u32 u32 ptr u32 ptr u32 ptr",
    "CmdResetQueryPool": "void ptr u64 u32 u32",
    "CmdWriteTimestamp": "void ptr u32 u64 u32",
    "CmdBeginDebugUtilsLabelEXT": "void ptr ptr",
    "CmdEndDebugUtilsLabelEXT": "void ptr",
    "GetQueryPoolResults": "result ptr u64 u32 u32 size ptr u64 u32",
    "QueueSubmit": "result ptr u32 ptr u64",
    "GetSemaphoreCounterValue": "result ptr u64 ptr",
    "WaitSemaphores": "result ptr ptr u64",
}

_LOADERS = {
    "win32": ("vulkan-1.dll",),
    "darwin": ("libvulkan.1.dylib", "libMoltenVK.dylib"),
}


def signature_of(name: str) -> list[str]:
    """The types of its result and its parameters."""
    return (_SIGNATURES.get(name) or (_DESTROY if name.startswith("Destroy") else _CREATE)).split()


def _error(name: str, result: int) -> DeviceError:
    message = f"vk{name} failed: {c.ERROR_NAMES.get(result, f'error {result}')}"
    if result in (c.ERROR_OUT_OF_HOST_MEMORY, c.ERROR_OUT_OF_DEVICE_MEMORY):
        return OutOfMemoryError(f"out of memory ({message})")
    if result == c.ERROR_DEVICE_LOST:
        return DeviceLostError(f"the device was lost ({message})")
    return DeviceError(message)


class Functions:
    """The functions of one instance or device, as attributes without the `vk`."""

    def __init__(
        self,
        look_up: Callable[[bytes], int | None],
        on_error: Callable[[DeviceError], None] = lambda _: None,
    ) -> None:
        self._look_up, self._on_error = look_up, on_error

    def check(self, name: str, result: int, *_: object) -> int:
        if result < 0:
            self._on_error(_error(name, result))
            raise _error(name, result)  # a variable would tie it and the callers' memory in a cycle
        return result

    def __getattr__(self, name: str) -> Any:
        result, *parameters = signature_of(name)
        address = self._look_up(f"vk{name}".encode())
        if not address:
            raise DeviceError(f"the Vulkan driver lacks vk{name}")
        returns = {**TYPES, "void": None, "result": ctypes.c_int32}[result]
        function = ctypes.CFUNCTYPE(returns, *(TYPES[kind] for kind in parameters))(address)
        if result == "result" and name not in _IN_EVERY_RUN:
            function.errcheck = functools.partial(self.check, name)  # type: ignore[assignment]
        setattr(self, name, function)
        return function


@functools.cache
def _loader() -> Any:
    names = _LOADERS.get(sys.platform, ("libvulkan.so.1",))
    for name in names:
        try:
            function = ctypes.CDLL(name).vkGetInstanceProcAddr
        except OSError:
            continue
        function.restype, function.argtypes = ctypes.c_void_p, (ctypes.c_void_p, ctypes.c_char_p)
        return function
    raise DeviceError(f"no Vulkan driver is installed: {names[0]} was not found")


def instance_functions(instance: int | None) -> Functions:
    return Functions(functools.partial(_loader(), instance))


def create(function: Any, parent: int, info: Any) -> int:
    """Call a function of the form `vkCreateThing(parent, info, allocator, &thing)`."""
    handle = ctypes.c_uint64()
    function(parent, ctypes.byref(info), None, ctypes.byref(handle))
    return handle.value


def listed(function: Any, item: Any, *arguments: Any) -> list[Any]:
    """Call a function of the form `vkEnumerateThings(..., &count, things)`."""
    count = ctypes.c_uint32()
    function(*arguments, ctypes.byref(count), None)
    items = (item * count.value)(*(item() for _ in range(count.value)))
    function(*arguments, ctypes.byref(count), items)
    return list(items[: count.value])
