"""Spreads slow work over threads.

`ThreadPoolExecutor` will not do: it takes no work once the main thread has ended, and Ctrl-C can
leave its locks taken.
"""

import collections
import contextlib
import os
import queue
import threading
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from anygpu import activity

_POLL_SECONDS = 0.05  # cancelling is noticed only between waits, and on Windows so is Ctrl-C

T = TypeVar("T")
R = TypeVar("R")


def started(work: Callable[[], object], name: str) -> threading.Thread | None:
    """A daemon thread, or None if the system or an exiting interpreter allows no more."""
    thread = threading.Thread(target=work, name=f"anygpu-{name}", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


@contextlib.contextmanager
def in_parallel(
    function: Callable[[T], R], items: Collection[T], most: int = 64
) -> Iterator[Iterator[R]]:
    """Gives the results in order. Leaving the block cancels the rest, and waits for the threads."""
    waiting = collections.deque(enumerate(items))
    outcomes: queue.SimpleQueue[tuple[int, R] | BaseException] = queue.SimpleQueue()
    has_left = False

    def work() -> None:
        try:
            with activity.cancelled_by(lambda: has_left):
                while (entry := _next_of(waiting)) is not None:
                    outcomes.put((entry[0], function(entry[1])))
        except BaseException as error:
            outcomes.put(error)

    def results() -> Iterator[R]:
        early: dict[int, R] = {}
        for number in range(len(items)):
            activity.check()
            while number not in early:
                try:
                    outcome = outcomes.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    activity.check()
                    continue
                if isinstance(outcome, BaseException):
                    raise outcome
                early[outcome[0]] = outcome[1]
            yield early.pop(number)

    threads = []
    try:
        for _ in range(min(len(items), os.cpu_count() or 1, most)):
            if thread := started(work, "work"):
                threads.append(thread)
        yield results() if threads else map(function, items)
    finally:
        has_left = True
        waiting.clear()
        for thread in threads:
            thread.join()


def _next_of(waiting: collections.deque[T]) -> T | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None
