"""Streams and events, for code that was written with several. All work runs in one order."""

import time
from typing import Any, Self

import torch

from anygpu.errors import InputError
from anygpu.torch.runtime import context


class Event(torch.Event):
    """The host waits in its stead. So one that is timed waits as it is recorded."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return super().__new__(cls, context.NAME)

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        if interprocess:
            raise InputError("an event of the anygpu device cannot be shared between processes")
        self._is_timed = enable_timing
        self._seconds: float | None = None

    def record(self, stream: torch.Stream | None = None) -> None:
        if self._is_timed:
            context.wait()
            self._seconds = time.perf_counter()

    def wait(self, stream: torch.Stream | None = None) -> None:
        """Later work is behind the event already."""

    def synchronize(self) -> None:
        context.wait()

    def query(self) -> bool:
        context.wait()
        return True

    def elapsed_time(self, other: torch.Event) -> float:
        """In milliseconds."""
        if self._seconds is None or not isinstance(other, Event) or other._seconds is None:
            raise InputError("both events must be made with enable_timing=True, and recorded")
        return (other._seconds - self._seconds) * 1000


class Stream(torch.Stream):
    """PyTorch's own would claim that work has ended, without waiting for it."""

    def __new__(cls, device: Any = None, priority: int = 0) -> Self:
        if device is not None:
            context.check_index(torch.device(device).index)
        return super().__new__(cls, context.torch_device())

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        pass

    def synchronize(self) -> None:
        context.wait()

    def query(self) -> bool:
        context.wait()
        return True

    def record_event(self, event: torch.Event | None = None) -> torch.Event:
        event = Event() if event is None else event
        event.record(self)
        return event
