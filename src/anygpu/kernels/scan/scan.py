"""Chooses how threads share a scan. Rows too few to fill the device are cut into parts."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from anygpu.ir import sizes
from anygpu.ir.sizes import Size, next_power_of_two
from anygpu.kernels.codegen.passes import THREADS, Pass, in_registers
from anygpu.kernels.codegen.reader import Reader
from anygpu.kernels.problem import Launch, Problem, Stored
from anygpu.kernels.reduce.reduce import Reduction, idle_threads
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import scans

_RUN_ALONG, _RUN_ACROSS = 16, 4  # the elements of a row that one thread takes in a turn
_NEIGHBOURS = 8  # teams of a workgroup whose rows lie side by side, so that their loads coalesce
_FEWEST_PARTS, _MOST_PARTS = 4, 256  # fewer do not repay the second reading
_TURNS_OF_A_PART = 2


class _Grid(NamedTuple):
    across: bool  # whether a load gives an element of each of `width` rows
    width: int
    run: int  # loads
    team: int
    parts: int


def _grid(problem: Problem, rows: Reduction) -> _Grid:
    across, width = rows.loads(problem)
    outputs, items = rows.rough_counts(problem, across, width)
    run = _RUN_ACROSS if across else min(_RUN_ALONG // width, 8)
    idle, members = idle_threads(problem, outputs), -(-items // run)
    most = min(idle, THREADS // min(outputs or 1, _NEIGHBOURS)) if across else THREADS
    team = min(next_power_of_two(members), next_power_of_two(most + 1) // 2 or 1)
    parts = min(idle // team, members // (team * _TURNS_OF_A_PART), _MOST_PARTS)
    return _Grid(across, width, run, team, parts if parts >= _FEWEST_PARTS else 1)


def _pass(problem: Problem, rows: Reduction, grid: _Grid) -> tuple[Pass, Size]:
    builder, dtype = Pass(problem), rows.source.dtype
    number, (outputs, items) = builder.type(dtype), rows.counts(grid.across, grid.width)
    rows.declare_loads(builder, grid.across, grid.width)
    builder.combines(rows.how, dtype)
    builder.define(NUMBER=number, IDENTITY=builder.number(rows.identity, dtype))
    builder.define(ACROSS=grid.across, WIDTH=grid.width, RUN=grid.run, TEAM=grid.team)
    builder.define(IN_PARTS=grid.parts > 1)
    share = sizes.round_up(sizes.ceil_divide(items, grid.parts), grid.team * grid.run)
    builder.sizes(OUTPUTS=outputs, ITEMS=items, PARTS=grid.parts, SHARE=share)
    return builder, sizes.ceil_divide(outputs * grid.parts, THREADS // grid.team)


def _build(problem: Problem, rows: Reduction, grid: _Grid) -> list[Launch]:
    launches, dtype = [], rows.source.dtype
    totals = Stored.dense(in_registers(dtype), (grid.parts, rows.count(rows.kept)))
    if grid.parts > 1:
        builder, groups = _pass(problem, rows, grid)
        builder.stores(total=totals)
        builder.define(ONLY_TOTALS=True)
        launches.append(builder.launch("scan/scan.slang", groups))

    builder, groups = _pass(problem, rows, grid)
    if grid.parts > 1:
        builder.loads(total=totals)
    writer = Reader(builder, grid.width)
    writer.write_epilogue(rows.lanes(writer, grid.across), "values")
    values = f"{builder.type(dtype)} values[{grid.width}]"
    writer.finish(f"void store_item(int output, int item, {values})")
    return [*launches, builder.launch("scan/scan.slang", groups)]


@kernel(scans.CUMULATIVE, epilogue=False)
def scan(problem: Problem) -> Iterator[Candidate]:
    (source,), how = problem.anchor.inputs, problem.anchor.attrs["how"]
    rows = Reduction(source, how, (source.rank - 1,), problem.orders[source])
    grid = _grid(problem, rows)
    name = f"team{grid.team}" + f" parts{grid.parts}" * (grid.parts > 1)
    yield Candidate(name, functools.partial(_build, problem, rows, grid))
