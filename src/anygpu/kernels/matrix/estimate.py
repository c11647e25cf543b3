"""Estimates how long a tiling takes over a product, to rank the candidates without timing them.

`python -m benchmarks.cliffs.fit` fits the paces in the tables of tilings to drawn sizes; these are
an H200's. What carries over to other devices is the cost of tiles that overhang the matrix, and of
cores that are left idle. The tuner corrects the rest.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from anygpu.kernels.matrix.product import Product, Tile
from anygpu.kernels.problem import Problem


class Counts(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int
    cores: int

    @classmethod
    def of(cls, problem: Problem, product: Product) -> "Counts":
        sizes = (product.batch, product.rows, product.columns, product.depth)
        batch, rows, columns, depth = map(problem.guards.roughly, sizes)
        return cls(batch, rows, columns, depth, problem.capabilities.cores)


# Of a thread's registers, as AMD's and NVIDIA's compilers use them.
_FOR_INDICES = 26
_FOR_A_RUN = 6  # four words on their way to shared memory, their place and whether they are real


def registers(sums: int, operands: int, runs: int) -> int:
    """What a thread on the skeleton holds: `runs` are those that it fetches in a step."""
    return _FOR_INDICES + sums + operands + runs * _FOR_A_RUN


_SECOND_PASS = 2.5
_PARTIAL_SUMS_A_MICROSECOND = 4000  # for each core


@dataclass(frozen=True)
class Pace:
    """A tiling's speed on one core, in microseconds. Only the ratios matter."""

    step: float  # for each step of a tile, on a core that has enough tiles to keep it busy
    tile: float  # for each tile's start and epilogue, likewise
    lone_step: float  # the same two for a tile that has a core to itself
    lone_tile: float

    def scaled(self, factor: float) -> "Pace":
        """For a tiling whose work on a core is so many times as long."""
        return replace(self, step=self.step * factor, tile=self.tile * factor)

    def waiting(self, microseconds: float) -> "Pace":
        """Where no step ends sooner, since it waits for its operands."""
        return replace(self, lone_step=max(self.lone_step, microseconds))

    def with_longer_epilogue(self, factor: float) -> "Pace":
        """A tile's own few subgroups take twice as long over it as a full core would."""
        extra = self.tile * (factor - 1)
        return replace(self, tile=self.tile + extra, lone_tile=self.lone_tile + 2 * extra)

    def resized(self, usual: Tile, other: Tile) -> "Pace":
        """For a smaller tile, which does its share of the work and fetches more than its share."""
        area, sides = (
            other.m * other.n / (usual.m * usual.n),
            (other.m + other.n) / (usual.m + usual.n),
        )
        step = self.step * (area + sides) / 2 * other.k / usual.k
        return replace(self, step=step, tile=self.tile * area)

    def time(self, tile: Tile, counts: Counts, parts: int = 1) -> float:
        """The busiest core's time, which its throughput and one tile's latency both bound."""
        batch, rows, columns, depth, cores = counts
        tiles = -(-parts * batch * -(-rows // tile.m) * -(-columns // tile.n) // cores)
        steps = -(-depth // (parts * tile.k))
        busy = tiles * (steps * self.step + self.tile)
        time = math.hypot(busy, steps * self.lone_step + self.lone_tile)
        if parts > 1:
            partial_sums = parts * batch * rows * columns
            time += _SECOND_PASS + partial_sums / cores / _PARTIAL_SUMS_A_MICROSECOND
        return time
