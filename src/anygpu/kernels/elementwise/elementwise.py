"""Launches a fused chain of pointwise operations and views."""

from collections.abc import Iterator

from anygpu.ir import sizes
from anygpu.ir.sizes import Index, Size
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.reader import Reader, widest_run
from anygpu.kernels.problem import Launch, Problem, unravel_in_order
from anygpu.kernels.registry import Candidate, kernel

THREADS = 256


def width_of(problem: Problem) -> int:
    return widest_run(problem.root.size, 8 if problem.target.dtype.itemsize <= 2 else 4)


def generate(builder: Builder, name: str) -> Size:
    """Declare the function that computes one run of elements. Returns the number of runs."""
    problem = builder.problem
    root, width = problem.root, width_of(problem)
    reader, items = Reader(builder, width), root.size // width
    position = Index("item", items) * width + reader.lane
    index = unravel_in_order(position, root.shape, problem.orders[root])
    reader.write_root(tuple(index[axis] for axis in range(root.rank)))
    reader.finish(f"void {name}(int item)")
    return items


def launch(builder: Builder, items: Size) -> Launch:
    builder.define(THREADS=THREADS)
    builder.sizes(ITEMS=items)
    return builder.launch("elementwise/elementwise.slang", sizes.ceil_divide(items, THREADS))


@kernel(None)
def elementwise(problem: Problem) -> Iterator[Candidate]:
    def build() -> list[Launch]:
        builder = Builder(problem)
        return [launch(builder, generate(builder, "compute"))]

    yield Candidate(f"x{width_of(problem)}", build)
