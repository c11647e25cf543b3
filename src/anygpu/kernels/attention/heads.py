"""The generated parts that the attention kernels share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Op, Value
from anygpu.ir.sizes import Index, Shape, Size
from anygpu.kernels.codegen import scalars
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.epilogue import generate_tile_store
from anygpu.kernels.codegen.function import Term
from anygpu.kernels.codegen.reader import Reader, scattered, widest_run
from anygpu.kernels.codegen.tiles import Tiles
from anygpu.ops import elementwise
from anygpu.ops.attend import Result, Step, run_steps

# Deeper heads do not fit in shared memory, so their attention is decomposed.
DEEPEST_HEAD = 256
RANGE_BYTES = 16  # of shared memory, for query_block.slang
_SCALES = (1e-6, 1e6)  # within which it does not matter when the scores are scaled


@dataclass(frozen=True)
class Blocks:
    """What a workgroup holds at once. The depths are padded to what the kernel needs."""

    queries: int
    keys: int
    depth: int
    value_depth: int

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys}"


def _stepped(
    reader: Reader, steps: Sequence[Step], score: Term, index: Shape, before: Sequence[Step] = ()
) -> Term:
    def call(op: Op, terms: list[Term]) -> Term:
        code = scalars.pointwise(op, dtypes.float32, dtypes.float32, [term.code for term in terms])
        return reader.let("float", code, *terms)

    first = 3 + sum(step.others for step in before)
    operands = reader.problem.anchor.inputs[first:][: sum(step.others for step in steps)]
    return run_steps(steps, score, [reader.read(x, index) for x in operands], call)


def result_of(anchor: Value) -> Result:
    return Result(anchor.attrs.get("result", Result.MEAN))


def _score_and_factor(reader: Reader, steps: Sequence[Step], index: Shape) -> tuple[Term, Term]:
    count = reader.problem.anchor.attrs.get("factor_steps", 0)
    score = _stepped(reader, steps[count:], reader.lanes("scores"), index, steps[:count])
    factor = _stepped(reader, steps[:count], reader.lanes("seconds"), index) if count else Term("1")
    return score, factor


def adjusted(reader: Reader, score: Term, index: Shape) -> Term:
    """The score at `index`, after the steps, and hidden if it lies outside its query's range."""
    anchor = reader.problem.anchor
    score = _stepped(reader, anchor.attrs["steps"], score, index)
    if not anchor.attrs.get("ranged"):
        return score
    key, (first, end) = (
        reader.integer(index[-1]),
        (reader.read(x, index) for x in anchor.inputs[-2:]),
    )
    seen = f"and({first.code} <= {key.code}, {key.code} < {end.code})"
    return reader.let("float", f"select({seen}, {score.code}, -INFINITY)", score, key, first, end)


def _split_scale(anchor: Value) -> tuple[Sequence[Step], float]:
    """The steps, less a last one that only scales, which the softmax does for nothing."""
    steps = anchor.attrs["steps"]
    if steps and steps[-1].op is elementwise.multiply.op and result_of(anchor) is Result.MEAN:
        factor = elementwise.constant_number(anchor.inputs[2 + sum(x.others for x in steps)])
        if factor is not None and _SCALES[0] < factor < _SCALES[1]:
            return steps[:-1], factor
    return steps, 1


def _generate_scores(builder: Builder, blocks: Blocks, run: int) -> None:
    """Declare what query_block.slang needs."""
    problem, anchor = builder.problem, builder.problem.anchor
    (*batch, queries, _), keys = anchor.shape, anchor.inputs[1].shape[-2]
    steps, scale = _split_scale(anchor)
    has_factors = bool(anchor.attrs.get("factor_steps"))
    row = sizes.unravel(Index("batch", sizes.product(batch)), tuple(batch))
    row += (Index("query", queries),)

    def generate(reader: Reader) -> None:
        key = Index("part", keys // reader.width) * reader.width + reader.lane
        score, factor = _score_and_factor(reader, steps, (*row, key))
        if result_of(anchor) is Result.SUM:  # no softmax follows, so the score becomes its weight
            code = f"exp2({score.code} * {math.log2(math.e)}) * {factor.code}"
            score = reader.let("float", code, score, factor)
        elif has_factors:
            reader.write_lanes("seconds", factor)
        reader.write_lanes("scores", score)

    # Where a run would be loaded lane by lane, shorter ones may not be.
    widths = [width for width in (8, 4, 2) if width <= widest_run(keys, run)]
    width = next((x for x in widths if not scattered(problem, x, generate)), max([1, *widths]))
    generate(reader := Reader(builder, width))
    arrays = f"inout float scores[{width}], inout float seconds[{width}]"
    reader.finish(f"void adjust_part(int batch, int query, int part, {arrays})")

    if ranged := anchor.attrs.get("ranged", False):
        reader = Reader(builder, 1)
        first, end = (reader.read(x, (*row, 0)).code for x in anchor.inputs[-2:])
        reader.after.append(f"return int2({first}, {end});")
        reader.finish("int2 load_range(int batch, int query)")
    half = problem.guards.fix(anchor.inputs[0].shape[-1]) // 2 * has_factors
    builder.define(RANGED=ranged, SCORE_PART=width, SECOND_DEPTH=half)
    builder.sizes(RAGGED_KEYS=int(not sizes.is_multiple(keys, blocks.keys)))
    define_softmax(builder, scale)


def define_softmax(builder: Builder, scale: float = 1) -> None:
    """What running.slang needs, for scores that are yet to be multiplied by `scale`."""
    attrs = builder.problem.anchor.attrs
    builder.define(SCORE_SCALE=builder.number(scale * math.log2(math.e), dtypes.float32))
    builder.define(GIVES=f"GIVES_{result_of(builder.problem.anchor).name}")
    builder.define(ZERO_MASKED=attrs["zero_masked"], ZERO_NAN=attrs["zero_nan"])


def fill_attention(builder: Builder, blocks: Blocks, run: int) -> Size:
    """Generate the loaders, the scores and the epilogue. Returns the number of workgroups."""
    anchor = builder.problem.anchor
    q, k, v = anchor.inputs[:3]
    Tiles(q, -2, blocks.queries, blocks.depth, run).generate(builder, "q", True)
    Tiles(k, -2, blocks.keys, blocks.depth, run).generate(builder, "k", True)
    Tiles(v, -2, blocks.keys, blocks.value_depth, run, summed=True).generate(builder, "v", True)
    _generate_scores(builder, blocks, run)
    generate_tile_store(builder, anchor.shape, run, lambda index: index)
    builder.define(
        BLOCK_QUERIES=blocks.queries,
        BLOCK_KEYS=blocks.keys,
        DEPTH=blocks.depth,
        VALUE_DEPTH=blocks.value_depth,
    )
    per_head = sizes.ceil_divide(q.shape[-2], blocks.queries)
    heads = sizes.product(q.shape[:-2])
    builder.sizes(QUERIES=q.shape[-2], KEYS=k.shape[-2], HEADS=heads, BLOCKS_PER_HEAD=per_head)
    return heads * per_head
