"""Chooses how threads share a reduction, and launches it."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Index, Shape, Size
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.function import Term
from anygpu.kernels.codegen.reader import Reader, widest_run
from anygpu.kernels.problem import Launch, Order, Problem, Stored, unravel_in_order
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import indexing, reductions, views

_THREADS = 256
_THREADS_TO_FILL_A_CORE = 1024
_LONGEST_UNROLLED = 49  # a 7×7 window
_LONGEST_ONE_STAGE = 16384
_FEWEST_COLUMNS = 16
_SMALLEST_SLICED = 1 << 20  # elements; fewer are read before a second dispatch would start
_LONGEST_SERIAL = 512  # a longer sum in one float32 would lose accuracy, and time


class _Places(NamedTuple):
    within: Value  # (outputs, slices, 1): where each slice's best lies in it
    share: Size  # the length of a slice


@dataclass(frozen=True)
class Reduction:
    """Reduce `source` over `axes`. The anchor has its other axes, and perhaps these with size 1."""

    source: Value
    how: str
    axes: tuple[int, ...]
    order: Order
    divisor: Size | None = None  # of a mean, if `source` holds partial sums
    places: _Places | None = None  # of an argmax, if `source` holds the best of each slice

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

    @property
    def identity(self) -> float:
        if self.how.endswith("max"):
            return dtypes.lowest(self.source.dtype)
        if self.how.endswith("min"):
            return dtypes.highest(self.source.dtype)
        return int(self.how == "prod")

    def loads(self, problem: Problem) -> tuple[bool, int]:
        """Whether a load's elements lie across outputs, and how many it has."""
        innermost = self.innermost()
        extent = 1 if innermost is None else self.source.shape[innermost]
        half = problem.target.dtype.itemsize <= 2 and self.source.dtype.itemsize <= 4
        return innermost not in self.axes, widest_run(extent, 8 if half else 4)

    def counts(self, across: bool, width: int) -> tuple[Size, Size]:
        """Of outputs and of the items of each, where a load's elements count as one."""
        outputs, items = self.count(self.kept), self.count(self.reduced)
        return (outputs // width, items) if across else (outputs, items // width)

    def rough_counts(self, problem: Problem, across: bool, width: int) -> tuple[int, int]:
        """It guards the numbers of elements, whose buckets other kernels share."""
        outputs, items = (problem.guards.roughly(self.count(x)) for x in (self.kept, self.reduced))
        return (outputs // width, items) if across else (outputs, items // width)

    def lanes(self, reader: Reader, across: bool) -> Shape:
        """The index of the elements of `item` of `output`."""
        width, (outputs, items) = reader.width, self.counts(across, reader.width)
        output, item = Index("output", outputs), Index("item", items)
        if across:
            return self.index(output * width + reader.lane, item)
        return self.index(output, item * width + reader.lane)

    def declare_loads(self, builder: Builder, across: bool, width: int) -> None:
        loader, number = Reader(builder, width), builder.type(self.source.dtype)
        loader.write_lanes("values", loader.read(self.source, self.lanes(loader, across)))
        loader.finish(f"void load_item(int output, int item, out {number} values[{width}])")


def idle_threads(problem: Problem, outputs: int) -> int:
    """That the device has for each output."""
    return problem.capabilities.cores * _THREADS_TO_FILL_A_CORE // max(outputs, 1)


def _build(
    problem: Problem, reduction: Reduction, across: bool, width: int, team: int
) -> list[Launch]:
    builder, source = Builder(problem), reduction.source
    number, result = builder.type(source.dtype), builder.type(problem.anchor.dtype)
    results = width if across else 1
    length = reduction.count(reduction.reduced)
    outputs, items = reduction.counts(across, width)
    reduction.declare_loads(builder, across, width)

    epilogue = Reader(builder, results)
    output = Index("output", outputs) * results + epilogue.lane
    if reduction.places is not None:
        (within, share), best = reduction.places, epilogue.lanes("results")
        part = epilogue.as_index(epilogue.let("int", best.code, best), within.shape[1])
        place = epilogue.read(within, (output, part, 0)).code
        epilogue.write_lanes("results", Term(f"{part.name} * {builder.size(share)} + {place}"))
    index = reduction.index(output, 0)
    epilogue.write_epilogue(index[: problem.anchor.rank], "results")
    epilogue.finish(f"void store_output(int output, {result} results[{results}])")

    short = team == 1 and isinstance(items, int) and items <= _LONGEST_UNROLLED
    builder.define(
        HOW=f"HOW_{reduction.how.upper()}",
        NUMBER=number,
        RESULT=result,
        IDENTITY=builder.number(reduction.identity, source.dtype),
        THREADS=_THREADS,
        TEAM=team,
        WIDTH=width,
        ACROSS=across,
        # Otherwise ITEMS is a parameter, up to which DXC refuses to unroll.
        UNROLL="UNROLL_FOR_SPEED" * (short and problem.specialised),
    )
    builder.sizes(
        OUTPUTS=outputs,
        ITEMS=items,
        LENGTH=length if reduction.divisor is None else reduction.divisor,
    )
    return [builder.launch("reduce/reduce.slang", sizes.ceil_divide(outputs, _THREADS // team))]


def candidates(problem: Problem, reduction: Reduction) -> Iterator[Candidate]:
    across, width = reduction.loads(problem)
    outputs, items = reduction.rough_counts(problem, across, width)
    idle = idle_threads(problem, outputs)
    # Along memory a team also makes the loads coalesce, so there it pays even on a full device.
    wanted = min(max(idle, items // _LONGEST_SERIAL, 1 if across else 32), items // 4)
    if isinstance(reduction.count(reduction.reduced), int) and across and items <= 25:
        wanted = 1
    for team in sorted((1, 8, 32, 256), key=lambda team: (team > max(wanted, 1), -team)):
        build = functools.partial(_build, problem, reduction, across, width, team)
        yield Candidate(f"team{team}", build)


def _in_two_stages(problem: Problem, reduction: Reduction, parts: int) -> list[Launch]:
    """Reduce each of `parts` slices of every row, and then the slices' results."""
    kept, reduced, anchor = reduction.kept, reduction.reduced, problem.anchor
    outputs, length = reduction.count(kept), reduction.count(reduced)
    share = sizes.round_up(sizes.ceil_divide(length, parts), 8)
    rows = views.reshape(views.transpose(reduction.source, (*kept, *reduced)), (outputs, length))
    rows = views.pad(rows, [(0, parts * share - length)], reduction.identity)
    rows = views.reshape(rows, (outputs, parts, share))

    how = "sum" if reduction.how == "mean" else reduction.how
    partial = rows.graph.add(
        anchor.op, [rows], anchor.dtype, (outputs, parts, 1), how=how, axes=(2,)
    )
    tensor = Stored.dense(dtypes.widened(anchor.dtype), partial.shape, (1, 2, 0))
    stored = {**problem.stored, partial: tensor}
    first = replace(problem, root=partial, anchor=partial, path=(), target=tensor)
    order = (0, 1, 2) if reduction.innermost() in reduced else (1, 2, 0)
    launches = next(candidates(first, Reduction(rows, how, (2,), order))).build()

    axes = (*kept, *reduced)
    is_place = anchor.op is reductions.ARG_REDUCE
    results = indexing.take_along(rows, partial, 2) if is_place else partial
    results = views.reshape(results, (*(anchor.shape[axis] for axis in axes), parts))
    results = views.transpose(results, (*map(axes.index, range(anchor.rank)), anchor.rank))
    places = _Places(partial, share) if is_place else None
    rest = Reduction(
        results, reduction.how, (anchor.rank,), (anchor.rank, *reduction.order), length, places
    )
    return launches + next(candidates(replace(problem, stored=stored), rest)).build()


def _parts_of_columns(columns: int, length: int, cores: int) -> int:
    """For sums down a tall matrix, such as a batch norm's or a bias's gradient.

    The members of a large team would read far apart, so slices with small teams fill the device.
    """
    if columns * length < _SMALLEST_SLICED:
        return 1
    wanted = min(cores * _THREADS_TO_FILL_A_CORE // (2 * columns), length // 64)
    return 1 << wanted.bit_length() - 1 if wanted >= 4 else 1


@kernel(reductions.REDUCE, reductions.ARG_REDUCE)
def reduce(problem: Problem) -> Iterator[Candidate]:
    anchor, (source,) = problem.anchor, problem.anchor.inputs
    reduction = Reduction(source, anchor.attrs["how"], anchor.attrs["axes"], problem.orders[source])

    # A workgroup for each output would leave most of the device idle.
    outputs = problem.guards.roughly(reduction.count(reduction.kept))
    length = problem.guards.roughly(reduction.count(reduction.reduced))
    cores = problem.capabilities.cores
    parts = 0
    if reduction.innermost() in reduction.kept and outputs >= _FEWEST_COLUMNS:
        parts = _parts_of_columns(outputs, length, cores)
    elif length > _LONGEST_ONE_STAGE and outputs < 4 * cores:
        parts = 16 if outputs >= cores or length <= 16 * _LONGEST_ONE_STAGE else 256
    if parts > 1:
        yield Candidate(
            f"parts{parts}", functools.partial(_in_two_stages, problem, reduction, parts)
        )
    yield from candidates(problem, reduction)
