"""Writing a file without ever losing what was there."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import IO

from anygpu.errors import InputError


def reason(cause: Exception) -> str:
    """Say what went wrong without the error number and path that an OSError adds."""
    return getattr(cause, "strerror", None) or str(cause) or type(cause).__name__


def resolved(path: str | Path) -> Path:
    """The absolute path, after any links."""
    try:
        return Path(os.path.realpath(path))
    except OSError:  # Windows cannot say where every path leads
        return Path(os.path.abspath(path))


def _identity(path: Path) -> object:
    """What all names of one file share, through links of both kinds and in any letter case."""
    with suppress(ValueError):  # a NUL, which is refused later
        path = resolved(path)  # `new/..` leads somewhere, although `new` does not exist
        with suppress(OSError):
            status = path.stat()
            return status.st_dev, status.st_ino
    return path


def check_overwrites(targets: Iterable[Path], sources: Iterable[Path]) -> None:
    """Refuse to write over a file that the same work reads, or to write one twice."""
    taken = {_identity(source): f"the input {source}" for source in sources}
    for target in targets:
        if (identity := _identity(target)) in taken:
            raise InputError(f"writing {target} would overwrite {taken[identity]}")
        taken[identity] = f"the output {target}"


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Give a new file that takes the path's place only once it is complete."""
    if "\0" in str(path):
        raise InputError(f"cannot write {str(path)!r}: a path cannot hold a NUL")
    target = resolved(path)
    partial = target.with_name(f".anygpu-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("x+b") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {path}: {reason(error)}") from error
    finally:
        if os.path.exists(partial):
            partial.unlink()


def leaves_folder(name: str) -> bool:
    """Decided by the text alone, since even looking at a network share would contact its host."""
    spelt = PureWindowsPath(os.path.normpath(name))
    return bool(spelt.anchor) or ".." in spelt.parts
