"""Runs a contender in a process of its own, so that its crash or hang costs only one result."""

import faulthandler
import gc
import multiprocessing
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.contenders import CONTENDERS
from benchmarks.measure import Result, measure
from benchmarks.workloads import Workload

EXIT_SECONDS = 10


def run_isolated(
    name: str, workloads: Sequence[Workload], folder: Path, device: str, timeout: float
) -> Iterator[Result]:
    """Yield a result for each workload, starting a new process after a crash or a hang."""
    context = multiprocessing.get_context("spawn")
    remaining = list(workloads)
    while remaining:
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_work, args=(name, remaining, folder, device, sender))
        process.start()
        sender.close()
        try:
            while remaining:
                workload = remaining.pop(0)
                if not receiver.poll(timeout):
                    process.kill()
                    yield Result(workload.name, name, note=f"no result in {timeout:g} s")
                    break
                try:
                    yield receiver.recv()
                except EOFError:
                    process.join(EXIT_SECONDS)
                    yield Result(workload.name, name, note=f"crashed, status {process.exitcode}")
                    break
            process.join(EXIT_SECONDS)
        finally:
            process.kill()
            process.join()
            receiver.close()


def _work(
    name: str, workloads: list[Workload], folder: Path, device: str, results: Connection
) -> None:
    faulthandler.enable()
    try:
        contender = CONTENDERS[name].open(device)
    except Exception as error:
        for workload in workloads:
            results.send(Result(workload.name, name, note=f"unavailable: {_summary(error)}"))
        return
    for workload in workloads:
        try:
            results.send(measure(name, contender, workload, folder))
        except Exception as error:
            traceback.print_exc()
            results.send(Result(workload.name, name, note=f"failed: {_summary(error)}"))
        gc.collect()


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
