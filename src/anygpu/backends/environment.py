"""The environment as native libraries see it. `os.environ` is only a copy from Python's start.

Windows has two more: the C runtime's, and the process's, which is the one that Vulkan reads.
"""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterable, Iterator

if sys.platform == "win32":
    _LONGEST = 32768
    _kernel = ctypes.WinDLL("kernel32")

    def get(name: str) -> str | None:
        """An empty variable is none, as it is to Vulkan's loader."""
        value = ctypes.create_unicode_buffer(_LONGEST)
        return value.value if _kernel.GetEnvironmentVariableW(name, value, _LONGEST) else None

    def _put(name: str, value: str | None) -> None:
        _kernel.SetEnvironmentVariableW(name, value)

else:
    _getenv = ctypes.PyDLL(None).getenv  # with Python's lock, which `os.putenv` holds too
    _getenv.restype = ctypes.c_char_p

    def get(name: str) -> str | None:
        value = _getenv(os.fsencode(name))
        return None if value is None else os.fsdecode(value)

    def _put(name: str, value: str | None) -> None:
        if value is None:
            os.unsetenv(name)
        else:
            os.putenv(name, value)


@contextlib.contextmanager
def defining(names: Iterable[str]) -> Iterator[None]:
    """Those that have no value are 1 meanwhile. `os.environ` does not change."""
    added = [name for name in names if get(name) is None]
    try:
        for name in added:
            _put(name, "1")
        yield
    finally:
        for name in added:
            _put(name, None)
