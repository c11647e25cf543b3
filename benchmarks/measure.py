"""Times one contender on one workload, and checks what it computed."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import Contender
from benchmarks.prepare import Files
from benchmarks.timing import Timing, repeat
from benchmarks.workloads import TOLERANCE, Inference, Matmul, Workload, relative_error

MATMUL_REPEATS = 20


@dataclass(frozen=True)
class Result:
    """A measurement, or with no `timing` a blank, whose `note` says why."""

    workload: str
    contender: str
    timing: Timing | None = None
    error: float | None = None
    note: str = ""
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def wrong(self) -> bool:
        return self.error is not None and not self.error < TOLERANCE

    @property
    def milliseconds(self) -> float | None:
        """The median time, if it may be quoted."""
        return None if self.timing is None or self.wrong else self.timing.median_ms


def measure(name: str, contender: Contender, workload: Workload, folder: Path) -> Result:
    if isinstance(workload, Matmul):
        return _matmul(name, contender, workload)
    return _inference(name, contender, workload, folder)


def _inference(name: str, contender: Contender, workload: Inference, folder: Path) -> Result:
    files = Files(workload, folder)
    timed, unseen = files.samples()
    model = contender.load(files, timed.inputs)

    def seconds() -> float:
        start = time.perf_counter()
        model.run(timed.inputs)
        return time.perf_counter() - start

    timing = repeat(seconds)
    error = max(relative_error(model.run(each.inputs), each.reference) for each in (timed, unseen))
    details = {**contender.describe(), **model.details}
    return Result(workload.name, name, timing, error, model.note, details)


def _matmul(name: str, contender: Contender, workload: Matmul) -> Result:
    random = np.random.default_rng()
    shape = (2, workload.size, workload.size)
    a, b = random.standard_normal(shape, np.float32).astype(np.float16)
    product = contender.matmul(a, b)
    # Projecting on random vectors checks every element for a fraction of the product's cost.
    probes = random.standard_normal((workload.size, 16), np.float32)
    error = relative_error(product.result @ probes, a @ (b @ probes))
    timing = repeat(lambda: product.seconds(MATMUL_REPEATS))
    details = {**contender.describe(), "tflops": workload.teraflops(timing.median_ms)}
    return Result(workload.name, name, timing, error, details=details)
