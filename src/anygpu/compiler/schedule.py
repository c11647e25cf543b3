"""A schedule: the launches of a plan, while they still refer to the graph."""

import enum
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from anygpu.ir.guards import Guards
from anygpu.ir.sizes import Size
from anygpu.kernels.problem import Launch
from anygpu.module.plan import DispatchInfo


class Area(enum.Enum):
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    WEIGHT = enum.auto()
    SCRATCH = enum.auto()
    STATUS = enum.auto()


class Region(NamedTuple):
    """The bytes that a slot covers. `key` is an input's or output's name, or a weight's value."""

    area: Area
    key: Hashable = None
    offset: Size = 0
    size: Size = 0


@dataclass(frozen=True)
class Step:
    launch: Launch
    regions: tuple[Region, ...]  # one for each of its slots
    info: DispatchInfo
    level: int  # the steps of a level are independent of each other
    problem: int  # its number in the lowering; the passes of one kernel share it
    companions: tuple[int, ...] = ()  # further problems that the same dispatch solves
    cost: Size = 0  # an estimate, in operations


@dataclass(frozen=True)
class Schedule:
    steps: tuple[Step, ...]
    scratch: Size
    guards: Guards  # the sizes that its kernels were chosen for
