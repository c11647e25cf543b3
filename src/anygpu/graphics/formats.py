"""The formats of textures, and the arithmetic between their texels and colours."""

from typing import NamedTuple

from anygpu import ops
from anygpu.errors import InputError
from anygpu.images import colour
from anygpu.images.outlet import to_bytes
from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Value


class Format(NamedTuple):
    name: str  # as SlangPy has it
    vulkan: int  # its VkFormat
    dxgi: int  # and its DXGI_FORMAT
    letters: str  # the channels, in the order of memory
    dtype: DType

    @property
    def is_srgb(self) -> bool:
        return self.name.endswith("_srgb")

    @property
    def is_depth(self) -> bool:
        return self.name.startswith("d")

    @property
    def is_bounded(self) -> bool:
        return self.dtype == dtypes.uint8


FORMATS = [
    Format("r8_unorm", 9, 61, "r", dtypes.uint8),
    Format("rg8_unorm", 16, 49, "rg", dtypes.uint8),
    Format("rgba8_unorm", 37, 28, "rgba", dtypes.uint8),
    Format("rgba8_unorm_srgb", 43, 29, "rgba", dtypes.uint8),
    Format("bgra8_unorm", 44, 87, "bgra", dtypes.uint8),
    Format("bgra8_unorm_srgb", 50, 91, "bgra", dtypes.uint8),
    Format("r16_float", 76, 54, "r", dtypes.float16),
    Format("rg16_float", 83, 34, "rg", dtypes.float16),
    Format("rgba16_float", 97, 10, "rgba", dtypes.float16),
    Format("r32_float", 100, 41, "r", dtypes.float32),
    Format("rg32_float", 103, 16, "rg", dtypes.float32),
    Format("rgba32_float", 109, 2, "rgba", dtypes.float32),
    Format("d32_float", 126, 40, "r", dtypes.float32),
]


def format_of(given: str | int) -> Format:
    for format in FORMATS:
        if given in (format.name, format.vulkan):
            return format
    names = ", ".join(format.name for format in FORMATS)
    raise InputError(f"a texture cannot have the format {given!r}; the formats are {names}")


def reordered(levels: Value, held: str, wanted: str) -> Value:
    """The channels `wanted`. A lone channel stands for any."""
    places = [held.index(letter) if len(held) > 1 else 0 for letter in wanted]
    if places == list(range(len(places))):
        return levels if len(places) == len(held) else levels[..., : len(places)]
    return ops.gather(levels, levels.graph.constant(places, dtypes.int32), -1)


def decoded(texels: Value, format: Format) -> Value:
    """Levels, in which 255 stands for 1."""
    levels = ops.cast(texels, dtypes.float32)
    return levels if format.is_bounded else levels * 255


def encoded(levels: Value, format: Format) -> Value:
    if format.is_bounded:
        return to_bytes(colour.in_range(levels))
    return ops.cast(levels / 255, format.dtype)


def _check(x: Value, format: Format) -> None:
    if not isinstance(x, Value) or x.shape[-1:] != (len(format.letters),):
        raise InputError(f"{format.name} needs a last axis of {len(format.letters)}, but got {x}")


def from_texels(texels: Value, format: str) -> Value:
    """What a shader would read from these texels: float32, in RGBA's order, with sRGB decoded."""
    _check(texels, known := format_of(format))
    if texels.dtype != known.dtype:
        raise InputError(f"the texels of {known.name} are {known.dtype}, but got {texels}")
    if not known.is_bounded:
        return ops.cast(texels, dtypes.float32)
    levels = reordered(decoded(texels, known), known.letters, "rgba"[: len(known.letters)])
    return (colour.to_linear(levels) if known.is_srgb else levels) / 255


def to_texels(colours: Value, format: str) -> Value:
    """The texels that a shader would leave if it wrote these colours."""
    _check(colours, known := format_of(format))
    if not known.is_bounded:
        return ops.cast(colours, known.dtype)
    levels = ops.cast(colours, dtypes.float32) * 255
    levels = reordered(levels, "rgba"[: len(known.letters)], known.letters)
    return encoded(colour.to_srgb(levels) if known.is_srgb else levels, known)
