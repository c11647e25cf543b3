"""A team of threads shares out the trees for one row, and each thread walks its own."""

import functools
import math
from collections.abc import Iterator

from anygpu.ir import dtypes, sizes
from anygpu.ir.sizes import Index
from anygpu.kernels.codegen.passes import THREADS, Pass
from anygpu.kernels.codegen.reader import Reader
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import forests

_MOST_COLUMNS = 16  # that a thread keeps in registers; the trees are walked again for further ones
_THREADS_TO_FILL = 1 << 17
_MOST_STEPS = 4096  # of one thread, so that no workgroup of a huge forest runs for long
_TEAMS = (1, 4, 16, 64, THREADS)


def _tiling(problem: Problem) -> tuple[int, int]:
    """How many tiles a leaf's columns make, and their width."""
    columns = problem.guards.fix(problem.anchor.shape[-1])
    tiles = math.ceil(columns / _MOST_COLUMNS)
    return tiles, math.ceil(columns / tiles)


def _quantum(bound: float) -> float:
    """A power of two, all of whose multiples up to `bound` are float32 numbers."""
    _, exponent = math.frexp(min(max(bound, 1e-20), 1e38))
    return math.ldexp(1, exponent - 24)


def _build(problem: Problem, team: int) -> list[Launch]:
    anchor, builder = problem.anchor, Pass(problem)
    x, branches, thresholds, leaves, roots = anchor.inputs
    builder.loads(feature=x, threshold=thresholds, leaf=leaves, root=roots)
    builder.stores(result=problem.target)

    reader = Reader(builder, 4)
    fields = reader.read(branches, (Index("branch", branches.shape[0]), reader.lane))
    reader.write_lanes("fields", fields)
    reader.finish("void load_branch(int branch, out int fields[4])")

    (rows, groups, columns), (tiles, width) = anchor.shape, _tiling(problem)
    builder.define(NUMBER=builder.type(anchor.dtype), WIDTH=width)
    builder.define(**{name: bit.value for name, bit in forests.Outcome.__members__.items()})
    builder.define(**{anchor.attrs["how"].upper(): True})
    quantum = _quantum(anchor.attrs["bound"])
    builder.define(QUANTUM=builder.number(quantum, dtypes.float32))
    builder.define(PER_QUANTUM=builder.number(1 / quantum, dtypes.float32))
    builder.sizes(ROWS=rows, TREE_GROUPS=groups, COLUMNS=columns, TILES=tiles)
    builder.sizes(TREES=roots.shape[1], TEAM=team)
    workgroups = sizes.ceil_divide(rows * groups * tiles, THREADS // team)
    return [builder.launch("forest/forest.slang", workgroups)]


@kernel(forests.FOREST, epilogue=False)
def forest(problem: Problem) -> Iterator[Candidate]:
    anchor, guards, (tiles, width) = problem.anchor, problem.guards, _tiling(problem)
    trees = guards.fix(anchor.inputs[-1].shape[1])
    items = max(guards.roughly(anchor.shape[0]), 1) * guards.fix(anchor.shape[1]) * tiles
    least = min(trees * (anchor.attrs["depth"] + width) / _MOST_STEPS, THREADS)
    best = max(min(trees, _THREADS_TO_FILL / items), 1)
    for team in sorted(_TEAMS, key=lambda team: abs(math.log(team / best))):
        if team >= least:
            yield Candidate(f"team{team}", functools.partial(_build, problem, team))
