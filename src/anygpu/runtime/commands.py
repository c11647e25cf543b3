"""Command lists, which are recorded once and submitted often, and the queue that takes them."""

import functools
import threading
from collections.abc import Callable, Mapping

import numpy as np

from anygpu.backends.base import Copy, Recording
from anygpu.errors import InputError
from anygpu.ir.dtypes import DType, uint32
from anygpu.ir.graph import Graph, Value
from anygpu.runtime.encoding import Work
from anygpu.runtime.fence import Fence
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.memory.buffer import Buffer
from anygpu.runtime.memory.tensor import Tensor, meet
from anygpu.runtime.program import Program
from anygpu.runtime.queue import Queue, timeline_of
from anygpu.runtime.submission import Submission

Compile = Callable[[Graph, Mapping[str, Value]], Program]


def _as_bits(tensor: Tensor) -> Tensor:
    """The same memory in a type that every device moves unchanged."""
    shape, strides, dtype = tensor.shape, tensor.strides, np.dtype(f"u{tensor.dtype.itemsize}")
    if dtype.itemsize == 8:
        shape, strides, dtype = (*shape, 2), (*(2 * stride for stride in strides), 1), uint32
    return Tensor(
        tensor._queue, tensor._buffer, tensor.memory, dtype, shape, strides, tensor._first_byte
    )


class CommandList:
    """Runs of programs and copies, which take effect in the order in which they were added.

    `Device.commands` makes one. Commands whose ranges of memory do not conflict may run side by
    side. The list keeps its programs and tensors alive, and reads the tensors anew each time.
    """

    def __init__(self, queue: Queue | None, compile: Compile) -> None:
        self._queue, self._compile = queue, compile
        self._lock = threading.Lock()
        self._works: list[Work] = []  # on a GPU
        self._calls: list[Callable[[], object]] = []  # on the CPU
        self._idle: list[tuple[Submission, Recording]] = []
        self._copiers: dict[tuple[DType, int], Program] = {}

    def dispatch(
        self,
        program: Program,
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, Tensor] | None = None,
        scratch: Buffer | None = None,
    ) -> None:
        """Add a run of `program`. This compiles whatever its kernels need for these sizes.

        Every output needs a tensor, but those that alias an input. `scratch` must have at least
        `program.scratch_size(inputs, outputs)` bytes; by default the device's own serves.
        """
        inputs, outputs = dict(inputs), dict(outputs or {})
        if not isinstance(program, Program) or program._queue is not self._queue:
            raise InputError(f"{program!r} is not a program of this device")
        program._check_dispatch(inputs, outputs)
        if scratch is not None:
            self._check_scratch(scratch, program.scratch_size(inputs, outputs), inputs, outputs)
        if isinstance(program, GpuProgram):
            self._add(program.invocation(inputs, outputs, scratch._span if scratch else None))
        else:
            self._calls.append(functools.partial(program.execute, inputs, outputs, (), {}))

    def _check_scratch(self, scratch: Buffer, needed: int, *arguments: dict[str, Tensor]) -> None:
        if not isinstance(scratch, Buffer) or scratch._queue is not self._queue:
            raise InputError(f"the scratch {scratch!r} is not a buffer of this device")
        if scratch.memory != "device":
            raise InputError(f"the scratch must be in device memory, but is in {scratch.memory}")
        if scratch.size < needed:
            raise InputError(f"the scratch has {scratch.size:,} bytes, but {needed:,} are needed")
        for name, tensor in (item for tensors in arguments for item in tensors.items()):
            if meet(tensor._range(), scratch._span):
                raise InputError(f"the scratch shares memory with {name!r}")

    def copy(self, source: Tensor, target: Tensor) -> None:
        """Add a copy between two tensors of one type and shape, with any strides and memory."""
        for tensor in (source, target):
            if not isinstance(tensor, Tensor) or tensor._queue is not self._queue:
                raise InputError(f"{tensor!r} is not a tensor of this device")
        if (source.dtype, source.shape) != (target.dtype, target.shape):
            raise InputError(f"cannot copy {source} to {target}: their types or shapes differ")
        if meet(source._range(), target._range()):
            raise InputError("the source and the target of a copy cannot share memory")
        if self._queue is not None and source._contiguous and target._contiguous:
            self._add(Copy(source._range(), target._range()))
        else:
            source, target = _as_bits(source), _as_bits(target)
            copier = self._copier(source.dtype, len(source.shape))
            self.dispatch(copier, {"source": source}, {"target": target})

    def _copier(self, dtype: DType, rank: int) -> Program:
        if (dtype, rank) not in self._copiers:
            graph = Graph()
            source = graph.input("source", [f"n{axis}" for axis in range(rank)], dtype)
            self._copiers[dtype, rank] = self._compile(graph, {"target": source})
        return self._copiers[dtype, rank]

    def _add(self, work: Work) -> None:
        with self._lock:
            self._works.append(work)
            self._idle = []  # submissions in flight return their recordings to the old list

    def _submit(self, queue: Queue) -> Fence:
        queue.backend.check()
        queue.timeline.make_room()
        with self._lock:
            idle = self._idle
            submission, recording = (
                idle.pop() if idle else Submission.of(queue.backend, self._works)
            )

        def retire() -> str | None:
            failure = submission.take_failure()
            idle.append((submission, recording))
            return failure

        return queue.timeline.submit(recording, retire)

    def _run_on_host(self) -> Fence:
        failure = None
        for call in list(self._calls):
            try:
                call()
            except InputError as error:
                failure = failure or str(error)
        return timeline_of(None).ended(failure)


class CommandQueue:
    """A device's one queue. Submissions, and plain runs of programs, take effect in order."""

    def __init__(self, queue: Queue | None) -> None:
        self._queue = queue

    def submit(self, commands: CommandList) -> Fence:
        """Start the commands, without waiting for them. A list may be in flight several times.

        Only with 64 submissions in flight does this wait, for the oldest.
        """
        if not isinstance(commands, CommandList) or commands._queue is not self._queue:
            raise InputError(f"{commands!r} is not a command list of this device")
        return commands._run_on_host() if self._queue is None else commands._submit(self._queue)

    def wait(self) -> None:
        """Wait for all submissions, and raise a failed check that has not been raised yet."""
        timeline_of(self._queue).finish()
