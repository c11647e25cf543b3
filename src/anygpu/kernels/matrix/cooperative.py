"""The meta-commands for float16 and int8 products, on cooperative matrices of any shape."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from anygpu import ops
from anygpu.backends.base import Capabilities, Feature, MatrixShape
from anygpu.ir.graph import Graph, Value
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.tiles import BYTE_RUN, HALF_RUN
from anygpu.kernels.matrix.estimate import Pace
from anygpu.kernels.matrix.product import Product, fill_skeleton, product_of
from anygpu.kernels.matrix.split import Entry, ranked
from anygpu.kernels.matrix.subgroup_grid import Grid, GridTile
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, metacommand
from anygpu.ops import convolution, matrix

UNIT_BYTES = 16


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
    builder.define(RUN=_run(shape), **shape_macros(shape))


@dataclass(frozen=True)
class Tiling(GridTile):
    def scaled(self, device: Capabilities) -> "Tiling":
        """Narrow subgroups have too few registers for a whole tile."""
        if device.subgroup >= 16:
            return self
        return replace(self, m=self.m // 2, n=self.n // 2, k=self.k // 2)

    def fits(
        self, shape: MatrixShape, device: Capabilities, along_depth: tuple[bool, bool]
    ) -> bool:
        stage = sum(
            outer * (self.k // _run(shape) + 1) if along else self.k * (outer // HALF_RUN + 1)
            for outer, along in zip((self.m, self.n), along_depth, strict=True)
        )
        results = self.grid.k * self.grid.m * shape.m * (self.n // 4 + 1)
        threads = self.threads(device.subgroup)
        return (
            self.m % (self.grid.m * shape.m) == 0
            and self.n % (self.grid.n * shape.n) == 0
            and self.k % (self.grid.k * shape.k) == 0
            and threads <= device.threads
            and self.m * self.n * self.grid.k <= threads * _MOST_SUMS_A_THREAD
            and max(self.stages * stage, results) * UNIT_BYTES <= device.shared_memory
        )


_MOST_SUMS_A_THREAD = 128  # more would not stay in registers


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
    a, b = graph.input("a", (75, 200), "float16"), graph.input("b", (200, 88), "float16")
    return [ops.matmul(a, b), ops.matmul(ops.transpose(b), ops.transpose(a))]


def integer_sample(graph: Graph) -> list[Value]:
    a, b = graph.input("a", (75, 208), "int8"), graph.input("b", (88, 208), "int8")
    return [ops.cast(a, "int32") @ ops.transpose(ops.cast(b, "int32"))]


def _offer(
    problem: Problem, shapes: list[MatrixShape], along_depth: tuple[bool, bool]
) -> Iterator[Candidate]:
    """Offer each tiling that fits each matrix shape that the driver reports."""
    device = problem.capabilities
    for shape in shapes:
        entries = []
        for usual, pace in TILINGS.items():
            tiling = replace(usual, k=usual.k * _run(shape) // HALF_RUN).scaled(device)
            if tiling.fits(shape, device, along_depth):
                name = f"{tiling} m{shape.m}n{shape.n}k{shape.k}"
                build = functools.partial(_build, shape, tiling, along_depth)
                entries.append(Entry(name, tiling, pace, build))
        yield from ranked(problem, entries)


@metacommand(matrix.MATMUL, convolution.CONV, sample=_sample)
def cooperative_product(problem: Problem) -> Iterator[Candidate]:
    shapes = half_shapes(problem.capabilities)
    if shapes and problem.is_half(*problem.anchor.inputs):
        yield from _offer(problem, shapes, product_of(problem.anchor).directions(problem, HALF_RUN))


@metacommand(matrix.MATMUL, convolution.CONV, sample=integer_sample)
def cooperative_integer_product(problem: Problem) -> Iterator[Candidate]:
    device = problem.capabilities
    if problem.anchor.attrs.get("widen") and Feature.INT8 in device.features:
        yield from _offer(problem, _shapes(device, "int8", "int32"), (True, True))
