"""Runs jobs in the order in which they come, many to a submit, and waits for none.

A loop makes the same sequence of jobs again and again, on other addresses. So a batch's recording
is kept, and the next batch of the same jobs only rewrites the addresses among its parameters.
"""

import functools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from anygpu.backends.base import ALIGNMENT, Backend, Buffer, Copy, Feature, Memory, Span
from anygpu.ir.dtypes import Array
from anygpu.runtime.copying import copy_into
from anygpu.runtime.job import Job
from anygpu.runtime.pool import Pool
from anygpu.runtime.queue import Queue, mapped
from anygpu.runtime.recent import Recent
from anygpu.runtime.replay import Replay

# A batch ends after certain jobs, and not after a count, so that every turn of a loop is cut in
# the same places wherever the first cut fell. These are sums of the jobs' weights.
_LIGHTEST_BATCH = 24
_HEAVIEST_BATCH = 128
_ENDS_A_BATCH = 4  # one job in so many
_MOST_BATCHES = 512
_STAGING_BYTES = 32 << 20
_WORD = 4

_address = operator.attrgetter("address")


class _Run(NamedTuple):
    job: Job
    buffers: Sequence[Buffer]
    offsets: Sequence[int]
    arguments: list[int]
    bindings: tuple[object, ...]


def _spans(job: Job, buffers: Sequence[Buffer], offsets: Sequence[int]) -> list[Span]:
    return list(map(Span, buffers, offsets, job.extents))


class _Batch:
    """The recordings of one sequence of jobs, each for one submission at a time."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.idle: list[tuple[Replay, Array | None]] = []  # with the words that each holds
        targets, sources, word, argument = [], [], 0, 0
        for job in jobs:
            targets.append(job.targets + word)
            sources.append(job.sources + 2 * argument)
            word += job.parameter_bytes // _WORD
            argument += job.arguments
        self._targets, self._sources = np.concatenate(targets), np.concatenate(sources)

    def load(self, backend: Backend, runs: Sequence[_Run], scratch: Span) -> tuple[Replay, Array]:
        if self.idle:
            replay, old = self.idle.pop()
        else:
            works = [run.job.work(_spans(*run[:3]), scratch) for run in runs]
            replay, old = Replay(backend, works), None
        arguments = np.array([x for run in runs for x in run.arguments], np.int64)
        new = arguments.view(np.int32)[self._sources]
        stale = slice(None) if old is None else old != new  # the words may lie across the bus
        replay.words[self._targets[stale]] = new[stale]
        return replay, new

    def retire(self, replay: Replay, words: Array) -> str | None:
        failure = replay.take_failure()
        self.idle.append((replay, words))
        return failure


class Stream:
    """Other work on the queue sees a job's results only after `flush`."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._backend = queue, queue.backend
        self._scratch = queue.scratch()
        self._is_addressed = Feature.DEVICE_ADDRESSES in self._backend.capabilities.features
        self._lock = threading.RLock()
        self._runs: list[_Run] = []
        self._weight = 0
        self._batches: Recent[_Batch] = Recent(_MOST_BATCHES)
        upload = functools.partial(self._backend.allocate, memory=Memory.UPLOAD)
        self._staging = Pool(upload, queue.timeline.finish)

    def add(
        self, job: Job, buffers: Sequence[Buffer], offsets: Sequence[int], variables: list[int]
    ) -> None:
        """A step of training passes thousands of tensors, so each costs as little as it can."""
        bindings: tuple[object, ...] = ()
        if self._is_addressed:
            references: Iterable[int] = map(operator.add, map(_address, buffers), offsets)
        else:
            located = map(self._backend.locate, _spans(job, buffers, offsets))
            bindings, references = zip(*located, strict=True)
        run = _Run(job, buffers, offsets, [*references, *variables], bindings)
        with self._lock:
            if job.weight >= _HEAVIEST_BATCH:
                self.flush()
            self._runs.append(run)
            self._weight += job.weight
            may_end = job.serial % _ENDS_A_BATCH == 0
            if self._weight >= (_LIGHTEST_BATCH if may_end else _HEAVIEST_BATCH):
                self.flush()

    def flush(self) -> None:
        """Submit the jobs that have been added."""
        with self._lock:
            runs = self._runs
            if not runs:
                return
            self._queue.timeline.make_room()
            jobs, *_, bindings = zip(*runs, strict=True)
            buffer = self._scratch.at_least(max(job.scratch for job in jobs))
            scratch = Span(buffer, 0, ALIGNMENT)
            key = (jobs, bindings, self._backend.locate(scratch))
            batch = self._batches.get(key) or self._batches.put(key, _Batch(jobs))
            replay, words = batch.load(self._backend, runs, scratch)
            retire = functools.partial(batch.retire, replay, words)
            self._runs, self._weight = [], 0
            self._queue.timeline.submit(replay.recording, retire)

    def wait(self) -> None:
        """Wait for all jobs, and raise the first check that has failed."""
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
