"""Tiles that a grid of subgroups shares, for subgroup_grid.slang."""

from dataclasses import dataclass
from typing import NamedTuple

from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.matrix.product import Tile


class Grid(NamedTuple):
    """Subgroups along the rows, the columns and the depth."""

    m: int
    n: int
    k: int


@dataclass(frozen=True)
class GridTile(Tile):
    grid: Grid

    def threads(self, subgroup: int) -> int:
        return self.grid.m * self.grid.n * self.grid.k * subgroup

    def define_grid(self, builder: Builder, subgroup: int) -> None:
        m, n, k = self.grid
        builder.define(THREADS=self.threads(subgroup), SUBGROUPS_M=m, SUBGROUPS_N=n, SUBGROUPS_K=k)

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}/{'x'.join(map(str, self.grid))}/{self.stages}"
