"""The portable matmul and convolution."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from anygpu.ir.sizes import Size
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.tiles import NUMBER_RUN
from anygpu.kernels.matrix.estimate import Pace
from anygpu.kernels.matrix.product import Product, Tile, fill_skeleton
from anygpu.kernels.matrix.split import Entry, ranked
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import convolution, matrix


@dataclass(frozen=True)
class Tiling(Tile):
    thread_m: int
    thread_n: int
    layers: int  # of threads, which share the depth
    pace: Pace

    @property
    def threads(self) -> int:
        return self.layers * self.m * self.n // (self.thread_m * self.thread_n)

    def shared_memory(self, itemsize: int) -> int:
        tiles = self.stages * self.k * (self.m + self.n + 2 * NUMBER_RUN)
        return max(tiles, (self.layers > 1) * self.threads * NUMBER_RUN**2) * itemsize

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}/{self.thread_m}x{self.thread_n}x{self.layers}"


def _guess(m: int, n: int, k: int, stages: int, tm: int, tn: int, layers: int) -> Tiling:
    step = m * n * k / 128 / 1750 * (1.1 + 2 * (tm + tn) / (tm * tn))
    return Tiling(m, n, k, stages, tm, tn, layers, Pace(step, m * n / 8000, 0.4 + step / 3, 1.5))


TILINGS = [
    _guess(*x)
    for x in [
        (128, 128, 8, 2, 8, 8, 1),
        (128, 128, 16, 2, 8, 8, 1),
        (128, 128, 8, 2, 16, 8, 1),
        (128, 128, 16, 2, 8, 16, 1),
        (128, 256, 8, 2, 8, 16, 1),
        (128, 64, 16, 2, 8, 4, 1),
        (128, 64, 16, 2, 8, 8, 1),
        (64, 128, 16, 2, 8, 8, 1),
        (64, 64, 16, 2, 4, 4, 1),
        (64, 64, 16, 2, 8, 8, 2),
        (64, 64, 32, 1, 8, 8, 4),
        (128, 32, 16, 2, 8, 4, 1),
        (128, 16, 16, 2, 4, 4, 1),
        (32, 64, 32, 2, 4, 4, 2),
        (32, 32, 64, 1, 4, 4, 4),
    ]
]


def launch(builder: Builder, tiling: Tiling, groups: Size, *, dot_products: bool) -> Launch:
    builder.define(
        NUMBER=builder.type(builder.problem.anchor.dtype),
        DOT_PRODUCTS=dot_products,
        THREADS=tiling.threads,
        THREAD_M=tiling.thread_m,
        THREAD_N=tiling.thread_n,
        LAYERS=tiling.layers,
    )
    return builder.launch("matrix/scalar.slang", groups)


def offer(
    problem: Problem, build: Callable[[Tiling, Problem, Product], list[Launch]]
) -> Iterator[Candidate]:
    itemsize = max(problem.anchor.dtype.itemsize, 4)
    fitting = [
        t for t in TILINGS if t.shared_memory(itemsize) <= problem.capabilities.shared_memory
    ]
    return ranked(problem, [Entry(str(t), t, t.pace, functools.partial(build, t)) for t in fitting])


def _build(tiling: Tiling, problem: Problem, product: Product) -> list[Launch]:
    builder, along_depth = Builder(problem), product.directions(problem, NUMBER_RUN)
    groups = fill_skeleton(builder, product, tiling, NUMBER_RUN, along_depth, NUMBER_RUN)
    return [launch(builder, tiling, groups, dot_products=False)]


@kernel(matrix.MATMUL, convolution.CONV)
def scalar_product(problem: Problem) -> Iterator[Candidate]:
    return offer(problem, _build)
