"""A module: a tree of stages, loops and calls to the host, which grows as runs reach its parts."""

from typing import TypeAlias

import numpy as np
from msgspec import Struct

from anygpu.ir.dtypes import Array, DType
from anygpu.module.expressions import Expressions, Place
from anygpu.module.function import Function, Signature

# A value of a run: the name of one of the model's inputs or outputs, or a pair for any other.
Key: TypeAlias = str | tuple[str, int]

# An output that is true if rows were written elsewhere than at the end. All others are then void.
MISPLACED = "\0misplaced"

_LARGEST_SIZE = 2**31 - 2


def is_size(number: int) -> bool:
    return 0 <= number <= _LARGEST_SIZE


class Literal(Struct, frozen=True, array_like=True):
    """A small array."""

    dtype: DType
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, array: Array) -> "Literal":
        return cls(array.dtype, array.shape, array.tobytes())

    def array(self) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class Known(Struct, frozen=True, array_like=True):
    """An input whose elements a stage relies on. Sizes among them are symbols; the rest fixed."""

    key: Key
    example: Literal
    symbols: dict[int, str]  # by position

    def bind(self, array: Array, bindings: dict[str, int]) -> bool:
        example = self.example
        if (array.dtype, array.shape) != (example.dtype, example.shape):
            return False
        if not self.symbols:
            return array.tobytes() == example.data
        pairs = zip(array.ravel().tolist(), example.array().ravel().tolist(), strict=True)
        for position, (item, expected) in enumerate(pairs):
            if position in self.symbols and is_size(item):
                bindings[self.symbols[position]] = item
            elif item != expected:
                return False
        return True


class Example(Struct, frozen=True, array_like=True):
    """The form of a value that a stage was imported for. A list or a map has no type."""

    dtype: DType | None
    shape: tuple[int, ...] = ()
    varying: tuple[int, ...] = ()  # the axes that had been seen to change
    is_text: bool = False


class Growth(Struct, frozen=True, array_like=True):
    """How an output is appended in place to the input `source`, as to a KV cache."""

    source: str
    axis: int
    before: int | str  # its length
    after: Place  # among the `lengths`
    capacity: str  # a symbol, shared by all that grow alike
    declared: DType  # the type that the model has for it
    computed: DType  # the type of the function's argument
    stored: DType
    is_fixed: bool  # in length, so that it only fills its own spare rows, as a sliding window does


class Appending(Struct, eq=False):
    """A stage's function as it is when caches grow in place."""

    function: Function
    growths: dict[str, Growth]  # by output
    lengths: Expressions
    is_narrow: bool  # whether caches of float32 are stored in float16


class Rename(Struct, tag=True):
    source: Key
    target: Key


class HostCall(Struct, tag=True):
    """A node that runs on the CPU. Only the model has its attributes."""


class Stacked(Struct, frozen=True, array_like=True):
    """An output that a loop collects from each iteration."""

    name: str
    empty: Example  # an iteration's, as it is declared
    axis: int = 0
    is_reversed: bool = False


class _Iteration(Struct, eq=False):
    node: str  # for messages
    inputs: list[Key | None]
    outputs: list[Key]
    captured: list[Key]  # what the body may read from around it
    arguments: list[Key]  # of the body
    states: int
    stacked: list[Stacked]
    body: "Block"


class Loop(_Iteration, tag=True):
    is_counted: bool  # whether a second iteration is sure to be followed by all the others


class Scan(_Iteration, tag=True):
    axes: list[int]  # of the inputs that it scans
    backwards: list[bool]
    batched: list[Stacked] | None  # each of the body's outputs, in the form of opset 8


class Stage(Struct, eq=False):
    """All that can run without waiting for a result, for inputs that pass its guards."""

    examples: dict[Key, Example]
    known: list[Known]
    seed: str | None  # a symbol that each run draws
    inputs: dict[str, Key]
    outputs: dict[str, Key]
    signature: Signature
    kept: tuple[str, ...]  # the outputs that stay on the device
    carries: dict[str, str]  # the input that each such output becomes in the next run
    constants: dict[Key, Literal]  # those that the host needs, unless they may be weights
    steps: list[Rename | HostCall | Loop | Scan]  # which follow it on the host
    live: list[Key]  # what the rest reads
    rest: "Block | None"
    function: Function | None = None
    appending: Appending | None = None


class Block(Struct, eq=False):
    """Computes `results`. A run takes the first stage whose guards hold, as for an `If`."""

    results: list[Key]
    stages: list[Stage] = []


class Module(Struct, eq=False):
    entries: dict[str, Block] = {}  # one for each way in which the model has been called
    notes: dict[str, bytes] = {}  # what conversions of pictures found out when they were imported
