"""The meta-commands for 16-bit and int8 products, on cooperative matrices of any shape."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from anygpu import ops
from anygpu.backends.base import Capabilities, Feature, MatrixShape
from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType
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
_COST_OF_QUANTISING = 4  # an integer product's epilogue, over a float one's


def shapes_for(device: Capabilities, dtype: DType) -> list[MatrixShape]:
    """The shapes whose rows are whole units of shared memory, largest first."""
    types = (dtype.name, "float32" if dtype in dtypes.FLOATS else "int32")
    usable = {
        shape
        for shape in device.matrix_shapes
        if (shape.operand, shape.accumulator) == types
        and not any(size % HALF_RUN for size in (shape.m, shape.n, shape.k))
        and (dtype in dtypes.FLOATS or Feature.INT8 in device.features)
    }
    return sorted(usable, key=lambda shape: (-shape.m * shape.n * shape.k, shape.m, shape.n))


def _run(shape: MatrixShape) -> int:
    """The elements in a unit of shared memory. A row of a matrix must start a unit."""
    return BYTE_RUN if shape.operand == "int8" and shape.k % BYTE_RUN == 0 else HALF_RUN


def operand_macros(operand: str) -> dict[str, object]:
    accumulator = "int" if operand == "int8" else "float"
    names = {"float16": "half", "bfloat16": "BFloat16", "int8": "int8_t"}
    return {
        "OPERAND": names[operand],
        "ACCUMULATOR": accumulator,
        "PACK_OPERANDS": f"pack_{operand}",
    }


def shape_macros(shape: MatrixShape) -> dict[str, object]:
    """What matrices.slang needs."""
    sizes = {"MATRIX_M": shape.m, "MATRIX_N": shape.n, "MATRIX_K": shape.k}
    return operand_macros(shape.operand) | sizes


def define_shape(builder: Builder, shape: MatrixShape) -> None:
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
    Tiling(128, 256, 32, stages=1, grid=Grid(2, 4, 1)): Pace(1.01, 6.38, 0.348, 2.73),
    Tiling(128, 128, 64, stages=1, grid=Grid(2, 4, 1)): Pace(1.04, 3.46, 0.253, 3.87),
    Tiling(128, 128, 32, stages=1, grid=Grid(2, 2, 1)): Pace(0.499, 2.61, 0.354, 4.85),
    Tiling(64, 64, 64, stages=1, grid=Grid(2, 2, 1)): Pace(0.343, 0.622, 0.275, 3.57),
    Tiling(128, 32, 32, stages=1, grid=Grid(4, 1, 1)): Pace(0.271, 0.579, 0.226, 3.22),
    Tiling(128, 16, 32, stages=1, grid=Grid(4, 1, 1)): Pace(0.238, 0.309, 0.196, 3.57),
    Tiling(32, 32, 128, stages=1, grid=Grid(1, 1, 4)): Pace(0.269, 0.422, 0.193, 4.13),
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


def _sample(graph: Graph, dtype: str = "float16") -> list[Value]:
    """Larger than any tile, with each operand lying either way."""
    a, b = graph.input("a", (139, 296), dtype), graph.input("b", (296, 264), dtype)
    return [ops.matmul(a, b), ops.matmul(ops.transpose(b), ops.transpose(a))]


def layer(graph: Graph, dtype: str, rows: int, columns: int, depth: int) -> list[Value]:
    """A product whose weights each kernel gets as it likes them."""
    a, numbers = graph.input("a", (rows, depth), dtype), np.random.default_rng(0)
    if dtype != "int8":
        return [a @ graph.constant(numbers.standard_normal((depth, columns), np.float32), dtype)]
    weights = graph.constant(numbers.integers(-128, 128, (depth, columns), np.int8))
    return [ops.cast(a, "int32") @ ops.cast(weights, "int32")]


def race(graph: Graph, dtype: str = "float16") -> list[Value]:
    return layer(graph, dtype, _RACE_SIDE, _RACE_SIDE, _RACE_SIDE)


def integer_sample(graph: Graph) -> list[Value]:
    return layer(graph, "int8", 139, 264, 304)


def integer_race(graph: Graph) -> list[Value]:
    return race(graph, "int8")


def tilings(shape: MatrixShape, device: Capabilities) -> dict[Tiling, Pace]:
    fitting: dict[Tiling, Pace] = {}
    for usual, pace in TILINGS.items():
        usual = replace(usual, k=usual.k * _run(shape) // HALF_RUN)
        pace = pace.with_longer_epilogue(_COST_OF_QUANTISING) if shape.operand == "int8" else pace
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


def _of_floats(problem: Problem, dtype: DType) -> Iterator[Candidate]:
    shapes = shapes_for(problem.capabilities, dtype)
    if shapes and problem.operand_type(*problem.anchor.inputs[:2]) == dtype:
        yield from _offer(problem, shapes, product_of(problem.anchor).directions(problem, HALF_RUN))


@metacommand(*matrix.MATMULS, convolution.CONV, sample=_sample, race=race)
def cooperative_product(problem: Problem) -> Iterator[Candidate]:
    return _of_floats(problem, dtypes.float16)


@metacommand(
    *matrix.MATMULS,
    convolution.CONV,
    sample=functools.partial(_sample, dtype="bfloat16"),
    race=functools.partial(race, dtype="bfloat16"),
)
def cooperative_bfloat16_product(problem: Problem) -> Iterator[Candidate]:
    return _of_floats(problem, dtypes.bfloat16)


@metacommand(matrix.MATMUL, convolution.CONV, sample=integer_sample, race=integer_race)
def cooperative_integer_product(problem: Problem) -> Iterator[Candidate]:
    if problem.anchor.attrs.get("widen"):
        yield from _offer(problem, shapes_for(problem.capabilities, dtypes.int8), (True, True))
