"""Scatters with one writer for each element, so that the result never depends on timing.

To replace, the updates of an element elect the last of them. To combine, they are sorted by index
and reduced in a tree, which needs no atomics on floats or on 64 bits and does not slow down when
many updates meet.
"""

from collections.abc import Iterator

from anygpu.ir import dtypes
from anygpu.ir.sizes import Size
from anygpu.kernels.codegen.passes import Pass, bound, parameter
from anygpu.kernels.problem import Launch, Problem, Stored
from anygpu.kernels.registry import Candidate, kernel
from anygpu.kernels.sort.sort import sort_rows
from anygpu.ops import scattering

_FAN_IN = 32
_COMBINE = {"add": "a + b", "mul": "a * b", "max": "op_maximum(a, b)", "min": "op_minimum(a, b)"}


def _launch(builder: Pass, path: str, step: str, items: Size) -> Launch:
    builder.define(**{step.upper(): True})
    builder.sizes(SIZE=builder.problem.anchor.size)
    return builder.for_each(path, items)


def _copy_base(problem: Problem) -> Launch:
    builder = Pass(problem)
    builder.loads(base=problem.anchor.inputs[0])
    builder.stores(result=problem.target)
    return builder.for_each("scatter/copy.slang", problem.anchor.size)


def _replace(problem: Problem) -> list[Launch]:
    base, indices, updates = problem.anchor.inputs
    winners = Stored.dense(dtypes.uint32, base.shape)
    launches = [_copy_base(problem)]
    for step in ("clear", "vote", "write"):
        builder = Pass(problem)
        builder.loads(index=indices)
        slot = builder.slot(winners, 4, written=step != "write").split()[-1]
        builder.define(WINNERS=slot)
        if step == "write":
            builder.loads(update=updates)
            builder.stores(result=problem.target)
        launches.append(_launch(builder, "scatter/replace.slang", step, indices.size))
    return launches


def _combine(problem: Problem) -> list[Launch]:
    anchor, (base, indices, updates) = problem.anchor, problem.anchor.inputs
    order, keys = (Stored.dense(dtypes.int32, indices.shape) for _ in range(2))
    values = Stored.dense(anchor.dtype, indices.shape)

    def launch(builder: Pass, step: str) -> Launch:
        number, combine = builder.type(anchor.dtype), _COMBINE[anchor.attrs["how"]]
        builder.functions.append(
            f"{number} combine({number} a, {number} b) {{ return {combine}; }}"
        )
        builder.define(NUMBER=number, FAN_IN=_FAN_IN)
        return _launch(builder, "scatter/combine.slang", step, indices.size)

    builder = Pass(problem)
    builder.loads(order=order, update=updates)
    builder.stores(value=values)
    launches = [*sort_rows(problem, indices, order, keys), launch(builder, "gather")]

    stride, longest = 1, bound(problem, indices.size, _FAN_IN**2)
    while stride < longest:
        builder = Pass(problem)
        builder.loads(key=keys, value=values)
        builder.stores(value=values)
        builder.sizes(STRIDE=parameter(stride))
        launches.append(launch(builder, "reduce"))
        stride *= _FAN_IN

    builder = Pass(problem)
    builder.loads(key=keys, value=values, base=base)
    builder.stores(result=problem.target)
    return [*launches, _copy_base(problem), launch(builder, "write")]


@kernel(scattering.SCATTER, epilogue=False)
def scatter(problem: Problem) -> Iterator[Candidate]:
    if problem.anchor.attrs["how"] == "replace":
        yield Candidate("elect", lambda: _replace(problem))
    else:
        yield Candidate("sorted", lambda: _combine(problem))
