"""The disk cache. It can be deleted, damaged or read-only at any time, and that costs only time."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

_DIGEST_BYTES = 32


def directory() -> Path:
    moved = os.environ.get("ANYGPU_CACHE_DIR")
    return Path(moved) if moved else platformdirs.user_cache_path("anygpu", appauthor=False)


def key_of(*parts: object) -> str:
    """A name for an entry. The parts must include all that the entry depends on."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def _seal(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def load(folder: str, key: str) -> bytes | None:
    try:
        stored = (directory() / folder / key).read_bytes()
    except OSError:
        return None
    # Drivers crash on damaged shaders and pipelines, so nothing unchecked may reach them.
    data = stored[_DIGEST_BYTES:]
    return data if stored[:_DIGEST_BYTES] == _seal(key, data) else None


def store(folder: str, key: str, data: bytes) -> None:
    parent = directory() / folder
    with contextlib.suppress(OSError):
        parent.mkdir(parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(dir=parent)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_seal(key, data) + data)
            os.replace(temporary, parent / key)
        finally:
            Path(temporary).unlink(missing_ok=True)
