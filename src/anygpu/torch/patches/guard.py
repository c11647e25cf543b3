"""The device's guard, which PyTorch asks for its type, also while an exception unwinds the stack.

The exception of a hook in a backward pass is then still pending. The call would fail because of
it, in a destructor, and abort the process. So the guard takes it, and the pass raises it later.
"""

import collections
import ctypes
from collections.abc import Callable
from typing import Any

import torch

from anygpu.torch.patches.wrapping import around

_TYPE = torch._C._autograd.DeviceType.PrivateUse1
_raise_pending = ctypes.pythonapi.PyErr_Occurred  # as every call through `pythonapi` does
_taken: collections.deque[BaseException] = collections.deque(maxlen=1)


class Guard(torch._C._acc.DeviceGuard):
    __slots__ = ()  # a look in the instance's dictionary would lose the exception

    def type_(self) -> Any:
        try:
            _raise_pending()
        except BaseException as error:
            _taken.append(error)
        return _TYPE


def _raising_taken(run_backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return run_backward(*args, **kwargs)
    except SystemError:  # the engine has failed, and found no exception
        if not _taken:
            raise
    raise _taken.pop()


def install() -> None:
    around(torch.autograd, "_engine_run_backward", _raising_taken)
