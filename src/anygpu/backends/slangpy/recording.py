"""Commands in a form that is quick to encode again, since SlangPy submits a buffer only once."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import slangpy as spy
from numpy.typing import NDArray

from anygpu.backends import pacing
from anygpu.backends.base import Barrier, Capabilities, Command, Copy, Dispatch, Span, Timestamp
from anygpu.backends.slangpy import ranges
from anygpu.backends.slangpy.device import Access
from anygpu.backends.slangpy.memory import Allocator, Block, DeviceBuffer, HostBuffer, Mirror
from anygpu.backends.slangpy.pipelines import SlangPyPipeline
from anygpu.backends.waiting import Pace
from anygpu.errors import InputError, UnsupportedError

Uses = dict[HostBuffer, ranges.Ranges]


class _Launch(NamedTuple):
    pipeline: spy.ComputePipeline
    root: spy.ShaderObject
    grid: spy.math.uint3
    cursor: spy.ShaderCursor
    parameters: NDArray[np.uint8]
    first_group: int

    def write_parameters(self) -> None:
        data = self.parameters
        if self.first_group:
            data = data.copy()
            data.view(np.int32)[-1] = self.first_group
        self.cursor.set_data(data)


# The dispatches of a compute pass, or another command.
_Pass = list[_Launch] | Copy | Barrier | Timestamp


def fence_copies(encoder: spy.CommandEncoder, targets: Sequence[spy.Buffer]) -> None:
    """SlangPy orders whatever shares a buffer, except two copies in a row."""
    for target in targets:
        encoder.set_buffer_state(target, spy.ResourceState.unordered_access)
    encoder.begin_compute_pass().end()  # on Metal, this is what ends a run of copies


def _blocks(dispatch: Dispatch) -> list[Block]:
    return [x.block if isinstance(x, Mirror) else cast(Block, x) for x in dispatch.bindings]


class SlangPyRecording:
    """`mirrors`, `copied` and `filled` are the host memory that kernels, and copies, work on."""

    def __init__(
        self, access: Access, allocator: Allocator, commands: Sequence[Command], paced: Capabilities
    ) -> None:
        self._access, self._allocator, self._paced = access, allocator, paced
        self._commands = commands  # keeps their buffers and pipelines alive
        self._parts: list[list[_Pass]] | None = None  # one for each submission
        self._queries: spy.QueryPool | None = None
        self._timestamps = sum(isinstance(command, Timestamp) for command in commands)
        self._detour: DeviceBuffer | None = None
        self.pace = Pace()

        dispatches = [x for x in commands if isinstance(x, Dispatch)]
        if not all(isinstance(x.parameters.buffer, HostBuffer) for x in dispatches):
            raise InputError("SlangPy takes a dispatch's parameters from mapped memory")
        self._parameters = self._uses([x.parameters for x in dispatches], hull=True)
        self._written_parameters: list[bytes] | None = None
        self.mirrors = {x for each in dispatches for x in each.bindings if isinstance(x, Mirror)}
        copies = [x for x in commands if isinstance(x, Copy)]
        self.copied = self._uses([x.source for x in copies])
        self.filled = self._uses([x.target for x in copies])
        for host in self.filled:
            allocator.twin(host)

    @staticmethod
    def _uses(spans: Sequence[Span], hull: bool = False) -> Uses:
        found: Uses = {}
        for buffer, offset, size in spans:
            if isinstance(buffer, HostBuffer):
                found.setdefault(buffer, []).append((offset, offset + size))
        return {k: [ranges.hull(x)] if hull else ranges.merged(x) for k, x in found.items()}

    def unbind(self) -> None:
        self._parts = self._queries = self._written_parameters = None

    def _launch(self, device: spy.Device, dispatch: Dispatch) -> _Launch:
        pipeline = cast(SlangPyPipeline, dispatch.pipeline)
        root = device.create_root_shader_object(pipeline.program)
        cursor = spy.ShaderCursor(root)
        for slot, block in enumerate(_blocks(dispatch), 1):
            cursor.get_field_by_index(slot).write(block.native)
            block.binders.add(self)
        buffer, offset, size = dispatch.parameters
        return _Launch(
            pipeline.native,
            root,
            spy.math.uint3(*dispatch.grid),
            cursor.get_field_by_index(0).dereference(),
            cast(HostBuffer, buffer).array[offset : offset + size],
            dispatch.first_group,
        )

    def _passes(self, device: spy.Device, commands: Sequence[Command]) -> list[_Pass]:
        passes: list[_Pass] = []
        for command in commands:
            last = passes[-1] if passes else None
            if isinstance(command, Dispatch):
                if not isinstance(last, list):
                    passes.append(last := [])
                last.append(self._launch(device, command))
            elif not isinstance(command, Barrier) or isinstance(last, Copy):
                passes.append(command)  # SlangPy puts its own barriers around each dispatch
        return passes

    def _bind(self, device: spy.Device) -> list[list[_Pass]]:
        if self._timestamps:
            if not device.has_feature(spy.Feature.timestamp_query):
                raise UnsupportedError("this device has no timestamps")
            self._queries = device.create_query_pool(spy.QueryType.timestamp, self._timestamps)
        return [self._passes(device, x) for x in pacing.submissions(self._commands, self._paced)]

    def encode(
        self,
        encoder: spy.CommandEncoder,
        cut: Callable[[spy.CommandEncoder], spy.CommandEncoder] = lambda encoder: encoder,
    ) -> spy.CommandEncoder:
        """The parameters are taken as they are now, and may change as soon as this returns.

        Where a submission should end, `cut` gives the encoder to go on with. Returns the last.
        """
        with self._access() as device:
            parts = self._parts = self._parts or self._bind(device)
            self._write_parameters([x for part in parts for x in part if isinstance(x, list)])
            queries = itertools.count()
            self._encode_part(encoder, parts[0], queries)
            for part in parts[1:]:
                self._encode_part(encoder := cut(encoder), part, queries)
        return encoder

    def _encode_part(
        self, encoder: spy.CommandEncoder, passes: list[_Pass], queries: Iterator[int]
    ) -> None:
        targets = []
        for item in passes:
            if isinstance(item, list):
                compute = encoder.begin_compute_pass()
                bind, dispatch = compute.bind_pipeline, compute.dispatch_compute
                for pipeline, root, grid, _, _, _ in item:
                    bind(pipeline, root)
                    dispatch(grid)
                compute.end()
            elif isinstance(item, Copy):
                targets.append(self._copy(encoder, item))
            elif isinstance(item, Timestamp):
                assert self._queries is not None
                encoder.write_timestamp(self._queries, next(queries))
            if targets and not isinstance(item, Copy):
                fence_copies(encoder, targets)
                targets.clear()
        if targets:
            fence_copies(encoder, targets)

    def _write_parameters(self, passes: list[list[_Launch]]) -> None:
        now = [host.array[slice(*x[0])].tobytes() for host, x in self._parameters.items()]
        if now != self._written_parameters:
            self._written_parameters = None
            for launch in itertools.chain.from_iterable(passes):
                launch.write_parameters()
            self._written_parameters = now

    def _copy(self, encoder: spy.CommandEncoder, copy: Copy) -> spy.Buffer:
        """Returns the buffer that it writes."""
        target, to = place(self._allocator, copy.target)
        buffer, start, size = copy.source
        if not size:
            return target
        if isinstance(buffer, HostBuffer) and buffer.twin is None:
            encoder.upload_buffer_data(target, to, buffer.array[start : start + size])
            return target
        source, start = place(self._allocator, copy.source)
        if source is target:  # which cannot be in the states of a source and a target at once
            if self._detour is None or self._detour.size < size:
                self._detour = self._allocator.apart(size)
            encoder.copy_buffer(self._detour.block.native, 0, source, start, size)
            source, start = self._detour.block.native, 0
            fence_copies(encoder, [source])
            encoder.copy_buffer(target, to, source, start, size)
            fence_copies(encoder, [target])
        else:
            encoder.copy_buffer(target, to, source, start, size)
        return target

    def timestamps(self) -> list[float]:
        with self._access():
            assert self._queries is not None
            seconds = self._queries.get_timestamp_results(0, self._timestamps)
        return [each - seconds[0] for each in seconds]


def place(allocator: Allocator, span: Span) -> tuple[spy.Buffer, int]:
    buffer = span.buffer
    own = allocator.twin(buffer) if isinstance(buffer, HostBuffer) else cast(DeviceBuffer, buffer)
    return own.block.native, own.offset + span.offset
