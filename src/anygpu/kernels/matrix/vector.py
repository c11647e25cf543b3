"""The portable kernel for products with few rows, which take as long as reading their weights.

It can also compute a normalisation that its rows come from, and a second product of those rows
that its epilogue reads. `compiler/passes/few_rows.py` hands it such problems.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from anygpu.backends.base import Capabilities
from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Kind, Value, walk
from anygpu.ir.guards import Guards
from anygpu.ir.reshaping import reshape_index
from anygpu.ir.sizes import Index, Shape, Size
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.prefetch import Prefetcher
from anygpu.kernels.codegen.reader import widest_run
from anygpu.kernels.codegen.tiles import NUMBER_RUN
from anygpu.kernels.matrix.depthwise import is_depthwise
from anygpu.kernels.matrix.product import Product, generate_matrix_of, matrices_of, product_of
from anygpu.kernels.matrix.vector_weights import (
    FRAGMENT_RUN,
    Run,
    Storage,
    generate_weights,
    storage_of,
)
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import convolution, matrix, norms

MOST_ROWS = 4
MOST_NORMALISED = 6144  # elements of all the rows, which wait in shared memory

_THREADS = (32, 64, 96, 128, 192, 256)
_MOST_LOADS = 16  # of weights, that a thread has in flight
_MOST_WEIGHTS = 256  # that it multiplies in a step, times the rows, which bounds the unrolled code
_OFFERED = 6

# One core, for the model that ranks the tilings.
_MEMORY_CYCLES = 1100
_GROUP_CYCLES = 300
_LAUNCH_CYCLES = 100
_BYTES_A_CYCLE = 32
_OPERATIONS_A_CYCLE = 128
_REGISTERS_A_CORE = 65536
_GROUPS_A_CORE = 16
_BURST_BYTES = 64


def rows_held(anchor: Value, guards: Guards) -> int | None:
    """The rows that the kernel would compute for this product, or None if it does not apply."""
    is_product = anchor.op in matrix.MATMULS or (
        anchor.op is convolution.CONV and not is_depthwise(anchor)
    )
    if not is_product or anchor.dtype not in dtypes.FLOATS - {dtypes.float64}:
        return None
    product = product_of(anchor)
    if not all(isinstance(size, int) and size > 0 for size in (product.depth, product.columns)):
        return None
    if not guards.is_few(product.rows, MOST_ROWS):
        return None
    if isinstance(product.rows, int):
        return max(product.rows, 1)
    return 1 if guards.at_most(product.rows, 1) else MOST_ROWS


def further_kernels(problem: Problem) -> list[Value]:
    """What else in the problem would need a kernel of its own. No other kernel can take those."""
    inside = walk([problem.root], stop=lambda value: problem.source(value) is not None)
    computed = (x for x in inside if problem.source(x) is None and x is not problem.anchor)
    return [x for x in computed if x.op.kind is Kind.KERNEL]


@dataclass(frozen=True)
class Tiling:
    """A thread multiplies a piece of the weights at a time, and loads `turns` of them at once."""

    piece: Run
    turns: int
    threads: int
    across: int  # threads that lie side by side along the columns; the others split the depth
    inner: int  # consecutive threads that lie along the depth

    @property
    def slices(self) -> int:
        return self.threads // self.across

    @property
    def columns(self) -> int:
        return self.across * self.piece.columns

    def shuffled(self, subgroup: int) -> int:
        """How many slices a subgroup holds."""
        return max(min(self.inner, subgroup), subgroup // self.across, 1)

    def __str__(self) -> str:
        piece = f"{self.piece.depths}x{self.piece.columns}"
        return f"{piece}/{self.slices}x{self.across}/{self.turns}"


@dataclass(frozen=True)
class FewRows:
    product: Product
    anchors: list[Value]  # the problem's own, and then any other product of the same rows
    weights: list[Value]
    norm: Value | None
    storage: Storage
    batch: int
    rows: int
    depth: int
    columns: int

    def loads(self, piece: Run) -> int:
        return len(self.weights) * math.prod(piece) // math.prod(self.storage.run)

    def registers(self, piece: Run, turns: int) -> int:
        in_flight = 4 * self.loads(piece) + self.rows * piece.depths // 2
        return 32 + self.rows * piece.columns * len(self.weights) + turns * in_flight

    def shared_memory(self, tiling: Tiling, subgroup: int) -> int:
        parts = tiling.slices // tiling.shuffled(subgroup)
        partials = parts * tiling.columns * self.rows * len(self.weights)
        staged = (
            self.rows * (self.depth * 9 // 8 + 4) + tiling.threads if self.norm is not None else 0
        )
        return 4 * (partials + staged)

    def cycles(self, tiling: Tiling, cores: int) -> float:
        """A model of the busiest core's time, which latency, memory and arithmetic all bound."""
        piece, run, count = tiling.piece, self.storage.run, len(self.weights)
        groups = -(-self.batch * -(-self.columns // tiling.columns) // cores)
        steps = -(-self.depth // (piece.depths * tiling.slices * tiling.turns))
        sums = self.rows * piece.columns * count

        decoding = 3 if self.storage.quantised else 1
        a_piece = piece.depths * (sums + piece.columns * count * decoding + 2 * self.rows) + 20
        operations = steps * tiling.turns * a_piece + 2 * sums * tiling.shuffled(32).bit_length()
        operations += 100 + (
            30 * self.rows * self.depth // tiling.threads if self.norm is not None else 0
        )

        run_bytes = self.storage.bytes or 4
        burst = run_bytes * (tiling.inner * (tiling.across if run.columns > 1 else 1))
        moved = count * self.depth * tiling.columns * run_bytes / math.prod(run)
        moving = groups * moved / _BYTES_A_CYCLE * (1 + _BURST_BYTES / 2 / burst)

        registers = self.registers(piece, tiling.turns)
        resident = min(max(_REGISTERS_A_CORE // (tiling.threads * registers), 1), _GROUPS_A_CORE)
        waiting = -(-groups // resident) * (steps * _MEMORY_CYCLES + _GROUP_CYCLES + 3 * operations)
        working = groups * tiling.threads * operations / _OPERATIONS_A_CYCLE
        return math.hypot(waiting + groups * _LAUNCH_CYCLES, moving, working)

    def _arrangements(self) -> Iterator[tuple[Run, int, int]]:
        """Each piece, threads across and most inner threads with which neighbours load together."""
        run = self.storage.run
        if run == FRAGMENT_RUN:
            return ((Run(8, 4), across, 4) for across in (1, 2, 4, 8))
        if run.columns > 1 or run.depths == 1:
            piece = Run(widest_run(self.depth, 4), run.columns)
            return ((piece, across, 1) for across in (1, 2, 4, 8, 16, 32))
        choices = itertools.product((1, 2, 4), (1, 2, 4, 8, 16))
        return ((Run(run.depths, columns), across, 32) for columns, across in choices)

    def tilings(self, device: Capabilities) -> list[Tiling]:
        """The best for each width of tile and of piece, best first."""
        best = []
        for piece, across, inner in self._arrangements():
            weights = math.prod(piece) * len(self.weights) * self.rows
            most = min(_MOST_LOADS // self.loads(piece), _MOST_WEIGHTS // weights)
            while most > 1 and self.registers(piece, most) > device.registers:
                most -= 1
            options = []
            for threads in _THREADS:
                slices = threads // across
                needed = -(-self.depth // (piece.depths * slices))
                turns = -(-needed // -(-needed // max(most, 1)))
                tiling = Tiling(piece, turns, threads, across, math.gcd(inner, slices))
                if (
                    threads % max(device.subgroup, 1) == 0
                    and threads >= self.rows * tiling.columns // _result_run(self, tiling)
                    and self.shared_memory(tiling, device.subgroup) <= device.shared_memory
                ):
                    options.append((self.cycles(tiling, device.cores), str(tiling), tiling))
            best += sorted(options)[:1]
        return [tiling for *_, tiling in sorted(best)]


def _result_run(work: FewRows, tiling: Tiling) -> int:
    return widest_run(work.columns, min(tiling.columns, 2))


def _row_index(reader: Prefetcher, shape: Shape) -> Shape:
    """Where the lanes of `(batch, row, part)` lie."""
    *batch, rows, length = shape
    index = sizes.unravel(Index("batch", sizes.product(batch)), tuple(batch))
    part = Index("part", length // reader.width)
    return (*index, Index("row", rows), part * reader.width + reader.lane)


_PLACE = "int batch, int row, int part"


def _generate_rows(builder: Builder, work: FewRows, width: int) -> None:
    a, norm = work.product.a, work.norm
    reader, results = Prefetcher(builder, width), f"inout float values[{width}]"
    if norm is not None:
        source = Prefetcher(builder, width)
        index = reshape_index(_row_index(source, a.shape), a.shape, norm.shape)
        source.write_lanes("values", source.read(norm.inputs[0], index))
        source.finish_halves("source", _PLACE, results)
        reader.give(norm, "values")
        epsilon = builder.number(norm.attrs["epsilon"], dtypes.float32)
        builder.define(CENTER=norm.attrs["center"], EPSILON=epsilon, DEPTH=work.depth)
    reader.write_lanes("values", reader.read(a, _row_index(reader, a.shape)))
    reader.finish_halves("a", _PLACE, results)
    builder.define(NORMALISED=norm is not None, ITEM=width)


def _generate_epilogue(builder: Builder, work: FewRows, width: int) -> None:
    reader, product = Prefetcher(builder, width), work.product
    for number, other in enumerate(work.anchors[1:], 1):
        reader.give(other, f"results[{number}]")
    index = _row_index(reader, (*product.a.shape[:-1], product.columns))
    reader.write_epilogue(product.to_anchor(index), "results[0]")
    reader.finish_halves("epilogue", _PLACE, f"float results[{len(work.anchors)}][{width}]")
    builder.define(RESULT_RUN=width)


def fill_skeleton(builder: Builder, work: FewRows, tiling: Tiling, staged_run: int) -> Size:
    """All but the weights' loader. Returns the number of workgroups."""
    problem, product, piece = builder.problem, work.product, tiling.piece
    generate_matrix_of(builder)
    _generate_rows(builder, work, piece.depths if work.norm is None else staged_run)
    _generate_epilogue(builder, work, _result_run(work, tiling))
    builder.define(
        THREADS=tiling.threads,
        ACROSS=tiling.across,
        INNER=tiling.inner,
        SHUFFLED_SLICES=tiling.shuffled(problem.capabilities.subgroup),
        PIECE_K=piece.depths,
        PIECE_N=piece.columns,
        TURNS=tiling.turns,
        ONE_STEP=work.depth <= piece.depths * tiling.slices * tiling.turns,
        ROWS=work.rows,
        PRODUCTS=len(work.anchors),
        BATCHED=product.batch != 1,
    )
    tiles = -(-work.columns // tiling.columns)
    builder.sizes(
        PIECES=work.depth // piece.depths,
        COLUMNS=work.columns,
        TILES=tiles,
        REAL_ROWS=product.rows,
    )
    return product.batch * tiles * sizes.ceil_divide(product.rows, work.rows)


def _build(problem: Problem, work: FewRows, tiling: Tiling) -> list[Launch]:
    generate_weights(builder := Builder(problem), work.weights, work.storage.run)
    groups = fill_skeleton(builder, work, tiling, NUMBER_RUN)
    return [builder.launch("matrix/vector.slang", groups, subgroups=True)]


def few_rows_of(problem: Problem) -> FewRows | None:
    anchor, guards = problem.anchor, problem.guards
    if (rows := rows_held(anchor, guards)) is None:
        return None
    others = further_kernels(problem)
    anchors = [anchor, *(x for x in others if x.op is not norms.NORMALIZE)]
    norm = next((x for x in others if x.op is norms.NORMALIZE), None)

    product, weights = product_of(anchor), [*map(matrices_of, anchors)]
    counts = guards.roughly(product.batch), rows, *map(guards.fix, product.b.shape[-2:])
    return FewRows(product, anchors, weights, norm, storage_of(problem, weights), *counts)


@kernel(*matrix.MATMULS, convolution.CONV, priority=2)
def vector_product(problem: Problem) -> Iterator[Candidate]:
    if (work := few_rows_of(problem)) is not None:
        for tiling in work.tilings(problem.capabilities)[:_OFFERED]:
            build = functools.partial(_build, problem, work, tiling)
            registers = work.registers(tiling.piece, tiling.turns)
            yield Candidate(str(tiling), build, registers=registers)
