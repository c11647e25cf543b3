"""The portable matmul and convolution."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from anygpu.backends.base import Capabilities
from anygpu.ir.sizes import Size
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.tiles import NUMBER_RUN
from anygpu.kernels.matrix import estimate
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
    layers: int = 1  # of threads, which share the depth

    @property
    def threads(self) -> int:
        return self.layers * self.m * self.n // (self.thread_m * self.thread_n)

    def shared_memory(self, itemsize: int) -> int:
        tiles = self.stages * self.k * (self.m + self.n + 2 * NUMBER_RUN)
        return max(tiles, (self.layers > 1) * self.threads * NUMBER_RUN**2) * itemsize

    def registers(self, itemsize: int) -> int:
        words, along = itemsize // 4, self.k // NUMBER_RUN
        runs = sum(-(-side * along // self.threads) for side in (self.m, self.n))
        sums, operands = self.thread_m * self.thread_n, self.thread_m + self.thread_n
        return estimate.registers(sums * words, operands * words, runs * words)

    def on_more_threads(self) -> "Tiling | None":
        """Twice as many, each with half the results."""
        if self.thread_n > NUMBER_RUN:
            return replace(self, thread_n=self.thread_n // 2)
        return replace(self, thread_m=self.thread_m // 2) if self.thread_m > NUMBER_RUN else None

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}/{self.thread_m}x{self.thread_n}x{self.layers}"


TILINGS = {
    Tiling(128, 128, 16, stages=2, thread_m=8, thread_n=8): Pace(1.46, 2.2, 0.374, 4.0),
    Tiling(128, 128, 8, stages=2, thread_m=8, thread_n=8): Pace(0.842, 1.26, 0.33, 4.68),
    Tiling(128, 64, 16, stages=2, thread_m=8, thread_n=4): Pace(0.849, 0.574, 0.387, 3.58),
    Tiling(64, 64, 16, stages=2, thread_m=8, thread_n=8, layers=2): Pace(0.405, 0.622, 0.323, 3.56),
    Tiling(64, 64, 16, stages=2, thread_m=4, thread_n=4): Pace(0.469, 0.315, 0.249, 4.04),
    Tiling(128, 32, 16, stages=2, thread_m=8, thread_n=4): Pace(0.448, 0.485, 0.395, 3.28),
    Tiling(128, 16, 16, stages=2, thread_m=4, thread_n=4): Pace(0.309, 0.267, 0.279, 3.9),
    Tiling(32, 64, 32, stages=2, thread_m=4, thread_n=4, layers=2): Pace(0.503, 0.328, 0.273, 4.75),
    Tiling(32, 32, 64, stages=1, thread_m=4, thread_n=4, layers=4): Pace(0.731, 0.166, 0.303, 7.17),
}


_MOST_THREADS = 512
_COST_OF_MORE_THREADS = 1.1  # which read shared memory more often; as between the tilings above


def tilings(device: Capabilities, itemsize: int = 4) -> dict[Tiling, Pace]:
    """Those that fit the device. One that needs too many registers is spread over more threads."""
    fitting: dict[Tiling, Pace] = {}
    for usual, pace in TILINGS.items():
        # Of 64-bit numbers, no two stages fit the floor's shared memory.
        tiling = replace(usual, stages=1) if itemsize > 4 else usual
        while tiling.registers(itemsize) > device.registers and (more := tiling.on_more_threads()):
            tiling, pace = more, pace.scaled(_COST_OF_MORE_THREADS)
        fits = tiling.shared_memory(itemsize) <= device.shared_memory
        if fits and tiling.threads <= min(device.threads, _MOST_THREADS):
            fitting.setdefault(tiling, pace)
    return fitting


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
    entries = [
        Entry(
            str(tiling), tiling, pace, tiling.registers(itemsize), functools.partial(build, tiling)
        )
        for tiling, pace in tilings(problem.capabilities, itemsize).items()
    ]
    return ranked(problem, entries)


def _build(tiling: Tiling, problem: Problem, product: Product) -> list[Launch]:
    builder, along_depth = Builder(problem), product.directions(problem, NUMBER_RUN)
    groups = fill_skeleton(builder, product, tiling, NUMBER_RUN, along_depth, NUMBER_RUN)
    return [launch(builder, tiling, groups, dot_products=False)]


@kernel(*matrix.MATMULS, convolution.CONV)
def scalar_product(problem: Problem) -> Iterator[Candidate]:
    return offer(problem, _build)
