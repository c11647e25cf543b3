"""A plan: what a backend runs, as data that knows no backend and whose sizes are symbolic."""

import enum
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from anygpu.ir.dtypes import Array, DType
from anygpu.ir.guards import Guards
from anygpu.ir.sizes import Size
from anygpu.kernels.problem import Launch, Order


class Area(enum.Enum):
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    WEIGHT = enum.auto()
    SCRATCH = enum.auto()
    STATUS = enum.auto()

    __hash__ = object.__hash__  # Enum's own runs Python code, and every run hashes several


class Region(NamedTuple):
    """The bytes that a slot covers. `key` is an input's or output's name, or a `Weight`."""

    area: Area
    key: Hashable = None
    offset: Size = 0
    size: Size = 0


@dataclass(frozen=True, eq=False)
class Weight:
    array: Array
    order: Order
    dtype: DType


@dataclass(frozen=True)
class DispatchInfo:
    """One dispatch, as a report shows it."""

    kernel: str
    metacommand: bool
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Step:
    launch: Launch
    regions: tuple[Region, ...]  # one for each of its slots
    info: DispatchInfo
    problem: int  # its number in the lowering; the passes of one kernel share it
    companions: tuple[int, ...] = ()  # further problems that the same dispatch solves
    cost: Size = 0  # an estimate, in operations


@dataclass(frozen=True)
class Plan:
    """The steps of a level are independent of each other, so barriers lie only between levels."""

    levels: tuple[tuple[Step, ...], ...]
    scratch: Size
    guards: Guards  # the sizes that its kernels were chosen for
