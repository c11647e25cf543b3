"""The meta-commands for 16-bit and int8 products with packed weights, on 16×8 matrices."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from anygpu.backends.base import Capabilities
from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Value
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.epilogue import generate_tile_store
from anygpu.kernels.codegen.tiles import Tiles
from anygpu.kernels.matrix.cooperative import UNIT_BYTES, layer, operand_macros, race, shapes_for
from anygpu.kernels.matrix.estimate import Pace
from anygpu.kernels.matrix.product import Product, define_tiles
from anygpu.kernels.matrix.split import Entry, ranked
from anygpu.kernels.matrix.subgroup_grid import Grid, GridTile
from anygpu.kernels.problem import PACK, Launch, Problem, base_of, pack
from anygpu.kernels.registry import Candidate, Offer, metacommand
from anygpu.ops import convolution, matrix, views

SUBGROUP = 32
_BLOCK_BYTES = 64  # of the depth
_GROUP = 32  # columns
_RESULT_RUN = 4

# How a block's words and a group's columns split, and the order of the parts that fragment.slang
# reads: group, block, half of the block, half of the group, g, t, and a lane's registers.
_WORD_PARTS, _COLUMN_PARTS = (4, 2, 2), (8, 2, 2)
_PACKED_ORDER = (0, 6, 1, 3, 8, 7, 2, 4, 9, 5)


def has_fragments(device: Capabilities, dtype: DType) -> bool:
    wanted = (16, 8, _BLOCK_BYTES // 2 // dtype.itemsize)
    shapes = ((shape.m, shape.n, shape.k) for shape in shapes_for(device, dtype))
    return device.subgroup == SUBGROUP and wanted in shapes


def _in_a_word(weights: Value) -> int:
    return 4 if weights.dtype == dtypes.int8 else 2


def packed(weights: Value) -> Value:
    """The same (*batch, depth, columns), as a view of a copy in the order of the fragments."""
    (*batch, depth, columns), block = weights.shape, _BLOCK_BYTES // 4 * _in_a_word(weights)
    blocks, groups = sizes.ceil_divide(depth, block), sizes.ceil_divide(columns, _GROUP)
    padded = views.pad(weights, [(0, blocks * block - depth), (0, groups * _GROUP - columns)])
    parts = (
        sizes.product(batch),
        blocks,
        *_WORD_PARTS,
        _in_a_word(weights),
        groups,
        *_COLUMN_PARTS,
    )
    whole = views.reshape(pack(views.reshape(padded, parts), _PACKED_ORDER), padded.shape)
    return views.strided(whole, [0] * whole.rank, [1] * whole.rank, weights.shape)


@dataclass(frozen=True)
class Tiling(GridTile):
    """With two `stages` A goes through shared memory; with none, straight into registers."""

    ring: int  # the steps whose operands a thread holds
    overlap: int = 2
    put_at: float = 0.5
    itemsize: int = 2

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
        return max(self.stages * self.m * self.k * self.itemsize // UNIT_BYTES, partials)

    def __str__(self) -> str:
        return f"{super().__str__()}/{self.ring}"


_PARTIAL_UNITS = 2048

TILINGS = {
    Tiling(128, 256, 64, 2, Grid(1, 8, 1), 1): Pace(1.17, 6.4, 0.85, 2.2),
    Tiling(64, 128, 32, 2, Grid(1, 4, 1), 2): Pace(0.18, 1.5, 0.44, 2.5),
    Tiling(32, 64, 256, 0, Grid(1, 2, 4), 1): Pace(0.6, 0.87, 0.58, 3.6),
}


def _build(weights: Value, tiling: Tiling, problem: Problem, product: Product) -> list[Launch]:
    builder, tensor = Builder(problem), problem.stored[weights]
    run, block = (size // tensor.dtype.itemsize for size in (UNIT_BYTES, _BLOCK_BYTES))
    Tiles(product.a, -2, tiling.m, tiling.k, run).generate(builder, "a", True)
    results = (*product.a.shape[:-1], product.columns)
    generate_tile_store(builder, results, _RESULT_RUN, product.to_anchor, (tiling.m, tiling.n))
    batches, blocks = weights.shape[:2]
    runs = tiling.k // block // tiling.grid.k * tiling.m // tiling.grid.m // 8
    overlap = min(tiling.overlap, runs)
    slot = builder.slot(tensor, UNIT_BYTES)
    builder.define(
        **operand_macros(tensor.dtype.name),
        **{"LOAD_WEIGHTS(unit, constant)": f"LOAD_PAST({slot}, unit, constant)"},
        TILE_BLOCKS=tiling.k // block,
        STAGED=tiling.stages > 0,
        RING=tiling.ring,
        OVERLAP=overlap,
        PUT_AT=min(int(runs * tiling.put_at), runs - overlap),
        AT_ONCE=tiling.at_once,
        SHARED_UNITS=tiling.shared_units,
        FUSES_MULTIPLY_ADD=True,  # as the only hardware with this layout does
        SPLIT=product.batch != batches,
    )
    tiling.define_grid(builder, SUBGROUP)
    builder.sizes(
        BATCHES=batches,
        WEIGHT_BLOCKS=blocks,
        WEIGHT_GROUPS=weights.shape[6],
        PART_BLOCKS=product.depth // block,
    )
    groups = define_tiles(builder, product, tiling)
    return [builder.launch("matrix/fragment.slang", groups, subgroups=True)]


def _offer(problem: Problem, dtype: DType) -> Iterator[Candidate]:
    """It applies where the layout pass has `packed` the weights."""
    device, weights = problem.capabilities, base_of(problem.anchor.inputs[1])
    if weights.op is not PACK or weights.attrs["order"] != _PACKED_ORDER:
        return
    if problem.operand_type(*problem.anchor.inputs) != dtype:
        return
    entries = []
    for usual, pace in TILINGS.items():
        if usual.shared_units * UNIT_BYTES <= device.shared_memory:
            tiling = replace(usual, k=usual.k * 2 // dtype.itemsize, itemsize=dtype.itemsize)
            build = functools.partial(_build, weights, tiling)
            entries.append(Entry(str(tiling), tiling, pace, 0, build))
    yield from ranked(problem, entries)


def _tested_in(dtype: str) -> Callable[[Offer], Offer]:
    return metacommand(
        matrix.MATMUL,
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


@_tested_in("int8")
def fragment_integer_product(problem: Problem) -> Iterator[Candidate]:
    return _offer(problem, dtypes.int8)


PRODUCTS = {
    dtypes.float16: fragment_product,
    dtypes.bfloat16: fragment_bfloat16_product,
    dtypes.int8: fragment_integer_product,
}
