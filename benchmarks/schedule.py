"""Loads many cells at once, and then times them one by one while all the others sleep."""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks import cells as in_worker
from benchmarks import hardware, prepare
from benchmarks.cells import Cell
from benchmarks.contenders import CONTENDERS
from benchmarks.isolation import Failure, Worker
from benchmarks.results import Result

_START = time.monotonic()


@dataclass(frozen=True)
class Limits:
    processes: int  # that hold models at once
    seconds: float  # for loading a cell, and again for timing it


def run(cells: Sequence[Cell], limits: Limits) -> Iterator[Result]:
    """Yield a result for each cell. Those that load together are timed in the order given."""
    groups = defaultdict(list)
    for cell in cells:
        groups[_process_of(cell)].append(cell)
    waiting = list(groups.values())
    while waiting:
        wave, waiting = waiting[: limits.processes], waiting[limits.processes :]
        workers = [Worker(torch=CONTENDERS[group[0].contender].cuda) for group in wave]
        try:
            loaded = _load(dict(zip(workers, wave, strict=True)), limits.seconds)
            yield from (each for each in loaded.values() if isinstance(each, Result))
            for cell in cells:
                if isinstance(worker := loaded.get(cell), Worker):
                    yield _time(worker, cell, limits.seconds)
        finally:
            # Only now, since a process that ends disturbs the GPU, and together, since it is slow.
            for worker in workers:
                worker.kill()
            for worker in workers:
                worker.close()


def _process_of(cell: Cell) -> Hashable:
    """Cells share a process where they share compiled kernels."""
    entry, inference = CONTENDERS[cell.contender], cell.workload.inference
    if cell.workload.own_process:
        return cell
    owner = entry.shares_with or cell.contender
    if entry.slow_to_load:
        return owner, cell.workload
    return owner, inference and (inference.model, inference.precision)


def _load(groups: dict[Worker, list[Cell]], seconds: float) -> dict[Cell, Worker | Result]:
    """Return the worker that has loaded each cell, or its result if it has one already."""
    loaded: dict[Cell, Worker | Result] = {}
    cores = threading.Semaphore(hardware.cores())

    def load_group(worker: Worker, made: dict[Path, Future[None]]) -> None:
        for cell in groups[worker]:
            try:
                for path in _needed_to_load(cell) & made.keys():
                    made[path].result()
                with cores:
                    start = time.monotonic()
                    result = worker.call(in_worker.load, cell, timeout=seconds)
            except Failure as failure:
                result = cell.blank(str(failure))
            loaded[cell] = result or worker
            outcome = result.outcome() if result else f"loaded in {time.monotonic() - start:.1f} s"
            _progress(cell, outcome)
        if worker not in (loaded[cell] for cell in groups[worker]):
            worker.close()

    cells = [cell for group in groups.values() for cell in group]
    files = [(cell.files, CONTENDERS[cell.contender]) for cell in cells if cell.workload.inference]
    onnx = [each for each, entry in files if entry.reads_onnx]
    slow_first = sorted(groups, key=lambda x: not CONTENDERS[groups[x][0].contender].slow_to_load)
    with ThreadPoolExecutor(hardware.cores()) as makers, ThreadPoolExecutor(len(groups)) as loaders:
        made = prepare.start(makers, onnx=onnx, references=[each for each, _ in files])
        for future in [loaders.submit(load_group, worker, made) for worker in slow_first]:
            future.result()
    return loaded


def _needed_to_load(cell: Cell) -> set[Path]:
    if cell.workload.inference is None:
        return set()
    needed = {cell.files.onnx} if CONTENDERS[cell.contender].reads_onnx else set()
    # This measure ends while it loads.
    return needed | {cell.files.references} if cell.workload.measure == "memory" else needed


def _time(worker: Worker, cell: Cell, seconds: float) -> Result:
    try:
        result = worker.call(in_worker.finish, cell, timeout=seconds)
    except Failure as failure:
        result = cell.blank(str(failure))
    _progress(cell, result.outcome())
    return result


def _progress(cell: Cell, message: str) -> None:
    elapsed = time.monotonic() - _START
    sys.stderr.write(f"[{elapsed:5.1f} s] {cell.workload.name}, {cell.contender}: {message}\n")
