"""What a contender's own process does: load, run, and measure time and memory."""

import ctypes
import importlib
import re
import sys
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anygpu.errors import FallbackWarning
from anygpu.module.plan import DispatchInfo
from anygpu.qualify.contenders.providers import ProviderRunner
from anygpu.qualify.reference.matching import Tolerance, Values, worst
from anygpu.qualify.report.schema import Contender, FallbackNode, MemoryUse
from anygpu.session.session import Session, StrictSession


class _ProcessMemoryCounters(ctypes.Structure):
    _fields_ = (
        ("cb", ctypes.c_uint32),
        ("PageFaultCount", ctypes.c_uint32),
        ("PeakWorkingSetSize", ctypes.c_size_t),
        ("others", ctypes.c_size_t * 7),
    )


def peak_bytes() -> int | None:
    """The most memory that this process has had resident."""
    if sys.platform == "win32":
        counters = _ProcessMemoryCounters(cb=ctypes.sizeof(_ProcessMemoryCounters))
        this_process = ctypes.c_void_p(-1)
        query = ctypes.WinDLL("kernel32").K32GetProcessMemoryInfo
        known = query(this_process, ctypes.byref(counters), counters.cb)
        return int(counters.PeakWorkingSetSize) if known else None
    import resource

    try:
        # On Linux, getrusage starts from the parent's peak.
        found = re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())
    except OSError:
        found = None
    if found:
        return int(found[1]) * 1024
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class RunResult(NamedTuple):
    outputs: Values
    dispatches: list[DispatchInfo] | None  # None where the runtime does not tell
    fallbacks: list[FallbackNode]


class Timed(NamedTuple):
    seconds: list[float]
    deviation: float  # how far `outputs` are from the first run's
    outputs: Values | None  # those furthest from it, if any differed


def _identical(a: Any, b: Any) -> bool:
    return bool(np.array_equal(a, b)) if isinstance(a, np.ndarray) else False


class ContenderRunner:
    def __init__(self, contender: Contender, precision: str) -> None:
        self._contender, self._precision = contender, precision
        if contender.runtime == "onnxruntime":
            importlib.import_module("onnxruntime")  # no import counts towards the cold start

    def _open(self, path: Path, metacommands: bool = True) -> Session | ProviderRunner:
        if self._contender.runtime == "onnxruntime":
            return ProviderRunner(self._contender.id, path, self._precision == "fp16")
        return StrictSession(path, self._contender.id, self._precision, metacommands=metacommands)

    def start(self, path: Path, feeds: Values) -> tuple[float, RunResult, list[str]]:
        """The seconds from the file to the first result, that run, and what it warned of."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", FallbackWarning)
            started = time.perf_counter()
            self._session = self._open(path)
            self._first = self._session.run(feeds)
            seconds = time.perf_counter() - started
        self._feeds = feeds
        said = dict.fromkeys(str(x.message) for x in caught if x.category is FallbackWarning)
        notes = [message for message in said if "on the CPU" not in message]  # those are listed
        return seconds, self._described(self._session, self._first), notes

    def run(self, feeds: Values) -> RunResult:
        return self._described(self._session, self._session.run(feeds))

    def repeat(self, seconds: float, tolerance: Tolerance | None) -> Timed:
        """Given a tolerance, every result is looked at, since a race spoils only some."""
        timed = Timed([], 0.0, None)
        deadline = time.perf_counter() + seconds
        while not timed.seconds or time.perf_counter() < deadline:
            started = time.perf_counter()
            outputs = self._session.run(self._feeds)
            timed.seconds.append(time.perf_counter() - started)
            if tolerance and not all(_identical(x, self._first[k]) for k, x in outputs.items()):
                error = worst(tolerance.compare_all(outputs, self._first))[1].error
                if error > timed.deviation:
                    timed = Timed(timed.seconds, error, outputs)
        return timed

    def memory(self) -> MemoryUse:
        used = self._session.device.memory_used if isinstance(self._session, Session) else 0
        return MemoryUse(peak_bytes(), used or None)

    def profiled_fallbacks(self, path: Path, prefix: Path) -> list[FallbackNode]:
        """In a session of its own, since profiling slows every run."""
        del self._session
        session = ProviderRunner(self._contender.id, path, self._precision == "fp16", prefix)
        session.run(self._feeds)
        return session.profiled_fallbacks()

    def run_once(self, path: Path, feeds: Values, metacommands: bool = True) -> RunResult:
        with warnings.catch_warnings(action="ignore"):
            session = self._open(path, metacommands)
            return self._described(session, session.run(feeds))

    @staticmethod
    def _described(session: Session | ProviderRunner, outputs: Values) -> RunResult:
        if not isinstance(session, Session):
            return RunResult(outputs, None, [])
        report = session.report()
        fallbacks = [FallbackNode(x.node, x.op, x.reason) for x in report.fallbacks]
        return RunResult(outputs, report.dispatches, fallbacks)
