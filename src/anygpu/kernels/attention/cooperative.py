"""The meta-command for float16 attention, on cooperative matrices of any shape."""

import functools
from collections.abc import Iterator

from anygpu import ops
from anygpu.backends.base import Capabilities, MatrixShape
from anygpu.ir.graph import Graph, Value
from anygpu.kernels.attention.heads import Blocks, fill_attention
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.tiles import HALF_RUN
from anygpu.kernels.matrix.cooperative import UNIT_BYTES, define_shape, half_shapes
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, metacommand
from anygpu.ops import attend

# (subgroups, keys) of a block, best first.
SIZES = [(4, 64), (4, 32), (2, 32)]


def _fits(blocks: Blocks, shape: MatrixShape, device: Capabilities) -> bool:
    team, leftover = divmod(device.subgroup, shape.m)
    pitch_k, pitch_v = (depth // HALF_RUN + 1 for depth in (blocks.depth, blocks.value_depth))
    units = blocks.keys * (pitch_k + pitch_v) + blocks.queries * (blocks.keys // 4 + 1)
    return (
        not leftover
        and not any(blocks.keys % size for size in (team * HALF_RUN, 2 * shape.n, shape.k))
        and blocks.queries * team <= device.threads
        and max(units, blocks.queries * pitch_k) * UNIT_BYTES <= device.shared_memory
    )


def _build(problem: Problem, blocks: Blocks, shape: MatrixShape) -> list[Launch]:
    builder = Builder(problem)
    groups = fill_attention(builder, blocks, HALF_RUN)
    define_shape(builder, shape)
    team = problem.capabilities.subgroup // shape.m
    builder.define(THREADS=blocks.queries * team, TEAM=team)
    return [builder.launch("attention/cooperative.slang", groups, subgroups=True)]


def sample(graph: Graph) -> list[Value]:
    q, k, v = (graph.input(name, (2, 75, 40), "float16") for name in "qkv")
    return [ops.attention(q, k, v, causal=True)]


@metacommand(attend.ATTENTION, sample=sample)
def cooperative_attention(problem: Problem) -> Iterator[Candidate]:
    q, k, v = problem.anchor.inputs[:3]
    if not problem.is_half(q, k, v):
        return
    depth, value_depth = (problem.guards.fix(x.shape[-1]) for x in (q, v))
    for shape in half_shapes(problem.capabilities):
        depths = -(-depth // shape.k) * shape.k, -(-value_depth // shape.n) * shape.n
        for subgroups, keys in SIZES:
            narrow = problem.capabilities.subgroup < 16  # too few registers for a whole block
            blocks = Blocks(subgroups * shape.m, keys // 2 if narrow else keys, *depths)
            if _fits(blocks, shape, problem.capabilities):
                build = functools.partial(_build, problem, blocks, shape)
                yield Candidate(f"{blocks} m{shape.m}n{shape.n}k{shape.k}", build)
