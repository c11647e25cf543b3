"""`Pass`: a run that is ready to be recorded into an application's command buffers."""

import contextlib
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from anygpu import ops
from anygpu.backends.base import Memory, Span
from anygpu.compiler.options import Options
from anygpu.errors import DeviceError, InputError
from anygpu.graphics.recorder import Api, Recorder, Transfer
from anygpu.graphics.texture import Texture
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Graph
from anygpu.runtime.compiling import compiled
from anygpu.runtime.encoding import Invocation
from anygpu.runtime.fence import FailedCheck
from anygpu.runtime.gpu_program import GpuProgram
from anygpu.runtime.memory.tensor import Tensor
from anygpu.runtime.program import checked_sizes
from anygpu.runtime.queue import Queue, as_bytes

# Only the application knows when its command buffers have ended, so these last until `close`.
_recorded: set["Pass"] = set()


def wait_until_idle(queue: Queue) -> None:
    """An empty submission ends after the application's. A lost or closed device runs nothing."""
    with contextlib.suppress(DeviceError):
        queue.run([])
        queue.timeline.settle()


def _opaque(texture: Texture, size: int) -> Array:
    one = 255 if texture._format.is_bounded else 1
    return as_bytes(np.full(size // texture.dtype.itemsize, one, texture.dtype))


def _clamping(queue: Queue, texels: Span) -> Invocation:
    """Vulkan forbids copying a depth outside 0..1 into an image. NaN becomes 0."""
    graph, count = Graph(), texels.size // 4
    x = graph.input("x", (count,), "float32")
    outputs = {"y": ops.where(x > 0, ops.minimum(x, 1), 0)}
    program = compiled(queue, graph, outputs, Options(), aliases={"y": "x"})
    depths = Tensor(queue, texels.buffer, "device", x.dtype, (count,))
    return program.invocation({"x": depths}, {}, texels)  # it needs no scratch


class Pass:
    """A model or a program with all its memory chosen. A device's `prepare` makes one.

    Once it has been recorded, it keeps its memory until `close`. `dispatches` lists its kernels.
    """

    def __init__(
        self,
        api: Api,
        program: GpuProgram,
        inputs: Mapping[str, Tensor | Texture],
        outputs: Mapping[str, Tensor | Texture],
        may_skip_alpha: bool,
    ) -> None:
        self._queue = queue = program._queue
        self._reads: dict[str, Transfer] = {}
        self._writes: dict[str, Transfer] = {}

        def placed(name: str, x: Tensor | Texture, transfers: dict[str, Transfer]) -> Tensor:
            if isinstance(x, Tensor):
                return x
            (height, width, depth), itemsize = x.shape, x.dtype.itemsize
            texels, pitch = api.staging(width * depth * itemsize, height)
            transfers[name] = Transfer(x, texels, pitch)
            shape: tuple[int, ...] = x.shape
            if transfers is self._writes and may_skip_alpha:
                shape = program._output_shape(name, checked_sizes(program._signature, {}))
                if shape != x.shape:  # the kernels leave the alpha as it is set here
                    queue.upload(_opaque(x, texels.size), texels)
            strides = (pitch // itemsize, depth, 1)
            return Tensor(queue, texels.buffer, "device", x.dtype, shape, strides)

        sources = {name: placed(name, x, self._reads) for name, x in inputs.items()}
        targets = {name: placed(name, x, self._writes) for name, x in outputs.items()}
        if overwritten := self._reads.keys() & program._signature.aliases.values():
            raise InputError(f"input {overwritten.pop()!r} is overwritten, so it must be a Tensor")
        program._check_dispatch(sources, targets)

        # The queue's scratch would tie the application's frames to the order of our submissions.
        size = program.bind(sources, targets).scratch
        scratch = Span(queue.backend.allocate(size, Memory.DEVICE), 0, size)
        runs = [program.invocation(sources, targets, scratch)]
        loaded = runs[0].plan.loaded
        self.dispatches, self._failure = (
            loaded.infos,
            loaded.failure if loaded.plan.checks else None,
        )
        for texture, texels, _ in self._writes.values():
            if texture._format.is_depth and texture.dtype == np.float32:
                runs.append(_clamping(queue, texels))
        self._recorder: Recorder | None = api.recorder(runs)

    def record(self, commands: Any, textures: Mapping[str, Texture] | None = None) -> None:
        """Add a run to a command buffer or an encoder, outside any render pass.

        `textures` stand in, for this run, for prepared ones of the same size and format. Nothing
        is submitted or waited for. Raises what `check` would.
        """
        self.check()
        reads, writes = self._reads, self._writes
        if textures:
            if unknown := [x for x in textures if x not in reads and x not in writes]:
                raise InputError(f"{unknown[0]!r} is not among the textures {[*reads, *writes]}")
            reads, writes = (_replaced(side, textures) for side in (reads, writes))
        assert self._recorder is not None
        self._recorder.record(commands, [*reads.values()], [*writes.values()])
        _recorded.add(self)

    def check(self) -> None:
        """Raise InputError if a kernel's check has failed in any run that has ended."""
        if self._recorder is None:
            raise InputError("the pass has been closed")
        if self._failure and (status := self._recorder.status()):
            raise FailedCheck(self._failure(status))

    def close(self) -> None:
        """Wait for the queue, and free the pass. Do not resubmit commands that contain it."""
        if self in _recorded:
            wait_until_idle(self._queue)
        self._release()

    def _release(self) -> None:
        self._recorder, self._reads, self._writes, self._failure = None, {}, {}, None
        _recorded.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _replaced(
    transfers: dict[str, Transfer], textures: Mapping[str, Texture]
) -> dict[str, Transfer]:
    result = dict(transfers)
    for name in textures.keys() & transfers.keys():
        new, (old, texels, pitch) = textures[name], transfers[name]
        if not isinstance(new, Texture) or new._kind != old._kind:
            raise InputError(f"{name!r} needs a texture of this device like {old}, not {new!r}")
        result[name] = Transfer(new, texels, pitch)
    return result
