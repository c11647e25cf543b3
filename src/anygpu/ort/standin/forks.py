"""Keeps a forked process off its parent's device, since no driver survives a fork."""

import ctypes
import os
import warnings
import weakref
from typing import Any

from anygpu.errors import FallbackWarning

_sessions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_owner: int | None = None  # the process that first used the device


def may_use_device() -> bool:
    global _owner
    _owner = _owner or os.getpid()
    if _owner != os.getpid():
        warnings.warn(
            "this process was forked after its parent had used the GPU, so its models run on the "
            "CPU; multiprocessing's start method 'spawn' avoids that",
            FallbackWarning,
            stacklevel=1,
        )
    return _owner == os.getpid()


def remember(session: Any) -> None:
    _sessions[id(session)] = session


def forget(session: Any) -> None:
    _sessions.pop(id(session), None)


class _MadeAgain:
    """Stands for an inherited session's native half, which most children never use."""

    def __get__(self, session: Any, owner: type) -> Any:
        if session is None or not vars(session).pop("_was_forked", False):
            raise AttributeError("_sess")
        session._reset_session(session._providers, None)
        return session._sess


def patch(classes: Any) -> None:
    def abandon_sessions() -> None:
        classes.InferenceSession._sess = _MadeAgain()
        for session in list(_sessions.values()):
            # Leaked, because freeing it would call the driver.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(vars(session).pop("_sess")))
            session._was_forked = True
        _sessions.clear()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=abandon_sessions)
