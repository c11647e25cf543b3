"""Turns the SPIR-V that Slang writes into what one device is given."""

from anygpu.backends import spirv
from anygpu.backends.base import Capabilities, Shader
from anygpu.backends.vulkan.adapter import Adapter
from anygpu.backends.vulkan.limits import fitted


def adapted(
    shader: Shader, code: bytes, adapter: Adapter, capabilities: Capabilities
) -> tuple[Shader, bytes]:
    if shader.custom is not None:
        shader = fitted(shader, code, adapter, capabilities)
    return shader, spirv.with_float_controls(code, adapter.float_controls)
