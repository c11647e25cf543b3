"""Lets whoever started some work follow and cancel it, however deep in the layers it is."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from anygpu.errors import CancelledError

Callback = Callable[[int, int], object]


class Progress:
    """Tells a callback the steps that are done, and those that are known of."""

    def __init__(self, callback: Callback | None = None) -> None:
        self._callback, self.done, self.total = callback, 0, 0

    def expect(self, steps: int) -> None:
        self.total += steps
        self._tell()

    def step(self) -> None:
        self.done += 1
        self._tell()

    def finish(self) -> None:
        if not 0 < self.done == self.total:
            self.done = self.total = max(self.total, 1)
            self._tell()

    def _tell(self) -> None:
        if self._callback is not None:
            self._callback(self.done, self.total)


_is_cancelled: ContextVar[Callable[[], bool] | None] = ContextVar("is_cancelled", default=None)
_compiling: ContextVar[Progress | None] = ContextVar("compiling", default=None)


@contextlib.contextmanager
def cancelled_by(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """For this thread's work. To the code below, it is like Ctrl-C at the next `check`."""
    token = _is_cancelled.set(is_cancelled)
    try:
        check()
        yield
    finally:
        _is_cancelled.reset(token)


def canceller() -> Callable[[], bool] | None:
    return _is_cancelled.get()


def check() -> None:
    is_cancelled = _is_cancelled.get()
    if is_cancelled is not None and is_cancelled():
        raise CancelledError("the work was cancelled")


@contextlib.contextmanager
def counting_pipelines(progress: Progress | None) -> Iterator[None]:
    token = _compiling.set(progress)
    try:
        yield
    finally:
        _compiling.reset(token)


def pipeline_progress() -> Progress:
    return _compiling.get() or Progress()
