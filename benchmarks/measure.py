"""The measures, one function each. Every one checks what the contender computed.

A measure loads while many others do. It returns a function that does the rest once the machine is
quiet, or its measurement if that needs no quiet.
"""

import itertools
import shutil
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks import hardware
from benchmarks.contenders import Contender
from benchmarks.models import Array, relative_error
from benchmarks.prepare import Files
from benchmarks.timing import Timing, repeat, summarise, timed, warm_up
from benchmarks.workloads import Workload

KERNEL_REPEATS = 20
DISTINCT_ROWS = 1021  # a prime, so that a kernel which mixes up its tiles reads other rows
WARM_STARTS = 3
SCRATCH_LENGTHS = (1024, 10240)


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
    model = contender.load(files, files.inference.example())

    def finish() -> Measurement:
        samples = files.samples()
        timing = repeat(lambda: timed(model.run, samples[0].inputs)[0])
        error = max(relative_error(model.run(x.inputs), x.reference) for x in samples)
        return Measurement(timing, error, model.details, model.note)

    return finish


def training(contender: Contender, workload: Workload, folder: Path) -> Pending:
    """From the start of a step until its loss is on the host, after the optimiser's update."""
    assert workload.training is not None
    trainer = contender.trainer(workload.training, folder)

    def finish() -> Measurement:
        error = trainer.check()
        return Measurement(repeat(lambda: timed(trainer.step)[0]), error)

    return finish


def matmul(contender: Contender, workload: Workload, folder: Path) -> Pending:
    """A square 16-bit product, timed on the device with its operands resident."""
    random, size = np.random.default_rng(), workload.shape[0]
    dtype = ml_dtypes.bfloat16 if workload.name.endswith("bfloat16") else np.float16
    a, b = random.standard_normal((2, size, size), np.float32).astype(dtype)
    kernel = contender.kernel("matmul", [a, b])
    # Projecting on random vectors checks every element for a fraction of the product's cost.
    probes = random.standard_normal((size, 16), np.float32)
    error = relative_error(kernel.result @ probes, a @ (b @ probes))

    def finish() -> Measurement:
        timing = repeat(lambda: kernel.seconds(KERNEL_REPEATS))
        return Measurement(timing, error, {"tflops": 2 * size**3 / timing.median_ms / 1e9})

    return finish


def decoding(contender: Contender, workload: Workload, folder: Path) -> Pending:
    """From a token on the host to its logits there. No timed length has been seen before."""
    files = files_of(workload, folder)
    sizes = files.inference.sizes
    untimed = sizes.tokens - sizes.timed
    opening = sizes.calls(files.inference.draw(np.random.default_rng(0)))[:untimed]
    model = contender.decoder(files, opening[:3])

    def finish() -> Measurement:
        sample = files.samples()[0]
        calls, warming = sizes.calls(sample.inputs), itertools.cycle(opening)
        warm_up(lambda: model.run(next(warming)))
        seconds, logits = zip(*(timed(model.run, call) for call in calls), strict=True)
        timing = summarise(seconds[untimed:], [hardware.gpu_clock()])
        error = max(map(relative_error, logits, np.split(sample.reference, len(calls), axis=1)))
        return Measurement(timing, error, model.details)

    return finish


def lengths(contender: Contender, workload: Workload, folder: Path) -> Pending:
    """The first call with each length, and beside it the third."""
    files = files_of(workload, folder)
    example = files.inference.example()
    model = contender.load(files, example)

    def finish() -> Measurement:
        sample = files.samples()[0]
        calls = files.inference.sizes.calls(sample.inputs)
        new = [
            (call, reference[None])
            for call, reference in zip(calls, sample.reference, strict=True)
            if call["input_ids"].shape != example["input_ids"].shape
        ]
        warm_up(lambda: model.run(example))
        runs = [[timed(model.run, call) for _ in range(3)] for call, _ in new]
        first, _, third = ([seconds for seconds, _ in each] for each in zip(*runs, strict=True))
        timing = summarise(first, [hardware.gpu_clock()])
        error = max(
            relative_error(output, reference)
            for each, (_, reference) in zip(runs, new, strict=True)
            for _, output in each
        )
        details = {"repeated_ms": statistics.median(third) * 1e3, "slowest_ms": max(first) * 1e3}
        return Measurement(timing, error, details)

    return finish


def bandwidth(contender: Contender, workload: Workload, folder: Path) -> Pending:
    """One kernel on large float16 tensors, timed on the device. Bytes read and written count."""
    random, (rows, width) = np.random.default_rng(), workload.shape
    tensors, vectors, definition = _DEFINITIONS[workload.name]
    shapes = [(DISTINCT_ROWS, width)] * tensors + [(width,)] * vectors
    few = [random.standard_normal(shape, np.float32).astype(np.float16) for shape in shapes]
    operands = [x[np.arange(rows) % DISTINCT_ROWS] if x.ndim == 2 else x for x in few]
    kernel = contender.kernel(workload.name, operands)
    reference = definition(*(x.astype(np.float32) for x in few))
    parts = np.split(kernel.result, range(DISTINCT_ROWS, rows, DISTINCT_ROWS))
    error = max(relative_error(part, reference[: len(part)]) for part in parts)
    moved = sum(x.nbytes for x in (*operands, kernel.result))

    def finish() -> Measurement:
        timing = repeat(lambda: kernel.seconds(KERNEL_REPEATS))
        return Measurement(timing, error, {"gb_per_s": moved / timing.median_ms / 1e6})

    return finish


def _layer_norm(x: Array, scale: Array, bias: Array) -> Array:
    centred = x - x.mean(axis=-1, keepdims=True)
    y: Array = centred / np.sqrt(centred.var(axis=-1, keepdims=True) + 1e-5) * scale + bias
    return y


# How many large tensors and how many vectors each takes, and what it computes.
_DEFINITIONS: dict[str, tuple[int, int, Callable[..., Array]]] = {
    "copy": (1, 0, np.copy),
    "add": (2, 0, np.add),
    "layer-norm": (1, 2, _layer_norm),
    "softmax": (1, 0, lambda x: np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)),
}


def memory(contender: Contender, workload: Workload, folder: Path) -> Measurement:
    files = files_of(workload, folder)
    sample = files.samples()[0]
    output, details = contender.memory(files, sample.inputs)
    return Measurement(None, relative_error(output, sample.reference), details)


def scratch(contender: Contender, workload: Workload, folder: Path) -> Measurement:
    """Attention's scratch memory at two lengths. Nothing runs."""
    sizes = [contender.attention_scratch(length) for length in SCRATCH_LENGTHS]
    return Measurement(None, None, {"lengths": SCRATCH_LENGTHS, "scratch_bytes": sizes})


def warm_start(contender: Contender, workload: Workload, folder: Path) -> Pending:
    """From a process's start to its first result, with caches that another process has filled."""
    files, caches = files_of(workload, folder), Path(tempfile.mkdtemp(dir=folder))
    contender.first_result(files, files.inference.example(), caches)
    return lambda: _starts(contender, files, caches, WARM_STARTS)


def cold_start(contender: Contender, workload: Workload, folder: Path) -> Pending:
    """From a process's start to its first result, with empty caches."""
    files = files_of(workload, folder)
    return lambda: _starts(contender, files, Path(tempfile.mkdtemp(dir=folder)), 1)


def precompiled_start(contender: Contender, workload: Workload, folder: Path) -> Pending:
    """The same with empty caches and precompiled shaders."""
    files, caches = files_of(workload, folder), Path(tempfile.mkdtemp(dir=folder))
    contender.precompile(files, shaders := caches / "precompiled")
    return lambda: _starts(contender, files, caches, 1, shaders)


def _starts(
    contender: Contender, files: Files, caches: Path, count: int, shaders: Path | None = None
) -> Measurement:
    sample = files.samples()[0]
    try:
        runs = [contender.first_result(files, sample.inputs, caches, shaders) for _ in range(count)]
    finally:
        shutil.rmtree(caches)
    error = max(relative_error(output, sample.reference) for _, output in runs)
    return Measurement(summarise([seconds for seconds, _ in runs], []), error)


def files_of(workload: Workload, folder: Path) -> Files:
    assert workload.inference is not None
    return Files(workload.inference, folder)
