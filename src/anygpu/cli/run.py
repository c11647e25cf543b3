"""`anygpu run`: run a model on files."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

import anygpu
from anygpu.cli import console, options

WARM_RUNS = 20
WARM_SECONDS = 0.5


def run(
    model: options.Model,
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="An image, a .npy file, or a .npz file for several outputs."
        ),
    ],
    inputs: options.Inputs = None,
    pixel_range: Annotated[
        str | None,
        typer.Option(
            "--range",
            metavar="LOW..HIGH",
            help="The model's values for black and white: 0..1, 0..255 or -1..1. "
            "By default, what its metadata says, or else 0..1.",
        ),
    ] = None,
    device: options.Device = "auto",
    precision: options.Precision = options.PrecisionName.MODEL,
    fallback: options.Fallback = True,
    metacommands: options.Metacommands = True,
) -> None:
    """Run a model on files, and say which device did it and how fast."""
    from anygpu.cli.images import ImageConverter, PixelRange
    from anygpu.cli.inputs import find_sources, read_inputs
    from anygpu.cli.outputs import check_destination, check_outputs_fit, write_outputs

    chosen_range = None if pixel_range is None else PixelRange.parse(pixel_range)
    check_destination(output)

    started = time.perf_counter()
    session = anygpu.Session(
        model,
        device=device,
        precision=precision.value,
        fallback=fallback,
        metacommands=metacommands,
    )
    loading = time.perf_counter() - started

    sources = find_sources(inputs or [], session.inputs)
    check_outputs_fit(session.outputs, output, [Path(model), *(each.path for each in sources)])
    images = ImageConverter(session.metadata, chosen_range)
    feeds = read_inputs(sources, session.inputs, images)

    started = time.perf_counter()
    results = session.run(feeds)
    first = time.perf_counter() - started

    contents = write_outputs(results, output, images)
    console.say(f"Wrote   {output} ({contents})")
    console.say(f"Device  {console.device_of(session)}")
    console.say(
        f"Time    {console.duration(_warm_time(lambda: session.run(feeds)))} a warm run "
        f"(loading {console.duration(loading)}, "
        f"first run with compilation {console.duration(first)})"
    )


def _warm_time(work: Callable[[], object]) -> float:
    """Return the median time of a few runs, or of just one if the work is slow."""
    times: list[float] = []
    while len(times) < WARM_RUNS and sum(times) < WARM_SECONDS:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
