"""Repeats a measurement after a warm-up, watching the GPU's clock."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.hardware import gpu_clock

# Under light load a GPU's clock falls to a fifth, and it takes a while to rise again.
WARM_UP_SECONDS = 1.0
MEASURED_SECONDS = 1.0
FEWEST_RUNS = 5
CLOCK_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class Timing:
    median_ms: float
    fastest_ms: float
    runs: int
    clocks_mhz: list[int]


def repeat(seconds: Callable[[], float]) -> Timing:
    """Summarise calls of `seconds`, which does the work once and returns how long that took."""
    # The first calls compile and record, and the first reading opens a library. Both idle the GPU.
    gpu_clock()
    for _ in range(3):
        seconds()
    warm = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < warm:
        seconds()

    times: list[float] = []
    clocks = []
    start = next_reading = time.perf_counter()
    while len(times) < FEWEST_RUNS or time.perf_counter() < start + MEASURED_SECONDS:
        times.append(seconds() * 1e3)
        if time.perf_counter() >= next_reading:
            clocks.append(gpu_clock())
            next_reading = time.perf_counter() + CLOCK_INTERVAL_SECONDS
    known = [clock for clock in clocks if clock is not None]
    return Timing(statistics.median(times), min(times), len(times), known)
