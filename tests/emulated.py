"""The Vulkan device, passing for GPUs whose subgroups and matrices no software driver has.

Their shaders are generated as for the real thing. Before the driver sees one, its subgroup
operations and cooperative matrices are replaced by emulations, which know no other lanes than
those of the emulated subgroup.
"""

import dataclasses
import functools
from pathlib import Path

import anygpu
from anygpu.backends.base import Feature, MatrixShape
from anygpu.backends.vulkan.adapter import adapters
from anygpu.backends.vulkan.backend import VulkanBackend
from anygpu.kernels.codegen.builder import template
from anygpu.runtime.device.trust import Trust
from anygpu.runtime.queue import Queue


def _gpu(subgroup, registers, halves=None, depth_of_bytes=None):
    shapes = ()
    if halves is not None:
        integers = MatrixShape(*halves[:2], depth_of_bytes, "int8", "int32")
        shapes = (MatrixShape(*halves, "float16", "float32"), integers)
    return {"subgroup": subgroup, "registers": registers, "matrix_shapes": shapes}


GPUS = {
    "intel_xe": _gpu(8, 96, (8, 8, 16), 32),
    "intel_xe2": _gpu(16, 96, (8, 16, 16), 32),
    "amd_rdna3": _gpu(32, 128, (16, 16, 16), 16),
    "subgroups_of_64": _gpu(64, 128),
    "matrices_on_64": _gpu(64, 255, (16, 16, 16), 16),
}
_GENERATED = '#line 1 "generated"'


def _text(name):
    return Path(__file__).with_name("kernels").joinpath(f"emulated_{name}.slang").read_text()


def _emulated(shader):
    if not shader.subgroup:
        return shader
    source = shader.source.replace(template("matrix/matrices.slang"), _text("matrices"))
    source = source.replace(">(memory, ", ">(")  # the emulation's loads and stores know it
    source = source.replace(_GENERATED, _text("subgroups") + _GENERATED)
    return dataclasses.replace(shader, source=source, subgroup=0)


class _Unquestioning(Trust):
    """A fault is to fail the test that meets it, and not to lead to another kernel."""

    def __call__(self, metacommand):
        return not metacommand.speculative

    def wrong(self, variants):
        return []


class _Backend(VulkanBackend):
    def __init__(self, name):
        super().__init__(adapters()[0])
        gpu, features = GPUS[name], self.capabilities.features | {Feature.SUBGROUPS}
        features -= {Feature.COOPERATIVE_MATRIX}
        features |= {Feature.COOPERATIVE_MATRIX} if gpu["matrix_shapes"] else set()
        self.capabilities = dataclasses.replace(self.capabilities, features=features, **gpu)
        named = {"name": name, "features": tuple(sorted(map(str, features)))}
        self.info = dataclasses.replace(self.info, **named)

    def pipelines(self, shaders):
        return super().pipelines(list(map(_emulated, shaders)))


@functools.cache
def opened(name):
    queue = Queue(_Backend(name))
    return anygpu.Device._of((queue, _Unquestioning(queue)))
