"""Starts a program so that whoever started us can deal with it as if we were not there."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

from anygpu.errors import InputError
from anygpu.files import reason

_FROM_KEYBOARD = ("SIGINT", "SIGQUIT", "SIGBREAK")
_FROM_OTHERS = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def become(command: list[str], environment: Mapping[str, str]) -> NoReturn:
    if sys.platform == "win32":  # where a process cannot be replaced
        end_with(supervise(command, environment))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited
    try:
        os.execve(command[0], command, environment)
    except OSError as error:
        raise _cannot_start(command, error) from None


def supervise(command: list[str], environment: Mapping[str, str]) -> int:
    """Run it to its end, passing signals on. Returns its status, or minus the fatal signal."""
    process: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, _: object) -> None:
        if process is None:
            early.append(number)
        elif signal.Signals(number).name not in _FROM_KEYBOARD or not _shares_keyboard():
            process.send_signal(number)

    # First, or a signal could end us and leave the program behind. What is ignored is inherited.
    for name in (*_FROM_KEYBOARD, *_FROM_OTHERS):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), pass_on)
    try:
        process = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise _cannot_start(command, error) from None
    for number in early:
        process.send_signal(number if sys.platform != "win32" else signal.SIGTERM)
    return process.wait()


def end_with(status: int) -> NoReturn:
    if sys.platform == "win32":
        sys.exit(status - 2**32 if status >= 2**31 else status)  # Python takes a signed one
    if status < 0:
        with suppress(OSError):  # SIGKILL's action cannot be set
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)


def _shares_keyboard() -> bool:
    """Whether Ctrl-C reaches the program by itself."""
    if sys.platform == "win32":
        return True
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _cannot_start(command: list[str], error: OSError) -> InputError:
    return InputError(f"cannot start {command[0]}: {reason(error)}")
