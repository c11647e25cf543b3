"""Scatters rows, so that the result never depends on timing.

To replace, the updates of a row elect the last of them. To combine, they are sorted by index and
reduced in a tree, which needs no atomics on floats or on 64 bits and does not slow down when many
updates meet. Many short rows would take long to sort, so those are added as integers, by atomics.
"""

from collections.abc import Iterator

from anygpu.ir import dtypes, sizes
from anygpu.ir.graph import Value
from anygpu.ir.sizes import Size
from anygpu.kernels.codegen.passes import Pass, bound, in_registers, parameter
from anygpu.kernels.codegen.reader import widest_run
from anygpu.kernels.problem import Launch, Problem, Stored
from anygpu.kernels.registry import Candidate, kernel
from anygpu.kernels.sort.sort import sort_rows
from anygpu.ops import scattering

_FAN_IN = 32
# Atomics take rows up to this long, unless the updates are few, or few for the size of the base.
_LONGEST_ATOMIC, _FEWEST_ATOMIC, _SPARSEST_ATOMIC = 4, 4096, 8
_MOST_COPIES, _UPDATES_A_COPY = 64, 16


def _as_matrix(scatter: Value) -> tuple[Size, Size]:
    return sizes.product(scatter.shape[: scatter.attrs["depth"]]), scatter.inputs[2].shape[1]


class _Step(Pass):
    """A pass with a thread for each run of each of some rows."""

    def __init__(self, problem: Problem, name: str) -> None:
        is_final = name in ("COPY", "WRITE")
        whole = ("base", "result") if is_final else ()
        super().__init__(problem, dict.fromkeys(whole, problem.anchor.attrs["depth"]))
        rows, length = _as_matrix(problem.anchor)
        self.width = widest_run(length, 8 if problem.anchor.dtype.itemsize <= 2 else 4)
        self.runs = length // self.width
        self.define(NUMBER=self.type(problem.anchor.dtype), WIDTH=self.width, **{name: True})
        self.sizes(ROWS=rows, RUNS=self.runs)

    def moves(self, target: Stored, **sources: Value | Stored) -> None:
        self.loads_runs(self.width, **sources)
        self.stores_runs(self.width, result=target)

    def for_rows(self, path: str, rows: Size) -> Launch:
        return self.for_each(path, rows * self.runs)


def _copy_base(problem: Problem) -> list[Launch]:
    """In place, the cost follows the updates alone."""
    base = problem.anchor.inputs[0]
    if problem.source(base) is problem.target:
        return []
    step = _Step(problem, "COPY")
    step.moves(problem.target, base=base)
    return [step.for_rows("scatter/copy.slang", _as_matrix(problem.anchor)[0])]


def _replace(problem: Problem) -> list[Launch]:
    _, indices, updates = problem.anchor.inputs
    winners = Stored.dense(dtypes.uint32, _as_matrix(problem.anchor)[:1])
    launches = _copy_base(problem)
    for name in ("CLEAR", "VOTE", "WRITE"):
        step, writes = _Step(problem, name), name == "WRITE"
        step.loads(index=indices)
        step.define(WINNERS=step.slot(winners, 4, written=not writes).split()[-1])
        if writes:
            step.moves(problem.target, update=updates)
        threads = indices.size * (step.runs if writes else 1)
        launches.append(step.for_each("scatter/replace.slang", threads))
    return launches


def _combine(problem: Problem) -> list[Launch]:
    anchor, (base, indices, updates) = problem.anchor, problem.anchor.inputs
    order, keys = (Stored.dense(dtypes.int32, indices.shape) for _ in range(2))
    totals = Stored.dense(in_registers(anchor.dtype), updates.shape)

    def launch(name: str, stride: int, target: Stored, **sources: Value | Stored) -> Launch:
        step = _Step(problem, name)
        step.loads(key=keys, **({"order": order} if name == "GATHER" else {}))
        step.moves(target, **sources)
        step.combines(anchor.attrs["how"], anchor.dtype)
        step.define(FAN_IN=_FAN_IN)
        step.sizes(UPDATES=indices.size, STRIDE=parameter(stride))
        return step.for_rows("scatter/combine.slang", indices.size)

    launches = [*sort_rows(problem, indices, order, keys), *_copy_base(problem)]
    launches.append(launch("GATHER", 1, totals, total=updates))
    stride, longest = _FAN_IN, bound(problem, indices.size, _FAN_IN**2)
    while stride * _FAN_IN < longest:
        launches.append(launch("REDUCE", stride, totals, total=totals))
        stride *= _FAN_IN
    return [*launches, launch("WRITE", stride, problem.target, total=totals, base=base)]


def _add_atomically(problem: Problem) -> list[Launch]:
    anchor, (base, indices, updates) = problem.anchor, problem.anchor.inputs
    (rows, columns), floats = _as_matrix(anchor), int(anchor.dtype in dtypes.FLOATS)
    crowd = indices.size // (_UPDATES_A_COPY * sizes.maximum(rows, 1))
    copies = sizes.minimum(crowd + 1, _MOST_COPIES)
    # The peaks, the low words of all copies, and their high words. Integers have only low words.
    words = Stored.dense(dtypes.uint32, (base.size * (floats + (1 + floats) * copies),))

    def launch(name: str, items: Size) -> Launch:
        step = _Step(problem, name)
        step.define(FLOATS=floats)
        step.sizes(COLUMNS=columns, ELEMENTS=base.size, COPIES=copies, UPDATES=indices.size)
        if name == "CLEAR":
            step.stores(words=words)
        elif name == "WRITE":
            step.loads(words=words, base=base)
            step.stores(result=problem.target)
        else:
            step.loads(index=indices, update=updates)
            step.define(WORDS=step.slot(words, 4, written=True).split()[-1])
        return step.for_each("scatter/atomic.slang", items)

    adding = [launch(name, updates.size) for name in ("PEAK", "ADD")[1 - floats :]]
    return [launch("CLEAR", words.shape[0]), *adding, launch("WRITE", base.size)]


def _suits_atomics(problem: Problem) -> bool:
    anchor, (base, indices, _) = problem.anchor, problem.anchor.inputs
    if anchor.attrs["how"] != "add" or anchor.dtype.itemsize > 4:
        return False
    (rows, columns), at_most = _as_matrix(anchor), problem.guards.at_most
    return (
        at_most(columns, _LONGEST_ATOMIC)
        and at_most(_FEWEST_ATOMIC, indices.size)
        and at_most(rows, _SPARSEST_ATOMIC * indices.size)
        and at_most(base.size, problem.capabilities.binding_range // 16)
    )


@kernel(scattering.SCATTER, epilogue=False)
def scatter(problem: Problem) -> Iterator[Candidate]:
    if problem.anchor.attrs["how"] == "replace":
        yield Candidate("elect", lambda: _replace(problem))
    elif _suits_atomics(problem):
        yield Candidate("atomic", lambda: _add_atomically(problem))
    else:
        yield Candidate("sorted", lambda: _combine(problem))
