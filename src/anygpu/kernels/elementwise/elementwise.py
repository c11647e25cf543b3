"""Launches a fused chain of pointwise operations and views."""

from collections.abc import Iterator

from anygpu.ir import sizes
from anygpu.ir.sizes import Index
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.reader import Reader, widest_run
from anygpu.kernels.problem import Launch, Problem, unravel_in_order
from anygpu.kernels.registry import Candidate, kernel

_THREADS = 256


@kernel(None)
def elementwise(problem: Problem) -> Iterator[Candidate]:
    root = problem.root
    width = widest_run(root.size, 8 if problem.target.dtype.itemsize <= 2 else 4)

    def build() -> list[Launch]:
        builder = Builder(problem)
        reader = Reader(builder, width)
        items = root.size // width
        position = Index("item", items) * width + reader.lane
        index = unravel_in_order(position, root.shape, problem.orders[root])
        reader.write_root(tuple(index[axis] for axis in range(root.rank)))
        reader.finish("void compute(int item)")
        builder.define(THREADS=_THREADS)
        builder.sizes(ITEMS=items)
        return [builder.launch("elementwise/elementwise.slang", sizes.ceil_divide(items, _THREADS))]

    yield Candidate(f"x{width}", build)
