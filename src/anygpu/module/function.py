"""A function: one compiled graph, with its signature, its weights and the plans made so far."""

from contextlib import AbstractContextManager
from typing import Protocol

from msgspec import Struct

from anygpu.ir.dtypes import Array, DType
from anygpu.module.expressions import Conditions, Place
from anygpu.module.plan import Plan


class Input(Struct, frozen=True, array_like=True):
    dtype: DType
    shape: tuple[int | str, ...]  # a string is a symbol


class Output(Struct, frozen=True, array_like=True):
    dtype: DType
    shape: tuple[Place, ...]  # among the sizes of the signature's guards


class Signature(Struct, frozen=True):
    inputs: dict[str, Input]
    outputs: dict[str, Output]
    aliases: dict[str, str]  # the input that each such output overwrites
    guards: Conditions
    messages: tuple[str, ...]  # one for each guard
    refusals: frozenset[int]  # the guards that state the model's own limits, and no assumption

    def arguments(self) -> tuple[dict[str, int], dict[str, int]]:
        """The number of each input, and of each output that has memory of its own."""
        own = [name for name in self.outputs if name not in self.aliases]
        return (
            {name: number for number, name in enumerate(self.inputs)},
            {name: number for number, name in enumerate(own, len(self.inputs))},
        )


class Extent(Struct, frozen=True, array_like=True):
    """Bytes in one of a model's files."""

    file: str
    offset: int
    size: int


class Files(AbstractContextManager[None], Protocol):
    """A model's files. Read them only within `with`, which checks that they have not changed."""

    def read(self, extent: Extent) -> Array: ...

    def locate(self, array: Array) -> Extent | None:
        """Where its bytes lie, if they do."""

    def digest(self, extent: Extent) -> bytes: ...


class Weight(Struct, frozen=True, array_like=True):
    """How to fill a constant's buffer. With neither sources nor a table, only the compiler can.

    The packer is a function that takes the sources. Without one, the only source is copied.
    """

    size: int
    sources: tuple[Extent, ...] = ()
    packer: str | None = None
    table: bytes | None = None  # what was computed from sizes alone, and so is no user's data


class Function(Struct, eq=False):
    """Threads share it, so a field is replaced and never changed in place."""

    signature: Signature
    weights: dict[str, Weight] = {}  # by a digest that is equal for equal contents
    packers: "dict[str, Function]" = {}
    plans: tuple[Plan, ...] = ()
    # Under `fp16`, the least magnitude that each input has had, where that has widened values.
    smallest: dict[str, float] | None = None
    overflows: tuple[int, ...] = ()  # the numbers of the values that have been widened
    has_outgrown_an_output: bool = False  # which a caller's tensor holds in float16 for float32
