"""Submits recordings, and moves the host memory that they use to the device and back.

From a submission until its end is noticed, the twin of what it may write is the true copy. At
any other time the host's array is.
"""

import collections
from typing import NamedTuple

import slangpy as spy

from anygpu.backends.base import Span
from anygpu.backends.slangpy import ranges
from anygpu.backends.slangpy.device import Access
from anygpu.backends.slangpy.memory import Allocator
from anygpu.backends.slangpy.recording import SlangPyRecording, Uses, fence_copies, place
from anygpu.backends.waiting import Waiter

_MOST_SPARE_BUFFERS = 8


class _Submission(NamedTuple):
    ticket: int
    fetched: Uses
    readback: spy.Buffer | None  # has those ranges, one after the other


def _joined(*parts: Uses) -> Uses:
    hosts = dict.fromkeys(host for part in parts for host in part)
    return {k: ranges.merged(x for part in parts for x in part.get(k, ())) for k in hosts}


class Queue:
    def __init__(self, access: Access, allocator: Allocator, polls: bool) -> None:
        self._access, self._allocator = access, allocator
        # SlangPy's own waits hold Python's lock, and so would stop other threads and Ctrl-C.
        self.waiter = Waiter(self.completed, None, polls=polls)
        self._pending: collections.deque[_Submission] = collections.deque()
        self._spare: collections.deque[spy.Buffer] = collections.deque(maxlen=_MOST_SPARE_BUFFERS)
        self.newest = self._completed = 0
        access.on_close(self._finish)

    def submit(self, recording: SlangPyRecording) -> int:
        bound: Uses = {}
        for _, reference, start, end in recording.mirrors:
            if (host := reference()) is not None:
                bound.setdefault(host, []).append((start, end))
        fetched = _joined(bound, recording.filled)  # a binding does not say if it is written
        with self._access() as device:
            encoder = device.create_command_encoder()
            self._flush(encoder, _joined(bound, recording.copied))

            def cut(full: spy.CommandEncoder) -> spy.CommandEncoder:
                device.submit_command_buffer(full.finish())
                return device.create_command_encoder()

            encoder = recording.encode(encoder, cut)
            readback = self._fetch(device, encoder, fetched)
            self.newest = ticket = device.submit_command_buffer(encoder.finish())
            self._pending.append(_Submission(ticket, fetched, readback))
        self.waiter.submitted(ticket, recording.pace)
        return ticket

    def _flush(self, encoder: spy.CommandEncoder, uses: Uses) -> None:
        targets = []
        for host, used in uses.items():
            if host.twin is None:  # copies upload straight from it
                continue
            newer = ranges.merged(x for each in self._pending for x in each.fetched.get(host, ()))
            target, offset = place(self._allocator, Span(host, 0, 0))
            for start, end in ranges.without(used, newer):
                encoder.upload_buffer_data(target, offset + start, host.array[start:end])
            targets.append(target)
        if targets:
            fence_copies(encoder, targets)

    def _fetch(
        self, device: spy.Device, encoder: spy.CommandEncoder, uses: Uses
    ) -> spy.Buffer | None:
        total = sum(end - start for used in uses.values() for start, end in used)
        if not total:
            return None
        # SlangPy reads only whole buffers, so a much larger one will not do.
        size = max(total, 256)
        if fitting := [each for each in self._spare if size <= each.size <= size * 5 // 4]:
            self._spare.remove(readback := fitting[0])
        else:
            readback = device.create_buffer(
                size=size,
                memory_type=spy.MemoryType.read_back,
                usage=spy.BufferUsage.copy_destination,
            )
        at = 0
        for host, used in uses.items():
            source, offset = place(self._allocator, Span(host, 0, 0))
            for start, end in used:
                encoder.copy_buffer(readback, at, source, offset + start, end - start)
                at += end - start
        return readback

    def _retire(self) -> None:
        ticket, fetched, readback = self._pending[0]
        if readback is not None:
            data, at = readback.to_numpy(), 0
            for host, used in fetched.items():
                for start, end in used:
                    host.array[start:end] = data[at : at + end - start]
                    at += end - start
        self._completed = ticket
        self._pending.popleft()
        if readback is not None:
            self._spare.append(readback)

    def completed(self) -> int:
        if self._completed < self.newest:
            with self._access() as device:
                if self._access.target == "cuda":  # whose fences are signalled by the submit itself
                    device.wait_for_idle()
                while self._pending and device.is_submit_finished(self._pending[0].ticket):
                    self._access.notice_removal()
                    self._access.check()
                    self._retire()
                self._allocator.collect()
        return self._completed

    def _finish(self) -> None:
        """A device is idle by the time that it closes."""
        while self._pending and self._access.loss is None:
            self._retire()
        self._pending.clear()
        self._spare.clear()
