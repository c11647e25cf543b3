"""Submissions that nobody has waited for yet, and the checks that failed in them."""

import collections
import math
import threading
from collections.abc import Callable

from anygpu.backends.base import Backend, Recording
from anygpu.errors import InputError
from anygpu.module.plan import Check

# Each holds a recording and its parameters, so a loop that never waits must be held back.
_MOST_IN_FLIGHT = 64


class FailedCheck(InputError):
    """A kernel found an index or a value that it cannot take."""


class Overflow(FailedCheck):
    """A value did not fit float16. Where a run can be repeated, it is, with that value widened."""

    def __init__(self, message: str, value: int | None = None) -> None:
        super().__init__(message)
        self.value = value  # its number in the function

    def __reduce__(self) -> tuple[type[FailedCheck], tuple[str]]:
        return FailedCheck, (str(self),)


def error_of(check: Check) -> FailedCheck:
    if check.overflow is None:
        return FailedCheck(check.message)
    return Overflow(check.message, check.overflow)


class Fence:
    """The end of one submission."""

    def __init__(self, timeline: "Timeline", ticket: int) -> None:
        self._timeline, self._ticket = timeline, ticket
        self._failure: str | None = None

    def __repr__(self) -> str:
        return f"<Fence {'done' if self.done else 'pending'}>"

    @property
    def done(self) -> bool:
        """Whether the work has ended. Only `wait` says whether it succeeded."""
        return self._timeline.settle() >= self._ticket

    def wait(self, timeout: float | None = None) -> bool:
        """True once the work has ended, or False after `timeout` seconds.

        Raises InputError if a kernel's check failed in it, or failed in earlier work without having
        been raised.
        """
        if timeout is not None and not self._timeline.reach(self._ticket, timeout):
            return False
        self._timeline.wait(self)
        return True


class Timeline:
    """The fences of one device, in order. On the CPU, work has ended once it is submitted."""

    def __init__(self, backend: Backend | None) -> None:
        self._backend = backend
        self._lock = threading.Lock()  # never held while waiting
        self._pending: collections.deque[tuple[Fence, Callable[[], str | None]]]
        self._pending = collections.deque()
        self._unraised: collections.deque[Fence] = collections.deque(maxlen=_MOST_IN_FLIGHT)
        self._newest = self._settled = 0

    def submit(self, recording: Recording, retire: Callable[[], str | None]) -> Fence:
        """`retire` is called once the work has ended, and gives a failed check's message."""
        assert self._backend is not None
        with self._lock:
            self._newest = self._backend.submit(recording)
            self._pending.append((fence := Fence(self, self._newest), retire))
        return fence

    def ended(self, failure: str | None) -> Fence:
        """A fence for work that the host has done."""
        with self._lock:
            self._newest = self._settled = self._newest + 1
            self._note(fence := Fence(self, self._newest), failure)
        return fence

    def _note(self, fence: Fence, failure: str | None) -> None:
        if failure is not None:
            fence._failure = failure
            self._unraised.append(fence)

    def settle(self) -> int:
        """Retire the work that has ended. Returns the ticket of the last."""
        if self._pending and self._backend is not None:
            completed = self._backend.completed()
            with self._lock:
                while self._pending and self._pending[0][0]._ticket <= completed:
                    fence, retire = self._pending[0]
                    self._note(fence, retire())
                    self._settled = fence._ticket
                    self._pending.popleft()
        return self._settled

    def reach(self, ticket: int, timeout: float = math.inf) -> bool:
        """Wait for a ticket, without raising its checks. False if the time has run out."""
        if self._settled < ticket and self._backend is not None:
            self._backend.wait(ticket, timeout)
            self.settle()
        return self._settled >= ticket

    def make_room(self) -> None:
        self.settle()
        with self._lock:
            full = len(self._pending) >= _MOST_IN_FLIGHT
            oldest = self._pending[0][0]._ticket if full else 0
        self.reach(oldest)

    def wait(self, fence: Fence) -> None:
        self.reach(fence._ticket)
        with self._lock:
            failed = [other for other in self._unraised if other._ticket <= fence._ticket]
            for other in failed:
                self._unraised.remove(other)
        if failure := (failed[0] if failed else fence)._failure:
            raise FailedCheck(failure)

    def finish(self) -> None:
        """Wait for all that has been submitted."""
        if self._pending or self._unraised:
            self.wait(Fence(self, self._newest))
