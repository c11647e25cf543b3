"""The meta-command for float16 attention, on cooperative matrices of any shape."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from anygpu import ops
from anygpu.backends.base import Capabilities, MatrixShape
from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Graph, Value
from anygpu.kernels.attention.heads import RANGE_BYTES, Blocks, fill_attention
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.tiles import HALF_RUN
from anygpu.kernels.matrix.cooperative import UNIT_BYTES, define_shape, most_threads, shapes_for
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, metacommand
from anygpu.ops import attend

# The bands of queries, the keys of a block, and the subgroups that share a band. Best first.
_SIZES = [
    *((4, 64, 1), (4, 32, 1), (2, 32, 1)),
    *((8, 64, 2), (4, 64, 2), (4, 32, 2), (2, 32, 2)),
    *((8, 64, 4), (4, 64, 4), (2, 64, 4), (4, 64, 8), (2, 64, 8)),
]
_FOR_THE_REST = 56  # registers: for indices, a matrix of each kind, and the steps


@dataclass(frozen=True)
class Tiling(Blocks):
    strips: int
    shape: MatrixShape
    subgroup: int
    products: int  # for each query and key

    @property
    def team(self) -> int:
        return self.strips * self.subgroup // self.shape.m

    @property
    def threads(self) -> int:
        return self.queries * self.team

    @property
    def registers(self) -> int:
        queries = self.depth // 2 if self.strips == 1 else 0
        sums = self.value_depth * 3 // 2  # with the values that are on their way to them
        return _FOR_THE_REST + (queries + sums + self.keys) // self.team

    @property
    def shared_memory(self) -> int:
        pitch_k, pitch_v = (depth // HALF_RUN + 1 for depth in (self.depth, self.value_depth))
        queries, scores = (
            self.queries * pitch_k,
            self.queries * (self.products * self.keys // 4 + 1),
        )
        if self.strips == 1:
            return max(self.keys * (pitch_k + pitch_v) + scores, queries) * UNIT_BYTES
        return (self.keys * max(pitch_k, pitch_v) + scores + queries) * UNIT_BYTES

    def fits(self, device: Capabilities) -> bool:
        m, n, k = self.shape.m, self.shape.n, self.shape.k
        if self.subgroup % m or self.strips > m:
            return False
        steps = (self.team * HALF_RUN, max(self.strips, 2) * n, k)
        return (
            not any(self.keys % step for step in steps)
            and self.threads <= most_threads(device)
            and self.registers <= device.registers
            and self.shared_memory + RANGE_BYTES <= device.shared_memory
        )

    def __str__(self) -> str:
        strips = f"/{self.strips}" * (self.strips > 1)
        return f"{self.queries}x{self.keys}{strips} m{self.shape.m}n{self.shape.n}k{self.shape.k}"


def _build(problem: Problem, tiling: Tiling) -> list[Launch]:
    builder = Builder(problem)
    groups = fill_attention(builder, tiling, HALF_RUN)
    define_shape(builder, tiling.shape)
    builder.define(THREADS=tiling.threads, TEAM=tiling.team, STRIPS=tiling.strips)
    return [builder.launch("attention/cooperative.slang", groups, subgroups=True)]


def _attention(graph: Graph, heads: int, length: int, depth: int, dtype: str) -> list[Value]:
    q, k, v = (graph.input(name, (heads, length, depth), dtype) for name in "qkv")
    return [ops.attention(q, k, v, causal=True)]


def sample(graph: Graph, dtype: str = "float16") -> list[Value]:
    """Longer than any block, and so shallow that every tiling is offered for it."""
    return _attention(graph, 2, 139, 16, dtype)


def race(graph: Graph, dtype: str = "float16") -> list[Value]:
    return _attention(graph, 16, 1024, 64, dtype)


def _offer(problem: Problem, dtype: DType) -> Iterator[Candidate]:
    (q, k, v), device = problem.anchor.inputs[:3], problem.capabilities
    if problem.operand_type(q, k, v) != dtype:
        return
    depth, value_depth = (problem.guards.fix(x.shape[-1]) for x in (q, v))
    products = 2 if problem.anchor.attrs.get("factor_steps") else 1
    for shape in shapes_for(device, dtype):
        for bands, keys, strips in _SIZES:
            columns = strips * shape.n
            depths = -(-depth // shape.k) * shape.k, -(-value_depth // columns) * columns
            tiling = Tiling(
                bands * shape.m, keys, *depths, strips, shape, device.subgroup, products
            )
            if tiling.fits(device):
                yield Candidate(str(tiling), functools.partial(_build, problem, tiling))


@metacommand(attend.ATTENTION, sample=sample, race=race)
def cooperative_attention(problem: Problem) -> Iterator[Candidate]:
    return _offer(problem, dtypes.float16)


@metacommand(
    attend.ATTENTION,
    sample=functools.partial(sample, dtype="bfloat16"),
    race=functools.partial(race, dtype="bfloat16"),
)
def cooperative_bfloat16_attention(problem: Problem) -> Iterator[Candidate]:
    return _offer(problem, dtypes.bfloat16)
