"""What each API must do to put a prepared run into an application's commands."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from anygpu.backends.base import Span
from anygpu.graphics.texture import Texture
from anygpu.runtime.device.trust import Trust
from anygpu.runtime.encoding import Invocation
from anygpu.runtime.queue import Queue


class Transfer(NamedTuple):
    """A texture, and where kernels find or leave its texels."""

    texture: Texture
    texels: Span
    pitch: int  # bytes from one row to the next


class Recorder(Protocol):
    """One run, which never changes, so that any number of frames may have it in flight."""

    def record(self, target: Any, reads: Sequence[Transfer], writes: Sequence[Transfer]) -> None:
        """Raises InputError, having added nothing, if `target` is not this API's."""

    def status(self) -> int:
        """The number of a check that has failed, or 0. It waits for nothing."""


class Api(Protocol):
    gpu: tuple[Queue, Trust]

    def staging(self, row: int, height: int) -> tuple[Span, int]:
        """Memory for `height` rows of `row` bytes that textures can be copied to, and its pitch."""

    def recorder(self, runs: Sequence[Invocation]) -> Recorder: ...

    def close(self) -> None: ...
