"""Runs that are made one after the other on a thread of their own."""

import contextlib
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from anygpu import threads

_POLL_SECONDS = 0.005

T = TypeVar("T")


class Pending(Future[T]):
    """A future that a coroutine can also await."""

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio  # slow to import, and already there for whoever awaits

        return asyncio.wrap_future(self).__await__()


# Anything but a tuple ends the thread.
_Runs = queue.SimpleQueue[tuple[Pending[Any], Callable[[], Any]] | object]

_unfinished: set[Pending[Any]] = set()


def _make(future: Pending[T], run: Callable[[], T]) -> None:
    try:
        if future.set_running_or_notify_cancel():
            future.set_result(run())
    except BaseException as error:
        if not future.done():
            future.set_exception(error)
    finally:
        _unfinished.discard(future)


def _serve(runs: _Runs, _owner: object) -> None:
    while isinstance(entry := runs.get(), tuple):
        _make(*entry)
        del entry  # or an idle thread would keep the session alive


class Background:
    """A thread that makes runs in the order in which they were asked for."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs = _Runs()
        self._thread: threading.Thread | None = None

    def start(self, run: Callable[[], T]) -> Pending[T]:
        future = Pending[T]()
        with self._lock:
            if self._thread is None or not self._thread.is_alive():  # as after a fork
                self._runs = runs = _Runs()
                owner = weakref.ref(self, runs.put)
                self._thread = threads.started(lambda: _serve(runs, owner), "run")
            if self._thread is not None:
                try:
                    _unfinished.add(future)
                    self._runs.put((future, run))
                except BaseException:  # Ctrl-C, after which nobody must wait for it
                    _unfinished.discard(future)
                    raise
                return future
        _make(future, run)
        return future

    def close(self) -> None:
        """Wait for the runs that have been asked for, unless one of them is the caller."""
        with self._lock:
            thread, self._thread, runs = self._thread, None, self._runs
        runs.put(None)
        if thread is not None and thread is not threading.current_thread():
            thread.join()


def _finish() -> None:
    """A program that ends well gets the runs that it has asked for, and any other drops them."""
    futures = _unfinished.copy()
    try:
        for future in () if hasattr(sys, "last_value") else futures:
            while future in _unfinished:  # unlike `done`, this covers its callbacks
                time.sleep(_POLL_SECONDS)
    finally:
        for future in futures:
            future.cancel()


# As `concurrent.futures` does. By the time of `atexit`, temporary folders and devices are going.
with contextlib.suppress(RuntimeError):  # the main thread has ended already
    threading._register_atexit(_finish)  # type: ignore[attr-defined]
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_unfinished.clear)
