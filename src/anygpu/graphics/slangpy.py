"""A device that an application has created with SlangPy."""

import sys
from typing import TYPE_CHECKING, Any

from anygpu.errors import InputError
from anygpu.graphics.adopted import AdoptedDevice
from anygpu.graphics.formats import format_of
from anygpu.graphics.texture import Texture
from anygpu.images.format import Gamma
from anygpu.runtime.memory.buffer import Buffer

if TYPE_CHECKING:
    import slangpy as spy


def _expect(kind: str, given: Any) -> Any:
    """Returns SlangPy, which whoever has one of its objects has imported."""
    slangpy = sys.modules.get("slangpy")
    if slangpy is None or not isinstance(given, getattr(slangpy, kind)):
        raise InputError(f"expected a slangpy.{kind}, not {type(given).__name__}")
    return slangpy


class SlangPyDevice(AdoptedDevice):
    """A `slangpy.Device` of any API. It is closed with that device, if not before.

    On Vulkan, anygpu calls the API itself and has its meta-commands, unless `native` is false or
    the device was made from existing handles, whose features SlangPy does not know.
    """

    def __init__(self, device: "spy.Device", *, native: bool = True) -> None:
        slangpy = _expect("Device", device)
        from anygpu.graphics import encoders

        is_own = not any(handle.value for handle in device.desc.existing_device_handles)
        native = native and is_own and device.info.type == slangpy.DeviceType.vulkan
        self._bridge = (encoders.ThroughVulkan if native else encoders.ThroughSlangPy)(device)
        self._device, self._callback = device, None
        super().__init__(self._bridge)
        self._callback = device.register_device_close_callback(self._on_close)

    def _on_close(self, _device: object) -> None:
        self._callback = None  # SlangPy is going through them
        self.close()

    def close(self) -> None:
        if self._callback is not None:
            self._device.unregister_device_close_callback(self._callback)
            self._callback = None
        super().close()

    def _own(self, kind: str, resource: Any) -> Any:
        self._open_api()
        slangpy = _expect(kind, resource)
        if resource.device is not self._device:
            raise InputError(f"the {kind.lower()} belongs to another SlangPy device")
        if resource.desc.memory_type != slangpy.MemoryType.device_local:
            kept = resource.desc.memory_type.name
            raise InputError(f"the {kind.lower()} must be device_local, but is {kept}")
        return slangpy

    def wrap_buffer(self, buffer: "spy.Buffer") -> Buffer:
        """It needs the usage `unordered_access`, even to be read."""
        usages = self._own("Buffer", buffer).BufferUsage
        if not buffer.desc.usage & usages.unordered_access:
            raise InputError("the buffer needs the usage unordered_access, even to be read")
        return self._wrapped(self._bridge.wrap_buffer(buffer))

    def wrap_texture(self, texture: "spy.Texture", *, gamma: Gamma | None = None) -> Texture:
        """`gamma` says how its colours are encoded, if that may differ from a model's."""
        kinds = self._own("Texture", texture).TextureType
        if texture.type not in (kinds.texture_2d, kinds.texture_2d_array):
            raise InputError(f"the texture must be a texture_2d, but is a {texture.type.name}")
        size = texture.width, texture.height
        result = Texture(self, size, format_of(texture.format.name), gamma)
        result._resource = texture
        self._bridge.attach(result)
        return result
