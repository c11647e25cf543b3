"""The meta-command for float16 attention in registers, on 16×8×16 matrices."""

import functools
from collections.abc import Iterator

from anygpu.kernels.attention.cooperative import race, sample
from anygpu.kernels.attention.heads import Blocks, fill_attention
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.tiles import HALF_RUN
from anygpu.kernels.matrix import fragment
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, metacommand
from anygpu.ops import attend

_QUERIES_A_SUBGROUP = 16
_DEEPEST = 128  # a deeper head's sums and queries would not stay in registers


def _build(problem: Problem, blocks: Blocks) -> list[Launch]:
    builder = Builder(problem)
    groups = fill_attention(builder, blocks, HALF_RUN)
    builder.define(THREADS=blocks.queries // _QUERIES_A_SUBGROUP * fragment.SUBGROUP, TEAM=4)
    return [builder.launch("attention/fragment.slang", groups, subgroups=True)]


@metacommand(attend.ATTENTION, sample=sample, race=race, priority=1, speculative=True)
def fragment_attention(problem: Problem) -> Iterator[Candidate]:
    q, k, v = problem.anchor.inputs[:3]
    depths = [-(-problem.guards.fix(x.shape[-1]) // 32) * 32 for x in (q, v)]
    if not fragment.has_fragments(problem.capabilities) or not problem.is_half(q, k, v):
        return
    if max(depths) <= _DEEPEST:
        sizes = [(64, 64), (64, 32), (32, 64)]
        for queries, keys in sizes if max(depths) <= 64 else [(64, 32)]:
            blocks = Blocks(queries, keys, *depths)
            yield Candidate(str(blocks), functools.partial(_build, problem, blocks))
