"""The portable attention kernel."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from anygpu.backends.base import Capabilities
from anygpu.ir import sizes
from anygpu.kernels.attention.heads import RANGE_BYTES, Blocks, fill_attention
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.tiles import NUMBER_RUN
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import attend

# The queries and keys of a block, and its threads. Best first.
_SIZES = [(32, 32, 128), (64, 32, 256), (32, 32, 256), (16, 32, 128), (8, 16, 32)]
_ON_A_FULL_DEVICE, _QUERIES_TO_FILL_A_CORE = (64, 32, 128), 256  # its threads share more loads
_FEW_QUERIES = 8
_MOST_SHARED = Capabilities.shared_memory
_SIMDS = 4  # of a core. With wide subgroups, fewer threads would take its memory and idle some
_WIDE_SUBGROUP = 64
_FOR_THE_REST = 40  # registers, besides the sums and the scores


@dataclass(frozen=True)
class Tiling(Blocks):
    """Its depths are those of a chunk of the columns."""

    threads: int
    chunks: int
    value_chunks: int

    @property
    def team(self) -> int:
        return self.keys // NUMBER_RUN

    @property
    def registers(self) -> int:
        rows = self.queries * self.team // self.threads
        runs = self.value_chunks * -(-self.value_depth // self.keys)
        return _FOR_THE_REST + rows * NUMBER_RUN * (runs + 3)

    @property
    def shared_memory(self) -> int:
        deepest = max(self.depth, self.value_depth)
        floats = self.queries * (self.depth + self.keys + 2 * NUMBER_RUN)
        return 4 * (floats + self.keys * (deepest + NUMBER_RUN) + self.threads) + RANGE_BYTES

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys}/{self.threads}"


def _in_chunks(queries: int, keys: int, threads: int, depth: int, value_depth: int) -> Tiling:
    """In as few as fit the floor's shared memory, since with more a core would hold one group."""

    def cut(size: int, most: int) -> tuple[int, int]:
        return (size, 1) if size <= most else (most, -(-size // most))

    def at_most(most: int) -> Tiling:
        (part, chunks), (value_part, value_chunks) = cut(depth, most), cut(value_depth, most)
        return Tiling(queries, keys, part, value_part, threads, chunks, value_chunks)

    # A chunk is whole turns of a team, which takes as many columns at a time as a block has keys.
    tilings = (at_most(most) for most in range(keys, max(depth, value_depth) + keys, keys))
    fitting = (x for x in tilings if x.shared_memory <= _MOST_SHARED)
    return min(fitting, key=lambda tiling: tiling.chunks + tiling.value_chunks)


def _build(problem: Problem, tiling: Tiling) -> list[Launch]:
    builder = Builder(problem)
    groups = fill_attention(builder, tiling, NUMBER_RUN)
    builder.define(THREADS=tiling.threads, TEAM=tiling.team)
    builder.define(CHUNKS=tiling.chunks, VALUE_CHUNKS=tiling.value_chunks)
    whole_subgroups = tiling.threads >= problem.capabilities.subgroup
    return [builder.launch("attention/portable.slang", groups, subgroups=whole_subgroups)]


@kernel(attend.ATTENTION)
def portable_attention(problem: Problem) -> Iterator[Candidate]:
    (q, _, v), device = problem.anchor.inputs[:3], problem.capabilities
    depths = [-(-problem.guards.fix(x.shape[-1]) // NUMBER_RUN) * NUMBER_RUN for x in (q, v)]
    batch, queries = map(problem.guards.roughly, (sizes.product(q.shape[:-2]), q.shape[-2]))
    is_full = queries >= _QUERIES_TO_FILL_A_CORE <= batch * queries // device.cores
    tilings = [_in_chunks(*size, *depths) for size in [_ON_A_FULL_DEVICE] * is_full + _SIZES]
    if isinstance(q.shape[-2], int) and q.shape[-2] <= _FEW_QUERIES:
        tilings.sort(key=lambda tiling: tiling.queries)
    fewest_threads = _SIMDS * device.subgroup * (device.subgroup >= _WIDE_SUBGROUP)
    tilings.sort(key=lambda x: x.registers > device.registers or x.threads < fewest_threads)
    for tiling in tilings:
        yield Candidate(str(tiling), functools.partial(_build, problem, tiling))
