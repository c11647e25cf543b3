"""SlangPy's cache of shaders and pipelines, which it is given only as a private copy.

It is an LMDB file, which SlangPy maps into memory and trusts: damage would crash the process or
reach the driver. So the disk cache keeps a sealed image of the file.
"""

import contextlib
import secrets
import shutil
import time
from pathlib import Path
from typing import IO

from anygpu.backends import cache

MOST_BYTES = 64 << 20
_FOLDER, _FILE, _FORMAT = "slangpy", "rhi/data.mdb", 1
_LENGTH_BYTES = 8
_HEAD_BYTES = 128 << 10  # has the two pages that a commit writes last
_OPENING_SECONDS = 30
_SAVING_SHARE = 1 / 20  # of the time


class ShaderCache:
    """SlangPy's keys leave out the driver, so each `identity` has an image of its own."""

    def __init__(self, identity: object) -> None:
        self._key = cache.key_of(_FORMAT, identity)
        self._folder = cache.directory().absolute() / _FOLDER / f"copy-{secrets.token_hex(8)}"
        self._file: IO[bytes] | None = None
        self._next_save = 0.0

    def unpack(self) -> Path | None:
        """The folder for SlangPy, unless there is no room: a mapped file must not run out of it."""
        with contextlib.suppress(OSError):
            self._remove_leftovers()
            (path := self._folder / _FILE).parent.mkdir(parents=True)
            if shutil.disk_usage(self._folder).free > 2 * MOST_BYTES:
                if image := cache.load(_FOLDER, self._key):
                    with path.open("xb") as file:
                        file.write(image[_LENGTH_BYTES:])
                        file.truncate(int.from_bytes(image[:_LENGTH_BYTES]))
                return self._folder
        return None

    def _remove_leftovers(self) -> None:
        for folder in self._folder.parent.glob("copy-*"):
            with contextlib.suppress(OSError):
                if time.time() - folder.stat().st_mtime > _OPENING_SECONDS:
                    shutil.rmtree(folder, ignore_errors=True)

    def hide(self, *, is_used: bool) -> None:
        """Open files need no name. Windows refuses, so there a later process removes them."""
        if is_used:
            with contextlib.suppress(OSError):
                self._file = (self._folder / _FILE).open("rb", buffering=0)
        shutil.rmtree(self._folder, ignore_errors=True)

    def save(self) -> None:
        if (file := self._file) is None:
            return
        start = time.monotonic()
        with contextlib.suppress(OSError):
            file.seek(0)
            data = file.read()
            file.seek(0)
            if file.read(_HEAD_BYTES) == data[:_HEAD_BYTES]:  # or else a commit came in between
                # On Windows, the file has its greatest length from the start.
                image = len(data).to_bytes(_LENGTH_BYTES) + data.rstrip(b"\0")
                cache.store(_FOLDER, self._key, image)
        self._next_save = start + (time.monotonic() - start) / _SAVING_SHARE

    def save_if_due(self) -> None:
        """For a process that will be killed, and so never close its device."""
        if time.monotonic() >= self._next_save:
            self.save()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
