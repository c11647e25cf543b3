"""Runs operations in the order in which they come, many to a submit, and waits for none.

A loop makes the same sequence of operations again and again, on other addresses. So a batch's
recording is kept, and the next batch of the same operations only rewrites its addresses.
"""

import functools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from anygpu.backends.base import ALIGNMENT, Backend, Buffer, Copy, Feature, Memory, Recording, Span
from anygpu.copying import copy_into
from anygpu.ir.dtypes import Array
from anygpu.lru import LruCache
from anygpu.runtime.encoding import Invocation
from anygpu.runtime.memory.pool import Pool
from anygpu.runtime.memory.tensor import Tensor
from anygpu.runtime.plan import WORD, BoundPlan
from anygpu.runtime.queue import Queue, mapped
from anygpu.runtime.submission import Submission

# A batch ends after certain operations, and not after a count, so that every turn of a loop is cut
# in the same places wherever the first cut fell. These are sums of the operations' weights.
_LIGHTEST_BATCH = 24
_HEAVIEST_BATCH = 128
_ENDS_A_BATCH = 4  # one operation in so many
_MOST_BATCHES = 512
_STAGING_BYTES = 32 << 20
_BYTES_A_DISPATCH = 16 << 20  # a GPU moves these in about the time that the host takes to add one

_address = operator.attrgetter("address")


class Operation:
    """A bound plan as a stream takes it. A run gives each argument, and an int32 a variable."""

    def __init__(self, plan: BoundPlan, tensors: Iterable[Tensor]) -> None:
        """The tensors are the plan's arguments, and give only their sizes."""
        self.plan, self.extents = plan, [x._span().size for x in tensors]
        self.weight = len(plan.loaded.infos) + sum(self.extents) // _BYTES_A_DISPATCH
        self.may_end_a_batch = plan.serial % _ENDS_A_BATCH == 0


class _Run(NamedTuple):
    operation: Operation
    buffers: Sequence[Buffer]
    offsets: Sequence[int]
    arguments: list[int]
    bindings: tuple[object, ...]


class _Batch:
    """The submissions of one sequence of operations."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self.idle: list[tuple[Submission, Recording]] = []
        targets, sources, word, argument = [], [], 0, 0
        for plan in (x.plan for x in operations):
            targets.append(plan.changing_words[0] + word)
            sources.append(plan.changing_words[1] + 2 * argument)
            word += plan.loaded.parameter_bytes // WORD
            argument += plan.loaded.plan.arguments + len(plan.variables)
        self._targets, self._sources = np.concatenate(targets), np.concatenate(sources)

    def load(
        self, backend: Backend, runs: Sequence[_Run], scratch: Span
    ) -> tuple[Submission, Recording]:
        """All its runs share the scratch and so are in order: the next may be on other memory."""
        if self.idle:
            loaded = self.idle.pop()
        else:
            works = [
                Invocation(x.plan, dict(enumerate(map(Span, buffers, offsets, x.extents))), scratch)
                for x, buffers, offsets, *_ in runs
            ]
            loaded = Submission.of(backend, works)
        arguments = np.array([x for run in runs for x in run.arguments], np.int64)
        loaded[0].write(self._targets, arguments.view(np.int32)[self._sources])
        return loaded

    def retire(self, submission: Submission, recording: Recording) -> str | None:
        failure = submission.take_failure()
        self.idle.append((submission, recording))
        return failure


class Stream:
    """Other work on the queue sees an operation's results only after `flush`."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._backend = queue, queue.backend
        self._scratch = queue.scratch()
        self._is_addressed = Feature.DEVICE_ADDRESSES in self._backend.capabilities.features
        self._lock = threading.RLock()
        self._runs: list[_Run] = []
        self._weight = 0
        self._batches: LruCache[_Batch] = LruCache(_MOST_BATCHES)
        upload = functools.partial(self._backend.allocate, memory=Memory.UPLOAD)
        self._staging = Pool(upload, queue.timeline.finish)

    def add(
        self,
        operation: Operation,
        buffers: Sequence[Buffer],
        offsets: Sequence[int],
        variables: list[int],
    ) -> None:
        """A step of training passes thousands of tensors, so each costs as little as it can."""
        bindings: tuple[object, ...] = ()
        if self._is_addressed:
            references: Iterable[int] = map(operator.add, map(_address, buffers), offsets)
        else:
            located = map(self._backend.locate, map(Span, buffers, offsets, operation.extents))
            bindings, references = zip(*located, strict=True)
        run = _Run(operation, buffers, offsets, [*references, *variables], bindings)
        with self._lock:
            if operation.weight >= _HEAVIEST_BATCH:
                self.flush()
            self._runs.append(run)
            self._weight += operation.weight
            if self._weight >= (_LIGHTEST_BATCH if operation.may_end_a_batch else _HEAVIEST_BATCH):
                self.flush()

    def flush(self) -> None:
        """Submit the operations that have been added."""
        with self._lock:
            runs = self._runs
            if not runs:
                return
            self._queue.timeline.make_room()
            operations, *_, bindings = zip(*runs, strict=True)
            buffer = self._scratch.at_least(max(operation.plan.scratch for operation in operations))
            scratch = Span(buffer, 0, ALIGNMENT)
            key = (operations, bindings, self._backend.locate(scratch))
            batch = self._batches.get(key) or self._batches.put(key, _Batch(operations))
            submission, recording = batch.load(self._backend, runs, scratch)
            retire = functools.partial(batch.retire, submission, recording)
            self._runs, self._weight = [], 0
            self._queue.timeline.submit(recording, retire)

    def wait(self) -> None:
        """Wait for all operations, and raise the first check that has failed."""
        self.flush()
        self._queue.timeline.finish()

    def copy(self, source: Span, target: Span, retire: Callable[[], None] = lambda: None) -> None:
        if source.size:
            with self._lock:
                self.flush()
                self._queue.timeline.make_room()
                recording = self._backend.record([Copy(source, target)])
                self._queue.timeline.submit(recording, retire)

    def upload(self, data: Array, target: Span) -> None:
        """The caller may change `data` as soon as this returns."""
        for start in range(0, data.size, _STAGING_BYTES):
            part = data[start : start + _STAGING_BYTES]
            self._queue.timeline.settle()
            if self._staging.used > 2 * _STAGING_BYTES:
                self.wait()
            held = [self._staging.lease(part.size)]
            source = Span(held[0].buffer, 0, part.size)
            copy_into(mapped(source.buffer)[: part.size], part)
            self.copy(source, Span(target.buffer, target.offset + start, part.size), held.clear)

    def download(self, source: Span) -> Array:
        self.flush()
        data = self._queue.download(source)
        self._queue.timeline.finish()
        return data

    def trim(self) -> None:
        """Release the staging memory and the recordings that are idle."""
        self._staging.trim()
        self._batches.clear()
