"""The portable attention kernel."""

import functools
from collections.abc import Iterator

from anygpu.kernels.attention.heads import Blocks, fill_attention
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.tiles import NUMBER_RUN
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import attend

_MOST_THREADS = 128


def _threads(blocks: Blocks) -> int:
    return min(blocks.queries * blocks.keys // NUMBER_RUN, _MOST_THREADS)


def _shared_memory(blocks: Blocks) -> int:
    depth, deepest = blocks.depth, max(blocks.depth, blocks.value_depth)
    floats = blocks.queries * (depth + blocks.keys + 2 * NUMBER_RUN)
    return 4 * (floats + blocks.keys * (deepest + NUMBER_RUN) + _threads(blocks))


def _build(problem: Problem, blocks: Blocks) -> list[Launch]:
    builder = Builder(problem)
    groups = fill_attention(builder, blocks, NUMBER_RUN)
    builder.define(THREADS=_threads(blocks), TEAM=blocks.keys // NUMBER_RUN)
    whole_subgroups = _threads(blocks) >= problem.capabilities.subgroup
    return [builder.launch("attention/portable.slang", groups, subgroups=whole_subgroups)]


@kernel(attend.ATTENTION)
def portable_attention(problem: Problem) -> Iterator[Candidate]:
    q, _, v = problem.anchor.inputs[:3]
    depths = [-(-problem.guards.fix(x.shape[-1]) // NUMBER_RUN) * NUMBER_RUN for x in (q, v)]
    shapes = [(32, 32), (16, 32), (8, 16)]
    few_queries = isinstance(q.shape[-2], int) and q.shape[-2] <= 8
    for queries, keys in reversed(shapes) if few_queries else shapes:
        blocks = Blocks(queries, keys, *depths)
        if _shared_memory(blocks) <= problem.capabilities.shared_memory:
            yield Candidate(str(blocks), functools.partial(_build, problem, blocks))
