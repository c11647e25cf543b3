"""A device that an application has created with Vulkan itself."""

import operator
from collections.abc import Collection
from typing import Any, NamedTuple

from anygpu.backends.vulkan import constants as c
from anygpu.backends.vulkan.adapter import Adopted
from anygpu.backends.vulkan.flags import requirements
from anygpu.backends.vulkan.images import Image
from anygpu.backends.vulkan.instance import Instance
from anygpu.backends.vulkan.memory import tensor_usage
from anygpu.errors import InputError
from anygpu.graphics.adopted import AdoptedDevice
from anygpu.graphics.formats import format_of
from anygpu.graphics.native import NativeApi, adapter_of, handle_of
from anygpu.graphics.texture import Texture
from anygpu.images.format import Gamma
from anygpu.runtime.device import opening
from anygpu.runtime.memory.buffer import Buffer


class Wanted(NamedTuple):
    features: tuple[str, ...]
    extensions: tuple[str, ...]


def _names(what: str, given: Collection[str]) -> frozenset[str]:
    if isinstance(given, str) or not all(isinstance(name, str) for name in given):
        raise InputError(f"{what} must be a list of Vulkan's names, but is {given!r}")
    return frozenset(given)


class VulkanDevice(AdoptedDevice):
    """Handles are integers, and the instance must have asked for Vulkan 1.2 or later.

    `features` are the names of those that the device was created with, such as `shaderFloat16`,
    and no other is used. With `VK_EXT_debug_utils` among `extensions`, dispatches get labels.
    `close` must be called before the application destroys the device.
    """

    def __init__(
        self,
        *,
        instance: Any,
        physical_device: Any,
        device: Any,
        queue: Any,
        queue_family: int,
        features: Collection[str],
        extensions: Collection[str] = (),
    ) -> None:
        adopted = Adopted(
            handle_of("device", device),
            handle_of("queue", queue),
            operator.index(queue_family),
            _names("features", features).__contains__,
        )
        theirs = Instance(handle_of("instance", instance), _names("extensions", extensions))
        adapter = adapter_of(theirs, handle_of("physical_device", physical_device), adopted)
        self._native = NativeApi(adapter, opening.wishes())
        super().__init__(self._native)

    @staticmethod
    def wanted(instance: Any, physical_device: Any) -> Wanted:
        """The `features` and device `extensions` that this GPU offers and anygpu would use."""
        theirs = Instance(handle_of("instance", instance), ())
        adapter = adapter_of(theirs, handle_of("physical_device", physical_device))
        offered = adapter.features()
        features, extensions = requirements(offered, *adapter.for_validation(offered))
        return Wanted(tuple(sorted(features)), tuple(extensions))

    def wrap_buffer(self, buffer: Any, size: int, usage: int) -> Buffer:
        """A VkBuffer, given the size and the usage that it was created with."""
        self._open_api()
        needed = tensor_usage(self._native.backend.device)
        if missing := [name for name, bit in needed.items() if not usage & bit]:
            lacks = " and ".join(f"VK_BUFFER_USAGE_{name}_BIT" for name in missing)
            raise InputError(f"the buffer lacks the usage {lacks}")
        return self._wrapped(self._native.wrap(handle_of("buffer", buffer), operator.index(size)))

    def wrap_texture(
        self,
        image: Any,
        width: int,
        height: int,
        format: str | int,
        layout: int,
        *,
        gamma: Gamma | None = None,
    ) -> Texture:
        """A VkImage. `format` is a name or a VkFormat.

        A pass expects to read it in the VkImageLayout `layout`, and always leaves it so.
        `gamma` says how its colours are encoded, if that may differ from a model's.
        """
        self._open_api()
        if operator.index(layout) in (c.IMAGE_LAYOUT_UNDEFINED, c.IMAGE_LAYOUT_PREINITIALIZED):
            raise InputError(f"an image cannot be left in the layout {layout}")
        texture = Texture(self, (width, height), known := format_of(format), gamma)
        device, handle = self._native.backend.device, handle_of("image", image)
        texture._image = Image(device, handle, (width, height), known.is_depth, (layout, layout))
        return texture
