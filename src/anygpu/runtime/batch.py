"""A sequence of operations that is recorded once, and then run on other memory and other sizes.

Its parameters are copies from one table of int64: the entries of all its plans, then all their
arguments, and then all their variables. A run only fills that table in.
"""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from anygpu.backends.base import Backend, Buffer, Recording, Span
from anygpu.ir.dtypes import Array
from anygpu.runtime.encoding import Invocation, in_order
from anygpu.runtime.plan import WORD, BoundPlan
from anygpu.runtime.profiling.timing import one_by_one
from anygpu.runtime.submission import Submission

_BYTES_A_DISPATCH = 16 << 20  # a GPU moves these in about the time that the host takes to add one
_SHARES = 128  # of a submission's budget, of which a cheaper operation takes less than one
_MOST_SPARE = 2  # times the workgroups that are needed, the others of which leave at once
_ENDS_A_BATCH = 4  # one plan in so many

_chain = itertools.chain.from_iterable
_address = operator.attrgetter("address")


class Operation:
    """A bound plan as a stream takes it. A run gives each argument, and an int32 a variable."""

    def __init__(
        self, plan: BoundPlan, extents: Sequence[int], variables: Sequence[str] = ()
    ) -> None:
        """`extents` are the arguments' bytes, and `variables` symbols that decide no size."""
        loaded = plan.loaded
        self.plan, self.extents, self.variables = plan, extents, variables
        self.entries, self.scratch = plan.entries.tobytes(), plan.scratch
        self.written = tuple(loaded.plan.written)
        # Operations of one form differ only in their grids, and need the same pauses.
        cost = (plan.values[loaded.plan.cost] * _SHARES // loaded.budget).bit_length()
        self.form = loaded.intern((plan.form, cost)) if plan.binds_all_scratch else plan
        self.groups = plan.rounded
        self.weight = len(loaded.infos) + sum(extents) // _BYTES_A_DISPATCH
        self.may_end_a_batch = loaded.serial % _ENDS_A_BATCH == 0


# The operation, its arguments' buffers and offsets, and its variables.
Run: TypeAlias = tuple[Operation, Sequence[Buffer], Sequence[int], Sequence[int]]


def barriers(runs: Iterable[Run]) -> list[bool]:
    """Whether each run has to wait. Those between two that do share no memory that is written."""
    waits = []
    touched: set[Buffer] = set()
    written: set[Buffer] = set()
    has_scratch = False
    for operation, buffers, _, _ in runs:
        targets = [buffers[i] for i in operation.written]
        is_free = written.isdisjoint(buffers) and touched.isdisjoint(targets)
        if is_free and not (has_scratch and operation.scratch):
            touched.update(buffers)
            written.update(targets)
            has_scratch = has_scratch or operation.scratch > 0
            waits.append(False)
        else:
            touched, written, has_scratch = {*buffers}, {*targets}, operation.scratch > 0
            waits.append(True)
    return waits


def addresses(buffers: Iterable[Sequence[Buffer]], offsets: Iterable[Sequence[int]]) -> list[int]:
    return [*map(operator.add, map(_address, _chain(buffers)), _chain(offsets))]


def workgroups(operations: Iterable[Operation]) -> list[int]:
    return [*_chain([x.groups for x in operations])]


class _Places(NamedTuple):
    """Where an operation's parts of the table start."""

    entries: int
    arguments: int
    variables: int


def _sources(operation: Operation, places: _Places) -> Array:
    """The place in the batch's table of each entry of the plan's own, or -1 if it never changes."""
    loaded = operation.plan.loaded
    plan, found = loaded.plan, [-1] * len(loaded.table)
    count = loaded.first_weight if operation.plan.binds_all_scratch else loaded.first_region
    found[:count] = range(places.entries, places.entries + count)
    found[loaded.first_argument : -1] = range(places.arguments, places.arguments + plan.arguments)
    for place, name in enumerate(operation.variables, places.variables):
        if (symbol := plan.sizes.symbols.get(name)) in plan.parameters:
            found[plan.parameters.index(symbol)] = place
    return np.array(found, np.intp)


class Batch:
    """The submissions of one sequence of forms. `waits` are its barriers."""

    def __init__(
        self,
        backend: Backend,
        operations: Sequence[Operation],
        waits: list[bool],
        scratch: Buffer,
        is_timed: bool,
    ) -> None:
        self.waits = waits
        self._backend, self._arrange = backend, one_by_one if is_timed else in_order
        self._plans, self._groups = [x.plan for x in operations], workgroups(operations)
        self._idle: list[tuple[Submission, Recording]] = []
        plans = [x.plan.loaded for x in operations]
        entries = sum(x.first_weight for x in plans)
        at = _Places(0, entries, entries + sum(x.plan.arguments for x in plans))
        self._added = np.zeros(at.variables + sum(len(x.variables) for x in operations), np.int64)
        targets, sources, word = [], [], 0
        for operation, loaded in zip(operations, plans, strict=True):
            targets.append(loaded.targets + word)
            sources.append(2 * _sources(operation, at)[loaded.sources >> 1] + (loaded.sources & 1))
            if loaded.plan.regions and operation.plan.binds_all_scratch:
                regions = slice(at.entries + loaded.first_region, at.entries + loaded.first_weight)
                self._added[regions] = backend.locate(Span(scratch, 0, operation.scratch))[1]
            word += loaded.parameter_bytes // WORD
            counts = loaded.first_weight, loaded.plan.arguments, len(operation.variables)
            at = _Places(*map(operator.add, at, counts))
        changes = (source := np.concatenate(sources)) >= 0
        self._targets, self._sources = np.concatenate(targets)[changes], source[changes]

    def covers(self, groups: list[int], waits: list[bool]) -> bool:
        """Whether its commands also serve operations of the same forms that need these."""
        if waits != self.waits and any(map(operator.gt, waits, self.waits)):
            return False
        pairs = zip(groups, self._groups, strict=True)
        return groups == self._groups or all(n <= own <= _MOST_SPARE * n for n, own in pairs)

    def load(
        self, runs: Sequence[Run], scratch: Buffer, words: list[int]
    ) -> tuple[Submission, Recording]:
        """`words` are the references to all the arguments, and then all the variables."""
        if self._idle:
            loaded = self._idle.pop()
        else:
            works = [
                Invocation(
                    plan,
                    dict(enumerate(map(Span, buffers, offsets, x.extents))),
                    Span(scratch, 0, x.scratch),
                )
                for plan, (x, buffers, offsets, _) in zip(self._plans, runs, strict=True)
            ]
            loaded = Submission.of(self._backend, works, self.waits, self._arrange)
        entries = b"".join([run[0].entries for run in runs])
        table = np.frombuffer(entries + np.array(words, np.int64).tobytes(), np.int64) + self._added
        loaded[0].write(self._targets, table.view(np.int32)[self._sources])
        return loaded

    def retire(self, submission: Submission, recording: Recording) -> str | None:
        failure = submission.take_failure()
        self._idle.append((submission, recording))
        return failure
