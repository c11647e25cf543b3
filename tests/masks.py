"""Devices that pass for smaller ones, and fail a test whose work would not fit those."""

import dataclasses
import functools

import anygpu
from anygpu.backends import slang
from anygpu.backends.base import Capabilities, Dispatch, Feature
from anygpu.backends.vulkan.limits import fitted
from tests import tested

# What each class of device lacks. The floor has only what every portable kernel may rely on.
MASKS = {
    "full": (),
    "bound": (Feature.DEVICE_ADDRESSES, Feature.MAPPED_DEVICE_MEMORY),
    "floor": tuple(Feature),
}
# Each lacks one feature, and those that need it. Only the tests of kernels run under them.
SINGLE_MASKS = {f"without_{x}": (x,) for x in (Feature.FLOAT16, Feature.INT64, Feature.SUBGROUPS)}

_MOST_GROUPS = 65535


def names():
    """Other APIs bind their buffers in any case."""
    return list(MASKS) if tested.is_native() else ["full", "floor"]


@functools.cache
def opened(mask):
    device = anygpu.Device(tested.name(), without=(MASKS | SINGLE_MASKS)[mask])
    if mask != "full" and device.info.api == "vulkan" and tested.is_native():
        backend = device._queue.backend
        if mask == "floor":
            own = {
                name: getattr(backend.capabilities, name)
                for name in ("cores", "unrolls", "rate", "bandwidth")
            }
            device.capabilities = backend.capabilities = Capabilities(**own)
            backend._pipelines._capabilities = backend.capabilities
        _enforce(backend)
    return device


def _enforce(backend):
    """A driver runs what is beyond the features that were enabled, and knows of no lower limits."""
    pipelines, record, checked = backend.pipelines, backend.record, set()

    def checked_pipelines(shaders):
        for shader in shaders:
            if shader.custom is None and shader.source not in checked:
                named = dataclasses.replace(shader, custom="a built-in one")
                code = slang.to_spirv(shader.source)
                try:
                    fitted(named, code, backend.device.adapter, backend.capabilities)
                except anygpu.UnsupportedError as error:  # which a session would fall back on
                    raise AssertionError(error) from None
                checked.add(shader.source)
        return pipelines(shaders)

    def checked_record(commands):
        for command in commands:
            if isinstance(command, Dispatch):
                assert max(command.grid) <= _MOST_GROUPS
                assert len(command.bindings) <= backend.capabilities.buffers
                assert all(x.size <= backend.capabilities.binding_range for x in command.bindings)
        return record(commands)

    backend.pipelines, backend.record = checked_pipelines, checked_record
