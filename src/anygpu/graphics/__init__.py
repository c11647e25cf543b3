"""Runs models inside a renderer's own command buffers, on its device, buffers and textures."""

from anygpu.graphics.adopted import AdoptedDevice
from anygpu.graphics.formats import from_texels, to_texels
from anygpu.graphics.passes import Pass
from anygpu.graphics.slangpy import SlangPyDevice
from anygpu.graphics.texture import Texture
from anygpu.graphics.vulkan import VulkanDevice

__all__ = [
    "AdoptedDevice",
    "Pass",
    "SlangPyDevice",
    "Texture",
    "VulkanDevice",
    "from_texels",
    "to_texels",
]
