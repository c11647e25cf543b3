"""Scans tiles, then the tiles' totals in the same way, then carries those into the tiles."""

from collections.abc import Iterator

from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.kernels.codegen.passes import THREADS, Pass, in_registers, power_of_two
from anygpu.kernels.problem import Launch, Problem, Stored
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import scans

_RUN = 8  # the elements that one thread scans
_TILE = THREADS * _RUN
_COMBINE = {"sum": "(a + b)", "prod": "(a * b)", "max": "op_maximum(a, b)"}


def _pass(problem: Problem) -> Pass:
    builder, anchor = Pass(problem), problem.anchor
    number = builder.type(anchor.dtype)
    combine = _COMBINE[anchor.attrs["how"]]
    builder.functions.append(f"{number} combine({number} a, {number} b) {{ return {combine}; }}")
    builder.define(NUMBER=number, RUN=_RUN, TILE=_TILE)
    return builder


def _scan_tiles(problem: Problem, source: Value | Stored, target: Stored) -> Launch:
    builder, (*outer, length) = _pass(problem), source.shape
    builder.loads(element=source)
    builder.stores(result=target)
    anchor, how = problem.anchor, problem.anchor.attrs["how"]
    identity = dtypes.lowest(anchor.dtype) if how == "max" else int(how == "prod")
    builder.define(IDENTITY=builder.number(identity, anchor.dtype))
    team = sizes.minimum(power_of_two(sizes.ceil_divide(length, _RUN)), THREADS)
    rows, tiles = sizes.product(outer), sizes.ceil_divide(length, _TILE)
    builder.sizes(ROWS=rows, LENGTH=length, TILES=tiles, TEAM=team)
    return builder.launch("scan/tiles.slang", sizes.ceil_divide(rows * tiles * team, THREADS))


def _scan(problem: Problem, source: Value | Stored, target: Stored) -> list[Launch]:
    *outer, length = source.shape
    if problem.guards.at_most(length, _TILE):
        return [_scan_tiles(problem, source, target)]

    dtype, rows = in_registers(source.dtype), sizes.product(outer)
    partial = Stored.dense(dtype, (rows, length))
    totals = Stored.dense(dtype, (rows, length // _TILE))
    carries = Stored.dense(dtype, totals.shape)

    gather = _pass(problem)
    gather.loads(partial=partial)
    gather.stores(total=totals)
    gather.sizes(LENGTH=totals.shape[1])

    carry = _pass(problem)
    carry.loads(partial=partial, carry=carries)
    carry.stores(result=target)
    carry.sizes(LENGTH=length)
    return [
        _scan_tiles(problem, source, partial),
        gather.for_each("scan/totals.slang", sizes.product(totals.shape)),
        *_scan(problem, totals, carries),
        carry.for_each("scan/carry.slang", rows * length),
    ]


@kernel(scans.CUMULATIVE, epilogue=False)
def scan(problem: Problem) -> Iterator[Candidate]:
    yield Candidate("tiles", lambda: _scan(problem, problem.anchor.inputs[0], problem.target))
