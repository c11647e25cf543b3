"""Computes all of a sample's decomposition in one thread, which shares coordinates between taps."""

from collections.abc import Iterator

from anygpu.ir.sizes import Shape
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.reader import Reader
from anygpu.kernels.elementwise.elementwise import for_each_run, launch
from anygpu.kernels.problem import Launch, Problem
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import sampling


def _build(problem: Problem) -> list[Launch]:
    builder, anchor = Builder(problem), problem.anchor
    assert anchor.op.decomposition is not None
    samples = anchor.op.decomposition(*anchor.inputs, **anchor.attrs)

    def write(reader: Reader, index: Shape) -> None:
        reader.before.append(f"{builder.type(anchor.dtype)} results[{reader.width}];")
        reader.write_lanes("results", reader.read(samples, index))
        reader.write_epilogue(index, "results")

    return [launch(builder, for_each_run(builder, "compute", anchor, write))]


@kernel(sampling.GRID_SAMPLE)
def sample(problem: Problem) -> Iterator[Candidate]:
    yield Candidate(problem.anchor.attrs["mode"], lambda: _build(problem))
