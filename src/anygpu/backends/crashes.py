"""Remembers a driver that ended the process while it was opened, for the next launch to avoid.

A process holds a locked file while it opens one, and removes it afterwards. So a file without a
lock is from a process that died. `faulthandler` writes to the file if that was a crash. Any other
death may be the user's doing, and counts only if it is the second in a row.
"""

import atexit
import contextlib
import ctypes
import faulthandler
import functools
import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from anygpu.backends import cache, forks, installed
from anygpu.errors import DeviceError
from anygpu.version import __version__

_MEMORY_SECONDS = 7 * 24 * 3600
_FIRST_TRY, _SECOND_TRY = b"first try\n", b"second try\n"
_CAUGHT = b"caught\n"
# How a file starts if it counts. Any other may be damaged, and must not cost the GPU.
_EVIDENCE = (
    _SECOND_TRY,
    _CAUGHT,
    _FIRST_TRY + b"Fatal Python error",
    _FIRST_TRY + b"Windows fatal exception",
)


class Avoided(DeviceError):
    """Opening it has crashed, in this process or an earlier one."""


_lock = threading.RLock()
_held: list[tuple[Path, IO[bytes]]] = []
_loaded: set[str] = set()
_first_process = functools.cache(os.getpid)


def _folder() -> Path:
    return cache.directory().absolute() / "crashes"


def _take_lock(file: IO[bytes]) -> None:
    """Raises OSError if a live process has it. It goes when the file is closed."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, (fcntl.LOCK_EX if file.writable() else fcntl.LOCK_SH) | fcntl.LOCK_NB)


def _deaths(key: str) -> dict[Path, bytes]:
    """The files that dead processes have left for this key. Old ones of any key are removed."""
    found = {}
    with contextlib.suppress(OSError):
        for path in list(_folder().iterdir()):
            with contextlib.suppress(OSError):
                status = path.stat()
                if abs(time.time() - status.st_mtime) > _MEMORY_SECONDS:
                    path.unlink()
                elif path.name.startswith(key) and status.st_size:  # empty until it is locked
                    with path.open("rb", buffering=0) as file:
                        _take_lock(file)
                        if content := file.read():
                            found[path] = content
    return found


def _key(identity: object) -> str:
    """Machines that share a home folder need not see each other's locks."""
    return cache.key_of(identity, socket.gethostname(), __version__)


def reason_to_avoid(name: str, identity: object) -> str | None:
    if not any(content.startswith(_EVIDENCE) for content in _deaths(_key(identity)).values()):
        return None
    return (
        f"{name} ended the process when it was last opened (it is tried again after a week or an "
        f"update, or once you delete {_folder()})"
    )


def _has_crash_handler() -> bool:
    """The application's must not be displaced: a crash reporter's, or a virtual machine's."""
    if sys.platform != "win32":
        action = (ctypes.c_size_t * 64)()  # a `struct sigaction`, which starts with the handler
        ctypes.CDLL(None).sigaction(int(signal.SIGSEGV), None, action)
        if action[0]:
            return True
    return faulthandler.is_enabled()


def _new_path(key: str) -> Path:
    return _folder() / f"{key}-{secrets.token_hex(8)}"


def _mark(key: str, content: bytes) -> IO[bytes]:
    _folder().mkdir(parents=True, exist_ok=True)
    path = _new_path(key)
    _held.append((path, file := path.open("xb", buffering=0)))
    _take_lock(file)
    file.write(content)
    return file


@atexit.register  # the program may end while a daemon thread opens a device
def _unmark() -> None:
    with contextlib.suppress(IndexError):
        path, file = _held.pop()
        with contextlib.suppress(OSError), file:
            file.truncate(0)  # another process may have opened it, and be about to get the lock
        with contextlib.suppress(OSError):
            path.unlink()


def _is_native_fault(error: OSError) -> bool:
    """On Windows, ctypes turns a crash inside a call into one of these."""
    is_exception_code = (getattr(error, "winerror", None) or 0) >> 30 & 3 == 3
    return is_exception_code or str(error).startswith("exception: ")


@contextlib.contextmanager
def watching(identity: object) -> Iterator[None]:
    """Blames `identity` if the process dies meanwhile. With a read-only cache, it does nothing."""
    with _lock:
        # No driver survives a fork, which is not its fault.
        if _held or os.getpid() != _first_process():
            yield
            return
        earlier, listens = _deaths(key := _key(identity)), False
        try:
            with contextlib.suppress(OSError):
                is_second = any(x.startswith((_FIRST_TRY, *_EVIDENCE)) for x in earlier.values())
                file = _mark(key, _SECOND_TRY if is_second else _FIRST_TRY)
                if listens := not _has_crash_handler():
                    faulthandler.enable(file, all_threads=False)
            yield
        except OSError as error:
            if not _is_native_fault(error):
                raise
            with contextlib.suppress(OSError):
                _new_path(key).write_bytes(_CAUGHT + ascii(error).encode())
            raise Avoided(f"a driver has crashed ({error})") from None
        finally:
            if listens:
                faulthandler.disable()
            _unmark()
            for path in earlier:
                with contextlib.suppress(OSError):
                    path.unlink()


@contextlib.contextmanager
def loading(api: str) -> Iterator[None]:
    """For listing an API's devices, which loads its drivers. Raises Avoided."""
    if api in _loaded:
        yield
        return
    identity = (api, installed.drivers())
    if reason := reason_to_avoid(f"{api}'s driver", identity):
        raise Avoided(reason)
    with watching(identity):
        yield
    _loaded.add(api)
    forks.note_driver()
