"""`anygpu run`: run a model on files."""

import enum
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

import anygpu
from anygpu.cli import console

WARM_RUNS = 20
WARM_SECONDS = 0.5


class Precision(enum.Enum):
    MODEL = "model"
    FP16 = "fp16"


def run(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX model.")],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="An image, a .npy file, or a .npz file for several outputs."
        ),
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="INPUT",
            help="Images, .npy or .npz files: in the model's order, or as NAME=FILE.",
        ),
    ] = None,
    pixel_range: Annotated[
        str | None,
        typer.Option(
            "--range",
            metavar="LOW..HIGH",
            help="The model's values for black and white: 0..1, 0..255 or -1..1. "
            "By default, what its metadata says, or else 0..1.",
        ),
    ] = None,
    device: Annotated[
        str, typer.Option(help="auto, cpu, vulkan, or one that 'anygpu devices' lists.")
    ] = "auto",
    precision: Annotated[
        Precision, typer.Option(help="The model's own, or float16 where that is safe.")
    ] = Precision.MODEL,
    fallback: Annotated[
        bool, typer.Option(help="Use the CPU for what the GPU cannot run, instead of failing.")
    ] = True,
    metacommands: Annotated[
        bool, typer.Option(help="Use the GPU's special hardware as well as portable kernels.")
    ] = True,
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
    console.say(f"Device  {_describe_device(session)}")
    console.say(
        f"Time    {_duration(_warm_time(lambda: session.run(feeds)))} a warm run "
        f"(loading {_duration(loading)}, first run with compilation {_duration(first)})"
    )


def _warm_time(work: Callable[[], object]) -> float:
    """Return the median time of a few runs, or of just one if the work is slow."""
    times: list[float] = []
    while len(times) < WARM_RUNS and sum(times) < WARM_SECONDS:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _describe_device(session: "anygpu.Session") -> str:
    report = session.report()
    if report.device == "cpu":
        return "cpu"
    description = f"{report.device}, {session.device.info.name}"
    if count := len(report.fallbacks):
        description += f", with {count} {'node' if count == 1 else 'nodes'} on the CPU"
    return description


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.{2 if seconds < 0.01 else 0}f} ms"
