"""Brings daemon threads out of native code before the process ends.

Python does not wait for them. One that is still in a driver or a compiler crashes when that
library is torn down, and one that comes back from C++ during the exit aborts the process.
"""

import atexit
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

PATIENCE = 10.0  # seconds
_POLL_SECONDS, _REPEAT_SECONDS = 0.005, 0.5
_CALLING_NATIVE_CODE = ("anygpu.backends", "anygpu.runtime", "anygpu.session", "anygpu.threads")

_last: list[Callable[[], None]] = []
_when_alone: list[Callable[[], None]] = []
_after_loading: list[Callable[[], None]] = []
_has_begun = False


def _is_busy(frame: FrameType | None) -> bool:
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_CALLING_NATIVE_CODE):
            return True
        frame = frame.f_back
    return False


def _busy_threads() -> list[int]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return [thread for thread, frame in frames.items() if _is_busy(frame)]


def stop_threads() -> None:
    """Raise SystemExit in each other thread that is in our code, and wait until it has left.

    To that code it is like Ctrl-C, and a thread that it ends prints nothing.
    """
    global _has_begun
    _has_begun = True
    deadline = time.monotonic() + PATIENCE
    told: dict[int, float] = {}
    while (busy := _busy_threads()) and (now := time.monotonic()) < deadline:
        import ctypes

        for thread in busy:
            if thread not in told or now > told[thread] + _REPEAT_SECONDS:  # it may be swallowed
                told[thread] = now
                arguments = ctypes.c_ulong(thread), ctypes.py_object(SystemExit)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(*arguments)
        time.sleep(_POLL_SECONDS)


def stop_if_late(reason: str) -> None:
    """End a daemon thread that `stop_threads` missed, because it was not in our code just then."""
    if _has_begun and threading.current_thread().daemon:
        raise SystemExit(reason)


def at_last(function: Callable[[], None]) -> None:
    """Call it after every function of `atexit`, so that the application's can still run models."""
    _last.append(function)


def when_alone(function: Callable[[], None]) -> None:
    """Call it later still, once the other threads have been stopped."""
    _when_alone.append(function)


def stop_work() -> None:
    stop_threads()
    for function in _when_alone:
        function()


def after_loading_native_code(function: Callable[[], None]) -> None:
    """A C exit handler runs before a library's destructors only if it was added after them."""
    _after_loading.append(function)


def has_loaded_native_code() -> None:
    for function in _after_loading:
        function()


class _Trigger:
    """`atexit` drops its arguments after it has called every function."""

    def __del__(self) -> None:
        for function in _last:
            function()
        stop_work()


atexit.register(id, _Trigger())
