"""What ONNX Runtime finds in the plug-in: a factory of providers, its devices and their memory."""

import anygpu
from anygpu.backends import dxgi
from anygpu.ort.capi import values
from anygpu.ort.capi.api import CPU, GPU, api, put, words
from anygpu.ort.capi.callbacks import Structures, callback, constant
from anygpu.ort.native import library
from anygpu.ort.provider import memory, whole_run
from anygpu.ort.provider.provider import GET_NAME, NAME, PROVIDERS, ExecutionProvider
from anygpu.ort.provider.weights import Weights

_DEFAULT_MEMORY, _USUAL_ALIGNMENT, _DEVICE_ALLOCATOR = 0, 0, 0
_OPTION_PREFIX = f"ep.{NAME.lower()}."


class Plugin:
    """Its memory has the id of `vendor`, by which ONNX Runtime tells it from others'."""

    def __init__(self, vendor: int) -> None:
        self._vendor, nothing = vendor, library.returns_zero()
        allocate = callback(memory.allocate, has_status=False)
        self._allocators = Structures(
            "OrtAllocator",
            {
                "Alloc": allocate,
                "Reserve": allocate,
                "Free": callback(memory.free, has_status=False),
                "Info": callback(lambda this: self._allocators[this], has_status=False),
            },
        )
        self._by_memory: dict[int, int] = {}
        self._transfer = Structures(
            "OrtDataTransferImpl",
            {
                "Release": nothing,
                "CanCopy": callback(self._can_copy, has_status=False),
                "CopyTensors": callback(_copy),
            },
        ).new()
        self._factory = Structures(
            "OrtEpFactory",
            {
                "GetName": GET_NAME,
                "GetVendor": constant("anygpu"),
                "GetVendorId": constant(vendor),
                "GetVersion": constant(anygpu.__version__),
                "GetSupportedDevices": callback(self._list_devices),
                "CreateEp": callback(_create_provider),
                "ReleaseEp": callback(lambda this, x: PROVIDERS.release(x), has_status=False),
                "CreateAllocator": callback(self._create_allocator),
                "ReleaseAllocator": nothing,
                "CreateDataTransfer": callback(lambda this, out: put(out, self._transfer)),
                "IsStreamAware": nothing,
            },
        ).new()
        self.entry_point = callback(self._create_factories)

    def _create_factories(
        self, name: int, base: int, logger: int, factories: int, most: int, count: int
    ) -> None:
        api.load(base)
        put(factories, self._factory)
        put(count, 1)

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
    given = {
        k.removeprefix(_OPTION_PREFIX): x
        for k, x in entries.items()
        if k.startswith(_OPTION_PREFIX)
    }
    if index := api.HardwareDevice_DeviceId(words(devices, 1)[0]):
        given.setdefault("device_id", str(index))
    put(out, PROVIDERS.new(ExecutionProvider(given, Weights(options))))
