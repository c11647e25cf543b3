"""`RunOptions.terminate`, at which ONNX Runtime itself looks only between its nodes."""

import ctypes
import functools
import threading
from collections.abc import Callable

from anygpu.ort.capi.api import api

MESSAGE = "Exiting due to terminate flag being set to true."  # as ONNX Runtime has it
_FURTHEST = 256  # the flag follows two integers and a string


@functools.cache
def _offset() -> int | None:
    """The interface can set the flag but not read it, so this finds the byte that follows suit."""
    options = api.get(api.CreateRunOptions)
    try:
        for offset in range(_FURTHEST):  # one at a time, so as to read nothing beyond the flag
            byte = ctypes.c_uint8.from_address(options + offset)
            api.check(api.RunOptionsSetTerminate(options))
            when_set = byte.value
            api.check(api.RunOptionsUnsetTerminate(options))
            if (when_set, byte.value) == (1, 0):
                return offset
    finally:
        api.ReleaseRunOptions(options)
    return None  # a run then stops only between ONNX Runtime's nodes


_NEVER = ctypes.c_bool(False)


class _TerminateFlag:
    def __init__(self, flag: ctypes.c_bool) -> None:
        self.flag = flag

    def is_terminated(self) -> bool:
        return self.flag.value


class ActiveRuns:
    """Those of one session that are under way, by the threads that started them."""

    def __init__(self) -> None:
        self._offset = _offset()
        self._runs: dict[int, _TerminateFlag] = {}

    def start(self, options: int) -> Callable[[], bool]:
        offset = self._offset
        run = _TerminateFlag(
            _NEVER if offset is None else ctypes.c_bool.from_address(options + offset)
        )
        self._runs[threading.get_ident()] = run
        return run.is_terminated

    def end(self) -> None:
        if run := self._runs.get(thread := threading.get_ident()):
            run.flag = _NEVER  # its options may now be freed
            del self._runs[thread]

    def canceller(self) -> Callable[[], bool]:
        """For a node that this thread is about to compute."""
        if run := self._runs.get(threading.get_ident()):
            return run.is_terminated
        # In parallel mode, nothing says which run a thread of the pool works for.
        return functools.partial(_are_terminated, list(self._runs.values()))


def _are_terminated(runs: list[_TerminateFlag]) -> bool:
    """Whether all of them are that have not ended."""
    flags = [run.is_terminated() for run in runs if run.flag is not _NEVER]
    return bool(flags) and all(flags)
