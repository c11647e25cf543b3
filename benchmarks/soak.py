"""Many threads run models at ever-changing sizes. Is every result right, and is memory flat?

Each result is compared with ONNX Runtime's on the CPU. The threads share a session of each model,
and each also has one of its own, which it replaces now and then.
"""

import argparse
import collections
import contextlib
import faulthandler
import functools
import itertools
import math
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

import anygpu
from benchmarks import hardware
from benchmarks.models import Inputs
from benchmarks.soak_models import SUBJECTS, Subject

TOLERANCE = 1e-4  # of the largest element
WARM_UP = 0.4  # of the runs
FEWEST_RUNS = 5000  # to judge memory by
MOST_GROWTH, MOST_SHARE = 8 << 20, 0.02  # whichever is more
RUNS_OF_A_SESSION = 4000  # of its thread
OWN_SHARE = 0.2  # of a thread's visits
SAMPLE_SECONDS, ROWS = 0.5, 10
STALL_SECONDS = 120.0  # without a result from one of the threads


class Sample(NamedTuple):
    runs: int
    seconds: float
    memory: dict[str, int]  # bytes


def reference_for(subject: Subject) -> Any:
    """It keeps no memory from run to run, which would count as ours."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(subject.model, options, ["CPUExecutionProvider"])


def error_of(actual: Any, expected: Any) -> float:
    if actual.shape != expected.shape:
        return math.inf
    error = float(np.abs(actual - expected).max() / np.abs(expected).max())
    return math.inf if math.isnan(error) else error


class Tally:
    """One thread's, so that counting needs no lock."""

    def __init__(self) -> None:
        self.checked: collections.Counter[str] = collections.Counter()
        self.runs = self.wrong = self.sessions = 0
        self.worst = 0.0

    def note(self, name: str, inputs: Inputs, error: float) -> None:
        self.runs += 1
        self.checked[name] += 1
        self.worst = max(self.worst, error)
        if error > TOLERANCE:
            self.wrong += 1
            if self.wrong == 1:
                shapes = {key: x.shape for key, x in inputs.items()}
                print(f"{name} is wrong by {error:.3g} for {shapes}", flush=True)


class Soak:
    def __init__(self, device: anygpu.Device, names: Sequence[str], runs: int) -> None:
        self._device, self._runs, self._tickets = device, runs, itertools.count()
        self._subjects = {name: SUBJECTS[name]() for name in names}
        self._references = {name: reference_for(x) for name, x in self._subjects.items()}
        self.shared = {name: self.session(name) for name in names}
        self.stop = threading.Event()

    def session(self, name: str) -> anygpu.Session:
        return anygpu.Session(self._subjects[name].model, self._device, fallback=False)

    def visit(
        self, name: str, session: anygpu.Session, dice: random.Random
    ) -> Iterator[tuple[Inputs, float]]:
        carried = self._subjects[name].carried
        state, past = anygpu.State(carried) if carried else None, {}
        for inputs in self._subjects[name].visit(dice):
            if self.stop.is_set() or next(self._tickets) >= self._runs:
                self.stop.set()
                return
            actual = session.run(inputs, state)["y"]
            expected, *kept = self._references[name].run(["y", *carried], past | inputs)
            past = dict(zip(carried.values(), kept, strict=True))
            yield inputs, error_of(actual, expected)

    def work(self, number: int, tally: Tally) -> None:
        dice, names = random.Random(number), list(self._subjects)
        own_name, own, renewal = names[number % len(names)], None, 0
        while not self.stop.is_set():
            if tally.runs >= renewal:
                own, renewal = self.session(own_name), tally.runs + RUNS_OF_A_SESSION
                tally.sessions += 1
            # The model that has run least, since a decoder's visit is many runs.
            name = min(dice.sample(names, len(names)), key=tally.checked.__getitem__)
            is_own = name == own_name and dice.random() < OWN_SHARE * len(names)
            for inputs, error in self.visit(name, own if is_own else self.shared[name], dice):
                tally.note(name, inputs, error)


class Watchdog:
    """Prints every thread's stack and ends the process if one is stuck, even with Python's lock."""

    def __init__(self, tallies: Sequence[Tally]) -> None:
        self._tallies, self._seen = tallies, [-1] * len(tallies)

    def look(self) -> None:
        runs = [x.runs for x in self._tallies]
        if all(now > before for now, before in zip(runs, self._seen, strict=True)):
            self._seen = runs
            faulthandler.dump_traceback_later(STALL_SECONDS, exit=True, file=sys.__stderr__ or 2)


def memory_of(device: anygpu.Device, asks_driver: bool) -> dict[str, int]:
    readings = {
        "Host, resident": hardware.resident_memory(),
        "Device, by anygpu": device.memory_used,
        "Device, by the driver": hardware.gpu_memory() if asks_driver else None,
    }
    return {name: size for name, size in readings.items() if size is not None}


def soak(
    work: Soak, threads: int, seconds: float, memory: Callable[[], dict[str, int]]
) -> tuple[list[Tally], list[Sample]]:
    """The last sample is from after the end, when some sessions have gone."""
    tallies, samples = [Tally() for _ in range(threads)], []
    start, watchdog = time.perf_counter(), Watchdog(tallies)
    with contextlib.ExitStack() as stack:
        stack.callback(faulthandler.cancel_dump_traceback_later)
        pool = stack.enter_context(ThreadPoolExecutor(threads))
        futures = [pool.submit(work.work, *each) for each in enumerate(tallies)]
        try:
            while True:
                watchdog.look()
                ended, running = wait(futures, SAMPLE_SECONDS)
                elapsed = time.perf_counter() - start
                samples.append(Sample(sum(x.runs for x in tallies), elapsed, memory()))
                for future in ended:
                    future.result()
                if not running:
                    return tallies, samples
                if elapsed > seconds:
                    work.stop.set()
        finally:
            work.stop.set()


def growth(samples: Sequence[Sample], kind: str) -> tuple[float, float]:
    """The medians of the first and the last quarter of the samples after the warm-up."""
    warm = [x.memory[kind] for x in samples if x.runs >= WARM_UP * samples[-1].runs]
    quarter = max(len(warm) // 4, 1)
    return statistics.median(warm[:quarter]), statistics.median(warm[-quarter:])


def is_flat(first: float, last: float) -> bool:
    return last - first <= max(MOST_GROWTH, MOST_SHARE * first)


def report_memory(samples: Sequence[Sample]) -> bool:
    kinds = [kind for kind in samples[0].memory if all(kind in x.memory for x in samples)]
    print(f"\n| Runs | Seconds | {' | '.join(f'{kind} (MiB)' for kind in kinds)} |")
    print("|--:" * (2 + len(kinds)) + "|")
    for row in sorted({(len(samples) - 1) * row // ROWS for row in range(ROWS + 1)}):
        runs, seconds, memory = samples[row]
        sizes = " | ".join(f"{memory[kind] / 2**20:.1f}" for kind in kinds)
        print(f"| {runs:,} | {seconds:.1f} | {sizes} |")
    if samples[-1].runs < FEWEST_RUNS:
        print(f"\nMemory is not judged in fewer than {FEWEST_RUNS:,} runs.")
        return True
    print(f"\nAfter the first {WARM_UP:.0%} of the runs, from the first quarter to the last:")
    changes = {kind: growth(samples, kind) for kind in kinds}
    for kind, (first, last) in changes.items():
        verdict = "flat" if is_flat(first, last) else "GROWING"
        print(f"- {kind}: {first / 2**20:.1f} to {last / 2**20:.1f} MiB, {verdict}")
    return all(is_flat(*change) for change in changes.values())


def report_results(tallies: Sequence[Tally], seconds: float) -> bool:
    checked = sum((x.checked for x in tallies), collections.Counter[str]())
    each = ", ".join(f"{count:,} {name}" for name, count in sorted(checked.items()))
    wrong, own = sum(x.wrong for x in tallies), sum(x.sessions for x in tallies)
    print(f"{checked.total():,} runs on {len(tallies)} threads in {seconds:.1f} s: {each}.")
    print(f"Sessions: {len(checked)} shared, and {own} that one thread made and dropped.")
    print(
        f"All were checked against ONNX Runtime, and {wrong:,} were wrong. The worst error is "
        f"{max(x.worst for x in tallies):.2g} of the largest element; {TOLERANCE:g} is allowed."
    )
    return checked.total() > 0 and not wrong


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop early, and report")
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument(
        "--shared-gpu", action="store_true", help="ignore the driver's figure, which others move"
    )
    options = parser.parse_args(arguments)
    device = anygpu.Device(options.device)
    if device.capabilities is None:
        parser.error("it needs a GPU")
    print(f"{device.info.name}, {device.info.driver}\n", flush=True)
    asks_driver = "NVIDIA" in device.info.name and not options.shared_gpu
    work = Soak(device, options.models, options.runs)
    memory = functools.partial(memory_of, device, asks_driver)
    tallies, samples = soak(work, options.threads, options.seconds, memory)
    verdicts = report_results(tallies, samples[-1].seconds), report_memory(samples[:-1] or samples)
    print(f"\n{'Passed' if all(verdicts) else 'FAILED'}.")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    raise SystemExit(main())
