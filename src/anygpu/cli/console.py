"""Messages for the terminal. They quote models and files, so none is read as markup."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

import anygpu


def say(message: str) -> None:
    _write(message, sys.stdout)


def note(message: str) -> None:
    """Tell the user about a choice that was made for them."""
    _write(f"note: {message}", sys.stderr)


def warn(message: str) -> None:
    _write(f"warning: {message}", sys.stderr)


def error(message: str) -> None:
    _write(f"error: {message}", sys.stderr)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Show each of Python's warnings once, as one line with no source code."""
    shown: set[str] = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            warn(str(message))

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


def reason(cause: Exception) -> str:
    """Say what went wrong without the error number and path that an OSError adds."""
    return getattr(cause, "strerror", None) or str(cause) or type(cause).__name__


def device_of(session: "anygpu.Session") -> str:
    report = session.report()
    if report.device == "cpu":
        return "cpu"
    description = f"{report.device}, {session.device.info.name}"
    if count := len(report.fallbacks):
        description += f", with {count} {'node' if count == 1 else 'nodes'} on the CPU"
    return description


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.{3 if seconds < 0.001 else 2 if seconds < 0.01 else 0}f} ms"


def _write(message: str, stream: TextIO) -> None:
    line = " ".join(part.strip() for part in message.splitlines())
    # A name in a model can hold escape sequences, or letters that the terminal cannot encode.
    line = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)
    encoding = stream.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
