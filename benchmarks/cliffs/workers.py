"""Loads cases in many processes at once, and then times them one by one."""

import math
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from benchmarks.isolation import Worker

T = TypeVar("T")

_CASES_A_PROCESS = 8  # that are held at once
_WARM_UP_SECONDS = 2  # while they load, the GPU idles and lowers its clock

_loaded: dict[str, Callable[[], Any]] = {}  # in a worker


def _load(load: Callable[[str], Callable[[], object]], case: str) -> None:
    _loaded[case] = load(case)


def _finish(case: str, warm_up: float) -> Any:
    finish, end = _loaded.pop(case), time.monotonic() + warm_up
    while time.monotonic() < end:
        finish()
    return finish()


def measured(
    load: Callable[[str], Callable[[], T]],
    cases: Sequence[str],
    processes: int,
    deadline: float = math.inf,
) -> Iterator[T]:
    """`load` returns a function that measures its case, which is called when all else sleeps.

    No case is begun after the `deadline`.
    """
    workers = [Worker(torch=False) for _ in range(processes)]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def holder(case: str) -> Worker | None:
        if time.monotonic() > deadline:
            return None
        worker = idle.get()
        try:
            worker.call(_load, load, case, timeout=None)
        finally:
            idle.put(worker)
        return worker

    try:
        for start in range(0, len(cases), processes * _CASES_A_PROCESS):
            wave = cases[start : start + processes * _CASES_A_PROCESS]
            with ThreadPoolExecutor(processes) as pool:
                holders = list(pool.map(holder, wave))
            for case, worker in zip(wave, holders, strict=True):
                if worker:
                    warm_up = _WARM_UP_SECONDS * (case is wave[0])
                    yield worker.call(_finish, case, warm_up, timeout=None)
    finally:
        for worker in workers:
            worker.close()
