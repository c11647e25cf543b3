"""The classes of device that shaders are precompiled for.

A shader's source depends on a device's capabilities. So a device that runs precompiled shaders
uses only those of the first profile that it covers.
"""

from collections.abc import Iterator
from dataclasses import replace

from anygpu.backends.base import Capabilities, Feature, MatrixShape

# A device may have or lack these within a profile. The first two change no shader that can run
# without them, and integer products are precompiled both with and without the last.
_FREE = frozenset({Feature.FLOAT64, Feature.MAPPED_DEVICE_MEMORY, Feature.INTEGER_DOT_PRODUCT})
_WIDE = frozenset({Feature.INT64})
_ADDRESSED = _WIDE | {Feature.DEVICE_ADDRESSES}
_NARROW = _ADDRESSED | {Feature.FLOAT16, Feature.INT8, Feature.INT16}
_SUBGROUPS = Capabilities(
    _NARROW | {Feature.SUBGROUPS}, threads=1024, buffers=24, subgroup=32, registers=128
)


def _with_matrices(halves: list[tuple[int, int, int]], bytes: tuple[int, int, int]) -> Capabilities:
    shapes = [MatrixShape(*shape, "float16", "float32") for shape in halves]
    return replace(
        _SUBGROUPS,
        features=_SUBGROUPS.features | {Feature.COOPERATIVE_MATRIX},
        matrix_shapes=(*shapes, MatrixShape(*bytes, "int8", "int32")),
    )


PROFILES = {
    "matrices-16x8x16": replace(
        _with_matrices([(16, 16, 16), (16, 8, 16)], (16, 16, 32)),
        shared_memory=48 * 1024,
        registers=255,
    ),
    "matrices-16x16x16": _with_matrices([(16, 16, 16)], (16, 16, 16)),
    "matrices-8x16x16": replace(
        _with_matrices([(8, 16, 16)], (8, 16, 32)), subgroup=16, registers=Capabilities.registers
    ),
    "subgroups-32": _SUBGROUPS,
    "float16": Capabilities(_NARROW, buffers=24),
    "addresses": Capabilities(_ADDRESSED, buffers=24),
    "int64": Capabilities(_WIDE),
    "floor": Capabilities(),
}


def _is_integer(shape: MatrixShape) -> bool:
    return shape.operand == "int8"


def covers(device: Capabilities, profile: Capabilities) -> bool:
    return (
        profile.features <= device.features
        and profile.subgroup in (0, device.subgroup)
        and profile.threads <= device.threads
        and profile.registers <= device.registers
        and profile.shared_memory <= device.shared_memory
        and all(_is_integer(x) or x in device.matrix_shapes for x in profile.matrix_shapes)
    )


def within(device: Capabilities, profile: Capabilities) -> Capabilities:
    """What a device that covers the profile may use."""
    return replace(
        profile,
        features=profile.features | (device.features & _FREE),
        matrix_shapes=tuple(x for x in profile.matrix_shapes if x in device.matrix_shapes),
        binding_range=device.binding_range,
        cores=device.cores,
        counts_cores=device.counts_cores,
    )


def variants(profile: Capabilities) -> Iterator[Capabilities]:
    """All that `within` can give, as far as shaders go. They differ only in integer products."""
    full = replace(profile, features=profile.features | _FREE, binding_range=2**31)
    yield full
    halves = tuple(x for x in profile.matrix_shapes if not _is_integer(x))
    if halves != profile.matrix_shapes:
        yield replace(full, matrix_shapes=halves)
    plain = full.features - {Feature.INTEGER_DOT_PRODUCT}
    yield replace(full, features=plain, matrix_shapes=halves)
