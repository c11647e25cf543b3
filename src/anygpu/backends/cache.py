"""The disk cache. It can be deleted, damaged or read-only at any time, and that costs only time."""

import contextlib
import hashlib
import os
import re
import secrets
import stat
import time
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

import platformdirs

_DIGEST_BYTES = 32
_MOST_BYTES = 512 << 20  # in a folder, so that shaders cannot push tuned choices out
_BLOCK_BYTES = 4096  # what the smallest file takes
_TRIMS = 32  # while a folder's worth is written
_DAY = 24 * 3600
_OURS = re.compile(r"[0-9a-f]{40}|tmp[0-9a-f]{16}")


def directory() -> Path:
    """For a user with no home, it is a place that can be neither read nor made."""
    if moved := os.environ.get("ANYGPU_CACHE_DIR"):
        return Path(moved)
    with contextlib.suppress(RuntimeError):
        usual = platformdirs.user_cache_path("anygpu", appauthor=False)
        if usual.is_absolute():  # an older platformdirs gives "~/.cache", in the working folder
            return usual
    return Path(os.devnull, "anygpu")


def key_of(*parts: object) -> str:
    """A name for an entry. The parts must include all that the entry depends on."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def kernels_key(*suffixes: str) -> str:
    """Stands for the kernels' files with these endings, whatever system has written their lines."""

    def texts(folder: Traversable) -> list[str]:
        entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
        own = [x.read_text(encoding="utf-8") for x in entries if x.name.endswith(suffixes)]
        return own + [text for x in entries if x.is_dir() for text in texts(x)]

    return key_of(texts(resources.files("anygpu") / "kernels"))


def _seal(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def load(folder: str, key: str) -> bytes | None:
    path = directory() / folder / key
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MOST_BYTES:
            return None
        stored = path.read_bytes()
    except OSError:
        return None
    # Drivers crash on damaged shaders and pipelines, so nothing unchecked may reach them.
    data = stored[_DIGEST_BYTES:]
    if stored[:_DIGEST_BYTES] != _seal(key, data):
        return None
    if time.time() - status.st_mtime > _DAY:
        with contextlib.suppress(OSError):
            os.utime(path)  # many file systems do not note reads
    return data


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def store(folder: str, key: str, data: bytes) -> None:
    parent = directory() / folder
    # By lot, so that processes need no shared count, and few of them list the folder.
    if secrets.randbelow(_MOST_BYTES // _TRIMS) < max(len(data), _BLOCK_BYTES):
        _trim(parent)
    with contextlib.suppress(OSError):
        parent.mkdir(parents=True, exist_ok=True)
        # Where Windows denies access, `tempfile` would try two billion other names.
        temporary = parent / f"tmp{secrets.token_hex(8)}"
        try:
            with open(temporary, "xb", opener=_private) as file:
                file.write(_seal(key, data) + data)
            os.replace(temporary, parent / key)
        finally:
            temporary.unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    """Remove the entries that have gone unused for longest, and what killed processes have left."""
    found = []
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if _OURS.fullmatch(entry.name) and entry.is_file():
                    found.append((entry.stat(), Path(entry)))
    room = _MOST_BYTES
    for status, path in sorted(found, key=lambda each: -each[0].st_mtime):
        room -= max(status.st_size, _BLOCK_BYTES)
        if room < 0 or (path.name.startswith("tmp") and time.time() - status.st_mtime > _DAY):
            with contextlib.suppress(OSError):
                path.unlink()
