"""The part of ONNX Runtime's C interface that a provider calls."""

import ctypes
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple

from anygpu.errors import Error, UnsupportedError

VERSION = 25  # of the oldest ONNX Runtime that takes a plug-in by its name
CPU, GPU = 0, 1  # as kinds of hardware and of memory alike
WORD = ctypes.sizeof(c_void_p)


class _ApiFunction(NamedTuple):
    slot: int  # the tables only ever grow, so this holds in every later version
    arguments: int  # each is a pointer, or an integer that is passed like one
    result: Any = c_void_p  # a status, unless it is said here


_ORT_API = {
    "CreateStatus": _ApiFunction(0, 2),
    "GetErrorMessage": _ApiFunction(2, 1, c_char_p),
    "CreateEnv": _ApiFunction(3, 3),
    "CreateSessionFromArray": _ApiFunction(8, 5),
    "Run": _ApiFunction(9, 8),
    "SetOptimizedModelFilePath": _ApiFunction(11, 2),
    "CloneSessionOptions": _ApiFunction(12, 2),
    "DisableProfiling": _ApiFunction(15, 1),
    "SetSessionLogSeverityLevel": _ApiFunction(22, 2),
    "SetSessionGraphOptimizationLevel": _ApiFunction(23, 2),
    "SetIntraOpNumThreads": _ApiFunction(24, 2),
    "CreateRunOptions": _ApiFunction(39, 1),
    "RunOptionsSetTerminate": _ApiFunction(46, 1),
    "RunOptionsUnsetTerminate": _ApiFunction(47, 1),
    "CreateTensorWithDataAsOrtValue": _ApiFunction(49, 7),
    "CastTypeInfoToTensorInfo": _ApiFunction(55, 2),
    "GetOnnxTypeFromTypeInfo": _ApiFunction(56, 2),
    "GetTensorElementType": _ApiFunction(60, 2),
    "GetDimensionsCount": _ApiFunction(61, 2),
    "GetDimensions": _ApiFunction(62, 3),
    "GetSymbolicDimensions": _ApiFunction(63, 3),
    "CreateCpuMemoryInfo": _ApiFunction(69, 3),
    "KernelContext_GetInput": _ApiFunction(90, 3),
    "KernelContext_GetOutput": _ApiFunction(91, 5),
    "ReleaseEnv": _ApiFunction(92, 1, None),
    "ReleaseStatus": _ApiFunction(93, 1, None),
    "ReleaseMemoryInfo": _ApiFunction(94, 1, None),
    "ReleaseSession": _ApiFunction(95, 1, None),
    "ReleaseValue": _ApiFunction(96, 1, None),
    "ReleaseRunOptions": _ApiFunction(97, 1, None),
    "ReleaseSessionOptions": _ApiFunction(100, 1, None),
    "AddSessionConfigEntry": _ApiFunction(130, 3),
    "AddInitializer": _ApiFunction(150, 3),
    "ReadOpAttr": _ApiFunction(272, 5),
    "GetValueInfoName": _ApiFunction(289, 2),
    "GetValueInfoTypeInfo": _ApiFunction(290, 2),
    "GetKeyValuePairs": _ApiFunction(298, 4, None),
    "ReleaseKeyValuePairs": _ApiFunction(300, 1, None),
    "HardwareDevice_Type": _ApiFunction(307, 1, c_int),
    "HardwareDevice_DeviceId": _ApiFunction(310, 1, c_uint32),
    "GetEpApi": _ApiFunction(317, 0),
    "CreateMemoryInfo_V2": _ApiFunction(320, 8),
    "ValueInfo_GetInitializerValue": _ApiFunction(326, 2),
    "ValueInfo_GetExternalInitializerInfo": _ApiFunction(327, 2),
    "ValueInfo_IsOptionalGraphInput": _ApiFunction(329, 2),
    "ValueInfo_IsConstantInitializer": _ApiFunction(331, 2),
    "ValueInfo_IsFromOuterScope": _ApiFunction(332, 2),
    "Graph_GetModelPath": _ApiFunction(334, 2),
    "Graph_GetNumOperatorSets": _ApiFunction(336, 2),
    "Graph_GetOperatorSets": _ApiFunction(337, 4),
    "Graph_GetNumInputs": _ApiFunction(338, 2),
    "Graph_GetInputs": _ApiFunction(339, 3),
    "Graph_GetNumOutputs": _ApiFunction(340, 2),
    "Graph_GetOutputs": _ApiFunction(341, 3),
    "Graph_GetNumInitializers": _ApiFunction(342, 2),
    "Graph_GetInitializers": _ApiFunction(343, 3),
    "Graph_GetNumNodes": _ApiFunction(344, 2),
    "Graph_GetNodes": _ApiFunction(345, 3),
    "Graph_GetParentNode": _ApiFunction(346, 2),
    "Node_GetName": _ApiFunction(349, 2),
    "Node_GetOperatorType": _ApiFunction(350, 2),
    "Node_GetDomain": _ApiFunction(351, 2),
    "Node_GetNumInputs": _ApiFunction(353, 2),
    "Node_GetInputs": _ApiFunction(354, 3),
    "Node_GetNumOutputs": _ApiFunction(355, 2),
    "Node_GetOutputs": _ApiFunction(356, 3),
    "Node_GetNumImplicitInputs": _ApiFunction(357, 2),
    "Node_GetImplicitInputs": _ApiFunction(358, 3),
    "Node_GetNumAttributes": _ApiFunction(359, 2),
    "Node_GetAttributes": _ApiFunction(360, 3),
    "OpAttr_GetTensorAttributeAsOrtValue": _ApiFunction(362, 2),
    "OpAttr_GetType": _ApiFunction(363, 2),
    "OpAttr_GetName": _ApiFunction(364, 2),
    "Node_GetNumSubgraphs": _ApiFunction(365, 2),
    "Node_GetSubgraphs": _ApiFunction(366, 4),
    "Node_GetEpName": _ApiFunction(368, 2),
    "ReleaseExternalInitializerInfo": _ApiFunction(369, 1, None),
    "ExternalInitializerInfo_GetFilePath": _ApiFunction(370, 1),
    "ExternalInitializerInfo_GetFileOffset": _ApiFunction(371, 1, c_int64),
    "GetTensorData": _ApiFunction(378, 2),
    "GetSessionOptionsConfigEntries": _ApiFunction(379, 2),
    "TensorTypeAndShape_HasShape": _ApiFunction(390, 1, c_bool),
    "GetTensorElementTypeAndShapeDataReference": _ApiFunction(414, 4),
}
_EP_API = {
    "CreateEpDevice": _ApiFunction(0, 5),
    "EpGraphSupportInfo_AddNodesToFuse": _ApiFunction(2, 4),
    "EpDevice_AddAllocatorInfo": _ApiFunction(5, 2),
    "Value_GetMemoryDevice": _ApiFunction(7, 1),
    "MemoryDevice_GetDeviceType": _ApiFunction(9, 1, c_int),
    "MemoryDevice_GetVendorId": _ApiFunction(11, 1, c_uint32),
    "CreateHardwareDevice": _ApiFunction(16, 6),
}


@functools.cache
def array_of_words(count: int) -> Any:
    """ctypes forgets an array's type at each collection, and is slow to make it again."""
    return c_size_t * count


def words(address: int, count: int) -> list[int]:
    items: list[int] = array_of_words(count).from_address(address)[:] if count else []
    return items


def put(address: int, value: int, index: int = 0) -> None:
    c_size_t.from_address(address + index * WORD).value = value


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="backslashreplace")


def path_at(address: int) -> str:
    if sys.platform == "win32":
        return ctypes.wstring_at(address)
    return os.fsdecode(ctypes.string_at(address))


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


class OrtApi:
    """Has each function of the two tables as an attribute, once it is `load`ed."""

    if TYPE_CHECKING:  # defining it would slow every attribute down

        def __getattr__(self, name: str) -> Callable[..., Any]: ...

    def load(self, base: int) -> None:
        get_api, get_version = words(base, 2)
        version = text(ctypes.CFUNCTYPE(c_char_p)(get_version)())
        self.release = release_of(version)
        table = ctypes.CFUNCTYPE(c_void_p, c_uint32)(get_api)(VERSION)
        if not table:
            raise UnsupportedError(f"ONNX Runtime has no interface of version {VERSION}")
        self._bind(table, _ORT_API)
        self._bind(self.GetEpApi(), _EP_API)

    def _bind(self, table: int, functions: Mapping[str, _ApiFunction]) -> None:
        for name, (slot, arguments, result) in functions.items():
            # They are short, so they keep the GIL: another thread would hold it for milliseconds.
            prototype = ctypes.PYFUNCTYPE(result, *[c_void_p] * arguments)
            setattr(self, name, prototype(words(table + slot * WORD, 1)[0]))

    def check(self, status: int | None) -> None:
        if status:
            message = text(self.GetErrorMessage(status))
            self.ReleaseStatus(status)
            raise Error(message)

    def get(self, function: Callable[..., Any], *arguments: Any) -> int:
        """The pointer or the unsigned number that a function writes to its last argument."""
        result = c_size_t()
        if status := function(*arguments, ctypes.addressof(result)):
            self.check(status)
        return result.value

    @contextmanager
    def owned(self, kind: str, function: Callable[..., Any], *arguments: Any) -> Iterator[int]:
        """Like `get`, for what must be released, such as a `Value`."""
        handle = self.get(function, *arguments)
        try:
            yield handle
        finally:
            getattr(self, f"Release{kind}")(handle)

    def get_text(self, function: Callable[..., Any], handle: int) -> str:
        address = self.get(function, handle)
        return text(ctypes.string_at(address)) if address else ""

    def get_all(self, kind: str, what: str, handle: int) -> list[int]:
        """Such as a `Node`'s `Inputs`. One that is left out is 0."""
        count = self.get(getattr(self, f"{kind}_GetNum{what}"), handle)
        items = (c_size_t * count)()
        if count:
            self.check(getattr(self, f"{kind}_Get{what}")(handle, items, count))
        return items[:]

    def take_pairs(self, pairs: int) -> dict[str, str]:
        """Read an `OrtKeyValuePairs`, and release it."""
        keys, values, count = c_size_t(), c_size_t(), c_size_t()
        self.GetKeyValuePairs(pairs, *map(ctypes.byref, (keys, values, count)))
        sides = (map(ctypes.string_at, words(side.value, count.value)) for side in (keys, values))
        entries = {text(key): text(value) for key, value in zip(*sides, strict=True)}
        self.ReleaseKeyValuePairs(pairs)
        return entries


api = OrtApi()
