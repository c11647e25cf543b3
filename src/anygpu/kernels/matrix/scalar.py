"""The portable matmul and convolution."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from anygpu.ir.sizes import Size
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.tiles import NUMBER_RUN
from anygpu.kernels.matrix.product import Product, Tile, fill_skeleton, product_of
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import convolution, matrix


@dataclass(frozen=True)
class Tiling(Tile):
    thread_m: int
    thread_n: int
    efficiency: float  # its rate on a large product, against the best tiling's

    @property
    def threads(self) -> int:
        return self.m * self.n // (self.thread_m * self.thread_n)

    def shared_memory(self, itemsize: int) -> int:
        return self.stages * self.k * (self.m + self.n + 2 * NUMBER_RUN) * itemsize

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


TILINGS = (
    Tiling(m=128, n=128, k=8, stages=2, thread_m=8, thread_n=8, efficiency=1.0),
    Tiling(m=128, n=64, k=16, stages=2, thread_m=8, thread_n=4, efficiency=0.85),
    Tiling(m=64, n=64, k=16, stages=2, thread_m=4, thread_n=4, efficiency=0.7),
    Tiling(m=128, n=16, k=16, stages=2, thread_m=4, thread_n=4, efficiency=0.45),
    Tiling(m=32, n=32, k=32, stages=1, thread_m=4, thread_n=4, efficiency=0.4),
)


def tilings(problem: Problem, product: Product) -> list[Tiling]:
    """Those that fit, best first."""
    device, counts = problem.capabilities, product.counts(problem)
    itemsize = max(problem.anchor.dtype.itemsize, 4)
    fitting = [t for t in TILINGS if t.shared_memory(itemsize) <= device.shared_memory]
    return sorted(fitting, key=lambda t: t.cost(counts, device.cores, t.efficiency))


def launch(builder: Builder, tiling: Tiling, groups: Size, *, dot_products: bool) -> Launch:
    builder.define(
        NUMBER=builder.type(builder.problem.anchor.dtype),
        DOT_PRODUCTS=dot_products,
        THREADS=tiling.threads,
        THREAD_M=tiling.thread_m,
        THREAD_N=tiling.thread_n,
    )
    return builder.launch("matrix/scalar.slang", groups)


def _build(problem: Problem, product: Product, tiling: Tiling) -> list[Launch]:
    builder, along_depth = Builder(problem), product.directions(problem, NUMBER_RUN)
    groups = fill_skeleton(builder, product, tiling, NUMBER_RUN, along_depth, NUMBER_RUN)
    return [launch(builder, tiling, groups, dot_products=False)]


@kernel(matrix.MATMUL, convolution.CONV)
def scalar_product(problem: Problem) -> Iterator[Candidate]:
    product = product_of(problem.anchor)
    for tiling in tilings(problem, product):
        yield Candidate(str(tiling), functools.partial(_build, problem, product, tiling))
