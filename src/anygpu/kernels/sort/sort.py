"""Sorts tiles in shared memory, then merges pairs of sorted runs until one is left."""

from collections.abc import Iterator

from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.kernels.codegen.passes import Pass, bound, in_registers, parameter, power_of_two
from anygpu.kernels.problem import Launch, Problem, Stored
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import sorting

_SPAN = 1024  # the elements that one workgroup sorts
_RUN = 8  # the elements that one thread merges


def sort_rows(
    problem: Problem, source: Value, order: Stored, keys: Stored | None = None
) -> list[Launch]:
    """Write each row's stable order, and the sorted `keys` if they are wanted."""
    *outer, length = source.shape
    rows, key = sizes.product(outer), in_registers(source.dtype)
    longest = bound(problem, length, _SPAN)

    def new_pass(sorts: int) -> tuple[Pass, Stored, Stored | None]:
        """A pass that leaves runs of that many elements, and where it leaves them."""
        builder, results = Pass(problem), (order, keys)
        if sorts < longest:
            results = Stored.dense(dtypes.int32, (rows, length)), Stored.dense(key, (rows, length))
        builder.stores(index=results[0])
        if results[1] is not None:
            builder.stores(key=results[1])
        builder.define(KEY=builder.type(key), KEEP_KEYS=results[1] is not None)
        builder.sizes(ROWS=rows, LENGTH=length)
        return builder, *results

    builder, indices, sorted_keys = new_pass(width := _SPAN)
    builder.loads(element=source)
    builder.define(SPAN=_SPAN, LARGEST_KEY=builder.number(dtypes.highest(key), key))
    tile, tiles = sizes.minimum(power_of_two(length), _SPAN), sizes.ceil_divide(length, _SPAN)
    builder.sizes(TILE=tile, TILES=tiles)
    launches = [builder.launch("sort/tiles.slang", sizes.ceil_divide(rows * tiles * tile, _SPAN))]

    while width < longest:
        assert sorted_keys is not None
        sources = {"index": indices, "key": sorted_keys}
        builder, indices, sorted_keys = new_pass(2 * width)
        builder.loads(**sources)
        builder.define(RUN=_RUN)
        runs = sizes.ceil_divide(length, _RUN)
        builder.sizes(WIDTH=parameter(width), RUNS=runs)
        launches.append(builder.for_each("sort/merge.slang", rows * runs))
        width *= 2
    return launches


@kernel(sorting.ARGSORT, epilogue=False)
def sort(problem: Problem) -> Iterator[Candidate]:
    yield Candidate("merge", lambda: sort_rows(problem, problem.anchor.inputs[0], problem.target))
