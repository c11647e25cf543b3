"""Turns the SPIR-V that Slang writes into what one device is given."""

from anygpu.backends import spirv
from anygpu.backends.base import Capabilities, Shader
from anygpu.backends.vulkan.adapter import Adapter
from anygpu.backends.vulkan.limits import fitted


def adapted(
    shader: Shader, code: bytes, adapter: Adapter, capabilities: Capabilities
) -> tuple[Shader, bytes]:
    if shader.custom is None:
        return shader, spirv.keeping_ieee(code, adapter.ieee_widths)
    return fitted(shader, code, adapter, capabilities), code
