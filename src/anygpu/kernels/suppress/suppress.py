"""Takes the boxes a chunk at a time: one workgroup settles a chunk, then all thin out the rest."""

from collections.abc import Iterator

from anygpu.ir import dtypes, sizes
from anygpu.kernels.codegen.passes import Pass, bound, parameter
from anygpu.kernels.problem import Launch, Problem, Stored
from anygpu.kernels.registry import Candidate, kernel
from anygpu.ops import sorting

_CHUNK = 1024


def _build(problem: Problem) -> list[Launch]:
    boxes, candidates, threshold, limit = problem.anchor.inputs
    rows, length = candidates.shape
    alive = Stored.dense(dtypes.int32, (rows, length))
    # The boxes that the last chunk kept, then their number, then the number kept in all.
    kept = Stored.dense(dtypes.int32, (rows, _CHUNK + 2))

    def new_pass(start: int) -> Pass:
        builder = Pass(problem)
        builder.loads(corner=boxes, candidate=candidates, threshold=threshold, limit=limit)
        builder.loads(alive=alive, kept=kept)
        builder.define(CHUNK=_CHUNK)
        builder.sizes(LENGTH=length, START=parameter(start))
        return builder

    launches = []
    for start in range(0, max(bound(problem, length, _CHUNK), 1), _CHUNK):
        rest = sizes.maximum(length - parameter(start), 0)
        if start:
            builder = new_pass(start)
            builder.stores(alive=alive)
            builder.sizes(REST=rest)
            launches.append(builder.for_each("suppress/thin.slang", rows * rest))
        builder = new_pass(start)
        builder.stores(kept=kept, result=problem.target)
        launches.append(builder.launch("suppress/settle.slang", rows * sizes.minimum(rest, 1)))
    return launches


@kernel(sorting.NON_MAX_SUPPRESSION, epilogue=False)
def suppress(problem: Problem) -> Iterator[Candidate]:
    yield Candidate("chunks", lambda: _build(problem))
