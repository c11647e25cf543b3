"""The generated parts that the attention kernels share."""

from dataclasses import dataclass

from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Op
from anygpu.ir.sizes import Index, Shape, Size
from anygpu.kernels.codegen import scalars
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.epilogue import generate_tile_store
from anygpu.kernels.codegen.function import Mask, Term, all_of
from anygpu.kernels.codegen.reader import Reader
from anygpu.kernels.codegen.tiles import Tiles
from anygpu.ops.attend import run_steps

# Deeper heads do not fit in shared memory, so their attention is decomposed.
DEEPEST_HEAD = 256


@dataclass(frozen=True)
class Blocks:
    """What a workgroup holds at once. The depths are padded to what the kernel needs."""

    queries: int
    keys: int
    depth: int
    value_depth: int

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys}"


def adjusted(reader: Reader, score: Term, index: Shape, mask: Mask = ()) -> Term:
    """The score at `index`, after the steps."""
    anchor = reader.problem.anchor

    def call(op: Op, terms: list[Term]) -> Term:
        code = scalars.pointwise(op, dtypes.float32, dtypes.float32, [term.code for term in terms])
        return reader.let("float", code, *terms)

    operands = [reader.read(x, index, mask) for x in anchor.inputs[3:]]
    return run_steps(anchor.attrs["steps"], score, operands, call)


def _generate_scores(builder: Builder, blocks: Blocks, run: int) -> None:
    """Declare `adjust_scores`, which applies the steps and masks the keys beyond the last."""
    q, k = builder.problem.anchor.inputs[:2]
    *batch, queries, _ = q.shape
    keys = k.shape[-2]

    reader = Reader(builder, run)
    query = Index("query", queries)
    key = Index("keys", sizes.ceil_divide(keys, run)) * run + reader.lane
    real: Mask = () if sizes.is_multiple(keys, blocks.keys) else reader.inside(key, keys)
    index = (*sizes.unravel(Index("batch", sizes.product(batch)), tuple(batch)), query, key)

    score = adjusted(reader, Term("scores[lane]", True), index, real)
    reader.write_lanes("scores", Term(f"select({all_of(real)}, {score.code}, -INFINITY)"))
    reader.finish(f"void adjust_scores(int batch, int query, int keys, inout float scores[{run}])")


def define_void_rows(builder: Builder) -> None:
    attrs = builder.problem.anchor.attrs
    builder.define(ZERO_MASKED=attrs["zero_masked"], ZERO_NAN=attrs["zero_nan"])


def fill_attention(builder: Builder, blocks: Blocks, run: int) -> Size:
    """Generate the loaders, the scores and the epilogue. Returns the number of workgroups."""
    anchor = builder.problem.anchor
    q, k, v = anchor.inputs[:3]
    Tiles(q, -2, blocks.queries, blocks.depth, run).generate(builder, "q", True)
    Tiles(k, -2, blocks.keys, blocks.depth, run).generate(builder, "k", True)
    Tiles(v, -2, blocks.keys, blocks.value_depth, run).generate(builder, "v", True)
    _generate_scores(builder, blocks, run)
    generate_tile_store(builder, anchor.shape, run, lambda index: index)
    builder.define(
        BLOCK_QUERIES=blocks.queries,
        BLOCK_KEYS=blocks.keys,
        DEPTH=blocks.depth,
        VALUE_DEPTH=blocks.value_depth,
    )
    define_void_rows(builder)
    per_head = sizes.ceil_divide(q.shape[-2], blocks.queries)
    builder.sizes(QUERIES=q.shape[-2], KEYS=k.shape[-2], BLOCKS_PER_HEAD=per_head)
    return sizes.product(q.shape[:-2]) * per_head
