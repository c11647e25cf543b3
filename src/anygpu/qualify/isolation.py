"""An object in a process of its own, whose crash or hang becomes an exception."""

import multiprocessing
import os
import re
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast

from anygpu.errors import Error, InputError
from anygpu.qualify.report.schema import Status

Hosted = TypeVar("Hosted")
Answer = TypeVar("Answer")
Arguments = ParamSpec("Arguments")

_SECONDS_TO_START = 120  # for imports, which a short timeout is not meant for
_SECONDS_TO_DIE = 5
_SECONDS_TO_LOOK = 0.5
_LOG_LETTERS = 400
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class Failure(Exception):
    """A call gave no answer."""

    def __init__(self, status: Status, message: str, bad_input: bool = False) -> None:
        super().__init__(status, message, bad_input)
        self.status, self.message, self.bad_input = status, message, bad_input

    def __str__(self) -> str:
        return self.message


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _serve(make: Callable[[], object], pipe: Any, log: str, variables: Mapping[str, str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.update(variables)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    pipe.send(None)
    hosted = None
    while True:
        function, arguments, keywords = pipe.recv()
        try:
            hosted = hosted or make()
            pipe.send(function(hosted, *arguments, **keywords))
        except Failure as failure:
            pipe.send(failure)
        except Exception as error:
            kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
            pipe.send(Failure("failed", f"{kind}{error}".strip(), isinstance(error, InputError)))


def _ending(code: int | None) -> str:
    if code is not None and -code in {x.value for x in signal.Signals}:
        return f"the process was ended by {signal.Signals(-code).name}"
    if code is not None and code > 0xFFFF:  # an exception code of Windows
        return f"the process was ended by exception {code:#x}"
    return f"the process ended with status {code}"


class Isolated(Generic[Hosted]):
    """Hosts `make()`. The process starts at the first call, and anew after a crash or a hang."""

    def __init__(
        self,
        make: Callable[[], Hosted],
        folder: Path,
        timeout: float,
        variables: Mapping[str, str] | None = None,
        progress: Callable[[], object] = lambda: None,
    ) -> None:
        """The timeout begins again whenever `progress()` changes."""
        self._progress = progress
        self._make, self._timeout, self._variables = make, timeout, dict(variables or {})
        self._log = Path(tempfile.mkdtemp(dir=folder)) / "log"
        self._process: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call(
        self,
        method: Callable[Concatenate[Hosted, Arguments], Answer],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Answer:
        if self._process is None:
            self._start()
        try:
            self._pipe.send((method, arguments, keywords))
        except OSError:
            raise self._crash() from None
        answer = self._receive(self._timeout)
        if isinstance(answer, Failure):
            raise answer
        return cast(Answer, answer)

    def last_words(self) -> str:
        """The end of what the process has printed."""
        printed = self._log.read_bytes() if self._log.exists() else b""
        text = printed.replace(b"\0", b"").decode(errors="replace")  # Windows logs in UTF-16
        words = _COLOURS.sub("", text).split()
        while sum(len(word) + 1 for word in words[-_LOG_LETTERS:]) > _LOG_LETTERS:
            words = words[-_LOG_LETTERS:][1:]
        return " ".join(words)

    def stop(self) -> None:
        """By force, since a driver can also hang while it unloads."""
        if self._process is not None:
            self._process.kill()
            self._process.join(_SECONDS_TO_DIE)
            if self._process.is_alive():
                # It is stuck in the kernel, and Python would wait for it at exit.
                vars(multiprocessing.process)["_children"].discard(self._process)
            self._pipe.close()
            self._process = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        arguments = self._make, theirs, str(self._log), self._variables
        process = context.Process(target=_serve, args=arguments, daemon=True)
        process.start()
        self._process = process
        theirs.close()
        self._receive(max(self._timeout, _SECONDS_TO_START))

    def _receive(self, timeout: float) -> Any:
        deadline, done = time.monotonic() + timeout, self._progress()
        while not wait([self._pipe, self._process.sentinel], min(timeout, _SECONDS_TO_LOOK)):
            if done != (done := self._progress()):
                deadline = time.monotonic() + timeout
            elif time.monotonic() >= deadline:
                self.stop()
                raise Failure("hung", f"no answer within {timeout:g} s")
        try:
            if self._pipe.poll():
                return self._pipe.recv()
        except (EOFError, OSError):
            pass
        raise self._crash()

    def _crash(self) -> Failure:
        self._process.join(_SECONDS_TO_DIE)
        message = _ending(self._process.exitcode)
        self.stop()
        words = self.last_words()
        return Failure("crashed", f"{message}, after printing: {words}" if words else message)
