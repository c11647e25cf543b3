"""Repeats a measurement after a warm-up, watching the GPU's clock."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from benchmarks.hardware import gpu_clock, has_full_clock

T = TypeVar("T")

# Under light load a GPU's clock falls to a fifth, and it takes a while to rise again.
WARM_UP_SECONDS = 1.0
AT_FULL_CLOCK_SECONDS = 0.2  # are enough if it has risen by then
MEASURED_SECONDS = 0.3
FEWEST_RUNS = 5
CLOCK_INTERVAL_SECONDS = 0.1


@dataclass(frozen=True)
class Timing:
    median_ms: float
    fastest_ms: float
    runs: int
    clocks_mhz: list[int]


def timed(function: Callable[..., T], *arguments: Any) -> tuple[float, T]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def summarise(seconds: Sequence[float], clocks: Sequence[int | None]) -> Timing:
    known = [clock for clock in clocks if clock is not None]
    return Timing(statistics.median(seconds) * 1e3, min(seconds) * 1e3, len(seconds), known)


def warm_up(work: Callable[[], object]) -> None:
    # The first calls tune and record, and the first reading opens a library. Both idle the GPU.
    gpu_clock()
    for _ in range(3):
        work()
    start = time.perf_counter()
    for seconds in (min(AT_FULL_CLOCK_SECONDS, WARM_UP_SECONDS), WARM_UP_SECONDS):
        while time.perf_counter() < start + seconds:
            work()
        if has_full_clock():
            break


def repeat(seconds: Callable[[], float]) -> Timing:
    """Summarise calls of `seconds`, which does the work once and returns how long that took."""
    warm_up(seconds)
    times: list[float] = []
    clocks = []
    start = next_reading = time.perf_counter()
    while len(times) < FEWEST_RUNS or time.perf_counter() < start + MEASURED_SECONDS:
        times.append(seconds())
        if time.perf_counter() >= next_reading:
            clocks.append(gpu_clock())
            next_reading = time.perf_counter() + CLOCK_INTERVAL_SECONDS
    return summarise(times, clocks)
