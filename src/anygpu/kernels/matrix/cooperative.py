"""The meta-commands for float16 and int8 products, on cooperative matrices of any shape."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from anygpu import ops
from anygpu.backends.base import Capabilities, Feature, MatrixShape
from anygpu.ir.graph import Graph, Value
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.tiles import BYTE_RUN, HALF_RUN
from anygpu.kernels.matrix import estimate
from anygpu.kernels.matrix.estimate import Pace
from anygpu.kernels.matrix.product import Product, fill_skeleton, product_of
from anygpu.kernels.matrix.split import Entry, ranked
from anygpu.kernels.matrix.subgroup_grid import Grid, GridTile
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, metacommand
from anygpu.ops import convolution, matrix

UNIT_BYTES = 16
_MOST_THREADS, _MOST_SUBGROUPS = 512, 32
_RACE_SIDE = 1024
_FOR_ADDRESSES = 12  # registers, since each kind of matrix is loaded in a pattern of its own


def _shapes(device: Capabilities, operand: str, accumulator: str) -> list[MatrixShape]:
    """The shapes whose rows are whole units of shared memory, largest first."""
    usable = {
        shape
        for shape in device.matrix_shapes
        if (shape.operand, shape.accumulator) == (operand, accumulator)
        and not any(size % HALF_RUN for size in (shape.m, shape.n, shape.k))
    }
    return sorted(usable, key=lambda shape: (-shape.m * shape.n * shape.k, shape.m, shape.n))


def half_shapes(device: Capabilities) -> list[MatrixShape]:
    return _shapes(device, "float16", "float32")


def _run(shape: MatrixShape) -> int:
    """The elements in a unit of shared memory. A row of a matrix must start a unit."""
    return BYTE_RUN if shape.operand == "int8" and shape.k % BYTE_RUN == 0 else HALF_RUN


def shape_macros(shape: MatrixShape) -> dict[str, object]:
    """What matrices.slang needs."""
    operand, accumulator = ("int8_t", "int") if shape.operand == "int8" else ("half", "float")
    sizes = {"MATRIX_M": shape.m, "MATRIX_N": shape.n, "MATRIX_K": shape.k}
    return {"OPERAND": operand, "ACCUMULATOR": accumulator, **sizes}


def define_shape(builder: Builder, shape: MatrixShape) -> None:
    # Unrolled, a loop of matrix products keeps two turns' operands and sums in registers.
    is_roomy = builder.problem.capabilities.registers > Capabilities.registers
    builder.define(UNROLL_IF_ROOMY="UNROLL_FOR_SPEED" if is_roomy else "[loop]")
    builder.define(RUN=_run(shape), **shape_macros(shape))


@dataclass(frozen=True)
class Tiling(GridTile):
    @property
    def part(self) -> tuple[int, int]:
        """The rows and columns of one subgroup."""
        return self.m // self.grid.m, self.n // self.grid.n

    def registers(self, shape: MatrixShape, subgroup: int) -> int:
        (rows, columns), threads, run = self.part, self.threads(subgroup), _run(shape)
        in_a_word = 4 // np.dtype(shape.operand).itemsize
        operands = (shape.m + columns) * shape.k // in_a_word // subgroup
        runs = sum(-(-side * self.k // (run * threads)) for side in (self.m, self.n))
        return estimate.registers(rows * columns // subgroup, operands, runs) + _FOR_ADDRESSES

    def lighter(self, shape: MatrixShape, device: Capabilities) -> "Tiling | None":
        """With less for each thread: on more subgroups or, if there can be none, a smaller tile."""
        (rows, columns), (down, across, deep) = self.part, self.grid
        may_halve = rows % (2 * shape.m) == 0, columns % (2 * shape.n) == 0
        if any(may_halve):
            in_columns = may_halve[1] and (columns >= rows or not may_halve[0])
            if 2 * self.threads(device.subgroup) <= most_threads(device):
                grid = Grid(down, 2 * across, deep) if in_columns else Grid(2 * down, across, deep)
                return replace(self, grid=grid)
            return replace(self, n=self.n // 2) if in_columns else replace(self, m=self.m // 2)
        return self.shallower(shape)

    def shallower(self, shape: MatrixShape) -> "Tiling | None":
        return None if self.k % (2 * self.grid.k * shape.k) else replace(self, k=self.k // 2)

    def shared_memory(self, shape: MatrixShape) -> int:
        """Whichever way the operands lie, so that a device's test can take any tiling."""
        stage = sum(
            max(outer * (self.k // _run(shape) + 1), self.k * (outer // _run(shape) + 1))
            for outer in (self.m, self.n)
        )
        results = self.grid.k * self.grid.m * shape.m * (self.n // 4 + 1)
        return max(self.stages * stage, results) * UNIT_BYTES

    def fitted(self, shape: MatrixShape, device: Capabilities) -> "Tiling | None":
        """The nearest tiling that the device has room for."""
        rows, columns = self.part
        if rows % shape.m or columns % shape.n or self.k % (self.grid.k * shape.k):
            return None
        if self.threads(device.subgroup) > device.threads:
            return None
        if self.registers(shape, device.subgroup) > device.registers:
            other = self.lighter(shape, device)
        elif self.shared_memory(shape) > device.shared_memory:
            other = self.shallower(shape)
        else:
            return self
        return other and other.fitted(shape, device)


def most_threads(device: Capabilities) -> int:
    return min(device.threads, _MOST_THREADS, _MOST_SUBGROUPS * device.subgroup)


# One stage leaves room for more workgroups on a core, which is worth more than a barrier.
TILINGS = {
    Tiling(128, 256, 32, stages=1, grid=Grid(2, 4, 1)): Pace(0.94, 7.2, 0.29, 4.5),
    Tiling(128, 128, 64, stages=1, grid=Grid(2, 4, 1)): Pace(0.92, 4.4, 0.21, 4.9),
    Tiling(128, 128, 32, stages=1, grid=Grid(2, 2, 1)): Pace(0.5, 3.5, 0.5, 5.8),
    Tiling(64, 64, 64, stages=1, grid=Grid(2, 2, 1)): Pace(0.32, 1.3, 0.47, 4.9),
    Tiling(128, 32, 32, stages=1, grid=Grid(4, 1, 1)): Pace(0.22, 1.0, 0.48, 4.3),
    Tiling(128, 16, 32, stages=1, grid=Grid(4, 1, 1)): Pace(0.18, 0.7, 0.48, 3.9),
    Tiling(32, 32, 128, stages=1, grid=Grid(1, 1, 4)): Pace(0.26, 0.82, 0.49, 4.4),
}


def _build(
    shape: MatrixShape,
    tiling: Tiling,
    along_depth: tuple[bool, bool],
    problem: Problem,
    product: Product,
) -> list[Launch]:
    builder = Builder(problem)
    groups = fill_skeleton(builder, product, tiling, _run(shape), along_depth, HALF_RUN)
    define_shape(builder, shape)
    tiling.define_grid(builder, problem.capabilities.subgroup)
    return [builder.launch("matrix/cooperative.slang", groups, subgroups=True)]


def _sample(graph: Graph) -> list[Value]:
    """Larger than any tile, with each operand lying either way."""
    a, b = graph.input("a", (139, 296), "float16"), graph.input("b", (296, 264), "float16")
    return [ops.matmul(a, b), ops.matmul(ops.transpose(b), ops.transpose(a))]


def race(graph: Graph) -> list[Value]:
    """A layer's product, whose weights each kernel gets as it likes them."""
    weights = np.random.default_rng(0).standard_normal((_RACE_SIDE, _RACE_SIDE), np.float32)
    return [graph.input("a", weights.shape, "float16") @ graph.constant(weights, "float16")]


def _integer_product(graph: Graph, rows: int, columns: int, depth: int) -> list[Value]:
    a, b = graph.input("a", (rows, depth), "int8"), graph.input("b", (columns, depth), "int8")
    return [ops.cast(a, "int32") @ ops.transpose(ops.cast(b, "int32"))]


def integer_sample(graph: Graph) -> list[Value]:
    return _integer_product(graph, 139, 264, 304)


def integer_race(graph: Graph) -> list[Value]:
    return _integer_product(graph, _RACE_SIDE, _RACE_SIDE, _RACE_SIDE)


def tilings(shape: MatrixShape, device: Capabilities) -> dict[Tiling, Pace]:
    fitting: dict[Tiling, Pace] = {}
    for usual, pace in TILINGS.items():
        usual = replace(usual, k=usual.k * _run(shape) // HALF_RUN)
        if tiling := usual.fitted(shape, device):
            fitting.setdefault(tiling, pace.resized(usual, tiling))
    return fitting


def _offer(
    problem: Problem, shapes: list[MatrixShape], along_depth: tuple[bool, bool]
) -> Iterator[Candidate]:
    """Offer each tiling for each matrix shape that the driver reports."""
    device = problem.capabilities
    for shape in shapes:
        entries = []
        for tiling, pace in tilings(shape, device).items():
            name = f"{tiling} m{shape.m}n{shape.n}k{shape.k}"
            build = functools.partial(_build, shape, tiling, along_depth)
            entries.append(
                Entry(name, tiling, pace, tiling.registers(shape, device.subgroup), build)
            )
        yield from ranked(problem, entries)


@metacommand(matrix.MATMUL, convolution.CONV, sample=_sample, race=race)
def cooperative_product(problem: Problem) -> Iterator[Candidate]:
    shapes = half_shapes(problem.capabilities)
    if shapes and problem.is_half(*problem.anchor.inputs):
        yield from _offer(problem, shapes, product_of(problem.anchor).directions(problem, HALF_RUN))


@metacommand(matrix.MATMUL, convolution.CONV, sample=integer_sample, race=integer_race)
def cooperative_integer_product(problem: Problem) -> Iterator[Candidate]:
    device = problem.capabilities
    if problem.anchor.attrs.get("widen") and Feature.INT8 in device.features:
        yield from _offer(problem, _shapes(device, "int8", "int32"), (True, True))
