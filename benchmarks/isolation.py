"""Calls functions in another process, so that a crash or a hang costs only one call."""

import faulthandler
import multiprocessing
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

T = TypeVar("T")

# Starting a process reaps any others that have ended, which races with another thread's join.
_reaping = threading.Lock()


class Failure(Exception):
    """A call raised, crashed or hung."""


class Worker:
    """A process that sleeps between calls. After a failure, the next call gets a new one."""

    def __init__(self, *, torch: bool) -> None:
        # PyTorch takes seconds to import, so its users are forked from a server that has done so.
        forked = torch and "forkserver" in multiprocessing.get_all_start_methods()
        self._context: Any = multiprocessing.get_context("forkserver" if forked else "spawn")
        if forked:
            self._context.set_forkserver_preload(["torch"])
        self._process: Any = None

    def call(self, function: Callable[..., T], *arguments: Any, timeout: float | None) -> T:
        if self._process is None:
            self._start()
        try:
            self._connection.send((function, arguments))
            if self._connection.poll(timeout):
                reply: T | Failure = self._connection.recv()
            else:
                reply = Failure(f"no result in {timeout:g} s")
        except (EOFError, OSError):
            raise Failure(f"crashed, status {self.close()}") from None
        if isinstance(reply, Failure):
            # Even an exception may have left the process with a lost device.
            self.close()
            raise reply
        return reply

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()

    def close(self) -> int | None:
        """End the process, and return its exit status."""
        self.kill()
        process, self._process = self._process, None
        if process is None:
            return None
        self._connection.close()
        with _reaping:
            process.join()
            status: int | None = process.exitcode
        return status

    def _start(self) -> None:
        with _reaping:
            self._connection, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(theirs,))
            process.start()
            theirs.close()
        self._process = process


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def _serve(connection: Connection) -> None:
    faulthandler.enable()
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send(function(*arguments))
        except Exception as error:
            traceback.print_exc()
            connection.send(Failure(f"failed: {summary(error)}"))
