"""Writes reports, without losing an earlier one or a file that the command reads."""

import os
from collections.abc import Sequence
from pathlib import Path

from anygpu.errors import InputError
from anygpu.files import replacing, resolved


def _same(a: Path, b: Path) -> bool:
    if os.path.exists(a) and os.path.exists(b):
        return a.samefile(b)
    return resolved(a) == resolved(b)


def check_destinations(destinations: Sequence[Path], sources: Sequence[Path]) -> None:
    """Refuse a path before any time is spent."""
    for number, path in enumerate(destinations):
        folder = resolved(path).parent
        if any(_same(path, other) for other in destinations[:number]):
            raise InputError(f"--json and --html both name {path}")
        if source := next((x for x in sources if _same(path, x)), None):
            raise InputError(f"writing {path} would overwrite {source}, which this command reads")
        if os.path.exists(path) and not os.path.isfile(path):
            raise InputError(f"cannot write {path}: it is a folder or a device")
        if not os.path.isdir(folder):
            raise InputError(f"cannot write {path}: there is no folder {path.parent}")
        if not all(os.access(x, os.W_OK) for x in (folder, path) if os.path.exists(x)):
            raise InputError(f"cannot write {path}: permission denied")


def write(path: Path, text: str) -> None:
    """The file is complete before it takes the path's place."""
    with replacing(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))
