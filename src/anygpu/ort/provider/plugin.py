"""What ONNX Runtime finds in the plug-in: a factory of providers, its devices and their memory."""

import ctypes

from anygpu.backends import dxgi
from anygpu.ort.capi import values
from anygpu.ort.capi.api import CPU, GPU, NAME, api, put, words
from anygpu.ort.capi.callbacks import Structures, callback, constant
from anygpu.ort.interception import InterceptSettings
from anygpu.ort.loader import returns_zero
from anygpu.ort.provider import memory, whole_run
from anygpu.ort.provider.provider import PROVIDERS, ExecutionProvider
from anygpu.ort.provider.weights import Weights
from anygpu.version import __version__

# With Microsoft's id, the provider's memory is what ONNX Runtime's Python calls "dml".
_MICROSOFT, _KHRONOS = 0x1414, 0x10000
_DEFAULT_MEMORY, _USUAL_ALIGNMENT, _DEVICE_ALLOCATOR = 0, 0, 0
_OPTION_PREFIX = f"ep.{NAME.lower()}."


def _has_directml() -> bool:
    names, count = ctypes.c_size_t(), ctypes.c_int()
    api.check(api.GetAvailableProviders(ctypes.byref(names), ctypes.byref(count)))
    found = [*map(ctypes.string_at, words(names.value, count.value))]
    api.check(api.ReleaseAvailableProviders(names.value, count.value))
    return b"DmlExecutionProvider" in found


class Plugin:
    """Its memory has the id of a vendor, by which ONNX Runtime tells it from others'."""

    def __init__(self) -> None:
        self._vendor = vendor = _KHRONOS if _has_directml() else _MICROSOFT
        nothing = returns_zero()
        allocate = callback(memory.allocate, has_status=False)
        self._allocators = Structures(
            "OrtAllocator",
            lambda: {
                "Alloc": allocate,
                "Reserve": allocate,
                "Free": callback(memory.free, has_status=False),
                "Info": callback(lambda this: self._allocators[this], has_status=False),
            },
        )
        self._by_memory: dict[int, int] = {}
        self._transfer = Structures(
            "OrtDataTransferImpl",
            lambda: {
                "Release": nothing,
                "CanCopy": callback(self._can_copy, has_status=False),
                "CopyTensors": callback(_copy),
            },
        ).new()
        self.factory = Structures(
            "OrtEpFactory",
            lambda: {
                "GetName": constant(NAME),
                "GetVendor": constant("anygpu"),
                "GetVendorId": constant(vendor),
                "GetVersion": constant(__version__),
                "GetSupportedDevices": callback(self._list_devices),
                "CreateEp": callback(_create_provider),
                "ReleaseEp": callback(lambda this, x: PROVIDERS.release(x), has_status=False),
                "CreateAllocator": callback(self._create_allocator),
                "ReleaseAllocator": nothing,
                "CreateDataTransfer": callback(lambda this, out: put(out, self._transfer)),
                "IsStreamAware": nothing,
            },
        ).new()

    def _list_devices(
        self, this: int, hardware: int, number: int, devices: int, most: int, count: int
    ) -> None:
        """One for each `device_id`, which ONNX Runtime looks for among them.

        They are counted without Vulkan, since a process that has loaded a driver cannot fork.
        """
        gpus = sum(api.HardwareDevice_Type(x) == GPU for x in words(hardware, number))
        listed = min(max(gpus, len(dxgi.display_adapters()), 1), most)
        for index in range(listed):
            gpu = api.get(api.CreateHardwareDevice, GPU, self._vendor, index, b"anygpu", None)
            device = api.get(api.CreateEpDevice, this, gpu, None, None)
            kind = GPU, self._vendor, index, _DEFAULT_MEMORY, _USUAL_ALIGNMENT, _DEVICE_ALLOCATOR
            info = api.get(api.CreateMemoryInfo_V2, b"anygpu", *kind)
            api.check(api.EpDevice_AddAllocatorInfo(device, info))
            self._by_memory[info] = self._allocators.new(info)
            put(devices, device, index)
        put(count, listed)

    def _create_allocator(self, this: int, info: int, options: int, out: int) -> None:
        put(out, self._by_memory[info])

    def _can_copy(self, this: int, source: int, target: int) -> bool:
        ours = False
        for side in (source, target):
            if (kind := api.MemoryDevice_GetDeviceType(side)) != CPU:
                if kind != GPU or api.MemoryDevice_GetVendorId(side) != self._vendor:
                    return False
                ours = True
        return ours


def _copy(this: int, sources: int, targets: int, streams: int, count: int) -> None:
    copy = memory.copy if whole_run.current.run is None else whole_run.current.run.copy
    for source, target in values.copies(words(sources, count), words(targets, count)):
        if source.nbytes:
            copy(source, target)


def _create_provider(
    this: int, devices: int, metadata: int, count: int, options: int, logger: int, out: int
) -> None:
    entries = api.take_pairs(api.get(api.GetSessionOptionsConfigEntries, options))
    given = InterceptSettings.inherited().defaults | {
        k.removeprefix(_OPTION_PREFIX): x
        for k, x in entries.items()
        if k.startswith(_OPTION_PREFIX)
    }
    if index := api.HardwareDevice_DeviceId(words(devices, 1)[0]):
        given.setdefault("device_id", str(index))
    is_saved = entries.get("ep.context_enable") == "1"
    put(out, PROVIDERS.new(ExecutionProvider(given, Weights(options), is_saved)))
