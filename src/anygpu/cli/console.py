"""Messages for the terminal. They quote models and files, so none is read as markup."""

import re
import sys
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

import anygpu
from anygpu.files import reason as reason


def say(message: str) -> None:
    _write(message, sys.stdout)


def note(message: str) -> None:
    """Tell the user about a choice that was made for them."""
    _write(f"note: {message}", sys.stderr)


def warn(message: str) -> None:
    _write(f"warning: {message}", sys.stderr)


def error(message: str) -> None:
    _write(f"error: {message}", sys.stderr)


def with_options(message: str) -> str:
    """The library's advice names its arguments, which here are options."""
    message = re.sub(r"\b(device|precision|fit)='([\w:-]+)'", r"--\1 \2", message)
    return message.removesuffix(" Session.report() has the details.")


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Show each of Python's warnings once, as one line with no source code."""
    shown: set[str] = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        text = with_options(str(message))
        if text not in shown:
            shown.add(text)
            assumed = isinstance(message, anygpu.AssumptionWarning)
            option = "--output-range" if text.startswith("output ") else "--range"
            hint = f" ({option} sets it)" if assumed and "range" in text else ""
            (note if assumed else warn)(text + hint)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


def device_of(session: "anygpu.Session") -> str:
    report = session.report()
    if report.device == "cpu":
        return "cpu"
    is_ours = report.device == session.device.info.id  # an NPU is ONNX Runtime's
    description = f"{report.device}, {session.device.info.name}" if is_ours else report.device
    if count := len(report.fallbacks):
        description += f", with {count} {'node' if count == 1 else 'nodes'} on the CPU"
    return description


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.{3 if seconds < 0.001 else 2 if seconds < 0.01 else 0}f} ms"


def _is_text(letter: str) -> bool:
    """Python calls wide and unbreakable spaces unprintable, and Persian's and emoji's joiners."""
    return letter.isprintable() or unicodedata.category(letter) == "Zs" or letter in "\u200c\u200d"


def _write(message: str, stream: TextIO | None) -> None:
    if stream is None:  # a windowed application has no console
        return
    first, *others = message.splitlines() or [""]
    line = " ".join([first.rstrip(), *(part.strip() for part in others)])
    print(_printable(line, stream), file=stream, flush=True)


def _printable(text: str, stream: TextIO, allowed: str = "") -> str:
    """A model's text can hold escape sequences, or letters that the terminal cannot encode."""
    text = "".join(x if _is_text(x) or x in allowed else ascii(x)[1:-1] for x in text)
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say_piece(text: str) -> None:
    """Part of a longer text, with its own line breaks."""
    print(_printable(text, sys.stdout, "\n\t"), end="", flush=True)
