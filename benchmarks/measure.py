"""The measures, one function each. Every one checks what the contender computed.

A measure loads while many others do. It returns a function that does the rest once the machine is
quiet, or its measurement if that needs no quiet.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import Contender, Model
from benchmarks.models import relative_error
from benchmarks.prepare import Files, Sample
from benchmarks.timing import Timing, repeat, timed
from benchmarks.workloads import Workload

KERNEL_REPEATS = 20


@dataclass(frozen=True)
class Measurement:
    timing: Timing | None
    error: float | None
    details: dict[str, Any] = field(default_factory=dict)
    note: str = ""


Pending = Callable[[], Measurement]


def latency(contender: Contender, workload: Workload, folder: Path) -> Pending:
    """From host arrays to a host array."""
    files = files_of(workload, folder)
    model = contender.load(files, files.example())

    def finish() -> Measurement:
        samples = files.samples()
        timing = repeat(lambda: timed(model.run, samples[0].inputs)[0])
        return Measurement(timing, _error(model, samples), model.details, model.note)

    return finish


def matmul(contender: Contender, workload: Workload, folder: Path) -> Pending:
    """A square float16 product, timed on the device with its operands resident."""
    random, size = np.random.default_rng(), workload.shape[0]
    a, b = random.standard_normal((2, size, size), np.float32).astype(np.float16)
    kernel = contender.kernel("matmul", [a, b])
    # Projecting on random vectors checks every element for a fraction of the product's cost.
    probes = random.standard_normal((size, 16), np.float32)
    error = relative_error(kernel.result @ probes, a @ (b @ probes))

    def finish() -> Measurement:
        timing = repeat(lambda: kernel.seconds(KERNEL_REPEATS))
        return Measurement(timing, error, {"tflops": 2 * size**3 / timing.median_ms / 1e9})

    return finish


def files_of(workload: Workload, folder: Path) -> Files:
    assert workload.inference is not None
    return Files(workload.inference, folder)


def _error(model: Model, samples: list[Sample]) -> float:
    return max(relative_error(model.run(each.inputs), each.reference) for each in samples)
