"""The display adapters of Windows, in the order that DirectML counts them."""

import ctypes
import itertools
import sys
import uuid
from ctypes import POINTER, byref, c_int32, c_size_t, c_uint8, c_uint32, c_void_p, c_wchar
from typing import Any, NamedTuple

_IID_FACTORY_1 = uuid.UUID("770aae78-f26f-4dba-a829-253c83d1b387")
_IID_DEVICE = uuid.UUID("54ec77fa-1377-44e6-8c32-88fd5f44c84c")
_S_OK = 0
_ADAPTER_FLAG_SOFTWARE = 2
# The Basic Render Driver lacks that flag where it drives a display, and llvmpipe under Wine.
_UNFLAGGED_SOFTWARE = ((0x1414, 0x8C), (0x10005, 0))

# Places in the tables of IUnknown, IDXGIAdapter1 and IDXGIFactory1.
_RELEASE, _CHECK_INTERFACE_SUPPORT, _GET_DESC_1, _ENUM_ADAPTERS_1 = 2, 9, 10, 12


class DisplayAdapter(NamedTuple):
    name: str
    luid: bytes
    pci: tuple[int, int]  # the vendor's and the device's ids
    is_software: bool
    own_memory: int = 0
    shared_memory: int = 0
    driver: str = ""


class _AdapterDesc1(ctypes.Structure):
    _fields_ = (
        ("Description", c_wchar * 128),
        ("VendorId", c_uint32),
        ("DeviceId", c_uint32),
        ("SubSysId", c_uint32),
        ("Revision", c_uint32),
        ("DedicatedVideoMemory", c_size_t),
        ("DedicatedSystemMemory", c_size_t),
        ("SharedSystemMemory", c_size_t),
        ("AdapterLuid", c_uint8 * 8),
        ("Flags", c_uint32),
    )


def _call(interface: c_void_p, method: int, *arguments: Any) -> int:
    table = ctypes.cast(interface, POINTER(POINTER(c_void_p))).contents
    return int(ctypes.CFUNCTYPE(c_int32)(table[method])(interface, *arguments))


def _factory() -> c_void_p | None:
    factory = c_void_p()
    if sys.platform == "win32":
        try:
            create = ctypes.WinDLL("dxgi.dll").CreateDXGIFactory1
        except (OSError, AttributeError):
            return None
        create(_IID_FACTORY_1.bytes_le, byref(factory))
    return factory if factory.value else None


def _describe(adapter: c_void_p) -> DisplayAdapter:
    """One that cannot be described comes out blank, so that those after it keep their numbers."""
    description = _AdapterDesc1()
    _call(adapter, _GET_DESC_1, byref(description))
    pci = (description.VendorId, description.DeviceId)
    is_software = bool(description.Flags & _ADAPTER_FLAG_SOFTWARE) or pci in _UNFLAGGED_SOFTWARE
    version = (ctypes.c_uint16 * 4)()
    _call(adapter, _CHECK_INTERFACE_SUPPORT, _IID_DEVICE.bytes_le, byref(version))
    return DisplayAdapter(
        description.Description,
        bytes(description.AdapterLuid),
        pci,
        is_software,
        description.DedicatedVideoMemory,
        description.SharedSystemMemory,
        ".".join(map(str, reversed(version))),
    )


def display_adapters() -> list[DisplayAdapter]:
    """None at all where DXGI is missing or does not start."""
    factory = _factory()
    if factory is None:
        return []
    found = []
    for index in itertools.count():
        adapter = c_void_p()
        if _call(factory, _ENUM_ADAPTERS_1, c_uint32(index), byref(adapter)) != _S_OK:
            break
        found.append(_describe(adapter))
        _call(adapter, _RELEASE)
    _call(factory, _RELEASE)
    return found
