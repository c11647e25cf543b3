"""Turns runs and copies into one list of commands, with barriers only where their ranges meet."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from anygpu.backends.base import Barrier, Buffer, Command, Copy, Span
from anygpu.ir.dtypes import Array
from anygpu.runtime.plan import WORD, BoundPlan, Levels


class Invocation(NamedTuple):
    """A run with all its memory chosen, but for its parameters and its status word."""

    plan: BoundPlan
    arguments: Mapping[int, Span]
    scratch: Span


Work: TypeAlias = Invocation | Copy


def parameter_bytes(works: Iterable[Work]) -> int:
    return sum(x.plan.loaded.parameter_bytes for x in works if isinstance(x, Invocation))


def in_order(levels: Levels) -> list[Command]:
    return [command for level in levels for command in (Barrier(), *level)][1:]


class _Scheduler:
    """Starts each piece of work in the first level after all that it conflicts with."""

    def __init__(self) -> None:
        self.levels: Levels = []
        # For each buffer's (start, end, written), the first level after its last use.
        self._uses: dict[Buffer, dict[tuple[int, int, bool], int]] = defaultdict(dict)

    def add(self, accesses: Iterable[tuple[Span, bool]], levels: Levels) -> None:
        # A device without narrow stores rewrites whole words.
        uses = [
            (buffer, (offset // WORD, -(-(offset + size) // WORD), written))
            for (buffer, offset, size), written in accesses
            if size
        ]
        conflicts = [
            after
            for buffer, (start, end, written) in uses
            for (other_start, other_end, other_written), after in self._uses[buffer].items()
            if (written or other_written) and start < other_end and other_start < end
        ]
        first = max(conflicts, default=0)
        last = first + len(levels)
        _merge(self.levels, levels, first)
        for buffer, use in uses:
            self._uses[buffer][use] = max(last, self._uses[buffer].get(use, 0))


class _GivenBarriers:
    """Keeps the order, and does not look at memory: a later run may have other addresses."""

    def __init__(self, waits: Iterable[bool]) -> None:
        self.levels: Levels = []
        self._waits, self._first = iter(waits), 0

    def add(self, accesses: Iterable[tuple[Span, bool]], levels: Levels) -> None:
        if next(self._waits):
            self._first = len(self.levels)
        _merge(self.levels, levels, self._first)


def _merge(whole: Levels, levels: Levels, first: int) -> None:
    whole += [[] for _ in range(len(whole), first + len(levels))]
    for level, commands in enumerate(levels, first):
        whole[level] += commands


def encode(
    works: Sequence[Work],
    parameters: Span,
    statuses: Iterable[Span],
    waits: Iterable[bool] | None = None,
) -> tuple[Levels, Array]:
    """The commands, and the bytes that they expect in `parameters`. Each work takes a status.

    `waits` says of each work whether it must follow all before it, if the caller knows.
    """
    words, at = np.zeros(parameters.size // WORD, np.int32), 0
    scheduler = _Scheduler() if waits is None else _GivenBarriers(waits)
    for work, status in zip(works, statuses, strict=False):
        if isinstance(work, Copy):
            scheduler.add(
                [(work.source, False), (work.target, True)], [[work]] * bool(work.source.size)
            )
            continue
        plan, arguments, scratch = work
        loaded = plan.loaded
        words[loaded.targets + at // WORD], descriptors = plan.parameters(
            arguments, scratch, status
        )
        block = Span(parameters.buffer, parameters.offset + at, loaded.parameter_bytes)
        accesses = ((span, number in loaded.plan.written) for number, span in arguments.items())
        scheduler.add(itertools.chain(accesses, [(scratch, True)]), plan.encode(descriptors, block))
        at += loaded.parameter_bytes
    return scheduler.levels, words.view(np.uint8)
