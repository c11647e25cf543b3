"""Turns the work of a command list into one recording, with barriers only where ranges meet."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from anygpu.backends.base import Backend, Barrier, Buffer, Command, Copy, Memory, Span
from anygpu.ir.dtypes import Array
from anygpu.runtime.queue import for_upload, mapped
from anygpu.runtime.tensor import TENSOR_ALIGNMENT

_WORD = 4

# Each level's commands are independent of each other, and follow those of the level before.
Levels = list[list[Command]]


class Work(NamedTuple):
    """A run of a program, or a copy, with all its memory chosen but the parameters and status."""

    reads: Sequence[Span]
    writes: Sequence[Span]
    # Takes the places of the parameters and the status word. Also gives the parameters' bytes.
    encode: Callable[[Span, Span], tuple[Levels, Array]]
    parameter_bytes: int = 0
    failure: Callable[[int], str] | None = None  # explains a status word, if it has checks


def copying(source: Span, target: Span) -> Work:
    levels: Levels = [[Copy(source, target)]] if source.size else []
    return Work([source], [target], lambda *_: (levels, np.empty(0, np.uint8)))


class _Schedule:
    """Starts each piece of work in the first level after all that it conflicts with."""

    def __init__(self) -> None:
        self.levels: Levels = []
        # For each buffer's (start, end, written), the first level after its last use.
        self._uses: dict[Buffer, dict[tuple[int, int, bool], int]] = defaultdict(dict)

    def add(self, work: Work, levels: Levels) -> None:
        # A device without narrow stores rewrites whole words.
        uses = [
            (buffer, (offset // _WORD, -(-(offset + size) // _WORD), written))
            for spans, written in ((work.reads, False), (work.writes, True))
            for buffer, offset, size in spans
            if size
        ]
        conflicts = (
            after
            for buffer, (start, end, written) in uses
            for (other_start, other_end, other_written), after in self._uses[buffer].items()
            if (written or other_written) and start < other_end and other_start < end
        )
        first = max(conflicts, default=0)
        last = first + len(levels)
        self.levels += [[] for _ in range(len(self.levels), last)]
        for level, commands in enumerate(levels, first):
            self.levels[level] += commands
        for buffer, use in uses:
            self._uses[buffer][use] = max(last, self._uses[buffer].get(use, 0))


def in_order(levels: Levels) -> list[Command]:
    return [command for level in levels for command in (Barrier(), *level)][1:]


class Replay:
    """A recording with parameters and status words of its own, for one submission at a time.

    It does not keep the works' buffers alive.
    """

    def __init__(self, backend: Backend, works: Sequence[Work]) -> None:
        self._failures = [work.failure for work in works]
        total = sum(work.parameter_bytes for work in works)
        if backend.emulates_mapping:
            upload = parameters = backend.allocate(total, Memory.UPLOAD)
        else:
            upload, parameters = for_upload(backend, total)
        self._upload, self.words = upload, mapped(upload).view(np.int32)  # the parameters
        self._readback = backend.allocate(len(works) * TENSOR_ALIGNMENT, Memory.READBACK)
        words = mapped(self._readback).view(np.uint32)
        self._status = words[:: TENSOR_ALIGNMENT // _WORD][: len(works)]
        self._status[:] = 0

        schedule, at = _Schedule(), 0
        for number, work in enumerate(works):
            status = Span(self._readback, number * TENSOR_ALIGNMENT, _WORD)
            levels, data = work.encode(Span(parameters, at, work.parameter_bytes), status)
            mapped(upload)[at : at + data.size] = data
            schedule.add(work, levels)
            at += work.parameter_bytes
        if total and parameters is not upload:
            schedule.levels.insert(0, [Copy(Span(upload, 0, total), Span(parameters, 0, total))])
        self.recording = backend.record(in_order(schedule.levels))

    def take_failure(self) -> str | None:
        """The message of the first check that failed in the submission that has just ended."""
        if not self._status.any():
            return None
        number = int(self._status.nonzero()[0][0])
        failure, status = self._failures[number], int(self._status[number])
        self._status[:] = 0
        return failure(status) if failure else None
