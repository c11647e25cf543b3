"""The meta-commands for 16-bit attention in registers, on matrices of a known layout."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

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
    shares: int  # into which subgroups divide a block's keys
    stages: int
    lags: bool = False

    @property
    def threads(self) -> int:
        return self.queries // self.own_queries * self.shares * SUBGROUP

    @property
    def shared_units(self) -> int:
        stage = self.keys * (self.depth + self.value_depth) // HALF_RUN
        merged = self.own_queries // 8 * (self.value_depth // 16 + 1) * self.threads // 2
        return max(self.stages * stage, merged * (self.shares > 1))

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys}/{self.own_queries}/{self.shares}/{self.stages}"


def _tilings(problem: Problem, depths: list[int]) -> list[Tiling]:
    if max(depths) <= 64:
        return [Tiling(64, 64, *depths, 16, 1, 2)]
    return [Tiling(64, 32, *depths, 16, 1, 2)] * (max(depths) <= 160)


def _build(problem: Problem, tiling: Tiling, dtype: DType) -> list[Launch]:
    builder = begin(problem, dtype)
    groups = fill_attention(builder, tiling, HALF_RUN)
    builder.define(
        THREADS=tiling.threads,
        TEAM=4,
        SUBGROUPS_K=tiling.shares,
        STAGES=tiling.stages,
        LAGS=tiling.lags,
        SHARED_UNITS=tiling.shared_units,
    )
    return [builder.launch("attention/fragment.slang", groups, subgroups=True)]


def _offer(problem: Problem, dtype: DType) -> Iterator[Candidate]:
    (q, k, v), device = problem.anchor.inputs[:3], problem.capabilities
    if not has_fragments(device, dtype) or problem.operand_type(q, k, v) != dtype:
        return
    depths = [-(-problem.guards.fix(x.shape[-1]) // _GROUP) * _GROUP for x in (q, v)]
    for tiling in _tilings(problem, depths):
        if tiling.shared_units * UNIT_BYTES + RANGE_BYTES <= device.shared_memory:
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
