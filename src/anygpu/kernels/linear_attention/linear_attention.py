"""Gives each column of each head's state to a team of threads, which holds it in registers."""

import functools
from collections.abc import Iterator

from anygpu.ir import sizes
from anygpu.ir.sizes import next_power_of_two
from anygpu.kernels.codegen.passes import THREADS, Pass
from anygpu.kernels.codegen.reader import widest_run
from anygpu.kernels.codegen.tiles import NUMBER_RUN
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops.linear_attention import LINEAR_ATTENTION

_HELD = 8  # elements of a column in one thread, beside two tokens' keys, queries and decays


def _build(problem: Problem, depth: int, team: int) -> list[Launch]:
    (q, k, v, kept, rate, state), attrs = problem.anchor.inputs, problem.anchor.attrs
    builder, width = Pass(problem), widest_run(depth, NUMBER_RUN)
    builder.loads_runs(width, q=q, k=k, kept=kept)
    builder.loads(v=v, rate=rate, state=state)
    builder.stores(result=problem.target)
    builder.define(TEAM=team, WIDTH=width, DEPTH=depth, DELTA=attrs["delta"], EVERY=attrs["every"])
    teams = sizes.product(q.shape[:2]) * v.shape[-1]
    builder.sizes(TEAMS=teams, STEPS=q.shape[2], COLUMNS=v.shape[-1], ROWS=problem.anchor.shape[2])
    groups = sizes.ceil_divide(teams, THREADS // team)
    return [builder.launch("linear_attention/linear_attention.slang", groups, subgroups=True)]


@kernel(LINEAR_ATTENTION, epilogue=False)
def linear_attention(problem: Problem) -> Iterator[Candidate]:
    depth = problem.guards.fix(problem.anchor.inputs[0].shape[-1])
    team = min(next_power_of_two(-(-depth // _HELD)), THREADS)
    yield Candidate(f"team{team}", functools.partial(_build, problem, depth, team))
