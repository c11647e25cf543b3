"""The meta-commands for 16-bit attention in registers, on matrices of a known layout."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from anygpu.ir import dtypes, sizes
from anygpu.ir.dtypes import DType
from anygpu.kernels.attention.cooperative import race, sample
from anygpu.kernels.attention.heads import RANGE_BYTES, Blocks, fill_attention
from anygpu.kernels.codegen.tiles import HALF_RUN
from anygpu.kernels.matrix.cooperative import UNIT_BYTES
from anygpu.kernels.matrix.fragment import SUBGROUP, begin, has_fragments
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, metacommand
from anygpu.ops import attend

_GROUP = 32  # of the depth


@dataclass(frozen=True)
class Tiling(Blocks):
    own_queries: int  # of a subgroup
    stages: int

    @property
    def shared_memory(self) -> int:
        units = self.stages * self.keys * (self.depth + self.value_depth) // HALF_RUN
        return units * UNIT_BYTES + RANGE_BYTES

    def __str__(self) -> str:
        return f"{super().__str__()}/{self.own_queries}"


class _Entry(NamedTuple):
    queries: int
    keys: int
    own_queries: int
    stages: int
    paces: tuple[float, ...]  # microseconds for 64 keys on a core that holds one block, two, …
    start: int = 0  # the keys that take as long as a block's start and end

    def time(self, batch: int, queries: int, keys: int, cores: int) -> float:
        """Of the busiest core, which takes its blocks in rounds of as many as it can hold."""
        blocks = -(-batch * -(-queries // self.queries) // cores)
        rounds, rest = divmod(blocks, len(self.paces))
        pace = rounds * self.paces[-1] + (self.paces[rest - 1] if rest else 0)
        return pace * (self.start + keys)


# By the greatest depth that they have the registers for. The paces are an H200's.
_TILINGS = {
    64: [
        _Entry(64, 64, 16, 2, (0.82, 1.2), 48),
        _Entry(128, 64, 32, 2, (1.38, 2.0), 128),
        _Entry(192, 64, 16, 2, (1.75,), 128),
    ],
    128: [_Entry(128, 64, 16, 1, (2.1,), 128), _Entry(64, 32, 16, 2, (1.5, 2.36), 48)],
    160: [_Entry(64, 32, 16, 2, (1.0,))],
    256: [_Entry(128, 32, 16, 1, (1.0,))],
}


def _tilings(problem: Problem) -> list[Tiling]:
    """Best first."""
    (q, _, v), guards = problem.anchor.inputs[:3], problem.guards
    depth, value_depth = (-(-guards.fix(x.shape[-1]) // _GROUP) * _GROUP for x in (q, v))
    entries = next((x for most, x in _TILINGS.items() if max(depth, value_depth) <= most), [])
    counts = (sizes.product(q.shape[:-2]), q.shape[-2], v.shape[-2])
    batch, queries, keys = map(guards.roughly, counts)
    ranked = sorted(entries, key=lambda x: x.time(batch, queries, keys, problem.capabilities.cores))
    return [Tiling(x.queries, x.keys, depth, value_depth, x.own_queries, x.stages) for x in ranked]


def _build(problem: Problem, tiling: Tiling, dtype: DType) -> list[Launch]:
    builder = begin(problem, dtype)
    groups = fill_attention(builder, tiling, HALF_RUN)
    threads = tiling.queries // tiling.own_queries * SUBGROUP
    builder.define(THREADS=threads, TEAM=4, STAGES=tiling.stages)
    return [builder.launch("attention/fragment.slang", groups, subgroups=True)]


def _offer(problem: Problem, dtype: DType) -> Iterator[Candidate]:
    (q, k, v), device = problem.anchor.inputs[:3], problem.capabilities
    if not has_fragments(device, dtype) or problem.operand_type(q, k, v) != dtype:
        return
    for tiling in _tilings(problem):
        if tiling.shared_memory <= device.shared_memory:
            yield Candidate(str(tiling), functools.partial(_build, problem, tiling, dtype))


@metacommand(attend.ATTENTION, sample=sample, race=race, priority=1, speculative=True)
def fragment_attention(problem: Problem) -> Iterator[Candidate]:
    return _offer(problem, dtypes.float16)


@metacommand(
    attend.ATTENTION,
    sample=functools.partial(sample, dtype="bfloat16"),
    race=functools.partial(race, dtype="bfloat16"),
    priority=1,
    speculative=True,
)
def fragment_bfloat16_attention(problem: Problem) -> Iterator[Candidate]:
    return _offer(problem, dtypes.bfloat16)
