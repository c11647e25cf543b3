"""Runs operations in the order in which they come, many to a submit, and waits for none.

A loop makes the same sequence of operations again and again, on other addresses and often on other
sizes. So a batch's recording is kept, and the next like it only rewrites its parameters.
"""

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from anygpu.backends.base import Buffer, Copy, Feature, Memory, Recording, Span
from anygpu.copying import copy_into
from anygpu.ir.dtypes import Array
from anygpu.lru import LruCache
from anygpu.runtime.batch import Batch, Operation, Run, addresses, barriers, workgroups
from anygpu.runtime.memory.pool import Lease, Pool
from anygpu.runtime.plan import BoundPlan
from anygpu.runtime.queue import Queue, mapped

# A batch ends after certain operations, and not after a count, so that every turn of a loop is cut
# in the same places wherever the first cut fell. These are sums of the operations' weights.
_LIGHTEST_BATCH = 64
_HEAVIEST_BATCH = 160
_MOST_BATCHES, _MOST_SIZES_OF_A_BATCH = 512, 8
_STAGING_BYTES = 32 << 20
# Recording a small transfer takes longer than running it. A recording keeps its buffers alive.
_MOST_TRANSFERS, _LARGEST_KEPT = 256, 16 << 10

Timed: TypeAlias = Callable[[Sequence[tuple[str, float]]], None]  # takes kernels and their seconds


def _durations(plan: BoundPlan, timestamps: Sequence[float]) -> list[tuple[str, float]]:
    pairs = zip(plan.loaded.blocks, plan.grids(), strict=True)
    kernels = [dispatch.info.kernel for (dispatch, _, _), grid in pairs if grid[0]]
    return [*zip(kernels, map(operator.sub, timestamps[1:], timestamps), strict=True)]


class Stream:
    """Other work on the queue sees an operation's results only after `flush`."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._backend = queue, queue.backend
        self._scratch = queue.scratch()
        self._is_addressed = Feature.DEVICE_ADDRESSES in self._backend.capabilities.features
        self._lock = threading.RLock()
        self._runs: list[Run] = []
        self._weight = 0
        self._batches: LruCache[list[Batch]] = LruCache(_MOST_BATCHES)
        upload = functools.partial(self._backend.allocate, memory=Memory.UPLOAD)
        self._staging = Pool(upload, queue.timeline.finish)
        readback = functools.partial(self._backend.allocate, memory=Memory.READBACK)
        self._readback = Pool(readback, queue.timeline.finish)
        self._transfers: LruCache[Recording] = LruCache(_MOST_TRANSFERS)
        self._observer: Callable[[], Timed] | None = None

    def add(
        self,
        operation: Operation,
        buffers: Sequence[Buffer],
        offsets: Sequence[int],
        variables: Sequence[int],
    ) -> None:
        """A step of training adds thousands, so all that can is left to `flush`."""
        run = operation, buffers, offsets, variables
        # What the device cannot bind or hold is refused now, and does not hold up the others.
        if not self._is_addressed:
            self._located(run)
        if operation.scratch:
            self._scratch.at_least(operation.scratch)
        with self._lock:
            if self._observer is not None:
                self._submit([run], self._observer())
                return
            if operation.weight >= _HEAVIEST_BATCH:
                self.flush()
            self._runs.append(run)
            self._weight += operation.weight
            if self._weight >= (_LIGHTEST_BATCH if operation.may_end_a_batch else _HEAVIEST_BATCH):
                self.flush()

    def observe(self, observer: Callable[[], Timed] | None) -> None:
        """It is called as each operation is added, and what it returns once that has ended."""
        with self._lock:
            self.flush()
            self._observer = observer

    def _located(self, run: Run) -> list[tuple[object, int]]:
        operation, buffers, offsets, _ = run
        return [*map(self._backend.locate, map(Span, buffers, offsets, operation.extents))]

    def _bound(self, runs: Sequence[Run], scratch: Buffer) -> tuple[object, Sequence[int]]:
        """What a recording depends on without device addresses, and the arguments' references."""
        windows, references = zip(*(x for run in runs for x in self._located(run)), strict=True)
        sizes = (x.scratch * x.plan.binds_all_scratch for x, *_ in runs)
        return (windows, *(self._backend.locate(Span(scratch, 0, x)) for x in sizes)), references

    def flush(self) -> None:
        """Submit the operations that have been added."""
        with self._lock:
            if self._runs:
                self._submit(self._runs)

    def _submit(self, runs: list[Run], timed: Timed | None = None) -> None:
        self._queue.timeline.make_room()
        columns: Any = zip(*runs, strict=True)
        operations, buffers, offsets, variables = columns
        scratch = self._scratch.at_least(max([x.scratch for x in operations]))
        if self._is_addressed:
            bound: object = self._backend.locate(Span(scratch, 0, 0))
            references: Sequence[int] = addresses(buffers, offsets)
        else:
            bound, references = self._bound(runs, scratch)
        key = (bound, not timed, *[x.form for x in operations])
        known, needs = self._batches.get(key) or [], (workgroups(operations), barriers(runs))
        if (batch := next((x for x in known if x.covers(*needs)), None)) is None:
            # Which operations share memory changes with the pool's state, so barriers add up.
            waits = [*map(operator.or_, needs[1], known[0].waits)] if known else needs[1]
            batch = Batch(self._backend, operations, waits, scratch, bool(timed))
            self._batches.put(key, [batch, *known][:_MOST_SIZES_OF_A_BATCH])
        words = [*references, *itertools.chain.from_iterable(variables)]
        submission, recording = batch.load(runs, scratch, words)

        def retire() -> str | None:
            if timed:
                timed(_durations(operations[0].plan, recording.timestamps()))
            return batch.retire(submission, recording)

        self._runs, self._weight = [], 0
        self._queue.timeline.submit(recording, retire)

    def wait(self) -> None:
        """Wait for all operations, and raise the first check that has failed."""
        self.flush()
        self._queue.timeline.finish()

    def _send(self, recording: Recording, held: list[Lease]) -> None:
        with self._lock:
            self.flush()
            self._queue.timeline.make_room()
            self._queue.timeline.submit(recording, held.clear)

    def copy(self, source: Span, target: Span) -> None:
        if source.size:
            self._send(self._backend.record([Copy(source, target)]), [])

    def _transfer(self, copy: Copy, staging: Lease) -> None:
        """A recording cannot run twice at once, since it holds its staging buffer until it ends."""
        if (recording := self._transfers.get(copy)) is None:
            recording = self._backend.record([copy])
            if max(copy.source.buffer.size, copy.target.buffer.size) <= _LARGEST_KEPT:
                self._transfers.put(copy, recording)
        self._send(recording, [staging])

    def upload(self, data: Array, target: Span) -> None:
        """The caller may change `data` as soon as this returns."""
        for start in range(0, data.size, _STAGING_BYTES):
            part = data[start : start + _STAGING_BYTES]
            self._queue.timeline.settle()
            if self._staging.used > 2 * _STAGING_BYTES:
                self.wait()
            source = Span((staging := self._staging.lease(part.size)).buffer, 0, part.size)
            copy_into(mapped(source.buffer)[: part.size], part)
            into = Span(target.buffer, target.offset + start, part.size)
            self._transfer(Copy(source, into), staging)

    def download(self, source: Span) -> Array:
        if not 0 < source.size <= _LARGEST_KEPT:
            self.flush()
            data = self._queue.download(source)
            self._queue.timeline.finish()
            return data
        staging = self._readback.lease(source.size)
        self._transfer(Copy(source, Span(staging.buffer, 0, source.size)), staging)
        self._queue.timeline.finish()
        return mapped(staging.buffer)[: source.size].copy()

    def trim(self) -> None:
        """Release the staging memory and the recordings that are idle."""
        self._transfers.clear()
        self._staging.trim()
        self._readback.trim()
        self._batches.clear()
