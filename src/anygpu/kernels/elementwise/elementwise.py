"""Launches a fused chain of pointwise operations and views."""

from collections.abc import Callable, Iterator

from anygpu.ir import sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Index, Shape, Size
from anygpu.kernels.codegen.builder import Builder
from anygpu.kernels.codegen.reader import Reader, widest_run
from anygpu.kernels.problem import Launch, Problem, unravel_in_order
from anygpu.kernels.registry import Candidate, kernel

Write = Callable[[Reader, Shape], None]

THREADS = 256
_SECTOR_BYTES = 32  # the least that is moved to or from memory
_SMALLEST_IN_PATCHES = 1 << 16  # elements; a smaller operand stays in the nearest cache


def width_of(problem: Problem) -> int:
    return widest_run(problem.root.size, 8 if problem.target.dtype.itemsize <= 2 else 4)


def _crossing_axis(problem: Problem, value: Value, write: Write) -> int | None:
    """The axis along which a large operand's elements are neighbours, if the result's are not."""
    order = [axis for axis in problem.orders[value] if value.shape[axis] != 1]
    if len(order) < 2 or (isinstance(value.size, int) and value.size < _SMALLEST_IN_PATCHES):
        return None
    trial = Reader(Builder(problem), 1)
    index = tuple(0 if n == 1 else Index(f"i{axis}", n) for axis, n in enumerate(value.shape))
    write(trial, index)
    for position in trial.positions:
        found = {
            str(atoms[0]): x for atoms, x in sizes.by_index(position).items() if len(atoms) == 1
        }
        steps = {axis: found.get(f"i{axis}", 0) for axis in order}
        neighbours = [axis for axis, step in steps.items() if step == 1]
        if neighbours and steps[order[-1]] not in (0, 1):
            return neighbours[0]
    return None


def for_each_run(builder: Builder, name: str, value: Value, write: Write) -> Size:
    """Declare the function that calls `write` for a run of `value`. Returns the number of runs."""
    problem = builder.problem
    order, width = problem.orders[value], width_of(problem)
    if (crossing := _crossing_axis(problem, value, write)) is None:
        reader, items = Reader(builder, width), value.size // width
        index = unravel_in_order(Index("item", items) * width + reader.lane, value.shape, order)
    else:
        # Neighbouring threads fill a sector of the result, and then move on along the operand.
        inner = next(axis for axis in reversed(order) if value.shape[axis] != 1)
        reader = Reader(builder, width := widest_run(value.shape[inner], width))
        runs, shape = value.shape[inner] // width, list(value.shape)
        together = max(_SECTOR_BYTES // (width * problem.target.dtype.itemsize), 1)
        together = min(together, runs) if isinstance(runs, int) else together
        shape[inner] = sizes.ceil_divide(runs, together)
        order = (*(axis for axis in order if axis != crossing), crossing, value.rank)
        items = sizes.product(shape) * together
        index = unravel_in_order(Index("item", items), (*shape, together), order)
        run = reader.integer(index[inner] * together + index[value.rank])
        reader.before.append(f"if ({run.code} >= {builder.size(runs)}) return;")
        index[inner] = reader.as_index(run, runs) * width + reader.lane
    write(reader, tuple(index[axis] for axis in range(value.rank)))
    reader.finish(f"void {name}(int item)")
    return items


def generate(builder: Builder, name: str) -> Size:
    return for_each_run(builder, name, builder.problem.root, Reader.write_root)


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
