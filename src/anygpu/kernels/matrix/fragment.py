"""The meta-command for float16 products with packed weights, on 16×8×16 matrices."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from anygpu.backends.base import Capabilities, MatrixShape
from anygpu.ir import sizes
from anygpu.ir.graph import Graph, Value
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.epilogue import generate_tile_store
from anygpu.kernels.codegen.tiles import HALF_RUN, Tiles
from anygpu.kernels.matrix.cooperative import race
from anygpu.kernels.matrix.estimate import Counts, Pace
from anygpu.kernels.matrix.product import Product, define_tiles, product_of
from anygpu.kernels.matrix.subgroup_grid import Grid, GridTile
from anygpu.kernels.problem import PACK, Launch, Problem, base_of, pack
from anygpu.kernels.registry import Candidate, metacommand
from anygpu.ops import convolution, matrix, views

SUBGROUP = 32
_SHAPE = MatrixShape(16, 8, 16, "float16", "float32")
_BLOCK = 32  # of the depth, and of the columns
_RESULT_RUN = 4

# How a block's depth and columns split, and the order of the parts that fragment.slang reads:
# column group, depth block, half of the block, half of the group, g, t, and a lane's registers.
_DEPTH_PARTS, _COLUMN_PARTS = (4, 2, 2, 2), (8, 2, 2)
_PACKED_ORDER = (0, 6, 1, 3, 8, 7, 2, 4, 9, 5)


def has_fragments(device: Capabilities) -> bool:
    return device.subgroup == SUBGROUP and _SHAPE in device.matrix_shapes


def packed(weights: Value) -> Value:
    """The same (*batch, depth, columns), as a view of a copy in the order of the fragments."""
    *batch, depth, columns = weights.shape
    blocks, groups = sizes.ceil_divide(depth, _BLOCK), sizes.ceil_divide(columns, _BLOCK)
    padded = views.pad(weights, [(0, blocks * _BLOCK - depth), (0, groups * _BLOCK - columns)])
    parts = (sizes.product(batch), blocks, *_DEPTH_PARTS, groups, *_COLUMN_PARTS)
    whole = views.reshape(pack(views.reshape(padded, parts), _PACKED_ORDER), padded.shape)
    return views.strided(whole, [0] * whole.rank, [1] * whole.rank, weights.shape)


@dataclass(frozen=True)
class Tiling(GridTile):
    """With two `stages` A goes through shared memory; with none, straight into registers."""

    fenced: bool = True  # a step's barrier follows the next one's loads, so those start first

    @property
    def shared_memory(self) -> int:
        partials = 4 * self.m * self.n * self.grid.k if self.grid.k > 1 else 0
        return self.stages * self.m * self.k * 2 + partials


# A thread holds its sums and two steps' operands, which must stay under 255 registers.
TILINGS = {
    Tiling(128, 256, 64, stages=2, grid=Grid(1, 8, 1), fenced=False): Pace(1.17, 6.4, 0.85, 2.2),
    Tiling(96, 256, 64, stages=2, grid=Grid(1, 8, 1)): Pace(1.05, 5.0, 0.73, 3.8),
    Tiling(96, 128, 64, stages=2, grid=Grid(1, 4, 1)): Pace(0.49, 2.5, 0.78, 4.1),
    Tiling(64, 128, 32, stages=2, grid=Grid(1, 4, 1)): Pace(0.18, 1.5, 0.44, 2.5),
    Tiling(48, 128, 64, stages=2, grid=Grid(1, 4, 1)): Pace(0.39, 0.67, 0.42, 4.5),
    Tiling(128, 64, 32, stages=2, grid=Grid(2, 2, 1)): Pace(0.22, 1.7, 0.45, 3.4),
    Tiling(64, 64, 64, stages=2, grid=Grid(2, 2, 1), fenced=False): Pace(0.3, 0.57, 0.099, 5.0),
    Tiling(128, 32, 32, stages=0, grid=Grid(4, 1, 1)): Pace(0.14, 0.85, 0.47, 2.0),
    Tiling(32, 64, 64, stages=0, grid=Grid(2, 2, 1)): Pace(0.19, 0.24, 0.22, 4.5),
    Tiling(64, 64, 192, stages=0, grid=Grid(2, 2, 2)): Pace(1.06, 2.0, 0.4, 5.9),
    Tiling(32, 64, 256, stages=0, grid=Grid(1, 2, 4), fenced=False): Pace(0.6, 0.87, 0.58, 3.6),
    Tiling(32, 32, 384, stages=0, grid=Grid(1, 1, 4), fenced=False): Pace(0.71, 0.24, 0.84, 3.7),
    Tiling(32, 32, 768, stages=0, grid=Grid(1, 1, 8)): Pace(1.88, 0.62, 0.97, 3.2),
    Tiling(16, 32, 256, stages=0, grid=Grid(1, 1, 4)): Pace(0.33, 0.15, 0.6, 3.3),
    Tiling(16, 32, 768, stages=0, grid=Grid(1, 1, 8)): Pace(1.48, 0.099, 0.5, 3.6),
    Tiling(8, 32, 1024, stages=0, grid=Grid(1, 1, 8)): Pace(1.08, 0.11, 1.4, 2.6),
}


def _build(problem: Problem, product: Product, weights: Value, tiling: Tiling) -> list[Launch]:
    builder = Builder(problem)
    Tiles(product.a, -2, tiling.m, tiling.k, HALF_RUN).generate(builder, "a", True)
    results = (*product.a.shape[:-1], product.columns)
    generate_tile_store(builder, results, _RESULT_RUN, product.to_anchor, (tiling.m, tiling.n))
    slot = builder.slot(problem.stored[weights], 16)
    builder.define(
        **{"LOAD_WEIGHTS(unit, constant)": f"LOAD_PAST({slot}, unit, constant)"},
        STAGED=tiling.stages > 0,
        FENCED=tiling.fenced,
    )
    tiling.define_grid(builder, SUBGROUP)
    builder.sizes(WEIGHT_BLOCKS=weights.shape[1], WEIGHT_GROUPS=weights.shape[6])
    groups = define_tiles(builder, product, tiling)
    return [builder.launch("matrix/fragment.slang", groups, subgroups=True)]


def _sample(graph: Graph) -> list[Value]:
    """Larger than any tile."""
    weights = np.random.default_rng(0).standard_normal((1096, 264))
    return [graph.input("a", (139, 1096), "float16") @ graph.constant(weights, "float16")]


@metacommand(
    matrix.MATMUL, convolution.CONV, sample=_sample, race=race, priority=1, speculative=True
)
def fragment_product(problem: Problem) -> Iterator[Candidate]:
    """It applies where the layout pass has `packed` the weights."""
    device, weights = problem.capabilities, base_of(problem.anchor.inputs[1])
    if weights.op is not PACK or weights.attrs["order"] != _PACKED_ORDER:
        return
    if not problem.is_half(*problem.anchor.inputs):
        return
    product = product_of(problem.anchor)
    counts = Counts.of(problem, product)
    for tiling in sorted(TILINGS, key=lambda t: TILINGS[t].time(t, counts)):
        if tiling.shared_memory <= device.shared_memory:
            build = functools.partial(_build, problem, product, weights, tiling)
            yield Candidate(str(tiling), build, any_size=True)
