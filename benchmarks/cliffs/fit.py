"""Time a product kernel's tilings on drawn sizes, and fit the paces that rank them."""

import argparse
import functools
import json
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

import anygpu
from anygpu import Value, ops
from anygpu.compiler.options import Options
from anygpu.compiler.work import signature
from anygpu.kernels.matrix import codes, cooperative, fragment, scalar
from anygpu.kernels.matrix.estimate import Counts, Pace
from anygpu.kernels.matrix.product import product_of
from anygpu.runtime.compiling import compiled
from anygpu.runtime.profiling.capture import Capture, Trial
from benchmarks import hardware
from benchmarks.cliffs.draw import Draw
from benchmarks.cliffs.workers import measured

_QUANTISED = "fragment_quantised_product"
TILINGS: dict[str, Mapping[Any, Pace]] = {
    "fragment_product": fragment.TILINGS,
    _QUANTISED: fragment.QUANTISED_TILINGS,
    "cooperative_product": cooperative.TILINGS,
    "scalar_product": scalar.TILINGS,
}

_OPERATIONS = (1e8, 2e11)  # of a case; fewer would only time a dispatch
_MOST_ELEMENTS = 1 << 25
_MOST_TRIED = 20  # tilings for a case, by today's estimates
_HEATS = 3
_LEAST_PACE = 0.01


class Case(NamedTuple):
    counts: Counts
    microseconds: dict[str, float]  # by tiling


def _layer(d: Draw) -> Value:
    """A linear layer or a 3×3 convolution. Its sizes are whole runs, so its tiles set its speed."""
    while True:
        taps, rows = d.pick(1, 9), d.size(16, 1 << 19)
        before, after = (d.size(4, 1024 if taps == 1 else 160) * 8 for _ in range(2))
        is_small = max(rows * before, rows * after) <= _MOST_ELEMENTS
        if is_small and _OPERATIONS[0] < 2 * rows * taps * before * after < _OPERATIONS[1]:
            break
    bias = d.weights(after)
    if taps == 1:
        return ops.silu(d.input(rows, before) @ d.weights(before, after, depth=before) + bias)
    x = d.picture(1, before, *[round(rows**0.5)] * 2)
    y = ops.conv(x, d.weights(after, before, 3, 3, depth=taps * before), bias, padding=1)
    return ops.move_axis(ops.silu(y), 1, -1)


def _quantised_layer(d: Draw) -> Value:
    """As a language model reads a prompt."""
    while True:
        rows, before, after = d.size(8, 4096), *(d.size(32, 400) * 32 for _ in range(2))
        if 2 * rows * before * after < _OPERATIONS[1] and before * after <= 2 * _MOST_ELEMENTS:
            weights = codes.random_weights(d.graph, before, after)
            return d.input(rows, before) @ weights + d.input(rows, after)


def _load(device: str, kernel: str, case: str) -> Callable[[], Case]:
    draw = Draw(case, _MOST_ELEMENTS, "float16")
    opened, outputs = (
        anygpu.Device(device),
        {"y": (_quantised_layer if kernel == _QUANTISED else _layer)(draw)},
    )
    assert opened._queue is not None
    # With the other meta-commands refused, the weights are packed for this kernel.
    options = Options(metacommands=kernel != "scalar_product")
    program = compiled(opened._queue, draw.graph, outputs, options, lambda x: x.name == kernel)
    capture = Capture(program, draw.inputs)
    lowering = capture.lowering({})
    *_, (_, problem) = lowering.problems
    offered = (name for x, name, _ in lowering.candidates(problem) if x.name == kernel)
    names = [name for name in offered if " parts" not in name][:_MOST_TRIED]
    key = signature(problem, options.metacommands)
    trials = {name.split()[1]: Trial(capture, {key: name}) for name in names[::-1]}

    def finish() -> Case:
        heats = [[trial.repeated() * 1e6 for trial in trials.values()] for _ in range(_HEATS)]
        times = dict(zip(trials, np.min(heats, axis=0).tolist(), strict=True))
        return Case(Counts.of(problem, product_of(problem.anchor)), times)

    return finish


def fitted(tiling: Any, usual: Pace, cases: Sequence[Case]) -> Pace:
    """By least squares of the relative errors, which count most where the tiling is a rival."""
    own = [case for case in cases if str(tiling) in case.microseconds]
    times = np.array([case.microseconds[str(tiling)] for case in own])
    weights = np.array([min(case.microseconds.values()) for case in own]) / times

    def errors(logarithms: Sequence[float]) -> Any:
        pace = Pace(*np.exp(logarithms))
        return np.log([pace.time(tiling, case.counts) for case in own] / times) * weights

    if len(own) < len(astuple(usual)):
        return usual
    start, bounds = np.log(astuple(usual)), (np.log(_LEAST_PACE), np.inf)
    found = least_squares(errors, start, bounds=bounds, loss="soft_l1", f_scale=0.1).x
    return Pace(*(float(f"{x:.3g}") for x in np.exp(found)))


def regret(paces: Mapping[Any, Pace], cases: Sequence[Case]) -> float:
    """The time of the tiling that they choose over that of the best, as a geometric mean."""

    def ratio(case: Case) -> float:
        tried = (tiling for tiling in paces if str(tiling) in case.microseconds)
        chosen = min(tried, key=lambda tiling: paces[tiling].time(tiling, case.counts))
        return case.microseconds[str(chosen)] / min(case.microseconds.values())

    return statistics.geometric_mean(map(ratio, cases))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.cliffs.fit", description=__doc__)
    parser.add_argument("kernel", choices=TILINGS)
    parser.add_argument("--cases", type=int, default=96)
    parser.add_argument("--device", default="vulkan")
    parser.add_argument("--json", type=Path, help="the times, which are measured unless it exists")
    options = parser.parse_args(arguments)
    if options.json and options.json.exists():
        cases = [Case(Counts(*x), times) for x, times in json.loads(options.json.read_text())]
    else:
        anygpu.Device(options.device)  # so that it is calibrated while nothing else runs
        load = functools.partial(_load, options.device, options.kernel)
        cases = list(measured(load, [f"fit:{n}" for n in range(options.cases)], hardware.cores()))
        if options.json:
            options.json.write_text(json.dumps(cases))

    def fit(seen: Sequence[Case]) -> dict[Any, Pace]:
        return {x: fitted(x, pace, seen) for x, pace in TILINGS[options.kernel].items()}

    print(*(f"{tiling}: {pace}" for tiling, pace in fit(cases).items()), sep="\n")
    unseen, seen = cases[::4], [case for number, case in enumerate(cases) if number % 4]
    print(f"Cases that a fit has not seen take {regret(fit(seen), unseen):.2f}× their best time.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
