"""Chooses how threads share a reduction, and launches it."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Index, Shape, Size
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.reader import Reader, widest_run
from anygpu.kernels.problem import Launch, Order, Problem, unravel_in_order
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import reductions

_THREADS = 256
_THREADS_TO_FILL_A_CORE = 1024
_LONGEST_UNROLLED = 49  # a 7×7 window
_LONGEST_SERIAL = 512  # a longer sum in one float32 would lose accuracy, and time


@dataclass(frozen=True)
class Reduction:
    """Reduce `source` over `axes`. The anchor has its other axes, and perhaps these with size 1."""

    source: Value
    how: str
    axes: tuple[int, ...]
    order: Order

    @property
    def kept(self) -> Order:
        return tuple(axis for axis in self.order if axis not in self.axes)

    @property
    def reduced(self) -> Order:
        return tuple(axis for axis in self.order if axis in self.axes)

    def count(self, axes: Order) -> Size:
        return sizes.product(self.source.shape[axis] for axis in axes)

    def index(self, output: Size, item: Size) -> Shape:
        index = unravel_in_order(output, self.source.shape, self.kept)
        index |= unravel_in_order(item, self.source.shape, self.reduced)
        return tuple(index[axis] for axis in range(self.source.rank))

    def innermost(self) -> int | None:
        return next((a for a in reversed(self.order) if self.source.shape[a] != 1), None)


def _identity(reduction: Reduction) -> float:
    if reduction.how.endswith("max"):
        return dtypes.lowest(reduction.source.dtype)
    if reduction.how.endswith("min"):
        return dtypes.highest(reduction.source.dtype)
    return int(reduction.how == "prod")


def _build(
    problem: Problem, reduction: Reduction, across: bool, width: int, team: int
) -> list[Launch]:
    builder, source = Builder(problem), reduction.source
    number, result = builder.type(source.dtype), builder.type(problem.anchor.dtype)
    results = width if across else 1
    length = reduction.count(reduction.reduced)
    outputs, items = reduction.count(reduction.kept) // results, length // (width // results)
    output, item = Index("output", outputs), Index("item", items)

    loader = Reader(builder, width)
    at = (output * width + loader.lane, item) if across else (output, item * width + loader.lane)
    loader.write_lanes("values", loader.read(source, reduction.index(*at)))
    loader.finish(f"void load_item(int output, int item, out {number} values[{width}])")

    epilogue = Reader(builder, results)
    index = reduction.index(output * results + epilogue.lane, 0)
    epilogue.write_epilogue(index[: problem.anchor.rank], "results")
    epilogue.finish(f"void store_output(int output, {result} results[{results}])")

    short = team == 1 and isinstance(items, int) and items <= _LONGEST_UNROLLED
    builder.define(
        HOW=f"HOW_{reduction.how.upper()}",
        NUMBER=number,
        RESULT=result,
        IDENTITY=builder.number(_identity(reduction), source.dtype),
        THREADS=_THREADS,
        TEAM=team,
        WIDTH=width,
        ACROSS=across,
        UNROLL="UNROLL_FOR_SPEED" * short,
    )
    builder.sizes(OUTPUTS=outputs, ITEMS=items, LENGTH=length)
    return [builder.launch("reduce/reduce.slang", sizes.ceil_divide(outputs, _THREADS // team))]


def candidates(problem: Problem, reduction: Reduction) -> Iterator[Candidate]:
    source, guards = reduction.source, problem.guards
    innermost = reduction.innermost()
    across = innermost not in reduction.axes
    extent = 1 if innermost is None else source.shape[innermost]
    half = problem.target.dtype.itemsize <= 2 and source.dtype.itemsize <= 4
    width = widest_run(extent, 8 if half else 4)

    outputs = guards.roughly(reduction.count(reduction.kept)) // (width if across else 1)
    items = guards.roughly(reduction.count(reduction.reduced)) // (1 if across else width)
    idle = problem.capabilities.cores * _THREADS_TO_FILL_A_CORE // max(outputs, 1)
    # Along memory a team also makes the loads coalesce, so there it pays even on a full device.
    wanted = min(max(idle, items // _LONGEST_SERIAL, 1 if across else 32), items // 4)
    if isinstance(reduction.count(reduction.reduced), int) and across and items <= 25:
        wanted = 1
    for team in sorted((1, 8, 32, 256), key=lambda team: (team > max(wanted, 1), -team)):
        build = functools.partial(_build, problem, reduction, across, width, team)
        yield Candidate(f"team{team}", build)


@kernel(reductions.REDUCE, reductions.ARG_REDUCE)
def reduce(problem: Problem) -> Iterator[Candidate]:
    anchor, (source,) = problem.anchor, problem.anchor.inputs
    how, axes = anchor.attrs["how"], anchor.attrs["axes"]
    return candidates(problem, Reduction(source, how, axes, problem.orders[source]))
