"""A plan: the dispatches that compute a function, for the sizes that pass its guards.

Hundreds of dispatches share a few dozen sizes and addresses. A run computes each of those once,
into a table of int64, and each word of a dispatch's parameters is a copy from one *entry* of that
table. The entries are the plan's parameters, its regions of scratch, its weights, the function's
arguments and the status word, in that order.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from anygpu.backends.base import Shader
from anygpu.errors import TooLarge
from anygpu.ir.dtypes import DType
from anygpu.module.expressions import Conditions, Expressions, Place

Entry: TypeAlias = int

MOST_ELEMENTS = 2**31 - 2**16  # kernels count a little past the end of a tensor
NOT_OURS = -1  # in place of a value's number: it lies in the caller's memory


@dataclass(frozen=True)
class DispatchInfo:
    """One dispatch, as a report shows it."""

    kernel: str
    metacommand: bool
    nodes: tuple[str, ...]


class Layout(NamedTuple):
    """An argument that is not dense, or is stored in another type than its own.

    `factors` is empty if it is contiguous. Otherwise it has one for each stride, and a last for the
    offset: each is that multiple of `stride_symbol`, or is 1 if the factor is 0.
    """

    argument: int
    stored: DType
    factors: tuple[int, ...]


def stride_symbol(argument: int, axis: int) -> str:
    return f"\0stride {argument} {axis}"


class Check(Struct, frozen=True, array_like=True):
    """A kernel that finds a fault writes its check's number, from 1, to the status word."""

    message: str
    overflow: int | None = None  # the number of the value that did not fit float16


class Dispatch(Struct, frozen=True, array_like=True, gc=False):
    info: DispatchInfo
    level: int  # barriers lie only between levels
    shader: int | None  # None if it never has work to do
    slots: tuple[Entry, ...]
    parameters: tuple[Entry, ...]
    groups: tuple[Place, ...]  # a count of workgroups, or a grid of three
    cost: Place  # an estimate, in operations


class Shaders:
    """A plan's shaders. A module's file names each source by its digest, and holds it once."""

    def __init__(self, items: tuple[Shader, ...]) -> None:
        self.items = items


def check_count(count: int, node: str) -> None:
    """Refuses a size at which a kernel's 32-bit indices would overflow."""
    if count > MOST_ELEMENTS:
        where = f"node {node!r}: " if node else ""
        raise TooLarge(
            f"{where}a tensor of {count:,} elements is too large: the limit is {MOST_ELEMENTS:,}"
        )


class Plan(Struct, frozen=True, eq=False):
    layouts: tuple[Layout, ...]
    required: Conditions  # for its results to be right
    preferred: Conditions  # for its kernels to be the best
    sizes: Expressions

    parameters: tuple[Place, ...]
    wrapping: frozenset[Entry]  # the parameters of which only the low 32 bits matter
    regions: tuple[Place, ...]  # their offsets
    extents: tuple[Place, ...]  # and their bytes
    weights: tuple[str, ...]
    arguments: int
    read: frozenset[int]  # among the arguments
    written: frozenset[int]

    scratch: Place
    cost: Place
    rounded: tuple[Place, ...]  # the counts of workgroups of which more may be started
    exact: tuple[Place, ...]  # the sides of grids
    counts: dict[Place, str]  # what 32-bit indices run up to, each with the node to blame
    checks: tuple[Check, ...]
    shaders: Shaders
    dispatches: tuple[Dispatch, ...]
