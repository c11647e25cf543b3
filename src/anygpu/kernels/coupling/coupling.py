"""A thread for each row, since the steps depend on each other and the classes are few."""

from collections.abc import Iterator

from anygpu.kernels.codegen.passes import Pass
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import coupling


@kernel(coupling.COUPLE, epilogue=False)
def couple(problem: Problem) -> Iterator[Candidate]:
    def build() -> list[Launch]:
        anchor, builder = problem.anchor, Pass(problem)
        builder.loads(pair=anchor.inputs[0])
        builder.stores(result=problem.target)
        builder.define(SWEEPS=coupling.SWEEPS, TOLERANCE=coupling.TOLERANCE)
        builder.define(CLASSES=anchor.attrs["classes"])
        return [builder.for_each("coupling/coupling.slang", anchor.shape[0])]

    yield Candidate("rows", build)
