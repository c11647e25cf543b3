"""A thread for each column of the solution, so that neighbours read the same coefficient."""

from collections.abc import Iterator

from anygpu.ir import sizes
from anygpu.kernels.codegen.passes import Pass, bound
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops.triangular import SUBSTITUTE

_FEWEST_HELD = 4


@kernel(SUBSTITUTE, epilogue=False)
def substitute(problem: Problem) -> Iterator[Candidate]:
    def build() -> list[Launch]:
        anchor, builder = problem.anchor, Pass(problem)
        (a, b), (*batch, rows, columns) = anchor.inputs, anchor.shape
        builder.loads(a=a, b=b)
        builder.stores(x=problem.target)
        builder.define(NUMBER=builder.type(anchor.dtype), UNIT_DIAGONAL=anchor.attrs["unit"])
        builder.define(HELD=sizes.next_power_of_two(bound(problem, rows, _FEWEST_HELD)))
        builder.sizes(ROWS=rows, COLUMNS=columns)
        return [builder.for_each("triangular/substitute.slang", sizes.product(batch) * columns)]

    yield Candidate("columns", build)
