"""The disk cache. It can be deleted, damaged or read-only at any time, and that costs only time."""

import contextlib
import hashlib
import os
import secrets
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

import platformdirs

_DIGEST_BYTES = 32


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
    try:
        stored = (directory() / folder / key).read_bytes()
    except OSError:
        return None
    # Drivers crash on damaged shaders and pipelines, so nothing unchecked may reach them.
    data = stored[_DIGEST_BYTES:]
    return data if stored[:_DIGEST_BYTES] == _seal(key, data) else None


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def store(folder: str, key: str, data: bytes) -> None:
    parent = directory() / folder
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
