"""Records into SlangPy's encoders, through Vulkan itself or through SlangPy on any of its APIs."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import slangpy as spy

from anygpu.backends import gaps
from anygpu.backends.base import Buffer, Feature, Memory, Span
from anygpu.backends.slangpy.adapter import of_device
from anygpu.backends.slangpy.backend import SlangPyBackend
from anygpu.backends.slangpy.recording import fence_copies
from anygpu.backends.vulkan import constants as c
from anygpu.backends.vulkan.adapter import Adopted
from anygpu.backends.vulkan.images import Image
from anygpu.backends.vulkan.instance import Instance
from anygpu.errors import InputError, UnsupportedError
from anygpu.graphics.native import NativeApi, NativeRecorder, adapter_of
from anygpu.graphics.recorder import Transfer
from anygpu.graphics.texture import Texture
from anygpu.runtime.device import opening
from anygpu.runtime.device.examination import Gpu
from anygpu.runtime.encoding import Invocation, encode, in_order, parameter_bytes
from anygpu.runtime.memory.tensor import TENSOR_ALIGNMENT
from anygpu.runtime.queue import mapped

# Of the flags that we ask about, SlangPy enables all that a GPU offers but these.
_NOT_ENABLED = {"subgroupSizeControl", "computeFullSubgroups", "pipelineExecutableInfo"}
_COPY_LAYOUTS = (c.IMAGE_LAYOUT_TRANSFER_SRC_OPTIMAL, c.IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL)


def _check_encoder(encoder: Any, device: spy.Device) -> None:
    if not isinstance(encoder, spy.CommandEncoder) or encoder.device is not device:
        raise InputError(f"expected a CommandEncoder of the adopted device, not {encoder!r}")


class _CallbackRecorder:
    """SlangPy moves textures between layouts, and calls back as it fills its command buffer."""

    def __init__(self, device: spy.Device, native: NativeRecorder) -> None:
        self._device, self._native, self.status = device, native, native.status

    def record(self, encoder: Any, reads: Sequence[Transfer], writes: Sequence[Transfer]) -> None:
        _check_encoder(encoder, self._device)
        for texture, _, _ in reads:
            encoder.set_texture_state(texture._resource, spy.ResourceState.copy_source)
        encoder.execute_callback(lambda commands: self._native.run(commands.value, reads))
        if writes:
            for texture, _, _ in writes:
                encoder.set_texture_state(texture._resource, spy.ResourceState.copy_destination)
            encoder.execute_callback(lambda commands: self._native.deliver(commands.value, writes))


class ThroughVulkan(NativeApi):
    def __init__(self, device: spy.Device) -> None:
        instance, physical, logical = (handle.value for handle in device.native_handles)
        adopted = Adopted(logical, 0, None, lambda flag: flag not in _NOT_ENABLED, True)
        adapter = adapter_of(Instance(instance, ()), physical, adopted)
        super().__init__(adapter, opening.wishes())
        self._device = device

    def wrap_buffer(self, buffer: spy.Buffer) -> Buffer:
        return self.wrap(buffer.native_handle.value, buffer.size, buffer)

    def attach(self, texture: Texture) -> None:
        handle, size = texture._resource.native_handle.value, (texture.width, texture.height)
        is_depth = texture._format.is_depth
        texture._image = Image(self.backend.device, handle, size, is_depth, _COPY_LAYOUTS)

    def recorder(self, runs: Sequence[Invocation]) -> _CallbackRecorder:
        return _CallbackRecorder(self._device, NativeRecorder(self.backend, self.gpu[0], runs))


class _EncodingRecorder:
    def __init__(self, api: "ThroughSlangPy", runs: Sequence[Invocation]) -> None:
        self._backend, self._runs = api.backend, runs  # which keeps their memory alive
        backend, size, device = api.backend, parameter_bytes(runs), api.backend.device
        if any(span.buffer.mapped is not None for x in runs for span in x.arguments.values()):
            raise UnsupportedError(
                f"on {backend.info.api}, a pass cannot use upload or readback memory; "
                "wrap one of SlangPy's buffers, and fill that through the encoder"
            )
        status, _ = api.staging(TENSOR_ALIGNMENT, 1)
        parameters = backend.allocate(size, Memory.UPLOAD)
        levels, mapped(parameters)[:size] = encode(
            runs, Span(parameters, 0, size), [status] * len(runs)
        )
        self._recording = backend.record(in_order(levels))

        self._status, self._status_memory = backend.native(status)[0], status
        self._readback = device.create_buffer(
            size=TENSOR_ALIGNMENT,
            memory_type=spy.MemoryType.read_back,
            usage=spy.BufferUsage.copy_destination,
        )
        encoder = device.create_command_encoder()
        encoder.upload_buffer_data(self._status, 0, np.zeros(TENSOR_ALIGNMENT, np.uint8))
        fence_copies(encoder, [self._status])
        self._report(encoder)
        device.submit_command_buffer(encoder.finish())
        device.wait_for_idle()

    def _report(self, encoder: spy.CommandEncoder) -> None:
        encoder.copy_buffer(self._readback, 0, self._status, 0, TENSOR_ALIGNMENT)

    def record(self, encoder: Any, reads: Sequence[Transfer], writes: Sequence[Transfer]) -> None:
        backend = self._backend
        _check_encoder(encoder, backend.device)
        for texture, texels, pitch in reads:
            buffer = backend.native(texels)[0]
            encoder.copy_texture_to_buffer(buffer, 0, texels.size, pitch, texture._resource, 0, 0)
        backend.encode(self._recording, encoder)
        origin = spy.math.uint3(0)
        for texture, texels, pitch in writes:
            source = (backend.native(texels)[0], 0, texels.size, pitch)
            encoder.copy_buffer_to_texture(texture._resource, 0, 0, origin, *source)
        if self._runs[0].plan.loaded.plan.checks:
            self._report(encoder)

    def status(self) -> int:
        return int(self._readback.to_numpy().view(np.uint32)[0])


class ThroughSlangPy:
    def __init__(self, device: spy.Device) -> None:
        wished = opening.wishes()
        adapter, options = of_device(device), (wished.is_low, wished.memory_limit)

        def open(unused: frozenset[Feature]) -> Gpu:
            without = wished.without | unused
            return opening.trusting(SlangPyBackend(device, without, adapter, *options))

        self.gpu = opening.adopted(adapter.info, wished, open)
        self.backend = cast(SlangPyBackend, self.gpu[0].backend)

    def wrap_buffer(self, buffer: spy.Buffer) -> Buffer:
        return self.backend.wrap(buffer)

    def attach(self, texture: Texture) -> None:
        """SlangPy's own texture is all that is needed."""

    def staging(self, row: int, height: int) -> tuple[Span, int]:
        """D3D12 needs rows at multiples of 256 bytes, and the first at one of 512."""
        pitch, usage = gaps.aligned(row), spy.BufferUsage.unordered_access
        buffer = self.backend.device.create_buffer(size=pitch * height, usage=usage)
        return Span(self.backend.wrap(buffer), 0, pitch * height), pitch

    def recorder(self, runs: Sequence[Invocation]) -> _EncodingRecorder:
        return _EncodingRecorder(self, runs)

    def close(self) -> None:
        """SlangPy frees its objects once nothing refers to them."""
