"""An application's texture."""

import operator
from typing import Any, get_args

from anygpu.errors import InputError
from anygpu.graphics.formats import Format
from anygpu.images.format import Gamma


class Texture:
    """The first level and layer of a 2D texture. A device's `wrap_texture` makes one.

    It has `width`, `height`, `format` and `gamma`. Its texels have `dtype` and `shape`, which is
    (height, width, channels).
    """

    def __init__(
        self, device: object, size: tuple[int, int], format: Format, gamma: Gamma | None
    ) -> None:
        self.width, self.height = map(operator.index, size)
        if min(size) < 1:
            raise InputError(f"a texture cannot be {self.width}×{self.height}")
        if gamma not in (None, *get_args(Gamma)) or (format.is_srgb and gamma == "linear"):
            raise InputError(f"a texture of {format.name} cannot have the gamma {gamma!r}")
        self.format, self.gamma = format.name, "srgb" if format.is_srgb else gamma
        self.dtype, self.shape = format.dtype, (self.height, self.width, len(format.letters))
        self._device, self._format = device, format
        self._kind = (device, self.shape, self.format, self.gamma)  # those alike can trade places
        self._image: Any = None  # Vulkan's
        self._resource: Any = None  # SlangPy's

    def __repr__(self) -> str:
        gamma = f", {self.gamma}" if self.gamma and not self._format.is_srgb else ""
        return f"<Texture {self.width}×{self.height} {self.format}{gamma}>"
