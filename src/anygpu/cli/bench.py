"""`anygpu bench`: how long a model takes."""

import time
from collections.abc import Callable
from typing import Annotated

import typer

import anygpu
from anygpu.cli import console, options
from anygpu.errors import InputError

_PERCENTILES = {"Fastest": 0, "Median": 50, "90th": 90, "99th": 99, "Slowest": 100}
_FEWEST_RUNS = 3


def times_of(work: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < _FEWEST_RUNS or time.perf_counter() < deadline:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return times


def bench(
    model: options.Model,
    inputs: options.Inputs = None,
    sizes: options.Sizes = None,
    seconds: Annotated[
        float, typer.Option(help="How long to measure, after half as long a warm-up.")
    ] = 2.0,
    device: options.Device = "auto",
    precision: options.Precision = options.PrecisionName.MODEL,
    fallback: options.Fallback = True,
    metacommands: options.Metacommands = True,
) -> None:
    """Give percentiles of a model's latency, from arrays to arrays."""
    import numpy as np

    from anygpu.cli.samples import sample_inputs

    if not 0 <= seconds < float("inf"):
        raise InputError(f"--seconds must be 0 or more, but is {seconds}")
    session = anygpu.Session(model, device, precision.value, fallback, metacommands)
    feeds = sample_inputs(session, inputs, sizes)
    started = time.perf_counter()
    session.run(feeds)
    first = time.perf_counter() - started
    times_of(lambda: session.run(feeds), seconds / 2)  # an idle GPU lowers its clock
    times = times_of(lambda: session.run(feeds), seconds)

    console.say(f"Device   {console.device_of(session)}")
    console.say(f"Runs     {len(times):,}, after a first one of {console.duration(first)}")
    for name, percentile in _PERCENTILES.items():
        console.say(f"{name:9}{console.duration(float(np.percentile(times, percentile)))}")
