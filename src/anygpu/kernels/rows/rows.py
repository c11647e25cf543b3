"""Chooses how threads share the rows of a softmax or a normalisation, and launches it."""

import functools
from collections.abc import Iterator

from anygpu.ir import dtypes, sizes
from anygpu.ir.sizes import Index
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.prefetch import Prefetcher
from anygpu.kernels.codegen.reader import Reader, widest_run
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.reduce.reduce import Reduction
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import norms

_TEAMS = (1, 4, 16, 32, 64, 128, 256)
_THREADS_TO_FILL_A_CORE = 128
_MOST_HELD_ELEMENTS = 32  # registers that a thread may fill with its part of a row


def define_operation(builder: Builder) -> None:
    """What statistics.slang needs."""
    anchor = builder.problem.anchor
    builder.define(
        SOFTMAX=anchor.op is norms.SOFTMAX,
        LOGARITHM=anchor.attrs.get("log", False),
        CENTER=anchor.attrs.get("center", False),
        EPSILON=builder.number(anchor.attrs.get("epsilon", 0), dtypes.float32),
    )


def _build(problem: Problem, rows: Reduction, width: int, team: int) -> list[Launch]:
    builder = Builder(problem)
    count, items = rows.count(rows.kept), rows.count(rows.reduced) // width
    row, item = Index("row", count), Index("item", items)

    loader = Reader(builder, width)
    loader.write_lanes(
        "values", loader.read(rows.source, rows.index(row, item * width + loader.lane))
    )
    loader.finish(f"void load_item(int row, int item, out float values[{width}])")

    epilogue = Prefetcher(builder, width)
    epilogue.write_epilogue(rows.index(row, item * width + epilogue.lane), "results")
    epilogue.finish_halves("epilogue", "int row, int item", f"float results[{width}]")

    held = -(-items // team) if isinstance(items, int) else 0
    threads = max(team, 128)
    define_operation(builder)
    builder.define(
        THREADS=threads,
        TEAM=team,
        WIDTH=width,
        HELD=held if held * width <= _MOST_HELD_ELEMENTS else 0,
    )
    builder.sizes(ROWS=count, ITEMS=items)
    groups = sizes.ceil_divide(count, threads // team)
    return [builder.launch("rows/rows.slang", groups, subgroups=team > 1)]


@kernel(norms.SOFTMAX, norms.NORMALIZE)
def rows(problem: Problem) -> Iterator[Candidate]:
    (source,) = problem.anchor.inputs
    rows = Reduction(source, "", problem.anchor.attrs["axes"], problem.orders[source])
    along = rows.innermost() in rows.axes
    length = rows.count(rows.reduced)
    width = widest_run(length, 8 if problem.target.dtype.itemsize <= 2 else 4) if along else 1

    # The smallest team that holds a row and, along memory, coalesces its loads.
    elements = problem.guards.roughly(length)
    wanted = elements / _MOST_HELD_ELEMENTS
    if not isinstance(length, int):
        wanted = max(wanted, 32)
    elif along:
        wanted = max(wanted, min(elements // width // 2, 32))
    # With few rows, a thread's time goes on fetching its unrolled instructions.
    idle = (
        problem.capabilities.cores
        * _THREADS_TO_FILL_A_CORE
        // max(problem.guards.roughly(rows.count(rows.kept)), 1)
    )
    wanted = max(wanted, min(idle, elements // width if along else 0))
    for team in sorted(_TEAMS, key=lambda team: (team < wanted, abs(team - wanted))):
        yield Candidate(f"team{team}", functools.partial(_build, problem, rows, width, team))
