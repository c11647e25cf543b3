"""How a graph is to be compiled."""

from dataclasses import dataclass

from anygpu.errors import InputError
from anygpu.kernels.registry import Implementation

PRECISIONS = ("model", "fp16")


@dataclass(frozen=True)
class Options:
    precision: str = "model"
    metacommands: bool = True
    # A pattern such as "scalar_product 64x64*". Kernels that match it are chosen where they apply.
    prefer: str | None = None
    custom: tuple[Implementation, ...] = ()  # the user's meta-commands, which go before all others
    specialised: bool = True  # if not, fixed sizes are parameters, so that pipelines serve many
    hinted: bool = True  # whether example sizes may shape the graph; not for precompiled shaders
    # Kernels are chosen for sizes rounded up to so many bits, not for the first in a wide range.
    # Then no result depends on the sizes of earlier runs, even in its last bit.
    size_bits: int | None = None
    # Whether a graph's own float16 is kept from overflowing, as `fp16` always is. PyTorch's loss
    # scaling relies on the infinities.
    guards_float16: bool = True

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(f"precision must be one of {PRECISIONS}, but is {self.precision!r}")
