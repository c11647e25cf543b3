"""The shared library that ONNX Runtime loads to reach a provider that is written in Python.

Its bytes never vary, so all processes can share one file. Each loads it for good, and then points
a slot in its own copy of the data at the function that `CreateEpFactories` is to go to.
"""

import ctypes
import functools
import os
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from anygpu.backends import cache
from anygpu.errors import InputError, UnsupportedError
from anygpu.files import reason, replacing
from anygpu.ort.native import elf, pe
from anygpu.ort.native.machine_code import RELEASE, SLOT, SLOT_BYTES, Processor

# By Python's own platform, since an x64 Python may be running on an Arm64 Windows.
_FORMATS = {
    "linux-x86_64": (elf.image, Processor.X64),
    "linux-aarch64": (elf.image, Processor.ARM64),
    "win-amd64": (pe.image, Processor.X64),
    "win-arm64": (pe.image, Processor.ARM64),
}

_MFD_CLOEXEC = 1

_lock = threading.RLock()


class _Library(NamedTuple):
    path: str
    slot: ctypes.c_void_p
    release: int


def _image() -> bytes:
    platform, pointer = sysconfig.get_platform(), ctypes.sizeof(ctypes.c_void_p)
    if platform not in _FORMATS or pointer != SLOT_BYTES:
        raise UnsupportedError(
            "the provider for ONNX Runtime needs a 64-bit Python for Linux or Windows, on x86-64 "
            f"or Arm64, and this is a {8 * pointer}-bit one for {platform}: use anygpu.Session"
        )
    write, processor = _FORMATS[platform]
    return write(processor)


def _in_folder(folder: Path, image: bytes) -> str:
    suffix = ".dll" if sys.platform == "win32" else ".so"
    path = folder.absolute() / f"anygpu-provider-{cache.key_of(image)[:16]}{suffix}"

    def is_intact() -> bool:
        with suppress(OSError):
            return path.is_file() and path.read_bytes() == image
        return False

    if not is_intact():
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with replacing(path) as file:
                file.write(image)
        except InputError:
            # Windows cannot replace the file once another process has been first to load it.
            if not is_intact():
                raise
    return str(path)


def _in_cache(image: bytes) -> str:
    return _in_folder(cache.directory(), image)


def _in_memory(image: bytes) -> str:
    """By the C library, since Pythons that were built on old systems, such as conda's, lack it."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"anygpu-provider", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # It is never closed: the loader knows a library by its path, so the number must stay ours.
    os.write(descriptor, image)
    return f"/proc/self/fd/{descriptor}"


def _places() -> list[Callable[[bytes], str]]:
    if sys.platform != "linux":
        return [_in_cache, lambda image: _in_folder(Path(tempfile.gettempdir()), image)]
    # Not the temporary folder, where another user could put code under the name that we load.
    return [_in_memory, _in_cache]


@functools.cache
def _library() -> _Library:
    image, failures = _image(), []
    for place in _places():
        try:
            path = place(image)
            loaded = ctypes.CDLL(path)  # which ctypes never unloads
            release = ctypes.cast(loaded[RELEASE], ctypes.c_void_p).value or 0
            return _Library(path, ctypes.c_void_p.in_dll(loaded, SLOT), release)
        # AttributeError: the system lacks memfd_create, or the path names another's library.
        except (OSError, InputError, AttributeError) as error:
            failures.append(reason(error))
    raise UnsupportedError(
        f"cannot load the provider's library ({'; '.join(failures)}). "
        "Set ANYGPU_CACHE_DIR to a folder that you can write to and run programs from"
    )


@contextmanager
def loadable(create: int) -> Iterator[str]:
    """The path of a library whose `CreateEpFactories` goes to `create` until the block ends."""
    with _lock:
        if not os.path.exists(_library().path):  # the cache may be deleted at any time
            _library.cache_clear()
        library = _library()
        library.slot.value = create
        try:
            yield library.path
        finally:
            library.slot.value = library.release


def returns_zero() -> int:
    """The address of native code that returns 0, whatever its arguments, until the process ends."""
    with _lock:
        return _library().release
