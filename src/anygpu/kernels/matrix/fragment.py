"""The meta-command for float16 products with packed weights, on 16×8×16 matrices."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from anygpu import ops
from anygpu.backends.base import Capabilities, MatrixShape
from anygpu.ir import sizes
from anygpu.ir.graph import Graph, Value
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.epilogue import generate_tile_store
from anygpu.kernels.codegen.tiles import HALF_RUN, Tiles
from anygpu.kernels.matrix.estimate import Counts, Pace
from anygpu.kernels.matrix.product import Product, Tile, define_tiles, product_of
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
class Tiling(Tile):
    """With two `stages` A goes through shared memory; with none, straight into registers."""

    subgroups_m: int
    subgroups_n: int
    subgroups_k: int
    pace: Pace

    @property
    def threads(self) -> int:
        return self.subgroups_m * self.subgroups_n * self.subgroups_k * SUBGROUP

    @property
    def shared_memory(self) -> int:
        partials = 4 * self.m * self.n * self.subgroups_k if self.subgroups_k > 1 else 0
        return self.stages // 2 * 2 * self.m * self.k * 2 + partials

    def __str__(self) -> str:
        grid = f"{self.subgroups_m}x{self.subgroups_n}x{self.subgroups_k}"
        return f"{self.m}x{self.n}x{self.k}/{grid}/{self.stages}"


def _guess(m: int, n: int, k: int, stages: int, a: int, b: int, c: int) -> Tiling:
    step = math.hypot(m * n * k / 1300, (m + n) * k / 20) / 1750
    return Tiling(m, n, k, stages, a, b, c, Pace(step, m * n / 8000, 0.4, 1.5))


TILINGS = [
    _guess(*x)
    for x in [
        (128, 256, 32, 2, 2, 4, 1),
        (128, 256, 32, 3, 2, 4, 1),
        (128, 256, 64, 2, 1, 8, 1),
        (128, 256, 64, 3, 1, 8, 1),
        (96, 256, 64, 2, 1, 8, 1),
        (96, 256, 64, 3, 1, 8, 1),
        (192, 128, 64, 2, 2, 4, 1),
        (128, 128, 32, 2, 2, 4, 1),
        (128, 128, 32, 3, 2, 4, 1),
        (128, 128, 64, 2, 2, 4, 1),
        (128, 128, 32, 2, 2, 2, 1),
        (128, 128, 32, 3, 2, 2, 1),
        (128, 128, 32, 2, 1, 4, 1),
        (128, 128, 32, 3, 1, 4, 1),
        (96, 128, 64, 2, 1, 4, 1),
        (96, 128, 64, 3, 1, 4, 1),
        (96, 128, 32, 3, 1, 4, 1),
        (64, 256, 32, 3, 1, 4, 1),
        (64, 256, 32, 2, 1, 4, 1),
        (64, 128, 64, 2, 1, 4, 1),
        (64, 128, 64, 3, 1, 4, 1),
        (64, 128, 32, 3, 1, 4, 1),
        (128, 64, 32, 3, 2, 2, 1),
        (128, 64, 32, 2, 2, 2, 1),
        (64, 64, 64, 3, 2, 2, 1),
        (64, 64, 64, 2, 2, 2, 1),
        (32, 128, 64, 3, 1, 4, 1),
        (64, 64, 128, 3, 2, 2, 1),
        (128, 64, 32, 1, 4, 1, 1),
        (128, 32, 32, 1, 4, 1, 1),
        (128, 32, 64, 0, 4, 1, 1),
        (32, 64, 64, 1, 2, 2, 1),
        (64, 64, 192, 1, 2, 2, 2),
        (128, 32, 192, 1, 4, 1, 2),
        (32, 64, 384, 1, 1, 2, 4),
        (32, 64, 256, 0, 1, 2, 4),
        (64, 32, 384, 1, 2, 1, 4),
        (32, 32, 128, 1, 1, 1, 4),
        (32, 32, 384, 1, 1, 1, 4),
        (32, 32, 384, 0, 1, 1, 4),
        (32, 32, 768, 1, 1, 1, 8),
        (16, 32, 256, 1, 1, 1, 4),
        (16, 32, 768, 1, 1, 1, 8),
        (16, 32, 1024, 1, 1, 1, 16),
        (8, 32, 1024, 1, 1, 1, 8),
    ]
]


def _build(problem: Problem, product: Product, weights: Value, tiling: Tiling) -> list[Launch]:
    builder = Builder(problem)
    Tiles(product.a, -2, tiling.m, tiling.k, HALF_RUN).generate(builder, "a", True)
    results = (*product.a.shape[:-1], product.columns)
    generate_tile_store(builder, results, _RESULT_RUN, product.to_anchor, (tiling.m, tiling.n))
    slot = builder.slot(problem.stored[weights], 16)
    builder.define(
        **{"LOAD_WEIGHTS(unit, constant)": f"LOAD_PAST({slot}, unit, constant)"},
        THREADS=tiling.threads,
        STAGED=tiling.stages > 1,
        FENCED=tiling.stages % 2,
        SUBGROUPS_M=tiling.subgroups_m,
        SUBGROUPS_N=tiling.subgroups_n,
        SUBGROUPS_K=tiling.subgroups_k,
    )
    builder.sizes(WEIGHT_BLOCKS=weights.shape[1], WEIGHT_GROUPS=weights.shape[6])
    groups = define_tiles(builder, product, tiling)
    return [builder.launch("matrix/fragment.slang", groups, subgroups=True)]


def _sample(graph: Graph) -> list[Value]:
    weights = np.random.default_rng(0).standard_normal((200, 88))
    return [ops.matmul(graph.input("a", (75, 200), "float16"), graph.constant(weights, "float16"))]


@metacommand(matrix.MATMUL, convolution.CONV, sample=_sample, priority=1, speculative=True)
def fragment_product(problem: Problem) -> Iterator[Candidate]:
    """It applies where the layout pass has `packed` the weights."""
    device, weights = problem.capabilities, base_of(problem.anchor.inputs[1])
    if weights.op is not PACK or weights.attrs["order"] != _PACKED_ORDER:
        return
    if not problem.is_half(*problem.anchor.inputs):
        return
    product = product_of(problem.anchor)
    counts = Counts.of(problem, product)
    for tiling in sorted(TILINGS, key=lambda t: t.pace.time(t, counts)):
        if tiling.shared_memory <= device.shared_memory and tiling.threads <= device.threads:
            build = functools.partial(_build, problem, product, weights, tiling)
            yield Candidate(str(tiling), build)
