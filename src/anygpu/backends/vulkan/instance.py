"""The process's Vulkan instance."""

import ctypes
import os
import sys
import threading
from collections.abc import Collection

from anygpu.backends.vulkan import constants as c
from anygpu.backends.vulkan import layers
from anygpu.backends.vulkan import structures as s
from anygpu.backends.vulkan.declare import strings, text
from anygpu.backends.vulkan.functions import create, instance_functions, listed
from anygpu.errors import DeviceError

_VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
_DEBUG_UTILS = "VK_EXT_debug_utils"
_PORTABILITY = "VK_KHR_portability_enumeration"

# What the validation layer has said. ANYGPU_VALIDATE=1 turns it on.
validation_messages: list[str] = []


@ctypes.CFUNCTYPE(  # type: ignore[untyped-decorator]
    ctypes.c_uint32, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p, ctypes.c_void_p
)
def _on_message(_severity: int, _kind: int, data: int, _user: int) -> int:
    message = ctypes.string_at(s.DebugUtilsMessengerCallbackDataEXT.from_address(data).pMessage)
    validation_messages.append(message.decode(errors="replace"))
    print(validation_messages[-1], file=sys.stderr)
    return 0


class Instance:
    """Ours, or an application's."""

    def __init__(self, handle: int, extensions: Collection[str]) -> None:
        self.handle, self.vk = handle, instance_functions(handle)
        self.has_labels = _DEBUG_UTILS in extensions

    def listen(self) -> int:
        """Collect what the validation layer says. Returns the messenger."""
        messenger = s.DebugUtilsMessengerCreateInfoEXT(
            messageSeverity=c.DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT
            | c.DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT,
            messageType=c.DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT
            | c.DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT,
            pfnUserCallback=ctypes.cast(_on_message, ctypes.c_void_p).value,
        )
        return create(self.vk.CreateDebugUtilsMessengerEXT, self.handle, messenger)


@layers.kept_out()
def _create() -> Instance:
    loader = instance_functions(None)
    offered = listed(loader.EnumerateInstanceExtensionProperties, s.ExtensionProperties, None)
    extensions = {item.extensionName.decode() for item in offered} & {_DEBUG_UTILS, _PORTABILITY}
    validate = os.environ.get("ANYGPU_VALIDATE", "0") not in ("", "0")
    enabled = [_VALIDATION_LAYER] * validate
    info = s.InstanceCreateInfo(
        flags=c.INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT * (_PORTABILITY in extensions),
        pApplicationInfo=s.ApplicationInfo(
            pEngineName=text("anygpu"), apiVersion=c.API_VERSION_1_3
        ),
        enabledLayerCount=len(enabled),
        ppEnabledLayerNames=strings(enabled),
        enabledExtensionCount=len(extensions),
        ppEnabledExtensionNames=strings(sorted(extensions)),
    )
    handle = ctypes.c_void_p()
    try:
        loader.CreateInstance(ctypes.byref(info), None, ctypes.byref(handle))
    except DeviceError as error:
        need = f"ANYGPU_VALIDATE needs {_VALIDATION_LAYER}"
        raise DeviceError(f"{need if validate else 'no Vulkan driver works'} ({error})") from None
    instance = Instance(handle.value or 0, extensions)
    if validate:
        instance.listen()
    return instance


_lock = threading.Lock()
_instance: Instance | None = None


def shared_instance() -> Instance:
    global _instance
    with _lock:
        _instance = _instance or _create()
        return _instance
