"""Softmax and normalisation in passes, for rows that are few and long or lie across memory.

Workgroups find the statistics of parts of many rows at once, in the order of memory. A second pass
combines the parts, and a third maps the elements.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Index, Shape, Size, next_power_of_two
from anygpu.kernels.codegen import memory
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.function import Function
from anygpu.kernels.codegen.prefetch import Prefetcher
from anygpu.kernels.codegen.reader import widest_run
from anygpu.kernels.problem import Launch, Order, Problem, Stored, unravel_in_order
from anygpu.kernels.registry import Candidate, kernel
from anygpu.kernels.rows.rows import define_operation
from anygpu.ops import norms

_THREADS = 256
_MOST_ACROSS = 32  # threads along a line
_GROUPS_A_CORE = 4
_AT_ONCE = 4  # lines whose loads a thread has in flight
_MOST_LINES = 64  # of a thread; its sums of squares would lose accuracy with more
_LONG_STRETCH = 512  # neighbouring elements of a row, from which it is read as if it lay alone
# Below these, one pass ends before three have started.
_SHORTEST_ROW, _SMALLEST_TENSOR = 4096, 1 << 20
_FIELDS = 4  # of the statistics


@dataclass(frozen=True)
class _Grid:
    """A tensor as (sheets, lines, columns), where neighbouring columns are neighbours in memory.

    All of a sheet's lines belong to the same rows, and so do `share` neighbouring columns.
    """

    source: Value
    sheet_axes: Order
    line_axes: Order
    column_axes: Order  # none if a row's own elements are cut into lines of one run
    share: Size
    width: int

    def _count(self, axes: Order) -> Size:
        return sizes.product(self.source.shape[axis] for axis in axes)

    @property
    def sheets(self) -> Size:
        return self._count(self.sheet_axes)

    @property
    def lines(self) -> Size:
        return self._count(self.line_axes) // (1 if self.column_axes else self.width)

    @property
    def columns(self) -> Size:
        return self._count(self.column_axes) if self.column_axes else self.width

    @property
    def span(self) -> int:
        """The lanes of a run that are sure to belong to one row."""
        return widest_run(self.share, self.width)

    def index(self, lane: Size) -> Shape:
        shape, line = self.source.shape, Index("line", self.lines)
        index: dict[int, Size] = dict.fromkeys(range(len(shape)), 0)
        index |= unravel_in_order(Index("sheet", self.sheets), shape, self.sheet_axes)
        if self.column_axes:
            column = Index("run", self.columns // self.width) * self.width + lane
            index |= unravel_in_order(line, shape, self.line_axes)
            index |= unravel_in_order(column, shape, self.column_axes)
        else:
            index |= unravel_in_order(line * self.width + lane, shape, self.line_axes)
        return tuple(index.values())


def _grid(problem: Problem) -> _Grid:
    (source,), reduced = problem.anchor.inputs, problem.anchor.attrs["axes"]
    widest = 8 if min(problem.target.dtype.itemsize, source.dtype.itemsize) <= 2 else 4
    axes = [axis for axis in problem.orders[source] if source.shape[axis] != 1]
    stretches = [tuple(x) for _, x in itertools.groupby(reversed(axes), reduced.__contains__)]
    own = stretches.pop(0) if stretches and stretches[0][0] in reduced else ()
    share = sizes.product(source.shape[axis] for axis in own)
    inner: Order = ()
    if len(stretches) > 1 and problem.guards.roughly(share) < _LONG_STRETCH:
        inner = (*own, *stretches[0])[::-1]
    sheets = tuple(axis for axis in axes if axis not in (*reduced, *inner))
    lines = tuple(axis for axis in axes if axis in reduced and axis not in inner)
    width = widest_run(sizes.product(source.shape[axis] for axis in inner or own), widest)
    return _Grid(source, sheets, lines, inner, share if inner else width, width)


def _accessor(builder: Builder, name: str, tensor: Stored, *, stores: bool) -> None:
    """For the statistics at a number."""
    function = Function(builder, _FIELDS)
    position = Index("number", tensor.shape[0]) * _FIELDS + function.lane
    fields = function.lanes("fields")
    if stores:
        memory.store(function, tensor, position, fields)
        function.finish(f"void {name}(int number, float4 fields)")
    else:
        function.loop.append(f"{fields.code} = {memory.load(function, tensor, position, ()).code};")
        function.finish(f"void {name}(int number, out float4 fields)")


def _build(problem: Problem, grid: _Grid) -> list[Launch]:
    roughly, runs = problem.guards.roughly, grid.columns // grid.width
    across = min(next_power_of_two(roughly(runs)), _MOST_ACROSS)
    while across > 4 and -roughly(runs) % across * 4 > roughly(runs):  # too many would idle
        across //= 2
    down = min(_THREADS // across, next_power_of_two(-(-roughly(grid.lines) // _AT_ONCE)))
    across = _THREADS // down
    strips = sizes.ceil_divide(runs, across)
    busy = roughly(grid.sheets * strips) * -(-roughly(grid.lines) // (down * _AT_ONCE))
    turns = min(-(-busy // (problem.capabilities.cores * _GROUPS_A_CORE)), _MOST_LINES // _AT_ONCE)
    parts = sizes.ceil_divide(grid.lines, down * _AT_ONCE * max(turns, 1))
    rows, entries = grid.sheets * grid.columns // grid.share, grid.share // grid.span
    partial = Stored.dense(dtypes.float32, (rows * entries * parts, _FIELDS))
    whole = partial if entries * parts == 1 else Stored.dense(dtypes.float32, (rows, _FIELDS))

    def begin() -> Builder:
        define_operation(builder := Builder(problem))
        builder.define(THREADS=_THREADS)
        return builder

    def over_lines(*, maps: bool) -> Launch:
        builder = begin()
        place, values = "int sheet, int line, int run", f"float values[{grid.width}]"
        reader = Prefetcher(builder, grid.width)
        reader.write_lanes("values", reader.read(grid.source, grid.index(reader.lane)))
        reader.finish_halves("source", place, f"out {values}")
        if maps:
            reader = Prefetcher(builder, grid.width)
            reader.write_epilogue(grid.index(reader.lane), "values")
            reader.finish_halves("epilogue", place, values)
            _accessor(builder, "load_statistics", whole, stores=False)
        else:
            _accessor(builder, "store_statistics", partial, stores=True)
        builder.define(MAPS=maps, WIDTH=grid.width, SPAN=grid.span, ACROSS=across, AT_ONCE=_AT_ONCE)
        builder.sizes(LINES=grid.lines, RUNS=runs, SHARE=grid.share, STRIPS=strips)
        builder.sizes(PARTS=parts, TURNS=max(turns, 1))
        return builder.launch("rows/spread.slang", grid.sheets * parts * strips)

    def combining() -> Launch:
        builder, team = begin(), min(next_power_of_two(roughly(entries * parts)), _THREADS)
        _accessor(builder, "load_statistics", partial, stores=False)
        _accessor(builder, "store_statistics", whole, stores=True)
        builder.define(TEAM=team)
        builder.sizes(ROWS=rows, ENTRIES=entries * parts)
        groups = sizes.ceil_divide(rows, _THREADS // team)
        return builder.launch("rows/combine.slang", groups, subgroups=team > 1)

    second = [] if whole is partial else [combining()]
    return [over_lines(maps=False), *second, over_lines(maps=True)]


@kernel(norms.SOFTMAX, norms.NORMALIZE, priority=1)
def spread_rows(problem: Problem) -> Iterator[Candidate]:
    (source,), guards, axes = problem.anchor.inputs, problem.guards, problem.anchor.attrs["axes"]
    length, grid = guards.roughly(sizes.product(source.shape[a] for a in axes)), _grid(problem)
    # Each question about a size is a guard, beyond which a run is planned again. So it asks few.
    if grid.column_axes:
        suits = length > _SHORTEST_ROW or not guards.at_most(source.size, _SMALLEST_TENSOR - 1)
    else:
        rows = sizes.product(n for axis, n in enumerate(source.shape) if axis not in axes)
        most = problem.capabilities.cores * _GROUPS_A_CORE - 1
        suits = length > 4 * _SHORTEST_ROW and guards.at_most(rows, most)
    if suits and not guards.equal(source.size, 0):
        yield Candidate(f"x{grid.width}", functools.partial(_build, problem, grid))
