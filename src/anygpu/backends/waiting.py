"""Waits for submissions: short ones without the delay of waking, and long ones asleep.

Waking from a driver's sleep can take most of a millisecond, and polling takes a core. So a wait
polls only around the time at which it should end, which is how long the last one for the same
recording took.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from anygpu import activity

# In seconds. No wait polls for longer than the first, and one that should be longer wakes early.
_MOST_POLLING, _EARLY = 4e-3, 2e-3
# Ctrl-C and cancelling are noticed only between sleeps.
_LONGEST_SLEEP = 0.05
# A nap cannot end with the work, so it is only a share of the time that has been waited.
_SHORTEST_NAP, _NAP_SHARE = 2e-4, 1 / 16
_REMEMBERED = 128  # submissions

Sleep = Callable[[int, float], None]


@dataclass(slots=True)
class Pace:
    """How long the last wait for a recording took."""

    seconds: float = 0.0


@dataclass(slots=True)
class _Submission:
    ticket: int
    pace: Pace
    first_wait: float | None = None  # so that waits which time out do not each poll anew


class Waiter:
    """`sleep` ends with a ticket's work, or after some seconds. Without one, a wait takes naps."""

    def __init__(self, completed: Callable[[], int], sleep: Sleep | None, *, polls: bool) -> None:
        self._completed, self._sleep, self.polls = completed, sleep, polls
        self._submissions: list[_Submission | None] = [None] * _REMEMBERED

    def submitted(self, ticket: int, pace: Pace) -> None:
        self._submissions[ticket % _REMEMBERED] = _Submission(ticket, pace)

    def wait(self, ticket: int, timeout: float = math.inf) -> None:
        submission, now = self._submissions[ticket % _REMEMBERED], time.perf_counter()
        if submission is None or submission.ticket != ticket:
            submission = _Submission(ticket, Pace())
        if submission.first_wait is None:
            submission.first_wait = now
        start, expected = submission.first_wait, submission.pace.seconds
        if not self.polls:
            poll_from = math.inf
        else:
            poll_from = start + (expected - _EARLY if expected > _MOST_POLLING else 0)
        poll_until, deadline, has_slept = poll_from + _MOST_POLLING, now + timeout, False
        halfway = now  # through the driver's last sleep

        while self._completed() < ticket:
            now = time.perf_counter()
            if not now < deadline:
                return
            if poll_from <= now < poll_until:
                continue
            if has_slept:
                activity.check()
            until = min(deadline, now + _LONGEST_SLEEP, poll_from if now < poll_from else math.inf)
            # A broken driver may end its sleep at once, with the work still not done.
            if self._sleep is None or now < halfway:
                time.sleep(min(until - now, max(_SHORTEST_NAP, (now - start) * _NAP_SHARE)))
            else:
                self._sleep(ticket, until - now)
                halfway = (now + until) / 2
            has_slept = True
        submission.pace.seconds = time.perf_counter() - start
        submission.pace = Pace()  # a later wait for the same ticket says nothing of the recording
