"""The meta-commands for 16-bit products with packed weights, on matrices of a known layout."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from anygpu.backends.base import Capabilities, MatrixShape
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Value
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.epilogue import generate_tile_store
from anygpu.kernels.codegen.passes import parameter
from anygpu.kernels.codegen.tiles import HALF_RUN, Tiles
from anygpu.kernels.matrix import codes
from anygpu.kernels.matrix.codes import BLOCK
from anygpu.kernels.matrix.cooperative import UNIT_BYTES, layer, operand_macros, race
from anygpu.kernels.matrix.estimate import Counts, Pace
from anygpu.kernels.matrix.product import (
    Product,
    define_tiles,
    generate_matrix_of,
    matrices_of,
    product_of,
)
from anygpu.kernels.matrix.split import Entry, ranked
from anygpu.kernels.matrix.subgroup_grid import Grid, GridTile
from anygpu.kernels.problem import PACK, Launch, Problem, base_of, pack
from anygpu.kernels.registry import Candidate, Offer, metacommand
from anygpu.ops import convolution, matrix, views

SUBGROUP = 32
_NARROW_SHAPE = MatrixShape(16, 8, 16, "float16", "float32")
_RESULT_RUN = 4

# How a block's depth and columns split, and the order of the parts that fragment.slang
# reads: group, block, half of the block, half of the group, g, t, and a lane's registers.
_DEPTH_PARTS, _COLUMN_PARTS = (4, 2, 2, 2), (8, 2, 2)
_PACKED_ORDER = (0, 6, 1, 3, 8, 7, 2, 4, 9, 5)


def has_fragments(device: Capabilities, dtype: DType) -> bool:
    """Only the devices whose layout fragments.slang assumes have a narrow shape too."""
    shapes = {MatrixShape(16, 16, 16, dtype.name, "float32"), _NARROW_SHAPE}
    return device.subgroup == SUBGROUP and shapes <= set(device.matrix_shapes)


def begin(problem: Problem, dtype: DType) -> Builder:
    """For a kernel on fragments.slang."""
    builder = Builder(problem, short_offsets=True)
    builder.define(**operand_macros(dtype.name))
    return builder


def packed(weights: Value) -> Value:
    """The same (*batch, depth, columns), as a view of a copy in the order of the fragments."""
    *batch, depth, columns = weights.shape
    blocks, groups = sizes.ceil_divide(depth, BLOCK), sizes.ceil_divide(columns, BLOCK)
    padded = views.pad(weights, [(0, blocks * BLOCK - depth), (0, groups * BLOCK - columns)])
    parts = (sizes.product(batch), blocks, *_DEPTH_PARTS, groups, *_COLUMN_PARTS)
    whole = views.reshape(pack(views.reshape(padded, parts), _PACKED_ORDER), padded.shape)
    return views.strided(whole, [0] * whole.rank, [1] * whole.rank, weights.shape)


@dataclass(frozen=True)
class Tiling(GridTile):
    """With two `stages` A goes through shared memory; with none, straight into registers."""

    turn: int = 1  # steps in a turn of the loop. Two save copies, and cost code

    @property
    def own(self) -> int:
        """The runs of results that a thread finishes."""
        return -(-self.m * self.n // (_RESULT_RUN * self.threads(SUBGROUP)))

    @property
    def at_once(self) -> int:
        """Of those, whose loads it starts together and whose parts pass through shared memory."""
        most = 8 if self.grid.k == 1 else _PARTIAL_UNITS // (self.grid.k * self.threads(SUBGROUP))
        return max(n for n in range(1, max(min(most, 8), 1) + 1) if self.own % n == 0)

    @property
    def shared_units(self) -> int:
        results = min(
            self.grid.k * self.at_once, self.m * self.n // (128 * self.grid.m * self.grid.n)
        )
        partials = results * self.threads(SUBGROUP) * (self.grid.k > 1)
        return max(self.stages * self.m * self.k // HALF_RUN, partials)


_PARTIAL_UNITS = 2048
_LINE_UNITS = 4  # that a miss brings into the cache
_STEPS_WORTH_WARMING, _MOST_TOUCHES = 16, 16
_MOST_WARMED, _TRIP_TO_MEMORY = 1 << 24, 0.7  # bytes, and the microseconds of a step with more

TILINGS = {
    Tiling(128, 256, 64, stages=2, grid=Grid(1, 8, 1)): Pace(1.3, 3.62, 0.01, 5.52),
    Tiling(96, 192, 64, stages=2, grid=Grid(1, 6, 1)): Pace(0.952, 2.85, 0.01, 7.22),
    Tiling(112, 128, 64, stages=2, grid=Grid(1, 4, 1)): Pace(0.598, 1.88, 0.465, 3.96),
    Tiling(96, 128, 64, stages=2, grid=Grid(1, 4, 1)): Pace(0.514, 1.61, 0.375, 3.64),
    Tiling(80, 128, 64, stages=2, grid=Grid(1, 4, 1)): Pace(0.437, 1.38, 0.355, 3.86),
    Tiling(128, 96, 32, stages=0, grid=Grid(4, 1, 1)): Pace(0.323, 1.32, 0.155, 4.47),
    Tiling(128, 64, 32, stages=0, grid=Grid(4, 1, 1), turn=2): Pace(0.208, 0.753, 0.161, 3.51),
    Tiling(128, 32, 32, stages=0, grid=Grid(4, 1, 1)): Pace(0.134, 0.299, 0.116, 3.86),
    Tiling(64, 64, 32, stages=0, grid=Grid(2, 2, 1), turn=2): Pace(0.135, 0.282, 0.151, 3.34),
    Tiling(32, 64, 64, stages=0, grid=Grid(2, 2, 1), turn=2): Pace(0.166, 0.304, 0.135, 3.31),
    Tiling(32, 64, 128, stages=0, grid=Grid(1, 1, 4), turn=2): Pace(0.236, 0.841, 0.144, 2.93),
    Tiling(32, 32, 128, stages=0, grid=Grid(1, 1, 4), turn=2): Pace(0.15, 0.362, 0.169, 2.59),
    Tiling(32, 32, 256, stages=0, grid=Grid(1, 1, 8), turn=2): Pace(0.369, 0.661, 0.01, 3.24),
    Tiling(16, 32, 256, stages=0, grid=Grid(1, 1, 4), turn=2): Pace(0.234, 0.111, 0.142, 2.8),
    Tiling(16, 32, 512, stages=0, grid=Grid(1, 1, 8), turn=2): Pace(0.503, 0.231, 0.0669, 2.83),
}
QUANTISED_TILINGS = {
    Tiling(128, 256, 64, stages=2, grid=Grid(1, 8, 1)): Pace(1.28, 3.94, 0.01, 0.01),
    Tiling(128, 128, 64, stages=2, grid=Grid(1, 4, 1)): Pace(0.698, 1.74, 0.509, 1.87),
    Tiling(96, 128, 128, stages=2, grid=Grid(1, 4, 1)): Pace(1.1, 1.05, 0.643, 4.25),
    Tiling(64, 256, 64, stages=2, grid=Grid(1, 4, 1)): Pace(0.74, 0.838, 0.374, 4.1),
    Tiling(64, 256, 128, stages=2, grid=Grid(1, 8, 1)): Pace(1.5, 1.88, 0.01, 4.68),
    Tiling(64, 128, 128, stages=2, grid=Grid(1, 4, 1)): Pace(0.777, 0.846, 0.475, 3.49),
    Tiling(64, 128, 128, stages=2, grid=Grid(1, 4, 2)): Pace(0.873, 1.78, 0.01, 4.21),
    Tiling(32, 128, 256, stages=2, grid=Grid(1, 4, 2)): Pace(1.07, 1.33, 0.204, 2.9),
    Tiling(32, 32, 256, stages=0, grid=Grid(1, 1, 8), turn=2): Pace(0.307, 0.914, 0.0848, 3.29),
    Tiling(16, 32, 512, stages=0, grid=Grid(1, 1, 8), turn=2): Pace(0.396, 0.243, 0.203, 3.43),
}


def _warm_cache(builder: Builder, units: int, tiling: Tiling, counts: Counts) -> None:
    tiles = counts.batch * -(-counts.rows // tiling.m) * -(-counts.columns // tiling.n)
    warmers = min(tiles, counts.cores)
    touches = -(-units // (_LINE_UNITS * max(warmers, 1) * tiling.threads(SUBGROUP)))
    repays = counts.depth >= _STEPS_WORTH_WARMING * tiling.k and touches <= _MOST_TOUCHES
    repays &= builder.problem.anchor.op is not matrix.INDEXED_MATMUL  # which reads only some
    builder.define(LINE_UNITS=_LINE_UNITS)
    builder.sizes(
        TOUCHES=touches * repays, WARMERS=warmers, WEIGHT_UNITS=units, NO_BITS=parameter(0)
    )


def _build(
    weights: Value, dtype: DType, whole: Product, tiling: Tiling, problem: Problem, product: Product
) -> list[Launch]:
    """`weights` is the packed constant, which may hold codes. `whole` has not been split."""
    tensor, builder = problem.stored[weights], begin(problem, dtype)
    Tiles(product.a, -2, tiling.m, tiling.k, HALF_RUN).generate(builder, "a", True)
    results = (*product.a.shape[:-1], product.columns)
    generate_tile_store(builder, results, _RESULT_RUN, product.to_anchor, (tiling.m, tiling.n))
    generate_matrix_of(builder)
    slot = builder.slot(tensor, UNIT_BYTES)
    builder.define(
        **{"LOAD_WEIGHTS(unit, constant)": f"LOAD_PAST({slot}, unit, constant)"},
        BITS=0,
        TILE_BLOCKS=tiling.k // BLOCK,
        STAGED=tiling.stages > 0,
        TURN=tiling.turn,
        AT_ONCE=tiling.at_once,
        SHARED_UNITS=tiling.shared_units,
        SPLIT=product.batch != whole.batch,
    )
    if tensor.dtype != dtype:
        codes.generate_codes(builder, [matrices_of(problem.anchor)])
    tiling.define_grid(builder, SUBGROUP)
    builder.sizes(
        BATCHES=whole.batch,
        WEIGHT_BLOCKS=sizes.ceil_divide(whole.depth, BLOCK),
        WEIGHT_GROUPS=sizes.ceil_divide(whole.columns, BLOCK),
        PART_BLOCKS=product.depth // BLOCK,
    )
    groups = define_tiles(builder, product, tiling)
    units = problem.guards.fix(weights.size) * tensor.dtype.itemsize // UNIT_BYTES
    _warm_cache(builder, units, tiling, Counts.of(problem, product))
    return [builder.launch("matrix/fragment.slang", groups, subgroups=True)]


def _ranked(
    problem: Problem, weights: Value, dtype: DType, tilings: Mapping[Tiling, Pace]
) -> Iterator[Candidate]:
    size = problem.guards.fix(weights.size) * problem.stored[weights].dtype.itemsize
    wait = _TRIP_TO_MEMORY * (size > _MOST_WARMED)
    build = functools.partial(_build, weights, dtype, product_of(problem.anchor))
    entries = [
        Entry(str(tiling), tiling, pace.waiting(wait), 0, functools.partial(build, tiling))
        for tiling, pace in tilings.items()
        if tiling.shared_units * UNIT_BYTES <= problem.capabilities.shared_memory
    ]
    return ranked(problem, entries)


def _offer(problem: Problem, dtype: DType) -> Iterator[Candidate]:
    """It applies where the layout pass has `packed` the weights."""
    weights = base_of(problem.anchor.inputs[1])
    is_packed = weights.op is PACK and weights.attrs["order"] == _PACKED_ORDER
    if is_packed and problem.operand_type(*problem.anchor.inputs[:2]) == dtype:
        yield from _ranked(problem, weights, dtype, TILINGS)


def _tested_in(dtype: str) -> Callable[[Offer], Offer]:
    return metacommand(
        *matrix.MATMULS,
        convolution.CONV,
        sample=lambda graph: layer(graph, dtype, 139, 264, 1104),  # larger than any tile
        race=functools.partial(race, dtype=dtype),
        priority=1,
        speculative=True,
    )


@_tested_in("float16")
def fragment_product(problem: Problem) -> Iterator[Candidate]:
    return _offer(problem, dtypes.float16)


@_tested_in("bfloat16")
def fragment_bfloat16_product(problem: Problem) -> Iterator[Candidate]:
    return _offer(problem, dtypes.bfloat16)


@metacommand(
    *matrix.MATMULS,
    sample=lambda graph: [*codes.layer(graph, 139, 264, 1120), *codes.layer(graph, 9, 32, 64, 8)],
    race=lambda graph: codes.layer(graph, 1024, 1024, 1024),
    priority=1,
    speculative=True,
)
def fragment_quantised_product(problem: Problem) -> Iterator[Candidate]:
    a, weights = problem.anchor.inputs[:2]
    if (words := codes.packed_words(problem, weights)) is not None and problem.is_half(a):
        yield from _ranked(problem, words, dtypes.float16, QUANTISED_TILINGS)


PRODUCTS = {dtypes.float16: fragment_product, dtypes.bfloat16: fragment_bfloat16_product}
