"""Python functions that ONNX Runtime calls, and the structures that hold them.

No exception may cross into its C++, also not one that a signal raises before a function's first
line. ctypes cannot catch that one, so the callbacks are cffi's.
"""

import ctypes
import functools
import inspect
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from types import FrameType, TracebackType
from typing import Any

import cffi  # type: ignore[import-untyped]

from anygpu import ending
from anygpu.errors import CancelledError, Error, InputError
from anygpu.ort.capi import termination
from anygpu.ort.capi.api import VERSION, api, put, tables
from anygpu.ort.loader import returns_zero

_FAIL, _INVALID_ARGUMENT = 1, 2  # not EP_FAIL, which would move the session to the CPU for good
_SLOTS = 64  # far more than any version has, so that those we do not know are null

# ONNX Runtime may call these after Python has gone.
_TEARDOWN = ("ReleaseEp", "ReleaseNodeComputeInfos", "Free")

Function = Callable[..., int | None]

ffi = cffi.FFI()
_exiting_thread: int | None = None
_ignores_teardown = False
_parked: set[int] = set()
_structures: list["Structures"] = []


def keep(thing: Any) -> Any:
    """For as long as the process lives, which is longer than a module does."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


def _status(error: BaseException) -> int:
    if isinstance(error, CancelledError):
        message = termination.MESSAGE
    elif isinstance(error, MemoryError):
        message = f"anygpu: out of memory. {error}"
    elif isinstance(error, Error | Warning):
        message = f"anygpu: {error}"
    else:
        message = "anygpu: " + "".join(traceback.format_exception(error))
    code = _INVALID_ARGUMENT if isinstance(error, InputError) else _FAIL
    status: int = api.CreateStatus(code, message.encode(errors="backslashreplace"))
    return status


def _raise_later(error: BaseException) -> object:
    """Once the result is dropped, the next Python code on this thread raises `error`.

    A call would raise it at once, in the caller, so the work is left to a finaliser in C.
    """
    again = type("Again", (type(error),), {"__new__": lambda *_: error.with_traceback(None)})
    thread = ctypes.c_ulong(threading.get_ident())
    arm = functools.partial(
        ctypes.pythonapi.PyThreadState_SetAsyncExc, thread, ctypes.py_object(again)
    )
    return type("Trigger", (), {"__del__": staticmethod(arm)})()


def _park() -> None:
    """A daemon thread that wakes during Python's exit is unwound through C++, which aborts."""
    if threading.get_ident() != _exiting_thread:
        _parked.add(threading.get_ident())
        threading.Event().wait()


def callback(function: Function, *, has_status: bool = True) -> int:
    """The address of a C function whose arguments are words. It must be safe to repeat.

    An error becomes a status. Ctrl-C is put off until ONNX Runtime returns, as it is for its own
    providers: the function runs again, unless it is interrupted once more.
    """

    base = api.base

    def call(*arguments: int) -> int:
        if api.base != base:
            api.use(base)
        if _exiting_thread is not None:
            _park()
        result = function(*arguments) or 0
        if _exiting_thread is not None:
            _park()
        return result

    def failed(error: BaseException) -> int:
        if has_status:
            return _status(error)
        if not isinstance(error, MemoryError):
            traceback.print_exception(error)
        return 0

    def recover(_: type, error: BaseException, trace: TracebackType) -> int:
        api.use(base)
        if isinstance(error, Exception):
            return failed(error)
        try:
            result = function(*trace.tb_frame.f_locals["arguments"]) or 0
        except BaseException as second:
            result = failed(second)
        _trigger = _raise_later(error)
        return result

    parameters = ", ".join(["uintptr_t"] * len(inspect.signature(function).parameters))
    pointer = ffi.callback(f"uintptr_t({parameters})", call, onerror=recover)
    return int(ffi.cast("uintptr_t", keep(pointer)))


def constant(value: int | str) -> int:
    """A function of one argument that always gives `value`."""
    if isinstance(value, str):
        value = ctypes.addressof(keep(ctypes.create_string_buffer(value.encode())))
    number = value
    return callback(lambda this: number, has_status=False)


class Structures:
    """Instances of one of ONNX Runtime's structures, each with the object that it stands for."""

    def __init__(self, kind: str, functions: Callable[[], Mapping[str, int]]) -> None:
        """`functions` is called once for each ONNX Runtime."""
        self._members, self._functions = [*tables()[kind]], functools.cache(lambda _: functions())
        self._instances: dict[int, tuple[Any, Any]] = {}
        _structures.append(keep(self))

    def new(self, owner: Any = None) -> int:
        memory = (ctypes.c_size_t * _SLOTS)(VERSION)
        address = ctypes.addressof(memory)
        for name, function in self._functions(api.base).items():
            put(address, function, 1 + self._members.index(name))
        self._instances[address] = memory, owner
        if _ignores_teardown:
            self.outlive_python()
        return address

    def __getitem__(self, address: int) -> Any:
        return self._instances[address][1]

    def __len__(self) -> int:
        return len(self._instances)

    def release(self, address: int) -> None:
        self._instances.pop(address, None)

    def outlive_python(self) -> None:
        for name in set(_TEARDOWN) & set(self._members):
            for address in list(self._instances):
                put(address, returns_zero(), 1 + self._members.index(name))


def ignore_teardown() -> None:
    """From now on nothing is released, since Python or the driver may be gone."""
    global _ignores_teardown
    _ignores_teardown = True
    for structures in _structures:
        structures.outlive_python()


def _is_in_callback(frame: FrameType | None) -> bool:
    return any(x.f_code.co_filename == __file__ for x, _ in traceback.walk_stack(frame))


@ending.at_last
def _leave_python() -> None:
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    ignore_teardown()
    deadline, quiet = time.monotonic() + ending.PATIENCE, 0
    while threading.active_count() > 1 and quiet < 5 and time.monotonic() < deadline:
        time.sleep(0.01)  # a thread between two callbacks reaches the next
        frames = sys._current_frames()
        others = frames.keys() - _parked - {_exiting_thread}
        quiet = 0 if any(_is_in_callback(frames[each]) for each in others) else quiet + 1
